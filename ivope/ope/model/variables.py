"""The discrete variables of a state: categories, one-hot groups, flags and counts."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.model.state_space import StateSpace

MOST_VALUES = 512
MOST_UNDECLARED = 32  # values of a column that is taken for a category
MOST_OPTIONS = 32  # of a count; one with more is modelled as a number, and rounded
MOST_CATEGORIES = 128


@dataclass(frozen=True, eq=False)
class Variable:
    """Columns that hold `values[code]`. At a step the code moves by one of `moves`, or jumps to one of `jumps`.

    A `category` enters a model one-hot. A count does not: it is told by the rare values in its tail.
    """

    columns: np.ndarray
    values: np.ndarray
    category: bool
    moves: np.ndarray
    jumps: np.ndarray

    def codes(self, obs: np.ndarray) -> np.ndarray:
        return _codes(obs[:, self.columns], self.values)


def discrete_variables(log: Log, space: StateSpace, obs: np.ndarray, next_obs: np.ndarray) -> list[Variable]:
    """Found from the log's states, and from the steps `obs` to `next_obs`."""
    (low, high), levels = space.logged, log.layout.levels
    candidates = np.flatnonzero(log.layout.features & ~log.pixels & (high > low)).tolist()
    rows = spread_rows(len(log), 2000)
    tables = {}
    for column in candidates:
        if len(np.unique(log.obs[rows, column])) <= min(MOST_VALUES, len(rows) // 4):
            values = np.union1d(log.obs[:, column], next_obs[:, column])
            if len(values) <= (MOST_VALUES if space.whole[column] else MOST_CATEGORIES):
                tables[column] = np.union1d(values, log.start_obs[:, column])

    variables = []
    for columns in _exclusive(log.obs, [column for column, values in tables.items() if len(values) == 2], high):
        if len(columns) > 1:
            hot = np.eye(len(columns) + 1, len(columns), dtype=bool)
            values = np.where(hot, high[columns], low[columns])
            variables.append(_category(columns, values, _codes(next_obs[:, columns], values)))
            tables = {column: values for column, values in tables.items() if column not in columns}
    for column, values in tables.items():
        columns = np.array([column])
        if levels[column] or len(values) == 2:
            variables.append(_category(columns, values[:, None], _codes(next_obs[:, columns], values[:, None])))
        else:
            counts = np.unique(log.obs[:, column], return_counts=True)[1]
            even = len(counts) <= MOST_UNDECLARED and counts.min() >= 0.1 * counts.mean()
            least, most = (limit[column] for limit in space.allowed)
            if space.whole[column] and not even and most - least <= min(MOST_VALUES, 6 * len(values)):
                values = np.arange(least, most + 1)
            if np.isnan(space.tick[column]):
                variables += _count(columns, values[:, None], obs[:, columns], next_obs[:, columns], even)
            elif even and not space.tick[column]:
                variables.append(_category(columns, values[:, None], np.zeros(1, int)))
    return [own for own in variables if len(own.jumps) <= MOST_CATEGORIES or not space.tick[own.columns].any()]


def _codes(block: np.ndarray, values: np.ndarray) -> np.ndarray:
    if block.shape[1] == 1:
        return np.searchsorted((values[1:, 0] + values[:-1, 0]) / 2, block[:, 0])
    hot = block > (values.min(0) + values.max(0)) / 2
    return np.where(hot.any(1), hot.argmax(1), block.shape[1])


def _exclusive(obs: np.ndarray, flags: list[int], high: np.ndarray) -> list[np.ndarray]:
    """Runs of neighbouring two-valued columns, of which no row has two high."""
    groups: list[list[int]] = []
    taken = np.ones(len(obs), bool)
    for column in flags:
        hot = obs[:, column] == high[column]
        if groups and groups[-1][-1] == column - 1 and not (taken & hot).any():
            groups[-1].append(column)
            taken |= hot
        else:
            groups.append([column])
            taken = hot
    return [np.array(group) for group in groups]


def _category(columns: np.ndarray, values: np.ndarray, after: np.ndarray) -> Variable:
    return Variable(columns, values, True, np.zeros(1, int), np.unique(after))


def _count(
    columns: np.ndarray, values: np.ndarray, obs: np.ndarray, next_obs: np.ndarray, even: bool
) -> list[Variable]:
    """Described by its moves or by its next values, whichever vary less. Nothing, if there are too many of those."""
    before, after = _codes(obs, values), _codes(next_obs, values)
    ends = np.unique([after.min(), after.max()])  # a reset or a refill can come from anywhere
    free = ~np.isin(after, ends) & (after != before)
    moves, jumps = np.union1d((after - before)[free], [0]), ends
    if _entropy((after - before)[free]) > _entropy(after[free]) + 0.2:
        moves, jumps = np.zeros(1, int), np.unique(after)
    return [Variable(columns, values, even, moves, jumps)] if even or len(moves) + len(jumps) <= MOST_OPTIONS else []


def _entropy(codes: np.ndarray) -> float:
    shares = np.unique(codes, return_counts=True)[1] / max(len(codes), 1)
    return float(-shares @ np.log(shares))
