"""The model-free route: an IV solve on smooth features, and a second on a forest's leaves for what the first leaves.

Rows are weighted by the chance that the policy would have taken their action. The two solves are made twice, the second
time with their effort spent where the first sent the policy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ivope.ope.data.log import Log
from ivope.ope.model_free.forest import Forest, grow
from ivope.ope.model_free.inputs import Inputs, View
from ivope.ope.model_free.projection import Projection, Values, discount, stage_edges, times
from ivope.ope.model_free.smooth import MOST_FEATURES, ROWS_PER_FEATURE, Basis, smooth_projection
from ivope.ope.study import Study
from ivope.ope.uncertainty import effective_rows

MOST_ROWS = 200_000
PILOT_TREES, TREES = 8, 20
PILOT_CENTRES, CENTRES = 48, 96  # at most, of the kernel
ROUNDS = 2

KEPT_SHARE = 0.2
EVEN = 0.02
LEAST_ROWS = ROWS_PER_FEATURE * MOST_FEATURES


@dataclass(frozen=True, eq=False)
class Value:
    """V, as a smooth part plus a forest's. The forest also sees the smooth part, by the coefficients `index`."""

    view: View
    basis: Basis
    smooth: Values
    index: np.ndarray
    forest: Forest
    rough: Values

    def features(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The smooth features, and the forest's."""
        smooth = self.basis(inputs)
        return smooth, self.forest(_splittable(self.view, inputs, smooth @ self.index))

    def after(self, obs: np.ndarray, choice: np.ndarray) -> np.ndarray:
        """V one step later than each stage, `[n, stages, signals]`."""
        smooth, rough = self.features(self.view(obs, choice))
        return times(smooth, self.smooth.after) + times(rough, self.rough.after)


@dataclass(frozen=True, eq=False)
class Solve:
    """Both solves on `rows` of the log.

    Attributes:
        residual: what they leave `[rows, stages, signals]`, enlarged for each row's leverage.
        at_starts: the smooth and the forest's features at the start states.
        belief: the share of the forest's correction that is made.
    """

    rows: np.ndarray
    value: Value
    smooth: Projection
    rough: Projection
    residual: np.ndarray
    at_starts: tuple[np.ndarray, np.ndarray]
    belief: float

    def start_values(self, starts: np.ndarray, with_forest: bool = True) -> np.ndarray:
        smooth, rough = (features[starts] for features in self.at_starts)
        return times(smooth, self.value.smooth.now[:, 0]) + with_forest * times(rough, self.value.rough.now[:, 0])

    def weights(self, starts: np.ndarray) -> np.ndarray:
        """The forest's weights on rows, adjusted to balance the smooth features too."""
        smooth, rough = (features[starts].mean(0, dtype=np.float64) for features in self.at_starts)
        visits = self.rough.forward(self.rough.starting(self.belief * rough))
        imbalance = (
            self.smooth.starting(smooth) + self.smooth.inflow(visits.before) - times(self.smooth.own.T, visits.now)
        )
        return visits.now + self.smooth.forward(imbalance).now

    def weights_at(self, features: tuple[np.ndarray, np.ndarray], visits: np.ndarray) -> np.ndarray:
        """Weights on rows that stand for given states, which have these `features` and `visits` `[states, stages]`."""
        weights = self.belief * self.rough.spread(times(features[1].T, visits))
        return weights + self.smooth.spread(times(features[0].T, visits) - times(self.smooth.own.T, weights))


@dataclass(frozen=True, eq=False)
class ModelFree:
    """The final solve, and the pilot's values at the start states `[starts, signals]`.

    Attributes:
        ratio: the policy's chance of each logged action over the logger's `[n]`; 0 for rows that were not sampled.
        inputs, weights: at the rows of the solve. The weights stand for the visits from all the start states.
    """

    final: Solve
    pilot: np.ndarray
    ratio: np.ndarray
    inputs: Inputs
    weights: np.ndarray

    @classmethod
    def posed(cls, study: Study) -> Callable[[], "ModelFree"]:
        """Asks the policy all that is needed, and returns the rest of the fit."""
        log, rng = study.log, np.random.default_rng(study.seed)
        sample = _sample(log, study.seed)
        choice = choices(study, log.obs[sample], rng)
        view, ratio = View.of(study, sample, choice), np.zeros(len(log))
        ratio[sample] = _action_ratio(study, sample, choice)
        used = ratio[sample] > 0 if ratio.any() else np.ones(len(sample), bool)
        rows = sample[used]
        inputs = view(log.obs[rows], choice[used], log.action[rows])
        starts = np.tile(log.start_obs, (1 if log.n_actions else study.draws(log.start_obs, 10_000), 1))
        following, at_starts = (view(obs, choices(study, obs, rng)) for obs in (log.next_obs[rows], starts))
        weight = log.weight[rows] * (ratio[rows] if ratio.any() else 1)
        return partial(cls._fit, _Steps(log, view, rows, inputs, following, at_starts, weight, rng), ratio)

    @classmethod
    def _fit(cls, steps: "_Steps", ratio: np.ndarray) -> "ModelFree":
        starts = np.arange(len(steps.at_starts.state))
        pilot, focus = steps.solve(steps.base, None, ROUNDS, PILOT_CENTRES, (PILOT_TREES, PILOT_TREES))
        focus = steps.focused(pilot.weights(starts), focus)
        carried = pilot.smooth.carried(pilot.value.smooth.after) + pilot.rough.carried(pilot.value.rough.after)
        values = pilot.start_values(starts)
        del pilot  # its features are large
        final = steps.solve(focus, carried, 0, CENTRES, (TREES,))[0]
        return cls(final, values, ratio, steps.inputs, final.weights(starts))

    def starts(self, log: Log, segment: int | None) -> np.ndarray:
        """The rows of `at_starts` in a segment."""
        inside = np.ones(len(log.start_obs), bool) if segment is None else log.start_segment == segment
        return np.flatnonzero(np.resize(inside, len(self.pilot)))


@dataclass(frozen=True, eq=False)
class _Steps:
    """The rows in use, as the policy sees them."""

    log: Log
    view: View
    rows: np.ndarray
    inputs: Inputs
    following: Inputs
    at_starts: Inputs
    weight: np.ndarray
    rng: np.random.Generator

    @cached_property
    def base(self) -> np.ndarray:
        """Weights that know nothing of where the policy goes. They add up to 1."""
        base = self.weight if self.log.n_actions else self.weight * nearness(self.inputs.deviation)
        return base / base.sum()

    def focused(self, visits: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Weights near `visits` `[rows, stages]`. Any function of the state and action keeps the moments true."""
        visits = visits.sum(1).clip(min=0)
        focus = (1 - KEPT_SHARE) * visits / max(visits.sum(), 1e-300) + KEPT_SHARE * earlier
        # Enough rows must still count.
        even = np.clip(1 - np.sqrt(effective_rows(focus) / min(LEAST_ROWS, effective_rows(self.base) / 2)), EVEN, 1)
        return (1 - even) * focus / focus.sum() + even * self.base

    def solve(
        self, focus: np.ndarray, carried: np.ndarray | None, rounds: int, centres: int, forests: tuple[int, ...]
    ) -> tuple[Solve, np.ndarray]:
        """`carried` is an earlier guess at gamma V(s'). The smooth solve is repeated for `rounds`, each with the
        focus that the last gave, and each forest is grown on what the one before it showed. Returns the focus too."""
        log, view, returns = self.log, self.view, self.log.returns
        carry = discount(returns) * ~log.terminated[self.rows]
        y = np.repeat(log.signals[self.rows, None], len(stage_edges(returns)) - 1, 1)
        basis = Basis.of(self.inputs, focus, view, centres, self.rng)
        smooth = smooth_projection(basis(self.inputs), basis(self.following), carry, focus, returns)
        for _ in range(rounds):
            start = smooth.starting(basis(self.at_starts).mean(0, dtype=np.float64))
            focus = self.focused(smooth.forward(start).now, focus)
            smooth = smooth_projection(smooth.own, smooth.following, carry, focus, returns)
        values = smooth.backward(y)
        left, level = smooth.residual(y, values), times(smooth.own, values.now)
        index = values.now[:, :, 0].mean(1) / (np.abs(values.now).max() + 1e-300)
        index = np.r_[0, index[1:]].astype(np.float32)
        x, next_x = (
            _splittable(view, self.inputs, smooth.own @ index),
            _splittable(view, self.following, smooth.following @ index),
        )
        stayed = (self.following.state == self.inputs.state).all(1) & (carry > 0)
        shown = left if carried is None else y + carried - level
        for count in forests:
            # The others keep apart rows that differ in value, in their chance under the logger, and in being stuck.
            others = np.stack([(shown + level)[..., 0].mean(1), np.log(self.weight), stayed], 1)[:, None]
            targets = np.column_stack([_standard(shown, focus), _standard(others, focus) / 2])
            forest, rough, leverage = grow(x, next_x, targets, carry, self.weight, focus, count, returns, self.rng)
            change = rough.backward(left)
            shown = left + rough.carried(change.after)
        belief = _belief(rough, leverage, left[..., 0].mean(1), focus)
        change, leverage = Values(*(belief * part for part in change)), belief * leverage
        leverage = leverage + len(index) / effective_rows(focus) * (1 - leverage)
        value = Value(view, basis, values, index, forest, change)
        residual = (rough.residual(left, change).T / np.sqrt(1 - leverage.clip(max=0.75))).T
        return Solve(self.rows, value, smooth, rough, residual, value.features(self.at_starts), belief), focus


def choices(study: Study, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The policy's chances of discrete actions, or one continuous action."""
    return study.chances(obs, rng) if study.log.n_actions else study.log.ask(study.policy, obs, rng)


def _sample(log: Log, seed: int) -> np.ndarray:
    """At most about `MOST_ROWS` rows, in runs, so that most keep their neighbours in time."""
    most = min(MOST_ROWS, 10**8 // max(log.obs.shape[1], log.n_actions or 1))
    kept = np.random.default_rng(seed).random(len(log) // 50 + 1) < most / len(log)
    return np.flatnonzero(np.repeat(kept, 50)[: len(log)])


def _action_ratio(study: Study, rows: np.ndarray, choice: np.ndarray) -> np.ndarray:
    log = study.log
    if log.n_actions is None:
        return np.ones(len(rows))
    ratio = choice[np.arange(len(rows)), log.action[rows]] / study.whole.behaviour.logged[rows]
    # Truncated as Ionides (2008) does.
    return np.minimum(ratio, np.sqrt(len(rows)) * np.minimum(ratio, len(rows) ** 0.5).mean())


def _belief(rough: Projection, leverage: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> float:
    """The most that the slope of the residuals on the forest's leave-one-out predictions of them could be, up to 1."""
    predicted = times(rough.own, rough.regress(residual)) - leverage * residual
    terms = weight * predicted * residual
    return float(np.clip((terms.sum() + 2 * np.linalg.norm(terms)) / (weight @ predicted**2 + 1e-300), 0, 1))


def nearness(deviation: np.ndarray) -> np.ndarray:
    """Favours continuous actions like the policy's."""
    squares = np.square(deviation).sum(1, dtype=np.float64)
    return 1 / (1 + squares / (np.median(squares) + 1e-12))


def _splittable(view: View, inputs: Inputs, index: np.ndarray) -> np.ndarray:
    """What trees may split on. A discrete action is not among them, as the rows' weights stand for it."""
    parts = [inputs.state, inputs.choice, index[:, None], *[inputs.deviation] * (view.unit is not None)]
    return np.ascontiguousarray(np.concatenate(parts, 1, dtype=np.float32))


def _standard(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`[n, stages, signals]` to `[n, signals]`, with unit spread and no wild rows."""
    mean = values.mean(1)
    centred = mean - np.average(mean, 0, weight)
    return (centred / (np.sqrt(np.average(centred**2, 0, weight)) + 1e-300)).clip(-8, 8)
