"""How far a policy strays from the states and actions that the log holds."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivope.iv import prepared
from ivope.nn.density import Density
from ivope.nn.ensemble import Rows, folds, train
from ivope.nn.networks import Networks
from ivope.numerics.chunks import chunks, floats
from ivope.numerics.kmeans import least_squared_distances, squared_distances
from ivope.numerics.sampling import generator_for, row_sampler, spread_rows
from ivope.ope.data.log import Log
from ivope.ope.model.dynamics import Encoder
from ivope.ope.model.rollouts import Visits
from ivope.ope.study import Study

VISITS = 2000
REFERENCE_ROWS = 30_000
TRAINING_ROWS = 200_000
STEPS = 300
NEIGHBOURS = 30
# A state is novel when it is this many times further from the log than all but 1% of the log's own states.
NOVEL_DISTANCE = 1.5
# And it is remote at this many times that.
REMOTE_DISTANCE = 3.0
# A continuous action is novel when it is this many nats less likely than all but 0.5% of the log's own actions.
NOVEL_SURPRISE = 3.0


@dataclass(frozen=True)
class Coverage:
    """What of a policy's behaviour the log does not show.

    Attributes:
        unlogged: bounds the discounted chance that the policy ever takes a discrete action which the log does not
            hold in such a state.
        never: the part of that which is due to actions that the log holds nowhere.
        actions: the actions concerned, the most taken first.
        novel: the share of the policy's visits to states, or continuous actions, unlike any in the log.
        remote: the part of that share which is far beyond them.
        exact: whether the problem is finite, so that these are counted and not estimated.
    """

    unlogged: float = 0.0
    never: float = 0.0
    actions: tuple[int, ...] = ()
    novel: float = 0.0
    remote: float = 0.0
    exact: bool = False

    @classmethod
    def of(cls, counts: np.ndarray, log: Log) -> "Coverage":
        """From each action's discounted count of unlogged uses."""
        never = np.bincount(log.action, minlength=len(counts)) == 0
        named = [int(action) for action in np.argsort(-counts) if counts[action] > 0.1 * counts.max()]
        return cls(min(float(counts.sum()), 1.0), min(float(counts[never].sum()), 1.0), tuple(named))


def table_coverage(study: Study) -> Coverage:
    """Exact: a visit to a cell that the log lacks is a walk's last."""
    table, log = study.table, study.log
    assert table is not None
    missing = np.abs(table.visits * (table.mass == 0)).reshape(-1, study.problem.outputs)
    if log.n_actions is None:
        return Coverage(unlogged=min(float(missing.sum()), 1.0), exact=True)
    return replace(Coverage.of(missing.sum(0), log), exact=True)


def logged_visits(study: Study) -> Visits:
    """The policy's visits without a model: the start states, and logged next states by their focus weights."""
    log, scaled = study.log, prepared(study.problem, study.device)
    starts = log.start_obs[spread_rows(len(log.start_obs), VISITS)]
    going = scaled.weight * floats(~log.terminated, study.device)
    carried = log.gamma * float(going.mean())
    rows = row_sampler(going + 1e-12, generator_for(study.seed, study.device))(VISITS).cpu().numpy()
    weight = np.r_[np.full(len(starts), 1 / len(starts)), np.full(VISITS, carried / (1 - carried) / VISITS)]
    return Visits(np.concatenate([starts, log.next_obs[rows]]), weight, *np.zeros((3, len(weight))))


def coverage(study: Study, visits: Visits) -> Coverage:
    log, visits = study.log, visits.thinned(2 * VISITS)
    support = log.derived((Support, study.device), lambda: Support(log, Encoder.of(log, study.device)))
    states = floats(support.encode.states(visits.obs), study.device)
    choice = log.ask(study.policy, visits.obs, np.random.default_rng(study.seed))
    novelty = support.novelty(states)
    novel, remote = novelty > 1, float(np.average(novelty > REMOTE_DISTANCE, weights=visits.weight))
    if log.n_actions is None:
        novel, actions = novel | support.novel_actions(states, choice), Coverage()
    else:
        actions = Coverage.of(visits.weight @ (choice * support.unlogged_actions(states, choice > 0)), log)
    return replace(actions, novel=float(np.average(novel, weights=visits.weight)), remote=remote)


