"""How often `select`'s gate passes: with ten candidates worth exactly the baseline, and with one that is better.

    python scripts/measure_gate.py [--logs 200] [--better-logs 200] [DESIGN ...]

Candidate k always takes action k, and the baseline policy action 0. All actions are worth the same, which is the
hardest case for the gate, until action 1 gets a bonus. Its lead is then six of the standard errors that were reported
with no bonus. Their actual error is printed too: it is smaller where `auto` shrinks equal actions together.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

import ivope

ACTIONS = 11
STEPS = 10


def always(action: int) -> Callable:
    return lambda obs: np.full(len(obs), action)


def one_step(obs: np.ndarray, action: np.ndarray, reward: np.ndarray) -> ivope.Transitions:
    rows = len(obs)
    return ivope.Transitions(obs, action, reward, obs, np.ones(rows, bool), propensity=np.full(rows, 1 / ACTIONS))


def clicks(rng: np.random.Generator, bonus: float) -> ivope.Transitions:
    """20,000 visitors of four kinds, who click 2% to 8% of the time."""
    kind, action = rng.integers(4, size=20_000), rng.integers(ACTIONS, size=20_000)
    return one_step(kind[:, None], action, 1.0 * (rng.random(20_000) < 0.02 * (1 + kind) + bonus * (action == 1)))


def revenue(rng: np.random.Generator, bonus: float) -> ivope.Transitions:
    """3,000 customers with two continuous features, and log-normal spending."""
    obs, action = rng.normal(size=(3000, 2)), rng.integers(ACTIONS, size=3000)
    return one_step(obs, action, rng.lognormal(0.3 * obs[:, 0], 0.8) + bonus * (action == 1))


def chain(rng: np.random.Generator, bonus: float) -> ivope.Transitions:
    """600 episodes of a random walk on five states, which pays more to the right."""
    state = np.zeros((600, STEPS + 1), int)
    for step in range(STEPS):
        state[:, step + 1] = np.clip(state[:, step] + rng.choice([-1, 1], 600), 0, 4)
    obs, after = state[:, :-1].reshape(-1, 1), state[:, 1:].reshape(-1, 1)
    action, last = rng.integers(ACTIONS, size=len(obs)), np.arange(len(obs)) % STEPS == STEPS - 1
    reward = rng.normal(obs[:, 0] / 4, 0.5) + bonus * (action == 1)
    return ivope.Transitions(obs, action, reward, after, np.zeros(len(obs), bool), last)


@dataclass(frozen=True)
class Design:
    log: Callable[[np.random.Generator, float], ivope.Transitions]
    horizon: int | None = None

    def results(self, bonus: float, seeds: range) -> list[ivope.Result]:
        policies = {str(action): always(action) for action in range(ACTIONS)}
        logs = (self.log(np.random.default_rng(seed), bonus) for seed in seeds)
        return [
            replace(ivope.select(log, policies, baseline="0", horizon=self.horizon), q_functions={}) for log in logs
        ]


DESIGNS = {"clicks": Design(clicks), "revenue": Design(revenue), "chain": Design(chain, STEPS)}


def against_log(result: ivope.Result) -> ivope.Result:
    """The same ten candidates, with the log's own return as the baseline."""
    return replace(result, baseline=None, estimates=[row for row in result.estimates if row.policy != "0"])


def measure(name: str, logs: int, better_logs: int) -> Iterator[str]:
    design = DESIGNS[name]
    equal = design.results(0.0, range(logs))
    # The log takes action 1 too, so its own return gains a share of the bonus.
    for baseline, view, share in ("a policy", lambda result: result, 1), ("the log", against_log, 1 - 1 / ACTIONS):
        null = [view(result) for result in equal]
        gains = [result.difference(row.policy, result.baseline) for result in null for row in result.candidates]
        error, actual = np.sqrt(np.mean(np.square([(gain.standard_error, gain.value) for gain in gains]), 0))
        better = map(view, design.results(6 * error / share / (design.horizon or 1), range(logs, logs + better_logs)))
        passes = sum(result.better for result in null)
        found = sum("1" in result.passed for result in better)
        counts = f"{passes} of {logs} | {found} of {better_logs}"
        yield f"| {name} | {baseline} | {counts} | {error:.2g} | {actual:.2g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=", ".join(DESIGNS))
    parser.add_argument("--logs", type=int, default=200, help="with no better candidate")
    parser.add_argument("--better-logs", type=int, default=200, help="with one")
    args = parser.parse_args()
    print("| log | baseline | none better: passes | one better: passes | standard error | actual |")
    print("| --- " * 6 + "|")
    for name in args.designs or DESIGNS:
        for line in measure(name, args.logs, args.better_logs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
