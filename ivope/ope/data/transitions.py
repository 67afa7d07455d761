"""A log of transitions, checked once so that nothing downstream has to."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.files import PathLike, atomic_path
from ivope.ope.data import fields
from ivope.ope.data.observations import Layout, Observations, apply, count, parts, row_codes, same, take
from ivope.ope.data.runs import Runs

FORMAT = 2
HEADER = "ivope"  # the entry of a saved log that holds its JSON header

_OBSERVED = ("obs", "next_obs", "initial_obs")
_COLUMNS = ("action", "reward", "terminated", "truncated", "episode", "weight", "segment", "propensity")


class Transitions:
    """Logged steps, one a row. Arrays that are already in the right form are shared, not copied, and never changed.

    Args:
        obs, next_obs: an array [n, ...], or a dict of such arrays.
        action: one column of whole numbers from 0 is discrete; anything else is continuous.
        reward: [n].
        terminated: the return ends with this row.
        truncated: only the record ends with this row. Both set means terminated.
        episode: an id a row. Episodes may then be interleaved, each in time order. Without it, an episode starts at
            row 0 and after each terminated or truncated row.
        initial_obs: the start states, in place of each episode's first row. Rows may then be in any order.
        n_actions: how many discrete actions there are, if more than the log shows.
        weight: weights each row in every loss. Its scale changes nothing.
        discrete: overrides the reading of `action`.
        notes: what the reader of a file assumed.
        outcomes: more numbers a row, by name, each summed as the reward is.
        segment: a label a row. An episode belongs to the segment of its first row.
        propensity: the logging policy's chance, or density, of each row's action.
    """

    def __init__(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = None,
        episode: Any = None,
        initial_obs: Any = None,
        n_actions: int | None = None,
        weight: Any = None,
        *,
        discrete: bool | None = None,
        notes: Iterable[str] = (),
        outcomes: Mapping[str, Any] | None = None,
        segment: Any = None,
        propensity: Any = None,
    ) -> None:
        before, after = fields.observations("obs", obs), fields.observations("next_obs", next_obs)
        action = fields.numbers("action", action)
        self.reward = fields.floats(fields.column("reward", reward))
        self.terminated = fields.flags("terminated", terminated)
        self.truncated = np.zeros(len(self), bool) if truncated is None else fields.flags("truncated", truncated)
        self.episode = None if episode is None else fields.labels("episode", episode)
        self.weight = None if weight is None else fields.weights(weight)
        self.outcomes = {} if outcomes is None else fields.outcomes(outcomes)
        self.segment = None if segment is None else fields.labels("segment", segment)
        self.action, self.n_actions = fields.actions(action, n_actions, discrete) if len(action) else (action, None)
        self.discrete = self.n_actions is not None
        self.propensity = None if propensity is None else fields.propensities(propensity, self.discrete)
        columns = {name: getattr(self, name) for name in _COLUMNS}
        check_lengths({"obs": before, "next_obs": after} | columns | {"outcomes": self.outcomes})

        fields.check_same_shapes("next_obs", after, before)
        self.obs: Observations = apply(lambda a, b: a.astype(np.result_type(a, b), copy=False), before, after)
        self.next_obs: Observations = apply(lambda a, b: b.astype(a.dtype, copy=False), self.obs, after)
        self.initial_obs = None if initial_obs is None else fields.start_states(initial_obs, self.obs)
        self.n_actions_declared = n_actions is not None
        self.notes = tuple(notes)
        self.action_labels: list[Any] | None = None

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} rows; obs {Layout.of(self.obs).describe()}; {self.describe_actions()})"

    def describe_actions(self) -> str:
        if self.discrete:
            return f"{self.n_actions} discrete action{'s' * (self.n_actions != 1)}"
        return f"continuous actions [{self.action.shape[1]}]"

    @cached_property
    def runs(self) -> Runs:
        any_order = self.initial_obs is not None
        return Runs.of(self.obs, self.next_obs, self.terminated, self.truncated, self.episode, any_order)

    @cached_property
    def episode_index(self) -> np.ndarray:
        """int64 [n]: which run each row belongs to, counting from 0."""
        return self.runs.by_row(np.cumsum(self.runs.first, dtype=np.int64) - 1)

    @cached_property
    def start_rows(self) -> np.ndarray | None:
        """The row of each start state, in the order of `episode_index`. None when `initial_obs` gives them."""
        return self.runs.rows(self.runs.starts) if self.initial_obs is None else None

    @cached_property
    def start_obs(self) -> Observations:
        """The start states, which a policy's value is averaged over."""
        return take(self.obs, self.start_rows) if self.initial_obs is None else self.initial_obs

    @cached_property
    def start_segments(self) -> np.ndarray | None:
        """The segment of each start state. One from `initial_obs` has that of the first row with its observation."""
        if self.segment is None or self.start_rows is not None:
            return None if self.segment is None else self.segment[self.start_rows]
        rows = np.r_[self.runs.rows(self.runs.starts), np.arange(len(self))]
        codes = row_codes(take(self.obs, rows), self.start_obs)
        found = np.unique(codes, return_index=True)[1][codes[-count(self.start_obs) :]]
        if (unseen := found >= len(rows)).any():
            raise InputError(
                f"start state {unseen.argmax()} of initial_obs is in no row, so it has no segment; "
                "leave out either segment or initial_obs"
            )
        return self.segment[rows[found]]

    @cached_property
    def time_limit(self) -> int | None:
        """The length at which episodes were stopped, if several of the longest were, and none went on in the next."""
        runs = self.runs
        longest = int(runs.lengths.max())
        places = (runs.starts + longest - 1)[runs.lengths == longest]
        places = places[(self.truncated & ~self.terminated)[runs.rows(places)]]
        if longest < 2 or len(places) < 2:
            return None
        resumed = same(take(self.next_obs, runs.rows(places[:-1])), take(self.obs, runs.rows(places[:-1] + 1)))
        return None if resumed.all() else longest

    @property
    def start_doubt(self) -> str | None:
        """Why the start states may be wrong, or None."""
        if self.initial_obs is not None or self.runs.broken_share <= 0.25:
            return None
        return (
            f"{self.runs.broken_share:.0%} of rows do not start at the next_obs of the row before, so the start states "
            "may be wrong: put the rows in time order, give episode if they are interleaved, or give initial_obs."
        )

    def save(self, path: PathLike) -> None:
        """Writes an .npz file that `ivope.load` reads back identically."""
        header = {
            "format": FORMAT,
            "keys": Layout.of(self.obs).keys,
            "discrete": self.discrete,
            "n_actions": self.n_actions if self.n_actions_declared else None,
            "notes": self.notes,
            "outcomes": list(self.outcomes),
        }
        arrays: dict[str, Any] = {HEADER: np.array(json.dumps(header))}
        for name in (*_OBSERVED, *_COLUMNS, "outcomes"):
            value = getattr(self, name)
            if isinstance(value, dict):
                # Numbered, since a key may hold characters that an archive's names cannot.
                arrays |= {f"{name}.{index}": part for index, part in enumerate(value.values())}
            elif value is not None:
                arrays[name] = value
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)


