"""The Gymnasium benchmark: a log, five policies and their true values, on each task."""

import numpy as np

from ivope.bench.case import Case
from ivope.bench.gym_tasks import TASKS, GymTask
from ivope.bench.gym_truth import true_values
from ivope.errors import InputError, unknown
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions

__all__ = ["COVERAGES", "TASKS", "load_case", "record"]

COVERAGES = ("good", "poor")
WAVE = 250  # episodes run side by side

Columns = dict[str, np.ndarray]


def load_case(task: str, rows: int, seed: int, coverage: str = "good") -> Case:
    """A fresh log of `rows` rows, with the task's policies and their values at gamma 0.99 and no time limit."""
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    chosen = TASKS[task]
    data, starts = record(chosen, rows, seed, coverage)
    truth, truth_error = true_values(chosen, starts if chosen.wide_starts else None)
    return Case(f"{task} {coverage}", data, dict(chosen.policies), truth, truth_error)


def record(task: GymTask, rows: int, seed: int, coverage: str = "good") -> tuple[Transitions, np.ndarray]:
    """A log under the task's usual time limit, and the simulator's state at the start of each episode.

    With "good" coverage, noisy forms of all the policies take turns by episode, as in a replay buffer.
    With "poor" coverage one policy acts, with little noise, so that others leave the log's support.
    """
    if coverage not in COVERAGES:
        raise unknown("coverage", coverage, COVERAGES)
    if rows < 1 or seed < 0:
        raise InputError(f"rows is {rows} and seed is {seed}; give at least 1 row, and a seed of 0 or more")
    if coverage == "good":
        behaviours = [task.noisy(name, 0.3 if task.n_actions else 0.4) for name in task.policies]
    else:
        behaviours = [task.noisy(task.narrow, 0.05)]
    rng = np.random.default_rng(seed)
    starts, waves, recorded = [], [], 0
    while recorded < rows:
        starts.append(task.simulator.start(WAVE, rng))
        waves.append(_run_episodes(task, behaviours, starts[-1], rng))
        recorded += len(waves[-1]["reward"])
    log = {key: column[:rows] for key, column in _joined(waves).items()}
    log["truncated"][-1] = not log["terminated"][-1]
    episodes = int((log["terminated"] | log["truncated"]).sum())
    data = Transitions(**log, n_actions=task.n_actions, discrete=task.n_actions is not None)
    return data, np.concatenate(starts)[:episodes]


def _run_episodes(task: GymTask, behaviours: list[Policy], state: np.ndarray, rng: np.random.Generator) -> Columns:
    """One whole episode from each state, laid end to end."""
    simulator, episode, steps = task.simulator, np.arange(len(state)), []
    for step in range(1, task.time_limit + 1):
        obs, turn = simulator.observe(state), episode % len(behaviours)
        action = np.zeros(len(obs), np.int64) if task.n_actions else np.zeros((len(obs), task.action_size), np.float32)
        for index, behaviour in enumerate(behaviours):
            action[turn == index] = task.draw(behaviour, obs[turn == index], rng)
        state, reward, terminated = simulator.step(state, action, rng)
        row = {"obs": obs, "action": action, "reward": reward, "next_obs": simulator.observe(state), "episode": episode}
        steps.append(row | {"terminated": terminated, "truncated": ~terminated & (step == task.time_limit)})
        state, episode = state[~terminated], episode[~terminated]
        if not len(episode):
            break
    columns = _joined(steps)
    order = np.argsort(columns.pop("episode"), kind="stable")
    return {key: column[order] for key, column in columns.items()}


def _joined(pieces: list[Columns]) -> Columns:
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
