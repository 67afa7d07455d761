"""Chances of a crash or a success beside their true values, and what a horizon and an outcome cost in time."""

import time

import numpy as np

import ivope
from ivope.bench.gym_cases import TASKS, coverage_log
from ivope.ope.data.policies import Policy

ROWS, EPISODES = 100_000, 20_000
# An episode of each ends only by this event. On the lake, an end with no reward is a fall.
EVENTS = {"CartPole-v1": ("a fall", 200), "Acrobot-v1": ("the goal", 100), "FrozenLake-v1": ("a fall", 100)}


def happened(name, reward, terminated):
    return terminated & (reward == 0) if name == "FrozenLake-v1" else terminated


def true_chance(task, policy, horizon):
    rng, count = np.random.default_rng(1), 0
    state = task.start(EPISODES, rng)
    for _ in range(horizon):
        state, reward, terminated = task.step(state, task.draw(policy, task.observe(state), rng), rng)
        state, count = state[~terminated], count + happened(task.name, reward, terminated).sum()
        if not len(state):
            break
    return count / EPISODES


def logs(name):
    """Without the outcome, and with it."""
    data = coverage_log(TASKS[name], ROWS, 0, "good")[0]
    columns = data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated, data.episode
    return data, ivope.Transitions(*columns, outcomes={"event": happened(name, data.reward, data.terminated)})


def seconds(data, policies, **settings):
    start = time.process_time()
    ivope.evaluate(data, policies, **settings)
    return time.process_time() - start


def main():
    print("| task | chance of | true chances | worst error | intervals that hold | ok |\n" + "| --- " * 6 + "|")
    for name, (event, horizon) in EVENTS.items():
        policies = TASKS[name].policies
        rows = ivope.evaluate(logs(name)[1], policies, horizon=horizon).outcomes
        truth = np.array([true_chance(TASKS[name].task, Policy(*own), horizon) for own in policies.items()])
        value, low, high = np.array([(row.value, row.low, row.high) for row in rows]).T
        blur = 1.96 * np.sqrt(truth * (1 - truth) / EPISODES)
        cells = [name, f"{event} in {horizon} steps", f"{truth.min():.2f} to {truth.max():.2f}"]
        cells += [
            f"{np.abs(value - truth).max():.3f}",
            f"{np.sum((low - blur <= truth) & (truth <= high + blur))} of 5",
        ]
        print(f"| {' | '.join(cells)} | {sum(row.status == 'ok' for row in rows)} |", flush=True)
    (plain, wider), policies = logs("Acrobot-v1"), TASKS["Acrobot-v1"].policies
    times = seconds(plain, policies), seconds(plain, policies, horizon=1000), seconds(wider, policies, horizon=1000)
    print("\n| CPU-seconds on Acrobot-v1 | discounted | horizon 1,000 | with an outcome too |\n" + "| --- " * 4 + "|")
    print(f"| five policies | {' | '.join(f'{own:.0f}' for own in times)} |")


if __name__ == "__main__":
    main()
