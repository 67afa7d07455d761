"""A log of transitions, checked once so that nothing downstream has to."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.files import PathLike, atomic_path
from ivope.ope.data import actions, fields
from ivope.ope.data.copies import original_runs
from ivope.ope.data.neighbours import like_rows
from ivope.ope.data.observations import Layout, Observations, apply, parts, row_hashes, same, take
from ivope.ope.data.runs import Runs
from ivope.ope.data.schema import Encoded, Schema, arrow_columns, is_frame

FORMAT = 2
HEADER = "ivope"  # the entry of a saved log that holds its JSON header

# The arguments that hold one entry a row.
ROW_FIELDS = (
    *("obs", "next_obs", "action", "reward", "terminated", "truncated", "episode", "weight"),
    *("outcomes", "segment", "propensity", "allowed", "kept", "borrowed"),
)
_IN_HEADER = ("discrete", "n_actions", "notes", "action_labels", "checked")


class Transitions:
    """Logged steps, one a row. Arrays that are already in the right form are shared, not copied, and never changed.

    Args:
        obs, next_obs: an array [n, ...], a dict of such arrays, or a pandas or Polars frame.
        action: text, one column of whole numbers from 0, or a few columns of integers are discrete. Anything else is
            continuous. Discrete actions are then held as positions in `action_labels`.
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
        action_labels: every discrete action, as `action` spells them, if more than the log shows.
        allowed: bool [n, actions], which actions could be taken.
        kept: a frame or dict of columns that are no part of the state, for `column:NAME` policies.
        schema, borrowed, checked: set by readers: the table that `obs` encodes; the rows whose `next_obs` is that of
            a like row; and whether the episode boundaries have been checked against the rows.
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
        action_labels: Sequence[Any] | None = None,
        allowed: Any = None,
        kept: Any = None,
        schema: Schema | None = None,
        borrowed: Any = None,
        checked: bool = False,
    ) -> None:
        if is_frame(obs) and is_frame(next_obs):
            schema, obs, next_obs = _encoded(obs, next_obs)
        before = fields.observations("obs", obs)
        after = before if next_obs is obs else fields.observations("next_obs", next_obs)
        self.action = actions.checked("action", action)
        self.reward = fields.floats(fields.column("reward", reward))
        self.terminated = fields.flags("terminated", terminated)
        self.truncated = np.zeros(len(self), bool) if truncated is None else fields.flags("truncated", truncated)
        self.borrowed = np.zeros(len(self), bool) if borrowed is None else fields.flags("borrowed", borrowed)
        self.episode = None if episode is None else fields.labels("episode", episode)
        self.weight = None if weight is None else fields.weights(weight)
        self.outcomes = {} if outcomes is None else fields.outcomes(outcomes)
        self.segment = None if segment is None else fields.labels("segment", segment)
        self.propensity = None if propensity is None else fields.column("propensity", propensity)
        self.allowed = None if allowed is None else fields.masks("allowed", allowed)
        self.kept = kept if kept is None or isinstance(kept, Encoded) else Encoded.of(kept)
        check_lengths({"obs": before, "next_obs": after} | {name: getattr(self, name) for name in ROW_FIELDS[2:]})

        fields.check_same_shapes("next_obs", after, before)
        self.obs: Observations = apply(lambda a, b: a.astype(np.result_type(a, b), copy=False), before, after)
        self.next_obs: Observations = apply(lambda a, b: b.astype(a.dtype, copy=False), self.obs, after)
        self.schema = schema
        if schema and is_frame(initial_obs):
            initial_obs = schema.encode(initial_obs, _refuse_unseen)
        self.initial_obs = None if initial_obs is None else fields.start_states(initial_obs, self.obs)

        if self.allowed is not None and n_actions is None and action_labels is None:
            n_actions = self.allowed.shape[1]
        self.n_actions_declared = n_actions is not None or action_labels is not None
        self.action, self.n_actions, self.labels = actions.encode(self.action, n_actions, discrete, action_labels)
        self.discrete = self.n_actions is not None
        if self.propensity is not None:
            self.propensity = fields.propensities(self.propensity, self.discrete)
        if self.allowed is not None:
            self._check_allowed(self.allowed)
        self.notes, self.checked = tuple(notes), checked

    def _check_allowed(self, allowed: np.ndarray) -> None:
        if allowed.shape[1] != self.n_actions:
            raise InputError(f"allowed has {allowed.shape[1]} columns; give one for each of {self.n_actions} actions")
        if (barred := ~allowed[np.arange(len(self)), self.action]).any():
            raise InputError(
                f"row {barred.argmax()} takes an action that allowed rules out; each row must hold the actions that "
                "were allowed before its step, true where allowed"
            )

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} rows; obs {self.layout.describe()}; {self.describe_actions()})"

    @property
    def action_labels(self) -> list[Any] | None:
        """What each discrete action is called, in the order of a policy's probabilities. None for continuous ones."""
        return None if self.n_actions is None else list(self.labels or range(self.n_actions))

    @property
    def named_action(self) -> np.ndarray:
        """`action` as it was logged: labels, where there are any."""
        if self.labels is None:
            return self.action
        return np.array(self.labels, object if isinstance(self.labels[-1], str) else None)[self.action]

    @property
    def layout(self) -> Layout:
        masked = 0 if self.allowed is None else self.allowed.shape[1]
        kept = None if self.kept is None else self.kept.schema
        return replace(Layout.of(self.obs), schema=self.schema, masked=masked, kept=kept)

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
        return self.runs.first_rows if self.initial_obs is None else None

    @cached_property
    def start_obs(self) -> Observations:
        """The start states, which a policy's value is averaged over."""
        if self.initial_obs is not None:
            return self.initial_obs
        return self.obs if self.runs.order is None and self.runs.first.all() else take(self.obs, self.start_rows)

    @cached_property
    def start_weights(self) -> np.ndarray:
        """For each run, a weight that makes the runs' first states a sample of the start states. 0 leaves it out."""
        if self.initial_obs is None:
            return np.ones(len(self.runs.starts))
        starts, firsts = row_hashes(self.initial_obs), row_hashes(take(self.obs, self.runs.first_rows))
        kinds, state = np.unique(np.r_[starts, firsts], return_inverse=True)
        wanted, found = (np.bincount(part, minlength=len(kinds)) for part in np.split(state, [len(starts)]))
        if wanted[found > 0].sum() < len(starts) / 2:
            return np.zeros(len(firsts))
        return (wanted / np.maximum(found, 1))[state[len(starts) :]]

    @cached_property
    def originals(self) -> np.ndarray:
        """For each run, the run that it is a copy of, or itself."""
        others: list[Any] = [self.action, self.reward, self.terminated, self.outcomes]
        others += [self.weight, self.propensity, self.allowed]
        others.append(None if self.borrowed.any() or self.next_obs is self.obs else self.next_obs)
        others.append(None if self.kept is None else self.kept.values)
        return original_runs(self.runs, self.obs, [each for each in others if each is not None and len(each)])

    @cached_property
    def next_rows(self) -> np.ndarray:
        """For each row, the row at its next_obs: the one after it, or else the most like. A terminal row is its own."""
        runs, places = self.runs, np.arange(len(self))
        linked = np.r_[~(runs.first | runs.broken)[1:], False] & ~runs.by_place(self.terminated)
        rows = runs.by_row(runs.rows(places + linked))
        if len(loose := np.flatnonzero((rows == places) & ~self.terminated)):
            rows[loose] = self.rows_like(take(self.next_obs, loose))
        return rows

    def rows_like(self, obs: Observations) -> np.ndarray:
        """For each observation, a row with an equal one, or else with the most like."""
        bare = replace(Layout.of(self.obs), schema=self.schema)
        return like_rows(bare.flatten(obs), bare.flatten(self.obs), bare.levels)

    @cached_property
    def start_segments(self) -> np.ndarray | None:
        """The segment of each start state. One from `initial_obs` has that of the first row with its observation."""
        if self.segment is None or self.start_rows is not None:
            return None if self.segment is None else self.segment[self.start_rows]
        rows, starts = np.r_[self.runs.first_rows, np.arange(len(self))], row_hashes(self.start_obs)
        _, first, kind = np.unique(np.r_[row_hashes(self.obs)[rows], starts], return_index=True, return_inverse=True)
        found = first[kind[len(rows) :]]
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

    def arguments(self) -> dict[str, Any]:
        """The arguments that make this log again."""
        declared = self.n_actions_declared
        return {name: getattr(self, name) for name in (*ROW_FIELDS, "initial_obs", "schema", "notes", "checked")} | {
            "action": self.named_action,
            "discrete": self.discrete,
            "n_actions": self.n_actions if declared else None,
            "action_labels": self.labels,
        }

    def subset(self, rows: np.ndarray | slice, **changes: Any) -> "Transitions":
        """The log of these rows, with the same columns and actions."""
        whole: dict[str, Any] = self.arguments() | {"n_actions": self.n_actions}
        whole |= {name: take(whole[name], rows) for name in ROW_FIELDS if whole[name] is not None}
        if self.next_obs is self.obs:
            whole["next_obs"] = whole["obs"]
        part = Transitions(**whole | changes)
        part.n_actions_declared = self.n_actions_declared
        return part

    def of_segment(self, label: Any) -> "Transitions":
        """The episodes of one segment."""
        assert self.segment is not None
        if self.initial_obs is not None:
            return self.subset(slice(None), initial_obs=take(self.initial_obs, self.start_segments == label))
        return self.of_runs(self.start_segments == label)

    def of_runs(self, chosen: np.ndarray, **changes: Any) -> "Transitions":
        """The runs where `chosen` [runs] is true. One that stops with no flag is marked truncated."""
        rows, truncated = chosen[self.episode_index], self.truncated.copy()
        truncated[self.runs.last_rows] |= ~self.terminated[self.runs.last_rows]
        return self.subset(rows, truncated=truncated[rows], **changes)

    def to_frame(self) -> Any:
        """A pandas frame, to train on: the observation's columns, then the action, reward and what else rows hold."""
        import pandas as pd

        if self.schema:
            columns = self.schema.restore(np.asarray(self.obs).reshape(len(self), -1))
        else:
            columns = {key or "obs": part for key, part in parts(self.obs).items()}
        others = {"action": self.named_action, "episode": self.episode_index} | self.outcomes
        others |= {name: getattr(self, name) for name in ("reward", "terminated", "propensity", "weight", "segment")}
        others |= {} if self.kept is None else self.kept.schema.restore(self.kept.values)
        columns |= {name: values for name, values in others.items() if name not in columns and values is not None}
        return pd.DataFrame({name: list(values) if values.ndim > 1 else values for name, values in columns.items()})

    def save(self, path: PathLike) -> None:
        """Writes an .npz file that `ivope.load` reads back identically."""
        arguments = self.arguments() | {"action": self.action, "kept": None if self.kept is None else self.kept.values}
        header = {name: arguments[name] for name in _IN_HEADER} | {
            "format": FORMAT,
            "keys": self.layout.keys,
            "outcomes": list(self.outcomes),
            "schema": self.schema and self.schema.document(),
            "kept": self.layout.kept and self.layout.kept.document(),
        }
        arguments["borrowed"] = self.borrowed if self.borrowed.any() else None
        arguments["next_obs"] = None if self.next_obs is self.obs else self.next_obs
        arrays: dict[str, Any] = {HEADER: np.array(json.dumps(header))}
        for name in (*ROW_FIELDS, "initial_obs"):
            if isinstance(value := arguments[name], dict):
                # Numbered, since a key may hold characters that an archive's names cannot.
                arrays |= {f"{name}.{index}": part for index, part in enumerate(value.values())}
            elif value is not None:
                arrays[name] = value
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)