def saved_arguments(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Transitions`, from the entries of a file that `Transitions.save` wrote."""
    header = json.loads(str(arrays[HEADER]))
    if header["format"] not in range(1, FORMAT + 1):
        raise InputError(f"it is in log format {header['format']}, and this ivope reads format {FORMAT}; upgrade ivope")
    arguments = {name: arrays[name] for name in _OBSERVED + _COLUMNS if name in arrays}
    for name in _OBSERVED:
        if f"{name}.0" in arrays:
            arguments[name] = {key: arrays[f"{name}.{index}"] for index, key in enumerate(header["keys"])}
    arguments["outcomes"] = {key: arrays[f"outcomes.{index}"] for index, key in enumerate(header.get("outcomes", ()))}
    return arguments | {name: header[name] for name in ("discrete", "n_actions", "notes")}


def check_lengths(columns: Mapping[str, Observations | None]) -> None:
    """Refuses columns that are empty or of unequal length."""
    lengths = {
        f"{name}[{key!r}]" if key else name: len(part)
        for name, value in columns.items()
        if value is not None
        for key, part in parts(value).items()
    }
    (reference, rows), *others = lengths.items()
    for name, length in others:
        if length != rows:
            raise InputError(
                f"{name} has {length:,} rows but {reference} has {rows:,}, so row {min(length, rows)} is incomplete; "
                "every field needs one entry a row"
            )
    if not rows:
        raise InputError(f"the log has no rows: {reference} is empty")
