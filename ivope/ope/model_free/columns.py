"""Observations of mixed kinds as comparable numbers, and the choice of the columns that bear on a value."""

from dataclasses import dataclass

import numpy as np
import scipy.special

from ivope.numerics.sampling import spread_rows
from ivope.numerics.whitening import Whitener
from ivope.ope.data.log import Log

SAMPLE_ROWS = 40_000
MOST_LEVELS = 32  # of one column; the rarer ones share the indicator of none
MOST_RELEVANT = 48
HEAVY_KURTOSIS = 12.0
FAINT = 0.15
BLOCKS = 200
CHANCE = 0.02  # that a round of screening takes any column that is irrelevant
_NORMAL = np.linspace(-3.5, 3.5, 57)


@dataclass(frozen=True, eq=False)
class Columns:
    """Standardised numbers, indicators of categories and an image's principal components.

    Attributes:
        quantiles: for each heavy-tailed number, the values that stand at even steps of a normal score.
        levels: for each category's column, the codes that get an indicator.
    """

    numbers: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    quantiles: dict[int, tuple[np.ndarray, np.ndarray]]
    levels: dict[int, np.ndarray]
    image: tuple[np.ndarray, Whitener] | None

    @classmethod
    def of(cls, log: Log) -> "Columns":
        layout, sample = log.layout, log.obs[spread_rows(len(log), min(SAMPLE_ROWS, 2**24 // log.obs.shape[1]))]
        varies = layout.features & (log.obs.max(0) > log.obs.min(0))
        pixels = np.flatnonzero(varies & log.pixels)
        image = (pixels, _bright(sample[:, pixels])) if len(pixels) > MOST_RELEVANT else None
        numbers = np.flatnonzero(varies & (layout.levels == 0) & ~(log.pixels & bool(image)))
        values = sample[:, numbers].astype(np.float64)
        low, high = log.obs.min(0)[numbers], log.obs.max(0)[numbers]
        # A rare indicator, once standardised, would swamp every distance.
        binary = ((values == low) | (values == high)).all(0)
        centre, scale = values.mean(0), np.where(binary, (high - low) / 2, values.std(0) + 1e-6 * (high - low))
        quantiles = {}
        for index in np.flatnonzero((((values - centre) / scale) ** 4).mean(0) > HEAVY_KURTOSIS):
            knots, places = np.unique(np.quantile(values[:, index], scipy.special.ndtr(_NORMAL)), return_inverse=True)
            quantiles[int(index)] = knots, np.bincount(places, _NORMAL) / np.bincount(places)
        levels = {}
        for column in np.flatnonzero(varies & (layout.levels > 0)):
            codes, counts = np.unique(sample[:, column], return_counts=True)
            levels[int(column)] = codes[np.argsort(-counts, kind="stable")[:MOST_LEVELS]]
        return cls(numbers, centre, scale, quantiles, levels, image)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """float32 `[n, d]`, with at least one column."""
        numbers = obs[:, self.numbers] - self.centre.astype(obs.dtype)
        numbers = (numbers / self.scale.astype(obs.dtype)).astype(np.float32, copy=False)
        for index, (knots, scores) in self.quantiles.items():
            numbers[:, index] = np.interp(obs[:, self.numbers[index]], knots, scores)
        parts = [numbers, *(2 * (obs[:, [column]] == codes) for column, codes in self.levels.items())]
        if self.image:
            parts.append(self.image[1](obs[:, self.image[0]]))
        joined = np.concatenate(parts, 1, dtype=np.float32) if len(parts) > 1 else numbers
        return joined if joined.shape[1] else np.zeros((len(obs), 1), np.float32)

    def tails(self, obs: np.ndarray) -> np.ndarray:
        """The heavy-tailed numbers, merely standardised: a reward may be linear in them."""
        which = list(self.quantiles)
        return ((obs[:, self.numbers[which]] - self.centre[which]) / self.scale[which]).astype(np.float32)


def relevant(x: np.ndarray, next_x: np.ndarray, action: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The columns of `x` that predict `targets`, or the next value of a column that does, the clearest first.

    Each round takes what the columns so far leave of the targets, its size, and its products with the few numbers in
    `action`, and tests them against three powers of every other column. Rows in time order are summed in blocks, so
    that a slow column gets no credit for chance.
    """
    size = max(1, len(x) // BLOCKS)
    rows = slice(len(x) // size * size)
    x, next_x, action, targets = (part[rows] for part in (x, next_x, action, targets))
    if x.shape[1] <= 2:
        return np.arange(x.shape[1])
    clipped = _standard(x.clip(-2.5, 2.5))
    powers = np.concatenate([clipped, _standard(clipped**2), _standard(np.sin(2 * clipped))], 1)
    powers, action = powers.reshape(-1, size, powers.shape[1]), _standard(action)
    chosen = new = np.zeros(0, int)
    for _ in range(6):
        known = np.column_stack([np.ones(len(x), np.float32), x[:, chosen], action])
        left = np.column_stack([targets, next_x[:, chosen[: 12 - min(len(new), 12)]], next_x[:, new[:12]]]).astype(
            np.float32
        )
        gram = (known.T @ known).astype(np.float64) + 1e-3 * np.eye(known.shape[1])
        left = _standard(left - known @ np.linalg.solve(gram, known.T @ left).astype(np.float32)).clip(-4, 4)
        tested = _standard(np.column_stack([left, np.abs(left), *(left * part[:, None] for part in action.T)]))
        sums = powers.transpose(0, 2, 1) @ tested.reshape(len(powers), size, -1)
        scores = np.abs(sums.sum(0)) / np.sqrt(np.square(sums).sum(0) + 1e-9)
        score = scores.reshape(3, x.shape[1], -1).max((0, 2))
        score[chosen] = 0
        order = np.argsort(-score, kind="stable")[: MOST_RELEVANT - len(chosen)]
        new = order[score[order] > -scipy.special.ndtri(CHANCE / scores.size)]
        chosen = np.r_[chosen, new]
        if not len(new) or len(chosen) == x.shape[1]:
            break
    # A few more columns cost little, and a short log can prove few.
    return np.r_[chosen, order[~np.isin(order, chosen)][: max(0, 4 - len(chosen))]]


def _bright(pixels: np.ndarray) -> Whitener:
    """Onto an image's leading components. The faint ones are the noise of these very rows, and would bias a solve."""
    whitener = Whitener.of(pixels, np.ones(pixels.shape[1], bool))
    sizes = whitener(pixels).std(0)
    return Whitener(whitener.mean, whitener.matrix[:, sizes > FAINT * sizes.max()])


def _standard(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(0)
    return (centred / (centred.std(0) + 1e-12)).astype(np.float32, copy=False)
