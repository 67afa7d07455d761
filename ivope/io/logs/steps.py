"""What a reader found in a log. `finish.py` completes it into `Transitions`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ivope.io.logs.extras import read_extras
from ivope.io.logs.options import Options
from ivope.io.spaces import action_arguments
from ivope.ope.data import actions, fields
from ivope.ope.data.observations import take
from ivope.ope.data.runs import group
from ivope.ope.data.schema import Schema
from ivope.ope.data.transitions import Transitions, check_lengths

CHECKS: dict[str, Any] = {
    "reward": fields.column,
    "obs": fields.observations,
    "next_obs": fields.observations,
    "action": actions.checked,
    "terminated": fields.flags,
    "truncated": fields.flags,
    "done": fields.flags,
    "cut": fields.flags,
    "final_obs": fields.flags,
    "borrowed": fields.flags,
    "no_next": fields.flags,
    "episode": fields.labels,
    "weight": lambda name, value: fields.weights(value),
    "outcomes": lambda name, value: fields.outcomes(value),
    "segment": fields.labels,
    "propensity": fields.column,
    "allowed": fields.masks,
    "kept": lambda name, value: value,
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
    final_obs: Any = None  # the row is no step, and only holds the observation that the row before led to
    no_next: Any = None  # the row's next_obs was left empty
    borrowed: Any = None
    episode: Any = None
    weight: Any = None
    outcomes: Any = None  # a dict of columns by name
    segment: Any = None
    propensity: Any = None
    allowed: Any = None
    kept: Any = None
    schema: Schema | None = None
    initial_obs: Any = None
    mid_episode: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # rows that begin a record only
    discrete: bool | None = None
    n_actions: int | None = None
    action_labels: list[Any] | None = None
    more_actions: bool = False  # a policy may take actions beyond `action_labels`
    own: bool = False  # from `Transitions`, whose maker said where episodes end
    checked: bool = False
    notes: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the options that the reader acted on

    @classmethod
    def of(cls, data: Transitions) -> "Steps":
        arguments: dict[str, Any] = data.arguments() | {"notes": list(data.notes)}
        return cls(**arguments, more_actions=not data.n_actions_declared, own=True)

    def declare_actions(self, space: Any) -> None:
        """From a Gymnasium space, its stand-in, or Minari's description. `action` holds the environment's values."""
        arguments = action_arguments(space)
        self.notes += arguments.pop("notes", [])
        vars(self).update(arguments)

    def read_infos(
        self, options: Options, names: list[str], read: Callable[[str], Any], cells: Callable[[str], Any] | None = None
    ) -> None:
        """Reads the outcomes and other extras that `options` asks for, from columns or `info` entries."""
        found = read_extras(options, names, read, cells)
        vars(self).update(found)
        self.used |= set(options.extras)

    def check(self) -> None:
        """Run before rows are moved or dropped, so that errors give the source's own row numbers."""
        for name, check in CHECKS.items():
            if getattr(self, name) is not None:
                setattr(self, name, check(name, getattr(self, name)))
        check_lengths({name: getattr(self, name) for name in CHECKS})

    def keep(self, rows: np.ndarray) -> None:
        """Selects rows one array at a time, so that only one is ever held twice."""
        if len(self.mid_episode):
            self.mid_episode = np.flatnonzero(ends_at(self.mid_episode + 1, len(self.reward))[rows])
        for name in CHECKS:
            if getattr(self, name) is not None:
                setattr(self, name, take(getattr(self, name), rows))

    def group_episodes(self) -> None:
        if self.episode is not None and (order := group(self.episode)[0]) is not None:
            self.keep(order)

    def any_of(self, *names: str) -> np.ndarray:
        """bool [n]: one of these flags is set."""
        rows = np.zeros(len(self.reward), dtype=bool)
        for flag in (getattr(self, name) for name in names):
            if flag is not None:
                rows |= flag
        return rows

    def last_rows(self) -> np.ndarray:
        """bool [n]: a record stops at this row. Episodes must not be interleaved."""
        last = self.any_of("terminated", "truncated", "done", "cut")
        last[-1] = True
        if self.episode is not None:
            last[:-1] |= self.episode[1:] != self.episode[:-1]
        return last


def ends_at(stops: Any, rows: int) -> np.ndarray:
    """bool [rows], set on the row before each of `stops`."""
    last = np.zeros(rows, dtype=bool)
    last[np.asarray(stops) - 1] = True
    return last
