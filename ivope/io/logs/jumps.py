"""Signs that a log's observations go back to the start between one row and the next."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ivope.io.logs.steps import Steps
from ivope.ope.data.observations import Layout, Observations, same, take
from ivope.ope.data.resets import odd_moves

WINDOW = 100_000  # rows that show what an ordinary step is
_MOST_NUMBERS = 2 * 10**6  # that one comparison looks at
_SAMPLE = 2000
_NEIGHBOUR_NUMBERS = 50_000

Sign = Callable[[np.ndarray], np.ndarray]  # from rows, whether each seems to be followed by a reset


class Ruler:
    """Distances between a log's observations, in standard deviations. Two categories are 0 or 1 apart."""

    def __init__(self, steps: Steps) -> None:
        self.obs, self.layout = steps.obs, replace(Layout.of(steps.obs), schema=steps.schema)
        self.most = min(WINDOW, max(100, _MOST_NUMBERS // self.layout.size))
        values = self.flat(self.obs, self.sample(np.arange(0, len(steps.reward), len(steps.reward) // WINDOW + 1)))
        self.unit = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)

    def sample(self, rows: np.ndarray) -> np.ndarray:
        most = min(self.most, _SAMPLE)
        return rows if len(rows) <= most else rows[np.random.default_rng(0).integers(len(rows), size=most)]

    def flat(self, obs: Observations, rows: np.ndarray) -> np.ndarray:
        return self.layout.flatten(take(obs, rows)).astype(float)

    def between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        gaps = np.where(self.layout.levels > 0, left != right, (left - right) / self.unit)
        return np.linalg.norm(gaps, axis=1)

    def moves(self, rows: np.ndarray) -> np.ndarray:
        """From each of `rows` to the row after it."""
        return self.between(self.flat(self.obs, rows), self.flat(self.obs, rows + 1))


def signs(steps: Steps, ruler: Ruler, ordinary: np.ndarray, usual: float = 0.95) -> Iterator[Sign]:
    """Ways to see a reset, the cheapest first. At least the share `usual` of the `ordinary` rows are plain steps."""
    far = 2 * np.quantile(ruler.moves(ruler.sample(ordinary)), usual) + 1e-9

    def goes_far(rows: np.ndarray) -> np.ndarray:
        broken = False if steps.next_obs is None else ~same(take(steps.next_obs, rows), take(steps.obs, rows + 1))
        return (ruler.moves(rows) > far) | broken

    def moves_oddly(rows: np.ndarray) -> np.ndarray:
        reference = ordinary[: max(200, _NEIGHBOUR_NUMBERS // ruler.layout.size)]
        used, places = np.unique(np.r_[reference, rows], return_inverse=True)
        before, after = take(steps.obs, used), take(steps.obs, used + 1)
        return odd_moves(before, after, numeric_action(steps)[used], *np.split(places, [len(reference)]))

    yield goes_far
    yield moves_oddly


def restarts(ruler: Ruler, rows: np.ndarray) -> np.ndarray:
    """Whether the row after each has the log's first observation, as after every reset to a fixed start."""
    return (ruler.flat(ruler.obs, rows + 1) == ruler.flat(ruler.obs, np.zeros(1, int))).all(1)


def numeric_action(steps: Steps) -> np.ndarray:
    return np.zeros(len(steps.reward), int) if steps.action.dtype == object else steps.action
