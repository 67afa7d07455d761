"""What a reader found in a log, and the one place where that is completed into `Transitions`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.ends import split_done
from ivope.io.logs.options import Options, spelled
from ivope.ope.data import fields
from ivope.ope.data.observations import count, take
from ivope.ope.data.runs import group
from ivope.ope.data.transitions import Transitions, check_lengths

CHECKS: dict[str, Any] = {
    "reward": fields.column,
    "obs": fields.observations,
    "next_obs": fields.observations,
    "action": fields.numbers,
    "terminated": fields.flags,
    "truncated": fields.flags,
    "done": fields.flags,
    "cut": fields.flags,
    "episode": fields.labels,
    "weight": lambda name, value: fields.weights(value),
    "outcomes": lambda name, value: fields.outcomes(value),
    "segment": fields.labels,
    "propensity": fields.column,
}


@dataclass
class Steps:
    """One entry a row in each array, in time order within an episode. None stands for what the format lacks."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any = None
    terminated: Any = None
    truncated: Any = None
    done: Any = None  # an episode ended here, one way or the other
    cut: Any = None  # the record stops here, whether or not the episode did
    episode: Any = None
    weight: Any = None
    outcomes: Any = None  # a dict of columns by name
    segment: Any = None
    propensity: Any = None
    initial_obs: Any = None
    mid_episode: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # rows that begin a record only
    discrete: bool | None = None
    n_actions: int | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, data: Transitions) -> "Steps":
        arrays: dict[str, Any] = {name: getattr(data, name, None) for name in (*CHECKS, "initial_obs")}
        declared = data.n_actions if data.n_actions_declared else None
        return cls(**arrays, discrete=data.discrete, n_actions=declared, notes=list(data.notes))

    def check(self) -> None:
        """Run before rows are moved or dropped, so that errors give the source's own row numbers."""
        for name, check in CHECKS.items():
            if getattr(self, name) is not None:
                setattr(self, name, check(name, getattr(self, name)))
        check_lengths({name: getattr(self, name) for name in CHECKS})

    def keep(self, rows: np.ndarray) -> None:
        """Selects rows one array at a time, so that only one is ever held twice."""
        for name in CHECKS:
            if getattr(self, name) is not None:
                setattr(self, name, take(getattr(self, name), rows))

    def group_episodes(self) -> None:
        if self.episode is not None and (order := group(self.episode)[0]) is not None:
            self.keep(order)

    def last_rows(self) -> np.ndarray:
        """bool [n]: a record stops at this row. Episodes must not be interleaved."""
        last = np.zeros(len(self.reward), dtype=bool)
        last[-1] = True
        for flag in (self.terminated, self.truncated, self.done, self.cut):
            if flag is not None:
                last |= flag
        if self.episode is not None:
            last[:-1] |= self.episode[1:] != self.episode[:-1]
        return last


def ends_at(stops: Any, rows: int) -> np.ndarray:
    """bool [rows], set on the row before each of `stops`."""
    last = np.zeros(rows, dtype=bool)
    last[np.asarray(stops) - 1] = True
    return last


def finish(steps: Steps, options: Options) -> Transitions:
    """Works out the end flags, next observations and start states that a format leaves implicit."""
    steps.check()
    if options.initial_obs is not None:
        steps.initial_obs = options.initial_obs
    if steps.next_obs is None or steps.terminated is None:
        steps.group_episodes()
    _settle_ends(steps, options)
    if len(steps.mid_episode) and steps.initial_obs is None:
        _settle_starts(steps)
    if steps.next_obs is None:
        _derive_next_obs(steps)
    if options.discrete is not None or options.n_actions is not None:
        still_declared = steps.n_actions if options.discrete else None
        steps.discrete = options.discrete
        steps.n_actions = still_declared if options.n_actions is None else options.n_actions
    return Transitions(
        steps.obs,
        steps.action,
        steps.reward,
        steps.next_obs,
        steps.terminated,
        steps.truncated,
        steps.episode,
        steps.initial_obs,
        steps.n_actions,
        steps.weight,
        discrete=steps.discrete,
        notes=steps.notes,
        outcomes=steps.outcomes,
        segment=steps.segment,
        propensity=steps.propensity,
    )


def _settle_ends(steps: Steps, options: Options) -> None:
    """Leaves `terminated` and `truncated` as the only flags."""
    if steps.terminated is None and steps.truncated is None:
        steps.terminated, notes = split_done(steps.done, steps.last_rows(), steps.mid_episode, options)
        steps.notes += notes
    elif options.explains_ends:
        option = spelled("done_means" if options.done_means else "time_limit")
        steps.notes.append(f"The log says why its episodes ended, so {option} was not used.")
    nowhere = np.zeros(len(steps.reward), dtype=bool)
    done, cut, truncated = (nowhere if flag is None else flag for flag in (steps.done, steps.cut, steps.truncated))
    if steps.terminated is None:
        steps.terminated = done & ~truncated
    steps.truncated = truncated | ((done | np.r_[cut[:-1], False]) & ~steps.terminated)
    steps.done = steps.cut = None


def _settle_starts(steps: Steps) -> None:
    first = np.roll(steps.last_rows(), 1)
    first[steps.mid_episode] = False
    if not first.any():
        raise InputError(f"no episode starts within the log; give the start states with {spelled('initial_obs')}")
    steps.initial_obs = take(steps.obs, first)


def _derive_next_obs(steps: Steps) -> None:
    """A row leads to the next one. A terminal row leads to its own obs, and any other last row is no transition."""
    if steps.initial_obs is not None and not len(steps.mid_episode):
        steps.notes.append("With no next observations in the log, its rows were taken to be in time order.")
    last = steps.last_rows()
    lost = last & ~steps.terminated
    if lost.all():
        raise InputError(
            f"no row has a next observation or a row after it in its episode; name them with {spelled('next_obs')}"
        )
    successor = np.flatnonzero(~lost)
    successor += ~last[~lost]
    next_obs = take(steps.obs, successor)
    del successor
    if lost.any():
        steps.truncated[:-1] |= lost[1:] & ~last[:-1]
        steps.keep(~lost)
        steps.notes.append(
            f"Of {len(lost):,} rows, {len(lost) - count(next_obs):,} end a truncated or unfinished episode and have no "
            "next observation, so they are not transitions."
        )
    steps.next_obs = next_obs
