"""The benchmark's logs and policies. What is not shipped is trained on first use, and cached."""

import numbers
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ivope import progress
from ivope.bench.agents.agent import Agent, read_agents, save_agents
from ivope.bench.agents.choice import choose_agents
from ivope.bench.agents.recipe import load_recipe
from ivope.bench.cache import SIMULATORS, cached, fingerprint
from ivope.bench.case import Case
from ivope.bench.own import digest
from ivope.bench.tasks import Bsuite, load_task
from ivope.bench.tasks.rollouts import record
from ivope.bench.tasks.values import cached_values, true_values
from ivope.errors import InputError, unknown
from ivope.files import data_folder, source_digest
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

REGIMES = ("near", "replay")
ROWS = 180_000
MAX_ROWS = 10_000_000
NEAR_EPSILON = 0.2

# Each use of a seed has a stream of its own, so a replay log never comes from the run that made its policies.
_POLICY_RUN, _TRUTH, _REPLAY_RUN, _NEAR_LOG = range(4)


def load_cases(
    task: str,
    noise: float,
    regime: str = "near",
    rows: int = ROWS,
    seed: int = 0,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
) -> list[Case]:
    """The logs of one benchmark setting, each with the policies to evaluate on it. `seed` changes only the logs.

    `near` has a case for each policy, logged by that policy with more exploration. `replay` has one case: the
    buffer of a training run, and five checkpoints of another. True values are for `gamma` and `horizon`.
    """
    simulator = load_task(task, noise)
    check_setting(regime, rows, seed)
    returns, agents = Return.of(gamma, horizon), load_agents(simulator, regime)
    label, policies = (
        f"{task}, noise {simulator.noise:g}, {regime}",
        {name: each.policy for name, each in agents.items()},
    )
    truths = _truths(simulator, agents, returns)
    if regime == "replay":
        return [Case.of(label, replay_log(simulator, rows, seed), policies, truths, returns)]
    logs = {name: near_log(simulator, agent, rows, seed) for name, agent in agents.items()}
    return [
        Case.of(label if name == "dqn" else f"{label}, {name}", log, {name: policies[name]}, truths, returns)
        for name, log in logs.items()
    ]


def load_log(task: str, noise: float, regime: str = "near", rows: int = ROWS, seed: int = 0) -> Transitions:
    """The first case's log alone."""
    simulator = load_task(task, noise)
    check_setting(regime, rows, seed)
    if regime == "replay":
        return replay_log(simulator, rows, seed)
    return near_log(simulator, load_agents(simulator, regime)["dqn"], rows, seed)


def near_log(task: Bsuite, agent: Agent, rows: int, seed: int) -> Transitions:
    """Whole episodes of the agent with more exploration, at least `rows` rows in all."""
    with progress.stage(f"recording {rows:,} rows of {task.name}"):
        behaviour = Policy("behaviour", agent.policy.exploring(NEAR_EPSILON))
        return record(task, [behaviour], rows, np.random.default_rng([_NEAR_LOG, seed]))[0]


def replay_log(task: Bsuite, rows: int, seed: int) -> Transitions:
    """The whole replay buffer of a training run of `rows` steps."""
    from ivope.io.logs import load

    recipe = load_recipe(task)

    def make(path: Path) -> None:
        from ivope.bench.agents.dqn import train

        load(train(task, recipe, rows, np.random.default_rng([_REPLAY_RUN, seed])).buffer).save(path)

    return load(cached(f"logs/{task.name}_{fingerprint(task, recipe, int(rows), int(seed))}.npz", make))


def load_agents(task: Bsuite, regime: str = "near") -> dict[str, Agent]:
    """The policies that a regime evaluates, by name."""
    check_setting(regime)
    name = record_name(task, regime)
    path = data_folder("agents") / name
    if not path.exists():
        key = fingerprint(task, load_recipe(task))
        path = cached(f"agents/{key}/{name}", lambda path: save_agents(train_agents(task, regime), path))
    return read_agents(path)


def train_agents(task: Bsuite, regime: str = "near", seed: int = 0) -> dict[str, Agent]:
    """Trains and values a regime's policies afresh. Each shipped record names the seed that made it."""
    check_setting(regime, seed=seed)
    from ivope.bench.agents.dqn import train

    recipe = load_recipe(task)
    run = train(task, recipe, recipe.steps, np.random.default_rng([_POLICY_RUN, seed]))
    return choose_agents(task, recipe, regime, run.snapshots, seed, np.random.default_rng([_TRUTH, seed]))


def record_name(task: Bsuite, regime: str) -> str:
    """Where a folder of agents keeps this setting's record."""
    return f"{task.name}/{regime}_{task.noise}.json"


def _truths(task: Bsuite, agents: dict[str, Agent], returns: Return) -> Mapping[str, tuple[float, float]]:
    """An agent's record holds its value for the default return."""
    if returns == Return():
        return {name: (agent.value, agent.error) for name, agent in agents.items()}
    policies, rng = [Policy(name, agent.policy) for name, agent in agents.items()], np.random.default_rng(_TRUTH)
    key = task, digest(agents), returns, source_digest(SIMULATORS)
    return cached_values(task.name, key, lambda: true_values(task, policies, returns, rng, steps=task.budget))


def check_setting(regime: str, rows: int = ROWS, seed: int = 0) -> None:
    """Refuses a bad setting before any training is spent on it."""
    if regime not in REGIMES:
        raise unknown("regime", regime, REGIMES)
    if not isinstance(rows, numbers.Integral) or not 1 <= rows <= MAX_ROWS:
        raise InputError(f"rows must be a whole number from 1 to {MAX_ROWS:,}; got {rows!r}")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"seed must be a whole number, 0 or more; got {seed!r}")
