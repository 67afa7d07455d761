"""Two estimates of one value, and their best mix. docs/estimators/auto.md derives it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Route:
    """An estimate, each row's influence on it `[n]`, and the likely size of its bias."""

    value: float
    influence: np.ndarray
    bias: float

    @property
    def deviation(self) -> float:
        return float(np.linalg.norm(self.influence))


def mixed(first: Route, second: Route) -> tuple[Route, float]:
    """The mix of least mean squared error, and the share of `second` in it.

    The biases are taken to be independent, and their stated sizes to be right up to a common factor. That factor is 1
    before the routes are compared, and the gap between them counts as much again.
    """
    difference = first.influence - second.influence
    noise, gap, stated = float(difference @ difference), second.value - first.value, first.bias**2 + second.bias**2
    total = (stated + max(gap**2 - noise, stated * gap**2 / max(stated + noise, 1e-300))) / 2
    blame = first.bias**2 / stated if stated else 0.5
    share = float(np.clip((blame * total + first.influence @ difference) / max(total + noise, 1e-300), 0, 1))
    bias = float(np.sqrt(total * (blame * (1 - share) ** 2 + (1 - blame) * share**2)))
    return Route(first.value + share * gap, first.influence - share * difference, bias), share


def beyond_noise(value: float, influence: np.ndarray) -> float:
    """The square of a measured quantity, less what its noise adds."""
    return max(value**2 - float(influence @ influence), 0.0)
