"""A spreadsheet's rows of totals, told by their numbers and not by a label."""

import numpy as np

SCANNED_ROWS = 200_000
# A total may be rounded, or be the sum of cells that were rounded later.
TOLERANCE = 1e-3
LEAST_TERMS = 3
SHORT = 10
# Rows such as a mean and a count may follow a total.
FOOTER_ROWS = 3


def total_rows(columns: list[np.ndarray]) -> list[int]:
    """The rows that hold sums of others, and a row of means beside one. NaN counts as 0, as in a spreadsheet."""
    if not columns or len(columns[0]) <= 2 * LEAST_TERMS:
        return []
    if len(columns[0]) > SCANNED_ROWS:
        return _grand_total(columns)
    cells = np.nan_to_num(np.array(columns, float), posinf=0, neginf=0)
    last = cells.shape[1] - 1
    found = _block_totals(cells) or [last - row for row in _block_totals(cells[:, ::-1])]
    if not found:
        return _grand_total(list(cells))
    # A grand total or a mean stands beyond the blocks.
    edges = np.unique([*range(FOOTER_ROWS), *range(last + 1 - FOOTER_ROWS, last + 1)])
    outside = edges[(edges > max(found)) if found[-1] > last / 2 else (edges < min(found))]
    body = np.delete(cells, [*found, *outside], 1)
    sums = body.sum(1, keepdims=True)
    summary = _close(cells[:, outside], sums) | _close(cells[:, outside], sums / body.shape[1])
    return sorted([*found, *outside[summary.sum(0) >= min(2, len(cells))].tolist()])


def _close(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(values - wanted) < TOLERANCE * np.abs(values))


def _evidence(total: float, terms: np.ndarray, at_end: bool) -> int:
    """For a cell that equals the sum of `terms`, where 2 is proof. Among small whole numbers that is often chance."""
    if abs(total) > 1.5 * np.nanmax(np.abs(terms)):
        return 1 + (at_end and len(terms) >= SHORT)
    return int(len(np.unique(terms)) >= min(max(len(terms) / 2, SHORT), 100))


def _block_totals(cells: np.ndarray) -> list[int]:
    """Rows that each sum the rows since the one before, if together they reach the end. `cells` is `[columns, n]`."""
    found, start, count, window = list[int](), 0, cells.shape[1], 64
    while count - start > FOOTER_ROWS:
        block = cells[:, start : start + window]
        matches = _close(block, block.cumsum(1) - block)
        own, rows = np.nonzero(matches)
        votes = np.zeros(block.shape[1])
        for column, row in zip(own[:1000], rows[:1000], strict=True):
            if np.count_nonzero(block[column, :row]) >= (2 if found else LEAST_TERMS):
                at_foot = start + row >= count - FOOTER_ROWS
                votes[row] += _evidence(block[column, row], block[column, :row], at_foot)
        # Among many columns, two may match a few rows' sums by chance.
        votes[:SHORT] *= votes[:SHORT] > len(cells) / 2
        if votes.max() >= 2:
            found.append(start + int(votes.argmax()))
            start, window = found[-1] + 1, 64
        elif start + window < count:
            window *= 8
        else:
            return []
    return found


def _grand_total(columns: list[np.ndarray]) -> list[int]:
    """A row anywhere, as after a sort, which alone holds half the sum in two columns; or at an end, in one."""
    votes: dict[int, int] = {}
    for column in columns:
        half = np.nansum(column, dtype=float) / 2
        rows = np.flatnonzero(np.abs(column - half) < TOLERANCE * abs(half))
        if len(rows) == 1 and np.count_nonzero(column) > SHORT:
            row = int(rows[0])
            votes[row] = votes.get(row, 0) + _evidence(column[row], np.delete(column, row), row in (0, len(column) - 1))
    return [row for row, count in votes.items() if count >= 2]