@dataclass(frozen=True, eq=False)
class Support:
    """Where the log has been, and a model of how it acted there. States are whitened."""

    log: Log
    encode: Encoder

    def _states(self, rows: np.ndarray) -> Tensor:
        return floats(self.encode.states(self.log.obs[rows]), self.encode.device)

    @cached_property
    def _reference(self) -> tuple[Tensor, float]:
        """Logged states, and the squared distance from them at which a state is novel."""
        rows = spread_rows(len(self.log), REFERENCE_ROWS)
        states, probes = self._states(rows), spread_rows(len(rows), 1000)
        episodes, distances = self.log.episode[rows], []
        # A row's neighbours in time say nothing of how densely the log covers it.
        windows = np.searchsorted(rows, rows[probes, None] + len(self.log) // 20 * np.array([-1, 1]) + [0, 1])
        for part in chunks(len(probes), len(rows)):
            related = np.zeros((len(probes[part]), len(rows)), bool)
            for mask, probe, (start, stop) in zip(related, probes[part], windows[part], strict=True):
                mask[start:stop] = episodes[start:stop] == episodes[probe]
            squares = squared_distances(states[probes[part]], states)
            distances.append(squares.masked_fill_(torch.from_numpy(related).to(states.device), 1e30).amin(1))
        return states, max(NOVEL_DISTANCE**2 * float(torch.cat(distances).quantile(0.99)), 0.01)

    def novelty(self, states: Tensor) -> np.ndarray:
        """Each state's distance from the log, over the distance at which it would be novel."""
        reference, limit = self._reference
        return (least_squared_distances(states, reference) / limit).sqrt().cpu().numpy()

    def _rows(self, targets: np.ndarray, generator: torch.Generator) -> Rows:
        rows = spread_rows(len(self.log), TRAINING_ROWS)
        weight = torch.ones(len(rows), device=generator.device)
        return Rows(self._states(rows), floats(targets[rows], generator.device), weight, folds(len(rows), generator))

    @cached_property
    def _chooser(self) -> tuple[Networks, Tensor]:
        """A classifier of the logged action, as a change to the actions' overall log shares."""
        generator, counts = (
            generator_for(0, self.encode.device),
            np.bincount(self.log.action, minlength=self.log.n_actions or 0),
        )
        shares = floats(np.log(np.maximum(counts / counts.sum(), 1e-30)), generator.device)

        def loss(logits: Tensor, actions: Tensor) -> Tensor:
            return functional.cross_entropy((logits + shares).mT, actions.long(), reduction="none")

        networks = Networks.new(1, (self.encode.states.size, 32, 32, len(counts)), generator)
        return train(
            networks, loss, self._rows(self.log.action, generator), "learning the log's actions", STEPS, generator, 512
        ), shares

    def unlogged_actions(self, states: Tensor, taken: np.ndarray) -> np.ndarray:
        """Which of the actions `taken` `[n, A]` the log has almost no chance of taking there, and took nowhere near."""
        networks, shares = self._chooser
        chance = (networks(states[None])[0] + shares).softmax(1)
        unlogged = taken & (chance < min(0.005 / len(shares), 20 / len(self.log))).cpu().numpy()
        reference, actions = self._reference[0], self.log.action[spread_rows(len(self.log), REFERENCE_ROWS)]
        doubtful = np.flatnonzero(unlogged.any(1))
        for part in chunks(len(doubtful), len(reference)):
            distances = squared_distances(states[doubtful[part]], reference)
            nearest = distances.topk(min(NEIGHBOURS, len(reference)), largest=False).indices.cpu().numpy()
            unlogged[doubtful[part, None], actions[nearest]] = False
        return unlogged

    @cached_property
    def _actor(self) -> tuple[Density, float]:
        generator = generator_for(0, self.encode.device)
        rows = self._rows(self.log.action, generator)
        density = Density.fit(
            rows,
            1e-3 * rows.targets.abs().amax(0),
            "learning the log's actions",
            members=1,
            hidden=(32, 32),
            steps=STEPS,
            least_spread=0.2,
            generator=generator,
        )
        own = spread_rows(len(rows.inputs), 10_000)
        return density, float(density.surprise(rows.inputs[own][None], rows.targets[own][None]).quantile(0.995))

    def novel_actions(self, states: Tensor, actions: np.ndarray) -> np.ndarray:
        density, usual = self._actor
        surprise = density.surprise(states[None], floats(actions, states.device)[None])[0]
        return (surprise > usual + NOVEL_SURPRISE).cpu().numpy()
