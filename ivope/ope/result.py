"""The result document."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ivope.errors import InputError, unknown
from ivope.files import PathLike, atomic_path
from ivope.ope import choice
from ivope.ope.estimates import Difference, Estimate

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Difference", "Estimate", "Result", "read_document", "refusing"]

FORMAT = 1
MAX_BYTES = 2**28
ROWS = ("estimates", "outcomes", "segments")
CHOICE = ("winner", "best_guess", "tied", "no_worse", "unknown", "beats_log", "baseline", "margin", "better", "passed")


@dataclass(frozen=True, repr=False)
class Result:
    """Estimates for each policy and estimator. `differences` and the choice use the first estimator.

    `logs` describes each log used, with its own return and the policies judged on it. `baseline` is the policy that
    the others must beat by over `margin`, or None for the log's own return. docs/results.md has the rest.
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
    baseline: str | None = None
    margin: float = 0.0

    @property
    def one_step(self) -> bool:
        """Whether every logged episode is one decision, so that the discount and the horizon play no part."""
        return bool(self.logs) and all(log.get("one_step") for log in self.logs)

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
    def best_guess(self) -> str | None:
        """The policy with the highest estimate. It is not the winner if the log supports another better."""
        values = {row.policy: row.value for row in self.leading if row.value is not None}
        return max(values, key=values.__getitem__, default=None)

    @property
    def tied(self) -> list[str]:
        """The other policies that the log does not show to be worse than the winner: `no_worse` and `unknown`."""
        return self._standing("no worse", "unknown")

    @property
    def no_worse(self) -> list[str]:
        """Those that the log measures soundly, and finds within the error of the winner."""
        return self._standing("no worse")

    @property
    def unknown(self) -> list[str]:
        """Those that the log cannot compare with the winner. They may be far better or far worse."""
        return self._standing("unknown")

    def _standing(self, *standings: choice.Standing) -> list[str]:
        best, *others = self.leading
        gaps = [(row, self._differences.get((best.policy, row.policy))) for row in others]
        return [row.policy for row, gap in gaps if choice.standing(best, row, gap) in standings]

    @property
    def beats_log(self) -> bool | None:
        """Whether the winner is shown to beat the logging policy. None if there is no interval for that."""
        gain = self.difference(self.ranking[0])
        return None if gain is None or gain.low is None else gain.low > 0

    @property
    def candidates(self) -> list[Estimate]:
        """`leading`, without the baseline."""
        return [row for row in self.leading if row.policy != self.baseline]

    @property
    def leads(self) -> list[choice.Lead]:
        """Each candidate's lead over the baseline, best first, with bounds that allow for their number."""
        if self.baseline is None:
            bases = {name: (log["return"], log["low"], log["high"]) for log in self.logs for name in log["policies"]}
        else:
            (base,) = [row for row in self.leading if row.policy == self.baseline]
            bases = dict.fromkeys(self.ranking, (base.value, base.low, base.high))
        rows = self.candidates
        gains = [(row, self._differences.get((row.policy, self.baseline))) for row in rows]
        return [choice.Lead.of(row, gain, bases.get(row.policy), len(rows), self.margin) for row, gain in gains if gain]

    @property
    def passed(self) -> list[str]:
        """The candidates that are `ok` and beat the baseline by over the margin, best first."""
        return [lead.policy for lead in self.leads if lead.passes]

    @property
    def better(self) -> bool:
        """Whether any candidate has `passed`."""
        return bool(self.passed)

    @cached_property
    def _differences(self) -> dict[tuple[str, str | None], Difference]:
        mirrored = [known.reversed() for known in self.differences if known.other is not None]
        return {(known.policy, known.other): known for known in [*mirrored, *self.differences]}

    def difference(self, policy: str, other: str | None = None) -> Difference | None:
        """`policy` less `other`, or less the log's own return. None where either is unknown."""
        names = list(dict.fromkeys(row.policy for row in self.estimates))
        for name in (policy, other):
            if name is not None and name not in names:
                raise unknown("policy", name, names)
        return self._differences.get((policy, other))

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
            document |= {key: getattr(self, key) for key in CHOICE}
            document["leads"] = [dataclasses.asdict(lead) for lead in self.leads]
        return json.loads(json.dumps(document), parse_constant=lambda name: None)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_frame(self, rows: str = "estimates") -> "pd.DataFrame":
        """One row for each policy and estimator, of the `estimates`, the `outcomes` or the `segments`."""
        import pandas as pd

        if rows not in ROWS:
            raise unknown("kind of row", rows, ROWS)
        return pd.DataFrame(self.to_dict()[rows])

    def save(self, path: PathLike) -> None:
        with atomic_path(path) as scratch:
            scratch.write_text(self.to_json() + "\n", encoding="utf-8")

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "Result":
        if "kind" in document and document["kind"] != "evaluation":
            raise InputError(f"it holds a {document['kind']}, not an evaluation")
        plain = "horizon", "logs", "notes", "settings", "baseline", "margin"
        result = cls(
            gamma=float(document["gamma"]),
            estimates=[_from_fields(Estimate, row) for row in document["estimates"]],
            outcomes=[_from_fields(Estimate, row) for row in document.get("outcomes", [])],
            segments=[_from_fields(Estimate, row) for row in document.get("segments", [])],
            differences=[_from_fields(Difference, row) for row in document.get("differences", [])],
            selected="winner" in document,
            **{key: document[key] for key in plain if key in document},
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
