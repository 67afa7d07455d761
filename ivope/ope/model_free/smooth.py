"""Smooth features of `Inputs`: linear, quadratic and kernel terms."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import torch

from ivope.iv import Features, nystrom
from ivope.numerics.chunks import chunks
from ivope.numerics.compiled import side_by_side
from ivope.ope.model_free.inputs import Inputs, View
from ivope.ope.model_free.projection import Projection, times
from ivope.ope.returns import Return
from ivope.ope.uncertainty import effective_rows

ROWS_PER_FEATURE = 25
MOST_FEATURES = 260
MOST_NUMBERS = 3 * 10**7
RIDGE = 0.3  # on one row
CLIP = 6.0


@dataclass(frozen=True, eq=False)
class Basis:
    """As many features as the rows support. The first is the constant.

    Attributes:
        others, crossed: how many other columns enter, and how many columns of the state multiply each deviation.
        pairs, deviation_pairs: the columns whose products are features.
    """

    others: int
    crossed: int
    pairs: tuple[np.ndarray, ...]
    deviation_pairs: tuple[np.ndarray, ...]
    kernel: Features

    @classmethod
    def of(cls, inputs: Inputs, weight: np.ndarray, view: View, centres: int, rng: np.random.Generator) -> "Basis":
        room = min(effective_rows(weight) / ROWS_PER_FEATURE, MOST_FEATURES, MOST_NUMBERS / len(weight))
        # An image's components are noisy readings of the state, and fine features would fit that noise.
        room, continuous = room / 3 if view.columns.image else room, view.unit is not None
        width, deviations = inputs.state.shape[1] + inputs.choice.shape[1], inputs.deviation.shape[1]
        others = inputs.others.shape[1] if inputs.others.shape[1] <= room / 2 else 0
        crossed = int(min(width, room / 4 / max(deviations, 1)))
        pairs = max((_pairs(own, 0.6 * room) for own in (width, inputs.state.shape[1])), key=lambda own: len(own[0]))
        deviation_pairs = _pairs(deviations * continuous, room / 10)
        used = width + others + deviations * (crossed + 1) + len(pairs[0]) + len(deviation_pairs[0])
        count = min(int(max(room - used, room / 4, 2)), centres)
        sample = inputs.take(rng.choice(len(weight), 30 * count, p=weight / weight.sum()))
        return cls(others, crossed, pairs, deviation_pairs, nystrom(torch.from_numpy(_joined(sample)), count))

    def __call__(self, inputs: Inputs) -> np.ndarray:
        """float32 `[n, p]`."""
        first, *rest = chunks(len(inputs.state), 512)
        start = self._block(inputs, first)
        whole = np.empty((len(inputs.state), start.shape[1]), np.float32)
        whole[first] = start
        for part in rest:
            whole[part] = self._block(inputs, part)
        return whole

    def _block(self, inputs: Inputs, part: slice) -> np.ndarray:
        inputs = Inputs(*(array[part] for array in inputs))
        x, deviation = _joined(inputs), inputs.deviation.clip(-CLIP, CLIP)
        blocks = [self.kernel(torch.from_numpy(x)).numpy(), x, inputs.others[:, : self.others], deviation]
        blocks += [
            x[:, self.pairs[0]] * x[:, self.pairs[1]] / 2,
            *(x[:, : self.crossed] * u[:, None] for u in deviation.T),
        ]
        blocks.append(deviation[:, self.deviation_pairs[0]] * deviation[:, self.deviation_pairs[1]] / 2)
        return np.concatenate(blocks, 1)


def smooth_projection(
    own: np.ndarray, following: np.ndarray, carry: np.ndarray, weight: np.ndarray, returns: Return
) -> Projection:
    """Weighted ridge regression. The ridge grows until repeating the regression cannot diverge."""
    weight = weight * effective_rows(weight) / weight.sum()
    gram, cross = weighted_products(own, weight, own), weighted_products(own, weight * carry, following)
    penalty, ridge = np.diag(np.arange(len(gram)) > 0), RIDGE
    for _ in range(12):
        inverse = scipy.linalg.inv(gram + ridge * penalty, assume_a="sym")
        step = inverse @ cross
        if np.abs(np.linalg.eigvals(step)).max() < max(returns.gamma, 1 - 0.5 / returns.steps) + 1e-4:
            break
        ridge *= 6

    def regress(y: np.ndarray) -> np.ndarray:
        return times(inverse, times(own.T, (y.T * weight).T))

    def spread(u: np.ndarray) -> np.ndarray:
        return (times(own, times(inverse, u)).T * weight).T

    # Exactly, since the value magnifies rounding in the constant by the number of steps.
    step[:, 0] = regress(carry - carry.max())
    step[0, 0] += carry.max()
    return Projection(returns, own, following, carry, regress, spread, step)


def weighted_products(left: np.ndarray, weight: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left' diag(weight) right, summed in float64 over chunks. No weight is negative."""

    def product(part: slice) -> np.ndarray:
        root = np.sqrt(weight[part, None]).astype(np.float32)
        scaled = left[part] * root
        return scaled.T @ (scaled if right is left else right[part] * root)  # NumPy halves the work of a square

    return np.asarray(np.sum(side_by_side(product, chunks(len(left), 256)), 0, dtype=np.float64))


def _joined(inputs: Inputs) -> np.ndarray:
    return np.concatenate([inputs.state, inputs.choice], 1, dtype=np.float32).clip(-CLIP, CLIP)


def _pairs(width: int, room: float) -> tuple[np.ndarray, ...]:
    """Every product of two columns if they fit in `room`, and else as many squares as do."""
    return np.triu_indices(width) if width * (width + 1) / 2 <= room else (np.arange(min(width, int(room))),) * 2
