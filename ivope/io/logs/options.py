"""What a caller can tell `load` about a log."""

from collections.abc import Sequence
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
        done_means: "terminated" or "truncated": what every end is, in a log that does not tell the two apart.
        time_limit: in such a log, episodes of this many steps timed out and the rest terminated.
        discrete, n_actions: override the reading of the actions.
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
    done_means: str | None = None
    time_limit: int | None = None
    discrete: bool | None = None
    n_actions: int | None = None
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
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for option, choices in (("done_means", DONE_MEANS), ("decimal", DECIMALS)):
            if getattr(self, option) not in (None, *choices):
                raise unknown(spelled(option), getattr(self, option), map(repr, choices))
        for option in ("time_limit", "max_gb"):
            value = getattr(self, option)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise InputError(f"{spelled(option)} must be a positive number, not {value!r}")
        if self.done_means and self.time_limit:
            raise InputError(f"give {spelled('done_means')} or {spelled('time_limit')}, not both")
        for option, value in self.named_columns.items():
            names = value if isinstance(value, list | tuple) and option in ("obs", "next_obs", "action") else [value]
            if not all(isinstance(name, str) for name in names):
                raise InputError(f"{spelled(option)} takes the name of a column, not a {type(value).__name__}")

    @property
    def named_columns(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in COLUMNS if getattr(self, option) is not None}

    @property
    def explains_ends(self) -> bool:
        return bool(self.done_means or self.time_limit)

    def refuse_columns(self, kind: str) -> None:
        """For formats whose fields are fixed: a named column would otherwise be ignored in silence."""
        for option in self.named_columns:
            raise InputError(f"{spelled(option)} names a column, but {kind} has fixed fields; leave it out")
