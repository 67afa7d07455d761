"""Credit for noise: a policy that was fitted on the log has chosen its lucky actions, and importance weights agree.

The shared reward model is a posterior mean, averaged over states whose rows it did not see, so selection hardly biases
it. What the weights add to it is in doubt. Tests can show that it is noise; otherwise the log cannot tell.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.data.policies import PolicyFailed
from ivope.ope.importance.correction import Correction
from ivope.ope.importance.modelled import Modelled, choices_of, ratios_of
from ivope.ope.importance.rewards import states
from ivope.ope.study import Study
from ivope.ope.supervised.basis import Basis, Cells, by_action
from ivope.ope.supervised.behaviour import Behaviour

# In standard errors. Small trees and weighted classifiers that pass the tests gained up to 5 from pure noise.
SIMPLE_FIT = 6.0
LOST = 3.5
LOST_SHARE = 0.22  # of the gain. Under a shake, boosted trees lost 0.28 or more, and smooth truths 0.1 or less.
COPY_SHARES = (0.35, 0.6)  # what a copy must lose: where the policy cannot be shaken, and where it passed that test
ROUGH = 0.08  # a policy that changes fewer of its actions may just lie along a real edge
SHAKE = 0.02  # of a column's ranks
SHAKES = 3
GREEDY = 0.85
TESTED_NUMBERS = 2_500_000


@dataclass(frozen=True)
class Optimism:
    """`most` is how much of the value may be noise. `cause` is given where the log shows that it is."""

    most: float
    cause: str | None = None

    @property
    def memorised(self) -> bool:
        return self.cause is not None and self.most == np.inf


def optimism(study: Study, plain: Modelled, found: Correction, advantage: float, sign: float) -> Optimism:
    """For the correction `found` to the shared model `plain`, where `sign` is the direction that a fit would favour.

    `advantage` is over a policy that is blind to the state. The clearer it is, the less noise has decided.
    """
    log, gain, simple = study.log, sign * found.whole, SIMPLE_FIT * found.error
    if sign * advantage > simple:
        simple *= max(simple / (sign * advantage), 0.3)
    if gain <= found.error:
        return Optimism(simple)
    if gain > LOST * found.error and (rough := _memorising(study, sign * plain.residual, found.capped)):
        return rough
    if log.n_actions is None:
        return Optimism(simple)
    fit = study.shared.once(Unshrunk, lambda: Unshrunk.fit(study.shared.log, plain.residual, study.seed))
    choices = choices_of(study)
    listed = np.isin(choices.rows, fit.rows)
    table, place = sign * fit.table, np.searchsorted(fit.rows, choices.rows[listed])
    reached = choices.mass[listed] @ table[place, choices.action[listed]] / len(table) - table.mean()
    # Even the best policy would fall short of this fit's greedy one, by about half its luck.
    best = table.max(1).mean() - table.mean()
    if best - reached < min((1 - GREEDY) * best, fit.luck / 4):
        return Optimism(2 * fit.luck, "it takes the actions that did best in these very rows")
    return Optimism(max(simple, fit.luck))


def _memorising(study: Study, residual: np.ndarray, ratio: np.ndarray) -> Optimism | None:
    """Whether the gain hangs on the exact states of these rows.

    Shaken, a smooth policy changes only between near equals: the less the shake, the less each change loses. A policy
    that memorised loses as much of its gain as of its actions, however slight the shake.
    """
    log, rng = study.log, np.random.default_rng(study.seed)
    most = int(np.clip(TESTED_NUMBERS // log.obs.shape[1], 20_000, 100_000)) if log.n_actions else len(log)
    rows = spread_rows(len(log), most)
    own, residual = ratio[rows], residual[rows]

    def loss(chosen: np.ndarray) -> tuple[float, float, bool]:
        """If the policy acted so: the shares of its gain and of its actions that go, and whether the loss is sure."""
        change = own - ratios_of(study, chosen, rows).clip(max=ratio.max())
        lost = change * residual
        sure = lost.sum() > LOST * np.linalg.norm(lost)
        return lost.sum() / max(own @ residual, 1e-300), np.abs(change).sum() / max(2 * own.sum(), 1e-300), bool(sure)

    if (shaken := _shaken(study, rows, SHAKE, rng)) is not None:
        lost, changed, sure = loss(shaken)
        if sure and changed > ROUGH and lost > min(LOST_SHARE, 0.8 * changed):
            slight = _shaken(study, rows, SHAKE / 4, rng)
            lost, changed, _ = loss(shaken if slight is None else slight)
            cause = "its gain vanishes when the states are moved a little"
            return Optimism(np.inf, cause if lost > changed / 2 else None)
    lost, changed, sure = loss(_copied(study, rows, rng))
    if not (sure and changed > ROUGH and lost > COPY_SHARES[shaken is not None]):
        return None
    return Optimism(np.inf, "its gain vanishes when a smooth copy acts in its place" if shaken is None else None)


def _shaken(study: Study, rows: np.ndarray, shake: float, rng: np.random.Generator) -> np.ndarray | None:
    """The policy's chance of each logged action, when each number in the state is swapped for one of nearby rank.

    None if it cannot be asked, or its action is continuous and so may be following a real step in the reward.
    """
    log = study.log
    if study.policy.logged_only or log.n_actions is None:
        return None
    obs, last, chances = log.obs[rows], len(rows) - 1, np.zeros(len(rows))
    numbers = log.layout.features & (log.layout.levels == 0) & (Cells.of(states(log, rows)) is None)
    order = np.argsort(obs[:, numbers], axis=0)
    ranked, rank = np.take_along_axis(obs[:, numbers], order, 0), np.argsort(order, axis=0)
    few = np.count_nonzero(np.diff(ranked, axis=0), axis=0) < 10  # flags and codes stay as they are
    for _ in range(SHAKES):
        moved = rank + np.rint(shake * last * ~few * rng.normal(size=rank.shape)).astype(int)
        obs[:, numbers] = np.take_along_axis(ranked, (last - np.abs(last - np.abs(moved))).clip(0), 0)
        try:
            chances += study.chances(obs, rng)[np.arange(len(rows)), log.action[rows]] / SHAKES
        except (InputError, PolicyFailed):  # as when it looks its answers up
            return None
    return chances


def _copied(study: Study, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A cross-fitted model of the policy: its chance of each logged action, or its continuous action."""
    log, choices = study.log, choices_of(study)
    order = np.lexsort((rng.exponential(size=len(choices.rows)) / choices.mass, choices.rows))
    drawn = choices.action[order[np.unique(choices.rows[order], return_index=True)[1]]]
    copy = Behaviour(replace(log, action=drawn), study.seed).held_out(rows)
    return copy[np.arange(len(rows)), log.action[rows]] if log.n_actions else copy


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
            basis = Basis.linear(
                x[rows], log.layout.levels[log.layout.features], by_action(y[rows, 0], log.action[rows], count), 128
            )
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
