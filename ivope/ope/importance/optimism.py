"""Credit for noise: a policy that was fitted on the log has chosen its lucky actions, and importance weights agree.

The shared reward model is a posterior mean, averaged over states whose rows it did not see, so selection hardly biases
it. What the weights add to it is in doubt. Two tests can show that it is noise; otherwise the log cannot tell.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.importance.basis import Basis, Cells
from ivope.ope.importance.behaviour import Behaviour
from ivope.ope.importance.correction import Correction
from ivope.ope.importance.modelled import Modelled, choices_of, ratios_of
from ivope.ope.importance.rewards import states
from ivope.ope.study import Study

# In standard errors of the correction.
SUSPECT = 1.0
SIMPLE_FIT = 7.0  # the most that a simple policy gains from noise: a tree of depth 3 for each action gains 4 to 7
MEMORISED = 4.5
LOST_SHARE = 0.3
GREEDY = 0.85
TESTED_ROWS = 100_000


@dataclass(frozen=True)
class Optimism:
    """`most` is how much of the value may be noise. `cause` is given where that has been shown."""

    most: float
    cause: str | None = None
    memorised: bool = False


def optimism(study: Study, plain: Modelled, ratio: np.ndarray, found: Correction, sign: float) -> Optimism:
    """For the correction `found` to the shared model, where `sign` is the direction that a fit would favour."""
    gain, simple = sign * found.whole, SIMPLE_FIT * found.error
    if gain <= SUSPECT * found.error:
        return Optimism(simple)
    if gain > 3 * found.error and _memorises(study, sign * plain.residual, np.minimum(ratio, found.capped.max())):
        return Optimism(np.inf, "its gain vanishes when a smooth copy of it acts in its place", memorised=True)
    if study.log.n_actions is None:
        return Optimism(simple)
    fit = study.shared.once(Unshrunk, lambda: Unshrunk.fit(study.shared.log, plain.residual, study.seed))
    choices = choices_of(study)
    listed = np.isin(choices.rows, fit.rows)
    table, place = sign * fit.table, np.searchsorted(fit.rows, choices.rows[listed])
    reached = choices.mass[listed] @ table[place, choices.action[listed]] / len(table) - table.mean()
    if reached > GREEDY * (table.max(1).mean() - table.mean()):
        return Optimism(2 * fit.luck, "it takes the actions that did best in these very rows")
    return Optimism(max(simple, fit.luck))


def _memorises(study: Study, residual: np.ndarray, ratio: np.ndarray) -> bool:
    """Whether the gain lies in what a cross-fitted copy of the policy cannot reproduce."""
    log, choices, rng = study.log, choices_of(study), np.random.default_rng(study.seed)
    order = np.lexsort((rng.exponential(size=len(choices.rows)) / choices.mass, choices.rows))
    drawn = choices.action[order[np.unique(choices.rows[order], return_index=True)[1]]]
    rows = spread_rows(len(log), TESTED_ROWS) if log.n_actions else np.arange(len(log))
    copy = Behaviour.fit(replace(log, action=drawn), study.seed).held_out(rows)
    if log.n_actions:
        copied = copy[np.arange(len(rows)), log.action[rows]] / study.shared.behaviour.logged[rows]
    else:
        copied = ratios_of(study, copy)
    own = (ratio * residual)[rows]
    lost = own - copied.clip(max=ratio.max()) * residual[rows]
    return bool(lost.sum() > max(MEMORISED * np.linalg.norm(lost), LOST_SHARE * own.sum()))


@dataclass(frozen=True, eq=False)
class Unshrunk:
    """The plain in-sample fit of each action's reward: its mean in each state where states recur, and otherwise a line.

    Attributes:
        table: its predictions `[rows, A]` at some `rows`.
        luck: what its greedy policy gains from noise, by a wild bootstrap.
    """

    rows: np.ndarray
    table: np.ndarray
    luck: float

    @classmethod
    def fit(cls, log: Log, residual: np.ndarray, seed: int) -> "Unshrunk":
        assert log.n_actions
        count, rows = log.n_actions, spread_rows(len(log), min(20_000, 2**21 // log.n_actions))
        signs = np.random.default_rng(seed).choice([-1, 1], (len(log), 4))
        y = np.column_stack([log.reward - log.reward.mean(), residual[:, None] * signs])
        x = states(log, np.arange(len(log)))
        if cells := Cells.of(x):
            pair, size = cells(x) * count + log.action, len(cells) * count
            means = np.array([np.bincount(pair, each, size) for each in y.T]) / np.bincount(pair, None, size).clip(1)
            tables = means.reshape(len(means), -1, count)[:, cells(x[rows])]
        else:
            basis = Basis.linear(x[rows], log.layout.levels[log.layout.features], y[rows, :1], 128)
            lines = np.array([_line(basis, x[log.action == a], y[log.action == a]) for a in range(count)])
            tables = basis(x[rows]) @ lines.T
        table, noise = tables[0], tables[1:]
        luck = np.take_along_axis(noise, (table + noise).argmax(2)[..., None], 2).mean() - noise.mean()
        return cls(rows, table, float(luck))


def _line(basis: Basis, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    gram: Any = np.eye(len(basis.groups))
    pull: Any = 0
    for part in chunks(len(x), len(gram)):
        features = basis(x[part])
        gram, pull = gram + features.T @ features, pull + features.T @ y[part]
    return np.linalg.solve(gram, pull)
