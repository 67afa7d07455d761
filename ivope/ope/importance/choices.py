"""What a policy would do in the logged states, and the importance weights that follow."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.ope.study import Study

PAIRS = 60_000  # on a short log, a random policy's actions are listed up to this many in all


@dataclass(frozen=True, eq=False)
class Choices:
    """Pairs of a row and an action, with masses that add to 1 in each row. Unlikely actions are sampled.

    Attributes:
        chance: for discrete actions, the policy's chance of each logged action `[n]`.
        totals: for discrete actions, its mean chance of each action `[A]`.
        scores, logged_scores: how much it favours each pair's action `[pairs, 4]`, and each logged one `[n, 4]`.
    """

    rows: np.ndarray
    action: np.ndarray
    mass: np.ndarray
    chance: np.ndarray
    totals: np.ndarray
    scores: np.ndarray
    logged_scores: np.ndarray

    @classmethod
    def of(cls, study: Study) -> "Choices":
        log, policy, n, rng = study.log, study.policy, len(study.log), np.random.default_rng(study.seed)
        if log.n_actions is None:
            none = np.zeros((n, 0), np.float32)
            return cls(np.arange(n), log.ask(policy, log.obs, rng), np.ones(n), np.zeros(0), np.zeros(0), none, none)
        draws, parts = max(PAIRS // n, min(4, 10**6 // n), 1), []
        for part in chunks(n, log.n_actions // 2):
            chances, logged = study.chances(log.obs[part], rng), log.action[part]
            every = np.arange(len(logged))
            rows, action, mass = _listed(chances, draws, rng)
            scores = _scores(chances, np.r_[rows, every], np.r_[action, logged])
            listed = rows + part.start, action, mass, chances[every, logged], chances.sum(0, keepdims=True) / n
            parts.append((*listed, scores[: len(rows)], scores[len(rows) :]))
        rows, action, mass, chance, totals, scores, logged_scores = map(np.concatenate, zip(*parts, strict=True))
        return cls(rows, action, mass, chance.astype(np.float64), totals.sum(0), scores, logged_scores)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """From a value for each pair, the policy's mean in each row `[n]`."""
        return np.bincount(self.rows, self.mass * values) / np.bincount(self.rows, self.mass)


def _listed(chances: np.ndarray, draws: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Likely actions keep their chance. The rest of each row's is dealt out by evenly spaced draws."""
    likely = chances > (0 if chances.shape[1] <= draws else 1 / (draws + 1))
    rows, action = np.nonzero(likely)
    mass = chances[rows, action].astype(np.float64)
    if np.count_nonzero(chances) == len(rows):
        return rows, action, mass
    running = np.cumsum(np.where(likely, 0, chances), axis=1)
    rest = running[:, -1]
    counts = np.ceil(draws * rest - 1e-4).clip(rest > 0).astype(int)
    drawn = np.repeat(np.arange(len(rest)), counts)
    turn = np.arange(len(drawn)) - (np.cumsum(counts) - counts)[drawn]
    share = rest[drawn] / counts[drawn]
    places = ((turn + 0.9999 * rng.random(len(rest))[drawn]) * share).astype(np.float32)
    picked = (running[drawn] > places[:, None]).argmax(1)
    return np.r_[rows, drawn], np.r_[action, picked], np.r_[mass, share]


def _scores(chances: np.ndarray, rows: np.ndarray, action: np.ndarray) -> np.ndarray:
    """The action's chance, its logarithm, that less the row's mean of logarithms, and whether it is the likeliest."""
    logs, chance = np.log(chances + np.float32(1e-6)), chances[rows, action]
    own = logs[rows, action]
    return np.column_stack([chance, own, own - logs.mean(1)[rows], chance >= chances.max(1)[rows]])
