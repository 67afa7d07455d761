"""A finite problem, found from the data, and the exact solve on its counts. A cell is a state and an action."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from ivope.numerics.hashing import Distinct, fingerprints
from ivope.ope.data.log import Log
from ivope.ope.model_free.projection import Projection, discount, times

MAX_SINGLETON_SHARE = 0.05
MAX_CELLS = 5 * 10**7
FEW_ROWS = 40  # a cell with more is left to its own residuals


@dataclass(frozen=True, eq=False)
class States(Distinct):
    """The distinct values of some `columns`."""

    columns: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return super().__call__(points[:, self.columns])


@dataclass(frozen=True, eq=False)
class Counts:
    """Each row's state and next state, and each start state, as numbers. `example` is a row in each logged state."""

    log: Log
    states: States
    state: np.ndarray
    next_state: np.ndarray
    start: np.ndarray
    example: np.ndarray
    actions: int

    @classmethod
    def of(cls, log: Log, columns: np.ndarray, insist: bool = False) -> "Counts | None":
        """None for continuous actions. Unless it must `insist`, also where states seldom recur and are not labels."""
        if log.n_actions is None:
            return None
        values = log.obs[:, columns]
        keys, example, state, sizes = np.unique(fingerprints(values), True, True, True)
        recur = (sizes == 1).sum() <= MAX_SINGLETON_SHARE * len(log)
        labels = (len(keys) <= 64 or values.shape[1] == 1 + log.layout.clock) and (values == np.round(values)).all()
        if not (recur or labels or insist) or len(keys) * log.n_actions > MAX_CELLS:
            return None
        states = States(keys, columns)
        following, start = states(log.next_obs), states(log.start_obs)
        if not insist and max(np.mean(following == len(keys)), np.mean(start == len(keys))) > 0.5:
            return None
        return cls(log, states, state, following, start, example, log.n_actions)

    @cached_property
    def are_amounts(self) -> bool:
        """Whether states have neighbours. One column of whole numbers may hold ids, and indicators have no order."""
        columns = self.states.columns[self.states.columns < self.log.layout.observed]
        values = self.log.obs[self.example][:, columns]
        ordered = (self.log.layout.levels[columns] == 0) & np.array([len(np.unique(own)) > 2 for own in values.T], bool)
        return bool(ordered.any() and (values.shape[1] > 1 or (values != values.round()).any()))

    @cached_property
    def beyond(self) -> np.ndarray:
        """The cells whose state lies, in some column, past all the states where their action was logged."""
        values, beyond = self.log.obs[self.example][:, self.states.columns], np.zeros(self.rows.shape, bool)
        for action in np.flatnonzero(self.rows.any(0)):
            logged = values[self.rows[:-1, action] > 0]
            beyond[:-1, action] = ((values < logged.min(0)) | (values > logged.max(0))).any(1)
        return beyond

    @cached_property
    def cell(self) -> np.ndarray:
        return self.state * self.actions + self.log.action

    def total(self, values: np.ndarray | None = None) -> np.ndarray:
        """Each cell's sum of `values` `[n]`, or its count of rows, as `[states, actions]`."""
        return np.bincount(self.cell, values, len(self.states) * self.actions).reshape(-1, self.actions)

    @cached_property
    def rows(self) -> np.ndarray:
        return self.total()

    @cached_property
    def mass(self) -> np.ndarray:
        return self.total(self.log.weight)

    def means(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of `values` `[n]` in each cell and in each state. Where there are no rows, the next wider mean stands."""
        sums, mass = self.total(self.log.weight * values), self.mass.sum(1)
        state = np.divide(sums.sum(1), mass, np.full(len(mass), sums.sum() / mass.sum()), where=mass > 0)
        return np.divide(sums, self.mass, np.repeat(state[:, None], self.actions, 1), where=self.mass > 0), state

    @cached_property
    def new_outcome(self) -> np.ndarray:
        """For each cell, how often cells with as many rows led somewhere new on the next. 0 in a deterministic log."""
        order = np.argsort(self.cell, kind="stable")
        cells = self.cell[order]
        earlier = np.arange(len(cells)) - np.searchsorted(cells, cells)
        rows, earlier = order[earlier < FEW_ROWS], earlier[earlier < FEW_ROWS]
        outcome = np.where(self.log.terminated[rows], len(self.states), self.next_state[rows])
        first = np.unique(self.cell[rows] * (len(self.states) + 1) + outcome, return_index=True)[1]
        new, tried = (np.bincount(k, minlength=FEW_ROWS + 1) for k in (earlier[first], earlier))
        return (new / np.maximum(tried, 1))[np.minimum(self.rows, FEW_ROWS)]

    @cached_property
    def credit(self) -> np.ndarray:
        """How far each cell's own rows are believed, against its state's.

        Not at all where it has none. A cell whose few rows all stayed put would hold the policy for ever, so it gets
        one more row, by the chance that this would lead somewhere new.
        """
        stayed = self.total((self.next_state == self.state) & ~self.log.terminated) == self.rows
        return self.rows / np.maximum(self.rows + stayed * self.new_outcome, 1e-300)

    def projection(self, chances: np.ndarray, credit: np.ndarray) -> Projection:
        """V(s) is the policy's mean over cells, each believed by its `credit` and otherwise like its state's rows."""
        log, count, size = self.log, len(self.log), len(self.states)
        believed, rows = chances * credit, np.arange(count)
        rest = (1 - believed.sum(1)).clip(min=0) / np.maximum(self.mass.sum(1), 1e-300)
        shares = log.weight * (believed.ravel()[self.cell] / self.mass.ravel()[self.cell] + rest[self.state])
        places = np.r_[rows, rows], np.r_[self.state, np.full(count, size - 1)]
        members = scipy.sparse.csr_array((np.r_[shares, log.weight / count], places), (count, size))
        own, following = (
            scipy.sparse.csr_array((np.ones(count), (rows, s)), (count, size)) for s in (self.state, self.next_state)
        )
        carry = discount(log.returns) * ~log.terminated
        step = (members.T @ (following * carry[:, None])).tocsr()
        return Projection(
            log.returns, own, following, carry, lambda y: times(members.T, y), lambda u: times(members, u), step
        )
