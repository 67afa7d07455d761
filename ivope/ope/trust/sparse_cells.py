"""The error that a finite problem's thinly logged cells hide: a cell with few rows understates its own noise."""

import numpy as np

from ivope.iv import Table
from ivope.numerics.hashing import fingerprints
from ivope.ope.data.log import Log

# Cells with more rows than this are left to their own residuals.
FEW_ROWS = 40


def sparse_cell_error(table: Table, log: Log, q: np.ndarray, residual: np.ndarray) -> float:
    """A standard error, from giving each cell one more row.

    That row is as noisy as the log's usual one. With the chance that it would lead somewhere new, its backup is instead
    the most distant that the log shows. Both vanish where the log is deterministic.
    """
    counts = np.bincount(table.cells, minlength=table.size)
    seen = counts > 0
    usual = log.weight @ residual**2 / max(len(log) - seen.sum(), 1)
    values, backups = np.zeros(table.size), q + residual
    values[table.cells] = q
    reach = np.maximum(backups.max() - values, values - backups.min())
    surprise = _chance_of_new_outcome(table, log)[np.minimum(counts, FEW_ROWS)]
    variances = (usual + surprise * reach**2)[seen] / counts[seen] ** 2
    return float(np.sqrt(table.visits[seen] ** 2 @ variances))


def _chance_of_new_outcome(table: Table, log: Log) -> np.ndarray:
    """For each k, how often a cell's next row led to a state that its first k rows had not."""
    order = np.argsort(table.cells, kind="stable")
    cells = table.cells[order]
    earlier = np.arange(len(cells)) - np.searchsorted(cells, cells)
    early = earlier < FEW_ROWS
    rows, earlier = order[early], earlier[early]
    outcomes = np.column_stack(
        [table.cells[rows], fingerprints(log.next_obs[rows]).view(np.int64), log.terminated[rows]]
    )
    first = np.unique(outcomes, axis=0, return_index=True)[1]
    new, tried = (np.bincount(k, minlength=FEW_ROWS + 1) for k in (earlier[first], earlier))
    return new / np.maximum(tried, 1)
