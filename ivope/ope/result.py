"""The result document."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ivope.errors import InputError, unknown
from ivope.files import PathLike, atomic_path

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
MAX_BYTES = 2**28
ROWS = ("estimates", "outcomes", "segments")


@dataclass(frozen=True)
class Estimate:
    """One estimator's answer for one policy. docs/results.md describes the fields."""

    policy: str
    estimator: str
    value: float | None
    low: float | None = None
    high: float | None = None
    truth: float | None = None
    seconds: float = 0.0
    status: str = "ok"
    flags: list[str] = field(default_factory=list)
    raw_value: float | None = None
    interval: str | None = None
    chosen: str | None = None
    why: str | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    outcome: str | None = None
    segment: str | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {key: value for key, value in fields.items() if value is not None or key not in ("outcome", "segment")}

    @property
    def rank_key(self) -> tuple[int, float, float]:
        """Best first. An unreliable row counts for its `low`, and comes last if it has none."""
        if self.value is None:
            return 2, 0.0, 0.0
        if self.status == "ok":
            return 0, -self.value, -math.inf
        return (1, -self.value, 0.0) if self.low is None else (0, -self.low, -self.value)


@dataclass(frozen=True)
class Difference:
    """A policy's value less that of `other`, or less the log's own return if `other` is None.

    `standard_error` is the part of the interval that scales with the confidence level: `low` is `value`, less 1.96
    standard errors, less a fixed allowance for what the log does not show.
    """

    policy: str
    other: str | None
    value: float
    low: float | None
    high: float | None
    standard_error: float | None = None


@dataclass(frozen=True, repr=False)
class Result:
    """Estimates for each policy and estimator. `differences` and the choice use the first estimator.

    `logs` describes each log used, with its own return and the policies judged on it.
    """

    gamma: float
    estimates: list[Estimate]
    differences: list[Difference] = field(default_factory=list)
    logs: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    selected: bool = False
    q_functions: Mapping[tuple[str, str], Callable[..., Any]] = field(default_factory=dict, compare=False)
    horizon: int | None = None
    outcomes: list[Estimate] = field(default_factory=list)
    segments: list[Estimate] = field(default_factory=list)

    @property
    def leading(self) -> list[Estimate]:
        """The first estimator's rows, best first."""
        first = self.estimates[0].estimator
        return sorted((row for row in self.estimates if row.estimator == first), key=lambda row: row.rank_key)

    @property
    def ranking(self) -> list[str]:
        return [row.policy for row in self.leading]

    @property
    def winner(self) -> str | None:
        """The first of the ranking, or None if every estimate failed."""
        best = self.leading[0]
        return None if best.value is None else best.policy

    @property
    def tied(self) -> list[str]:
        """The other policies that the log does not show to be worse than the winner."""
        winner, *others = self.ranking
        return [name for name in others if not self._shown_better(winner, name)]

    @property
    def beats_log(self) -> bool | None:
        """Whether the winner is shown to beat the logging policy. None if there is no interval for that."""
        gain = self.difference(self.ranking[0])
        return None if gain is None or gain.low is None else gain.low > 0

    def _shown_better(self, policy: str, other: str) -> bool:
        gain = self.difference(policy, other)
        return gain is not None and gain.low is not None and gain.low > 0

    def difference(self, policy: str, other: str | None = None) -> Difference | None:
        """`policy` less `other`, or less the log's own return. None where either is unknown."""
        names = list(dict.fromkeys(row.policy for row in self.estimates))
        for name in (policy, other):
            if name is not None and name not in names:
                raise unknown("policy", name, names)
        for known in self.differences:
            if (known.policy, known.other) == (policy, other):
                return known
            if (known.other, known.policy) == (policy, other):
                low, high = (None if end is None else -end for end in (known.high, known.low))
                return Difference(policy, other, -known.value, low, high, known.standard_error)
        return None

    def q(self, policy: str | None = None, estimator: str | None = None) -> Callable[..., Any]:
        """The fitted Q-function, by default the first row's: `q(obs)` is `[n, actions]`, `q(obs, action)` `[n]`."""
        first = self.estimates[0]
        key = first.policy if policy is None else policy, estimator or first.estimator
        if key not in self.q_functions:
            kept = ", ".join(map(str, self.q_functions)) or "none, as they are not saved with a result"
            raise InputError(f"there is no Q-function for {key}; this result has {kept}")
        return self.q_functions[key]

    def to_dict(self) -> dict[str, Any]:
        document = {
            "format": FORMAT,
            "gamma": self.gamma,
            "horizon": self.horizon,
            **{key: [row.to_dict() for row in getattr(self, key)] for key in ROWS},
            "ranking": self.ranking,
            "differences": [dataclasses.asdict(row) for row in self.differences],
            "logs": self.logs,
            "notes": self.notes,
            "settings": self.settings,
        }
        if self.selected:
            document |= {"winner": self.winner, "tied": self.tied, "beats_log": self.beats_log}
        return json.loads(json.dumps(document), parse_constant=lambda name: None)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_frame(self) -> "pd.DataFrame":
        """One row for each policy and estimator."""
        import pandas as pd

        return pd.DataFrame(self.to_dict()["estimates"])

    def save(self, path: PathLike) -> None:
        with atomic_path(path) as scratch:
            scratch.write_text(self.to_json() + "\n", encoding="utf-8")

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Result":
        if "kind" in document and document["kind"] != "evaluation":
            raise InputError(f"it holds a {document['kind']}, not an evaluation")
        result = cls(
            gamma=float(document["gamma"]),
            estimates=[_from_fields(Estimate, row) for row in document["estimates"]],
            outcomes=[_from_fields(Estimate, row) for row in document.get("outcomes", [])],
            segments=[_from_fields(Estimate, row) for row in document.get("segments", [])],
            differences=[_from_fields(Difference, row) for row in document.get("differences", [])],
            selected="winner" in document,
            **{key: document[key] for key in ("horizon", "logs", "notes", "settings") if key in document},
        )
        if not result.estimates:
            raise InputError("it holds no estimates")
        result.to_dict()  # fails here, not later, if a row is malformed
        return result

    @classmethod
    def load(cls, path: PathLike) -> "Result":
        with refusing(path):
            return cls.from_dict(read_document(path))

    def log_wandb(self, run: Any = None, *, project: str | None = None) -> None:
        """Logs to your W&B `run`, which stays open, or to a new run in `project`. docs/reports.md has the rest."""
        from ivope.report.tracking import log_document

        log_document(self.to_dict(), run, project)

    def __repr__(self) -> str:
        from ivope.report.terminal import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ivope.report.page import notebook_html

        return notebook_html(self.to_dict())


def read_document(path: PathLike) -> dict[str, Any]:
    """A saved result of any kind. Call it under `refusing`."""
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MB")
    document = json.loads(Path(path).read_bytes())
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    if document["format"] != FORMAT:
        raise ValueError(f"it is in format {document['format']}, and this ivope reads format {FORMAT}")
    return document


@contextmanager
def refusing(path: PathLike) -> Iterator[None]:
    """Turns what a missing or malformed result file raises into an error that names the file."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {path} as a result: {cause}; give a file from Result.save or --out") from error


def _from_fields(kind: type, row: dict[str, Any]) -> Any:
    return kind(**{known.name: row[known.name] for known in dataclasses.fields(kind) if known.name in row})
