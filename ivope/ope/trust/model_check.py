"""The learned model, tried on rows that it was not trained on, in the one direction that moves a policy's value.

Its error in the value is the sum, over the policy's visits, of the real backup r + gamma V(s') less the model's. V
comes from the model-free route, so the test shares nothing of the model's representation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import generator_for
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.model.dynamics import Dynamics, Step
from ivope.ope.model.rollouts import Rollouts, roll_out
from ivope.ope.model_free.projection import stage_edges, times
from ivope.ope.model_free.solve import ModelFree, Solve, Value
from ivope.ope.study import Question, Study

MOST_DRAWS = 8
DRAWN_ROWS = 240_000
Q_DRAWS = 8  # from each member
EPISODES = 3600
WEIGHT_ERROR = 0.1  # how far out row weights may be along a residual; it sets only which route is believed


def rollouts_of(study: Study, steps: int | None = None, episodes: int = EPISODES) -> Rollouts:
    whole, key = study.whole, (Rollouts, steps, episodes)
    return study.once(key, lambda: roll_out(whole.log, whole.dynamics(steps), study.policy, episodes, whole.seed))


def member_values(rollouts: Rollouts, question: Question) -> np.ndarray:
    signal, segment = question
    return (rollouts.values if segment is None else rollouts.segment_values[:, segment])[:, signal]


@dataclass(frozen=True, eq=False)
class Backups:
    """r + gamma V(s') in the learned model."""

    log: Log
    policy: Policy
    dynamics: Dynamics
    value: Value
    seed: int

    def steps(self, obs: np.ndarray, action: np.ndarray, count: int) -> Iterator[Step]:
        """`count` draws of the next step. The rows are dealt to the members in equal, consecutive parts."""
        generator = generator_for(self.seed, self.dynamics.device)
        return (self.dynamics.step(obs, action, generator) for _ in range(count))

    def after(self, steps: Iterable[Step]) -> tuple[np.ndarray, np.ndarray]:
        """Backups `[count, n, stages, signals]`, and the mean of V(s') given that the episode goes on."""
        found, going, mass, rng = [], np.zeros(1), np.zeros(1), np.random.default_rng(self.seed)
        for step in steps:
            survival = step.survival[:, None, None]
            parts = (step.next_obs[part] for part in chunks(len(survival), 32))
            values = np.concatenate([self.value.after(own, self.log.ask(self.policy, own, rng)) for own in parts])
            found.append(step.reward[:, None] + self.log.gamma * survival * values)
            going, mass = going + (survival + 1e-9) * values, mass + survival + 1e-9
        return np.array(found), going / mass

    def q(self, points: np.ndarray) -> np.ndarray:
        """Q on flat observations, followed by any continuous action: `[n, actions]`, or `[n, 1]`."""
        obs, members = np.tile(points[:, : self.log.layout.size], (self.dynamics.members, 1)), self.dynamics.members
        actions = [np.full(len(obs), action) for action in range(self.log.n_actions or 0)]
        actions = actions or [np.tile(points[:, self.log.layout.size :], (members, 1))]
        drawn = (self.after(self.steps(obs, action, Q_DRAWS))[0] for action in actions)
        return np.column_stack([own[..., 0, 0].reshape(-1, len(points)).mean(0) for own in drawn])


@dataclass(frozen=True, eq=False)
class ModelCheck:
    """The real backup less the model's, at the `places` among the model-free rows that a member was kept from.

    Attributes:
        residual: `[places, stages, signals]`.
        noise: the part of its square that is due to the model's draws.
        drift: the same for V(s') alone, which rewards and ends do not drown. It means nothing on a terminal row.
    """

    backups: Backups
    rollouts: Rollouts
    solve: Solve
    places: np.ndarray
    residual: np.ndarray
    noise: np.ndarray
    drift: np.ndarray

    @classmethod
    def of(cls, study: Study, free: ModelFree) -> "ModelCheck":
        log, dynamics, solve = study.log, study.whole.dynamics().with_whole_noise(), free.final
        backups, fold = Backups(log, study.policy, dynamics, solve.value, study.seed), dynamics.fold[solve.rows]
        parts = [np.flatnonzero(fold == member) for member in range(dynamics.members)]
        parts = [part if len(part) else np.arange(len(fold)) for part in parts]  # a log of a few rows
        dealt = np.concatenate([np.resize(part, max(map(len, parts))) for part in parts])
        count = int(np.clip(min(DRAWN_ROWS, 2**24 // log.obs.shape[1]) // len(dealt), 2, MOST_DRAWS))
        places, first = np.unique(dealt, return_index=True)
        # Policies that may take every logged action use the same rows, and so share these draws.
        asked, kept = solve.rows[dealt], study.whole.kept
        if Step not in kept or not np.array_equal(kept[Step][0], asked):
            kept[Step] = asked, list(backups.steps(log.obs[asked], log.action[asked], count))
        drawn, going = backups.after(kept[Step][1])
        drawn, going = drawn[:, first], going[first]
        rows, value = solve.rows[places], solve.value
        following = times(solve.smooth.following, value.smooth.after) + times(solve.rough.following, value.rough.after)
        real = log.signals[rows, None] + log.gamma * ~log.terminated[rows, None, None] * following[places]
        return cls(
            backups,
            rollouts_of(study),
            solve,
            places,
            real - drawn.mean(0),
            drawn.var(0, ddof=1) / count,
            following[places] - going,
        )

    def weights(self, segment: int | None) -> np.ndarray:
        """Weights `[rows, stages]` that stand for where the model says that the policy goes."""
        log, visits = self.backups.log, self.rollouts.visits
        weight, edges = visits.weight, stage_edges(log.returns)
        if segment is not None:
            weight = weight * (visits.segment == segment) / np.mean(log.start_segment == segment)
        stage = np.searchsorted(edges[1:-1], visits.step, side="right")
        return self.solve.weights_at(self._at_visits, weight[:, None] * (stage[:, None] == np.arange(len(edges) - 1)))

    @cached_property
    def _at_visits(self) -> tuple[np.ndarray, np.ndarray]:
        own, obs = self.backups, self.rollouts.visits.obs
        return own.value.features(own.value.view(obs, own.log.ask(own.policy, obs, np.random.default_rng(own.seed))))

    def room(self, weights: np.ndarray, signal: int) -> float:
        """The bias that the worse route's greater residuals leave room for. Negative if that route is the model."""
        sizes = np.abs(weights[self.places]) / max(np.abs(weights[self.places]).sum(), 1e-300)
        squares = self.solve.residual[self.places, :, signal] ** 2 - self.residual[..., signal] ** 2
        excess = (sizes * (squares + self.noise[..., signal])).sum(1)
        size = np.sqrt(max(abs(excess.sum()) - 2 * np.linalg.norm(excess), 0.0))
        return float(WEIGHT_ERROR * abs(weights.sum()) * size * np.sign(excess.sum()))

    def terms(self, weights: np.ndarray, signal: int) -> tuple[float, np.ndarray]:
        """The model's bias under `weights` `[rows, stages]`, and each place's influence on that measure."""
        own = weights[self.places] * len(weights) / len(self.places)
        terms, sizes = np.einsum("nk,nk->n", own, self.residual[..., signal]), np.abs(own.sum(1))
        return float(terms.sum()), terms - sizes * terms.sum() / max(sizes.sum(), 1e-300)
