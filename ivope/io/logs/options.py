"""What a caller can tell `load` about a log."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from ivope.errors import InputError, unknown
from ivope.io.tables.names import spelled as spelled

# The fields that a column or an array can be named for, and what each holds.
COLUMNS = {
    "obs": "the observation",
    "next_obs": "the next observation",
    "action": "the action",
    "reward": "the reward",
    "terminated": "the flag that ends the return",
    "truncated": "the flag that ends only the record",
    "done": "a flag for either kind of end",
    "start": "the flag on an episode's first row",
    "episode": "the episode's id",
    "step": "the time that orders an episode's rows",
    "weight": "the row's weight",
}
# What a column or an `info` entry can be named for. These are read only when asked for.
EXTRAS = {
    "propensity": "the logging policy's chance, or density, of the logged action",
    "outcomes": "another number to sum as the reward is, such as a cost",
    "segment": "a label, for a value in each kind of start state",
    "allowed": "the actions that could be taken: a column of lists, or NAME_LABEL for each action",
    "keep": "columns for column:NAME policies to read",
}
_LISTS = ("outcomes", "keep", "categorical")
_OF_EPISODES = ("next_obs", "terminated", "truncated", "done", "start", "episode", "step", "done_means", "time_limit")
DONE_MEANS = ("terminated", "truncated")
DECIMALS = (".", ",")
MAX_GB = 16.0

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Options:
    """The options of `ivope.load`.

    Attributes:
        obs, next_obs, action: a column, a list of columns, or the stem of numbered ones. "" means there is none.
        reward, terminated, truncated, done, start, episode, step, weight: a column. "" means there is none.
        propensity, segment, allowed, outcomes, keep: columns or `info` entries, as `EXTRAS` describes them.
        one_step: each row is a whole episode.
        categorical: columns whose cells are labels, whatever they look like.
        as_flagged: believe the end flags, and do not check them against the rows.
        done_means: "terminated" or "truncated": what every end is, in a log that does not tell the two apart.
        time_limit: episodes of this many steps timed out, flagged or not. In such a log, the rest terminated.
        discrete, n_actions, action_labels: override the reading of the actions.
        rescale: (low, high), the range that the stored actions' [-1, 1] stands for.
        initial_obs: the start states, or the path of an .npy file of them.
        actions: the actions that go with a sequence of dm-env timesteps.
        decimal, encoding: a text table's decimal mark and encoding.
        max_gb: the most gigabytes of arrays that a file may declare.
    """

    obs: Names = None
    next_obs: Names = None
    action: Names = None
    reward: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    done: str | None = None
    start: str | None = None
    episode: str | None = None
    step: str | None = None
    weight: str | None = None
    propensity: str | None = None
    segment: str | None = None
    allowed: str | None = None
    outcomes: Sequence[str] = ()
    keep: Sequence[str] = ()
    categorical: Sequence[str] = ()
    one_step: bool = False
    as_flagged: bool = False
    done_means: str | None = None
    time_limit: int | None = None
    discrete: bool | None = None
    n_actions: int | None = None
    action_labels: Sequence[Any] | None = None
    rescale: Any = None
    initial_obs: Any = None
    actions: Any = None
    decimal: str | None = None
    encoding: str = "utf-8"
    max_gb: float = MAX_GB

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise unknown("log option", name, known)
        given = {name: value for name, value in given.items() if value is not None}
        given |= {
            name: list(given[name]) for name in given.keys() & COLUMNS if hasattr(given[name], "get_loc")
        }  # Index
        for name in given.keys() & _LISTS:
            several = isinstance(given[name], Iterable) and not isinstance(given[name], str | Mapping)
            given[name] = tuple(given[name]) if several else (given[name],)
        return cls(**given)

    def __post_init__(self) -> None:
        for option, choices in (("done_means", DONE_MEANS), ("decimal", DECIMALS)):
            if getattr(self, option) not in (None, *choices):
                raise unknown(spelled(option), getattr(self, option), map(repr, choices))
        if isinstance(self.action_labels, str):
            raise InputError(f"{spelled('action_labels')} takes a list of labels")
        for option in ("time_limit", "max_gb"):
            value = getattr(self, option)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise InputError(f"{spelled(option)} must be a positive number, not {value!r}")
        if self.done_means and self.time_limit:
            raise InputError(f"give {spelled('done_means')} or {spelled('time_limit')}, not both")
        for option in (option for option in _OF_EPISODES if self.one_step and getattr(self, option)):
            raise InputError(f"with {spelled('one_step')} each row is a whole episode; leave out {spelled(option)}")
        for option, value in (self.named_columns | self.extras | {"categorical": self.categorical}).items():
            several = isinstance(value, list | tuple) and option in ("obs", "next_obs", "action", *_LISTS)
            names = value if several else [value]
            if not all(isinstance(name, str) for name in names):
                raise InputError(f"{spelled(option)} takes the name of a column, not a {type(value).__name__}")

    @property
    def named_columns(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in COLUMNS if getattr(self, option) is not None}

    @property
    def extras(self) -> dict[str, Any]:
        given = {option: getattr(self, option) for option in EXTRAS}
        return {option: value for option, value in given.items() if not isinstance(value, str | tuple | None) or value}

    @property
    def wanted_extras(self) -> list[tuple[str, str]]:
        """Each extra's option, and the name that it gives."""
        return [(key, name) for key, value in self.extras.items() for name in (value if key in _LISTS else [value])]

    @property
    def info_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.wanted_extras))

    @property
    def explains_ends(self) -> bool:
        return bool(self.done_means or self.time_limit)

    def refuse_columns(self, kind: str) -> None:
        """For formats whose fields are fixed: a named column would otherwise be ignored in silence."""
        for option in self.named_columns:
            raise InputError(f"{spelled(option)} names a column, but {kind} has fixed fields; leave it out")
