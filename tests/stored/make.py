"""Writes one small file of each format into the folder given. Run it with the release whose files are to be kept."""

import sys
from pathlib import Path

import numpy as np

import ivope


def log_arguments():
    """A log that uses every field of format 1."""
    rng, rows = np.random.default_rng(0), np.arange(12)
    obs = {"arm/joints": rng.normal(size=(13, 2)).astype(np.float32), "goal": rng.integers(3, size=13)}
    return {
        "obs": {key: part[:-1] for key, part in obs.items()},
        "next_obs": {key: part[1:] for key, part in obs.items()},
        "initial_obs": {key: part[:2] for key, part in obs.items()},
        "action": rows % 2,
        "reward": rows / 4,
        "terminated": rows == 3,
        "truncated": rows == 7,
        "episode": np.repeat(["a", "b", "c"], 4),
        "weight": 1.0 + rows % 3,
        "n_actions": 3,
        "notes": ["A note."],
    }


def continuous_arguments():
    """Whole-number actions that were declared to be amounts."""
    obs = np.arange(7.0)[:, None]
    ends = {"terminated": np.arange(6) == 2, "discrete": False}
    return {"obs": obs[:-1], "action": np.arange(6) % 3, "reward": np.ones(6), "next_obs": obs[1:], **ends}


def regression_arguments():
    rng, rows = np.random.default_rng(0), 240
    z, covariates, hidden = rng.normal(size=(rows, 2)), rng.normal(size=(rows, 1)), rng.normal(size=rows)
    x = z.sum(axis=1) + hidden
    columns = {"x": x[:, None], "z": z, "covariates": covariates, "y": 2 * x + covariates[:, 0] + hidden}
    return columns | {"weight": 1.0 + np.arange(rows) % 3, "cluster": np.arange(rows) % 40}


def main(folder):
    from ivope.cli.main import main as command

    ivope.Transitions(**log_arguments()).save(folder / "log.npz")
    ivope.Transitions(**continuous_arguments()).save(folder / "continuous.npz")
    ivope.save_shard(folder / "shard.npz", **regression_arguments())
    command(["regress", str(folder / "shard.npz"), "--estimator", "2sls", "--out", str(folder / "regression.json")])
    grid = "--task catch --noise 0 0.3 --estimator 2sls kiv --rows 900"
    command(["benchmark", *grid.split(), "--out", str(folder / "benchmark.json")])

    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (600, 1)), rng.integers(2, size=600)
    after = np.clip(obs + 0.4 * action[:, None] - 0.2, -1, 1)
    data = ivope.Transitions(obs, action, after[:, 0], after, np.zeros(600), initial_obs=obs[:20])
    policies = {"right": lambda obs: np.ones(len(obs)), "coin": lambda obs: np.full((len(obs), 2), 0.5)}
    estimators = ["auto", ivope.DFIV(steps=60)]
    ivope.select(data, policies, gamma=0.8, estimator=estimators).save(folder / "evaluation.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
