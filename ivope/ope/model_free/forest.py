"""A forest's leaves as sparse features and instruments. Its answers are averages of logged rows, so they stay bounded.

Trees are honest (Wager and Athey 2018): a leaf's mean leaves out the rows that its tree was grown on.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ivope.numerics.compiled import side_by_side
from ivope.ope.model_free.projection import Projection, times
from ivope.ope.returns import Return

GROWING_ROWS = 6000
MOST_ENTRIES = 10**6  # rows times trees
SPLIT_CANDIDATES = 4


@dataclass(frozen=True, eq=False)
class Forest:
    """`leaf_of` numbers each tree's leaves across the forest, and `filled` marks those that hold a row."""

    trees: list[Any]
    leaf_of: list[np.ndarray]
    filled: np.ndarray

    def leaves(self, x: np.ndarray) -> np.ndarray:
        found = side_by_side(lambda k: self.leaf_of[k][self.trees[k].apply(x)], range(len(self.trees)))
        return np.column_stack(found)

    def __call__(self, x: np.ndarray) -> scipy.sparse.csr_array:
        """`[n, leaves]`: the mean over the trees."""
        return self.averaging(self.leaves(x))

    def averaging(self, leaves: np.ndarray) -> scipy.sparse.csr_array:
        filled = self.filled[leaves]
        return _rows(filled / np.maximum(filled.sum(1, keepdims=True), 1), leaves, len(self.filled))


def grow(
    x: np.ndarray,
    next_x: np.ndarray,
    targets: np.ndarray,
    carry: np.ndarray,
    weight: np.ndarray,
    focus: np.ndarray,
    count: int,
    returns: Return,
    rng: np.random.Generator,
) -> tuple[Forest, Projection, np.ndarray]:
    """Up to `count` trees for `targets` `[n, k]`, their projection, and each row's leverage.

    Rows count by `focus`, and `weight` is the part of that which is due to their action. Half the trees take the best
    split, which finds a wall exactly. The others split at random, which keeps their leaves compact.
    """
    from sklearn.tree import DecisionTreeRegressor

    count, size = min(count, max(count // 3, MOST_ENTRIES // len(x))), min(GROWING_ROWS, len(x) / 2)
    like = np.minimum(2 * weight * weight.sum() / (weight @ weight), 1)  # rows of other actions would blur the splits
    grown_on = rng.random((count, len(x))) < np.minimum(size * focus / focus.sum(), 0.5 * like)
    seeds = rng.integers(2**31, size=count)

    def tree(index: int) -> Any:
        rows = grown_on[index] if grown_on[index].any() else np.arange(len(x)) == 0
        model = DecisionTreeRegressor(
            splitter="random" if index % 2 else "best",
            min_samples_leaf=max(2, round(rows.sum() ** 0.5 / 16)),
            max_features=min(x.shape[1], max(SPLIT_CANDIDATES, x.shape[1] // 3)),
            random_state=int(seeds[index]),
        )
        return model.fit(x[rows], targets[rows], (weight / like)[rows], check_input=False).tree_

    trees = side_by_side(tree, range(count))
    numbers = np.cumsum(np.concatenate([own.children_left < 0 for own in trees]), dtype=np.int32) - 1
    leaf_of, total = np.split(numbers, np.cumsum([own.node_count for own in trees])[:-1]), int(numbers[-1]) + 1
    leaves = Forest(trees, leaf_of, np.zeros(0)).leaves(x)
    counted = focus[:, None] * ~grown_on.T
    mass = np.bincount(leaves.ravel(), counted.ravel(), total)
    forest, shares = Forest(trees, leaf_of, mass > 0), counted / np.maximum(mass, 1e-300)[leaves]
    own, members = forest.averaging(leaves), _rows(shares, leaves, total)
    following, coarse = forest(next_x), None
    if returns.horizon is None:  # the first tree alone steps much as the forest does
        first = following.indices[::count, None]
        coarse = (_rows(carry[:, None], first, int(leaf_of[0][-1]) + 1).T @ members).T.tocsr()
    regress, spread = partial(times, members.T), partial(times, members)
    projection = Projection(returns, own, following, carry, regress, spread, coarse=coarse)
    return forest, projection, (shares * own.data.reshape(shares.shape)).sum(1)


def _rows(values: np.ndarray, columns: np.ndarray, width: int) -> scipy.sparse.csr_array:
    starts = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), width))
