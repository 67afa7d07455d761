"""The allowance for a sum that a few large terms dominate."""

import numpy as np

from ivope.ope.uncertainty import Z

HEAVIEST = 0.7  # a tail's index; at 1 it has no mean


def reach(influence: np.ndarray) -> tuple[float, float]:
    """How far below and above a normal interval the truth may lie, for an error that is the sum of `influence`."""
    scale = float(np.abs(influence).max(initial=0.0))
    if not 0 < scale < np.inf:
        return 0.0, 0.0
    terms = influence / scale
    size = float(terms**2 @ terms / (terms @ terms))
    down, up = wilson(scale**2 * float(terms @ terms), scale * size)
    beyond = scale * _unseen_tail(terms * np.sign(size))
    return down + beyond * (size < 0), up + beyond * (size > 0)


def _unseen_tail(terms: np.ndarray) -> float:
    """What a power-law tail adds past the largest term that a sample this long shows, by Hill's estimator."""
    terms = terms[terms > 0]
    if (count := int(len(terms) ** 0.5)) < 5:
        return 0.0
    top = np.partition(terms, -count - 1)[-count - 1 :]
    index = min(float(np.log(top[1:] / top[0]).mean()), HEAVIEST)
    return float(min(top[0] * count**index, 2 * top.max()) * index / (1 - index))


def wilson(variance: float, size: float) -> tuple[float, float]:
    """The same, from the sum's variance v and the `size` m of a typical term: its third moment over its second.

    A log that is short of rare large terms understates both their mean and their variance. The variance at a truth d
    away is v + m d, so the far end solves d^2 = z^2 (v + m d). For counts of rare events this is Wilson's interval.
    """
    shift, margin = Z**2 / 2 * abs(size), Z * variance**0.5
    extra = float(shift + np.hypot(margin, shift) - margin)
    return (0.0, extra) if size > 0 else (extra, 0.0)
