"""Fixed effects of any number of levels, taken out of every column before a linear fit.

The factor with the most levels is removed exactly. Conjugate gradients solve for the others, given that.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.numerics.compiled import kernel
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Inputs, label_codes, label_columns

MOST_NUMBERS = 10**9
MOST_STEPS = 10_000
# Of a column's spread: how closely the effects are solved for, and how little is left of a column that they absorb.
TOLERANCE = 1e-10
ABSORBED = 1e-7


def absorbed(inputs: Inputs, labels: Any) -> tuple[Inputs, list[str]]:
    """The rows, with each column's mean in place of its fixed effects; and notes."""
    codes = np.stack([label_codes("absorb", column)[0] for column in label_columns("absorb", labels)])
    kept = _informative(codes, inputs.weight > 0)
    if not kept.any():
        raise InputError("every row is alone in its level of absorb, so nothing is left to compare; absorb less")
    alone = np.count_nonzero(inputs.weight) - np.count_nonzero(kept)
    if not kept.all():
        inputs, codes = inputs.where(np.flatnonzero(kept)), codes.compress(kept, 1)
    levels = [int(np.count_nonzero(np.bincount(own))) for own in codes]
    blocks = {name: getattr(inputs, name) for name in ("x", "z", "covariates") if getattr(inputs, name) is not None}
    widths = [block.shape[1] for block in blocks.values()]
    if (size := len(inputs.y) * sum(widths)) > MOST_NUMBERS:
        raise InputError(
            f"absorb would fill in {size:,} numbers, and takes {MOST_NUMBERS:,}; absorb the categorical covariates too"
        )
    columns = np.column_stack([*map(dense, blocks.values()), inputs.y])
    _demean(columns, codes[np.argsort(levels)[::-1]], inputs.weight)
    demeaned = dict(zip(blocks, np.split(columns, np.cumsum(widths), axis=1), strict=False))
    for name in ("x", "z"):
        if (demeaned[name] == demeaned[name][0]).all():
            raise InputError(f"{name} never varies within the levels of absorb, so no effect can be seen; absorb less")
    ways = [] if inputs.cluster is None else list(inputs.cluster.T[:2])
    nested = [any(_is_nested(own, way) for way in ways) for own in codes]
    free = np.subtract(levels, 1)
    layout = replace(inputs.layout, absorbed=int(free.sum()), nested=int(free @ nested))
    note = f"Absorbed fixed effects of {' and '.join(f'{count:,}' for count in levels)} levels."
    note += f" Rows that are alone in a level tell nothing, and are not counted: {alone:,}." * bool(alone)
    return replace(inputs, layout=layout, y=columns[:, -1], **demeaned), [note]


def _informative(codes: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Without the rows that are alone in a level, or become so once those are gone."""
    while True:
        before = np.count_nonzero(kept)
        for own in codes:
            if (lone := np.bincount(own, kept) == 1).any():
                kept = kept & ~lone[own]
        if np.count_nonzero(kept) == before:
            return kept


def _is_nested(levels: np.ndarray, clusters: np.ndarray) -> bool:
    cluster_of = np.zeros(levels.max() + 1, clusters.dtype)
    cluster_of[levels] = clusters
    return bool((cluster_of[levels] == clusters).all())


def _demean(columns: np.ndarray, codes: np.ndarray, weight: np.ndarray) -> None:
    """In place, on `[n, k]`. `codes` is `[factors, n]`, with the largest factor first."""
    # In the order of the first factor, each of its levels is one run of rows, and a step reads memory straight through.
    ends = np.cumsum(np.bincount(codes[0]))
    order = _grouped_order(codes[0], ends)
    sizes = codes[1:].max(1) + 1
    others = np.ascontiguousarray((codes[1:] + (np.cumsum(sizes) - sizes)[:, None]).take(order, 1).T, np.uint32)
    mean, weight = weight @ columns / weight.sum(), weight[order]
    mass = np.bincount(others.ravel(), np.repeat(weight, len(sizes)), sizes.sum())
    inverse_mass = np.divide(1, mass, out=np.zeros(len(mass)), where=mass > 0)
    for k, middle in enumerate(mean):
        column = columns[order, k] - middle
        spread = (weight * column) @ column
        residual = _sweep(ends, others, weight, np.zeros(len(mass)), column, True)
        effects, direction, before = np.zeros(len(mass)), np.zeros(len(mass)), 1.0
        for _ in range(MOST_STEPS):
            if (size := (residual * inverse_mass) @ residual) <= TOLERANCE**2 * spread:
                break
            direction, before = residual * inverse_mass + size / before * direction, size
            image = _sweep(ends, others, weight, direction, column, False)
            length = size / (direction @ image)
            effects, residual = effects + length * direction, residual - length * image
        else:
            raise InputError(f"the fixed effects did not settle in {MOST_STEPS:,} steps; absorb fewer columns")
        _sweep(ends, others, weight, -effects, column, True)
        columns[order, k] = middle + column * ((weight * column) @ column > ABSORBED**2 * spread)


@kernel
def _grouped_order(codes, ends):  # type: ignore[no-untyped-def]
    """A counting sort."""
    order, places = np.empty(len(codes), np.int64), ends.copy()
    for row in range(len(codes) - 1, -1, -1):
        places[codes[row]] -= 1
        order[places[codes[row]]] = row
    return order


@kernel
def _sweep(ends, others, weight, effects, column, with_column):  # type: ignore[no-untyped-def]
    """D'W M (D effects + column), for the other factors' indicators D, where M removes each run's mean.

    `with_column` also stores M (..) in `column`. Without it, the column counts as 0.
    """
    sums, values, start = np.zeros(len(effects)), np.empty(len(column)), 0
    for end in ends:
        total = mass = 0.0
        for row in range(np.uint64(start), np.uint64(end)):
            value = column[row] if with_column else 0.0
            for factor in range(others.shape[1]):
                value += effects[others[row, factor]]
            values[row - np.uint64(start)] = value
            total += weight[row] * value
            mass += weight[row]
        mean = total / mass if end > start else 0.0
        for row in range(np.uint64(start), np.uint64(end)):
            value = values[row - np.uint64(start)] - mean
            if with_column:
                column[row] = value
            for factor in range(others.shape[1]):
                sums[others[row, factor]] += weight[row] * value
        start = end
    return sums
