"""The allowance for a sum that a few large terms dominate."""

import numpy as np

from ivope.ope.uncertainty import Z


def reach(influence: np.ndarray) -> tuple[float, float]:
    """How far below and above a normal interval the truth may lie, for an error that is the sum of `influence`."""
    scale = float(np.abs(influence).max(initial=0.0))
    if not 0 < scale < np.inf:
        return 0.0, 0.0
    terms = influence / scale
    return wilson(scale**2 * float(terms @ terms), scale * float(terms**2 @ terms / (terms @ terms)))


def wilson(variance: float, size: float) -> tuple[float, float]:
    """The same, from the sum's variance v and the `size` m of a typical term, which is its third moment over its second.

    A log that is short of rare large terms understates both their mean and their variance. The variance at a truth d
    away is v + m d, so the far end solves d^2 = z^2 (v + m d). For counts of rare events this is Wilson's interval.
    """
    shift, margin = Z**2 / 2 * abs(size), Z * variance**0.5
    extra = float(shift + np.hypot(margin, shift) - margin)
    return (0.0, extra) if size > 0 else (extra, 0.0)
