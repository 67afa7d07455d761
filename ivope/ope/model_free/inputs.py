"""A state and an action as one policy sees them: the relevant columns, and how the action deviates from its own."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ivope.ope.data.log import Log
from ivope.ope.model_free.columns import SAMPLE_ROWS, Columns, relevant
from ivope.ope.study import Study

MOST_SHOWN = 4  # of the discrete actions, those whose chance is an input
MOST_DEVIATIONS = 30


class Inputs(NamedTuple):
    """float32 arrays with a row for each state.

    Attributes:
        state: the relevant columns.
        others: the rest, which enter only linearly.
        choice: the policy's mean action, or its chances of a few actions.
        deviation: a continuous action less that mean; or a discrete action's indicators less their chances.
    """

    state: np.ndarray
    others: np.ndarray
    choice: np.ndarray
    deviation: np.ndarray

    def take(self, rows: np.ndarray) -> "Inputs":
        return Inputs(*(part[rows] for part in self))


@dataclass(frozen=True, eq=False)
class View:
    """Makes `Inputs` for one policy.

    Attributes:
        shown, deviating: the discrete actions that have a column in `choice`, and in `deviation`.
        centre, unit: the mean and the spread of each logged continuous action.
        mean_action: for a policy that samples continuous actions, their linear regression on the relevant columns.
    """

    columns: Columns
    relevant: np.ndarray
    shown: np.ndarray
    deviating: np.ndarray
    centre: np.ndarray | None = None
    unit: np.ndarray | None = None
    mean_action: np.ndarray | None = None

    @classmethod
    def of(cls, study: Study, rows: np.ndarray, choice: np.ndarray) -> "View":
        """From the policy's `choice` at these rows of the log."""
        log, columns = study.log, study.whole.once(Columns, lambda: Columns.of(study.log))
        count = min(SAMPLE_ROWS, 2**21 // log.obs.shape[1])
        some = slice(None, None, -(-len(rows) // max(count, 1)))
        rows, choice, none = rows[some], choice[some], np.zeros(0, int)
        x = columns(log.obs[rows])
        view = cls(columns, none, none, none)
        if log.n_actions is None:
            logged = log.action[rows].astype(np.float32)
            view = replace(view, centre=logged.mean(0), unit=logged.std(0) + 1e-3 * np.abs(choice).max(0) + 1e-12)
            action, summary = logged[:, :3], choice[:, :MOST_SHOWN]
        else:
            varying, mixed = choice.var(0), (choice * (1 - choice)).mean(0)
            shown = np.argsort(-varying, kind="stable")[: min(MOST_SHOWN, max((varying > 1e-6).sum() - 1, 0))]
            deviating = np.argsort(-mixed, kind="stable")[: min(MOST_DEVIATIONS, (mixed > 1e-6).sum())]
            # One draw says little about a policy that samples.
            view = replace(view, shown=none if study.samples else shown, deviating=deviating)
            action = np.column_stack([log.action[rows], choice[np.arange(len(rows)), log.action[rows]]])
            summary = choice[:, shown]
        targets = np.column_stack([log.signals[rows] / _sizes(log), log.terminated[rows], summary])
        view = replace(view, relevant=relevant(x, columns(log.next_obs[rows]), action, targets))
        if log.n_actions is None and study.samples:
            known = np.column_stack([x[:, view.relevant], np.ones(len(x))])
            view = replace(view, mean_action=np.linalg.lstsq(known, choice, rcond=1e-4)[0].astype(np.float32))
        return view

    def __call__(self, obs: np.ndarray, choice: np.ndarray, action: np.ndarray | None = None) -> Inputs:
        """At flat `obs`, where the policy answered `choice`: with a logged `action`, or else with the policy's own."""
        x = self.columns(obs)
        state, others = x[:, self.relevant], np.c_[np.delete(x, self.relevant, 1), self.columns.tails(obs)]
        if self.unit is None:
            deviation = np.zeros((len(obs), len(self.deviating)), np.float32)
            if action is not None:
                deviation = (action[:, None] == self.deviating) - choice[:, self.deviating]
            return Inputs(state, others, 2 * choice[:, self.shown].astype(np.float32), deviation.astype(np.float32))
        mean = choice if self.mean_action is None else state @ self.mean_action[:-1] + self.mean_action[-1]
        deviation = ((choice if action is None else action) - mean) / self.unit
        return Inputs(state, others, (mean - self.centre) / self.unit, deviation.astype(np.float32))


def _sizes(log: Log) -> np.ndarray:
    return np.abs(log.signals).max(0) + 1e-300
