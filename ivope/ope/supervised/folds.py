"""Cross-fitting: each row is predicted by a model that saw nothing of its episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize

from ivope.numerics.chunks import chunks

Predictor = Callable[..., np.ndarray]


@dataclass(frozen=True, eq=False)
class Folds:
    """`fold` `[n]` numbers each row's fold. Models are fitted on the rows in `sample`, which on a short log is all."""

    fold: np.ndarray
    sample: np.ndarray
    count: int

    @classmethod
    def of(cls, episode: np.ndarray, count: int, most_rows: int, seed: int) -> "Folds":
        rng, n = np.random.default_rng(seed), len(episode)
        ids, group = np.unique(episode, return_inverse=True)
        if len(ids) < 4 * count:  # too few episodes to deal out evenly, so stretches of them are dealt
            group = np.arange(n) * min(n, 8 * count) // n
        fold = rng.permutation(group.max() + 1)[group] % count
        sample = np.arange(n) if n <= most_rows else np.sort(rng.choice(n, most_rows, replace=False))
        return cls(fold, sample, count)

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, the places in `sample` that are fitted on and those that are held out."""
        fold, every = self.fold[self.sample], np.arange(len(self.sample))
        pairs = [(every[fold != k], every[fold == k]) for k in range(self.count)]
        return [(fitted if len(fitted) else every, held if len(held) else every) for fitted, held in pairs]


def held_out(models: Sequence[Predictor], fold: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Each row of `inputs` as predicted by the model of its fold."""
    order = np.argsort(fold, kind="stable")
    groups = np.split(order, np.searchsorted(fold[order], range(1, len(models))))
    parts = [
        model(*(values[rows[part]] for values in inputs))
        for model, rows in zip(models, groups, strict=True)
        for part in chunks(len(rows), 128)
        if len(rows)
    ]
    whole = np.empty((len(fold), *parts[0].shape[1:]), parts[0].dtype)
    whole[order] = np.concatenate(parts)
    return whole


def convex_weights(errors: np.ndarray) -> np.ndarray:
    """The weights, positive and adding to 1, whose mix of `errors` `[n, members]` has the least square."""
    values, vectors = np.linalg.eigh(errors.T.astype(np.float64) @ errors)
    root = (vectors * np.sqrt(values.clip(0) / max(values[-1], 1e-300))).T
    shares = scipy.optimize.nnls(np.vstack([root, np.ones(len(root))]), np.r_[np.zeros(len(root)), 1])[0]
    return shares / shares.sum()
