"""True values on the Gymnasium benchmark, with the time limit removed."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np

from ivope import progress
from ivope.bench.case import GAMMA
from ivope.bench.gym_tasks import GymTask
from ivope.bench.tasks.classic import FrozenLake
from ivope.files import atomic_path, cache_folder
from ivope.ope.data.policies import Policy

HORIZON = math.ceil(math.log(1e-4) / math.log(GAMMA))
ERROR_SHARE = 0.002  # of the spread between the best policy and the worst
BATCH = 2000

Truth = tuple[dict[str, float], dict[str, float]]  # values and their standard errors, by policy


def true_values(task: GymTask, starts: np.ndarray | None = None) -> Truth:
    """Each policy's value from the states `starts`, or else from the task's own start distribution."""
    policies = [Policy(name, act) for name, act in task.policies.items()]
    rng = np.random.default_rng(0)
    if isinstance(lake := task.simulator, FrozenLake):
        values = {p.name: lake.exact_value(p.probabilities(np.arange(16), 4, rng), GAMMA) for p in policies}
        return values, dict.fromkeys(values, 0.0)
    file = _cache_file(task, starts)
    if not file.exists():
        with progress.stage(f"rolling out true values on {task.name}"):
            truth = _roll_out_until_precise(task, policies, starts, rng)
        with atomic_path(file) as scratch:
            scratch.write_text(json.dumps(truth))
    values, errors = json.loads(file.read_text())
    return values, errors


def discounted_returns(task: GymTask, policy: Policy, state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The return of one rollout from each state."""
    returns, running = np.zeros(len(state)), np.arange(len(state))
    for step in range(HORIZON):
        action = task.draw(policy, task.simulator.observe(state), rng)
        state, reward, terminated = task.simulator.step(state, action, rng)
        returns[running] += GAMMA**step * reward
        if terminated.all():
            break
        if terminated.any():
            state, running = state[~terminated], running[~terminated]
    return returns


def _roll_out_until_precise(
    task: GymTask, policies: list[Policy], starts: np.ndarray | None, rng: np.random.Generator
) -> Truth:
    def batch(policy: Policy) -> np.ndarray:
        """Returns as [start, repeat]. Drawn starts count as repeats, so their variation is part of the error."""
        if starts is None:
            return discounted_returns(task, policy, task.simulator.start(BATCH, rng), rng)[None]
        repeated = starts.repeat(max(2, BATCH // len(starts)), axis=0)
        return discounted_returns(task, policy, repeated, rng).reshape(len(starts), -1)

    returns = {policy.name: batch(policy) for policy in policies}
    while True:
        values = {name: float(table.mean()) for name, table in returns.items()}
        errors = {name: math.sqrt(table.var(axis=1, ddof=1).mean() / table.size) for name, table in returns.items()}
        vaguest = max(policies, key=lambda policy: errors[policy.name])
        if errors[vaguest.name] <= ERROR_SHARE * (max(values.values()) - min(values.values())):
            return values, errors
        returns[vaguest.name] = np.hstack([returns[vaguest.name], batch(vaguest)])


def _cache_file(task: GymTask, starts: np.ndarray | None) -> Path:
    """Named after the code that defines the tasks, so that no edit there can leave a stale value."""
    digest = hashlib.sha256(b"" if starts is None else starts.tobytes())
    for module in ("tasks/classic", "agents/rules", "gym_tasks", "gym_truth"):
        digest.update((Path(__file__).parent / f"{module}.py").read_bytes())
    return cache_folder() / "truth" / f"{task.name}-{digest.hexdigest()[:16]}.json"