def saved_log(arrays: Mapping[str, Any]) -> Transitions:
    """From the entries of a file that `Transitions.save` wrote."""
    header = json.loads(str(arrays[HEADER]))
    if header["format"] not in range(1, FORMAT + 1):
        raise InputError(f"it is in log format {header['format']}, and this ivope reads format {FORMAT}; upgrade ivope")
    arguments = {name: header[name] for name in _IN_HEADER if name in header}
    for name in (*ROW_FIELDS, "initial_obs"):
        if f"{name}.0" in arrays:
            keys = header["outcomes" if name == "outcomes" else "keys"]
            arguments[name] = {key: arrays[f"{name}.{index}"] for index, key in enumerate(keys)}
        elif name in arrays:
            arguments[name] = arrays[name]
    arguments.setdefault("next_obs", arguments["obs"])
    if header.get("schema"):
        arguments["schema"] = Schema.of_document(header["schema"])
    if header.get("kept"):
        arguments["kept"] = Encoded(Schema.of_document(header["kept"]), arrays["kept"])
    if labels := header.get("action_labels"):
        arguments["action"] = np.array(labels, object if isinstance(labels[-1], str) else None)[arrays["action"]]
    data = Transitions(**arguments)
    data.n_actions_declared = header["n_actions"] is not None
    return data


def _encoded(obs: Any, next_obs: Any) -> tuple[Schema, np.ndarray, np.ndarray]:
    """Two frames, whose columns are paired by name if they have the same names, and else by place."""
    before, after = arrow_columns(obs), arrow_columns(next_obs)
    if len(before) != len(after):
        raise InputError(f"obs has {len(before)} columns but next_obs has {len(after)}; they must have the same")
    following = [after[name] for name in before] if before.keys() == after.keys() else after.values()
    schema, (first, second) = Schema.fit(list(before), zip(before.values(), following, strict=True))
    return schema.with_gaps_of(obs), first, first if next_obs is obs else second


def _refuse_unseen(name: str, row: int) -> None:
    raise InputError(f"row {row} of initial_obs has a value of {name!r}, or a gap, that no row of the log has")


def check_lengths(columns: Mapping[str, Any]) -> None:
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
