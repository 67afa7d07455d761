"""`auto`: the answer that the log supports best, with an interval for the whole error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ivope.iv import Settings
from ivope.ope.study import Finding, Study
from ivope.ope.trust.check import DOUBT, best_supported


@dataclass(frozen=True, kw_only=True)
class Auto(Settings):
    """The default estimator: exact on a finite problem, and otherwise a learned model and a model-free solve.

    Attributes:
        doubt: a row is flagged if the bias that the two routes leave unsettled passes this share of the values' range.
    """

    name: ClassVar[str] = "auto"

    doubt: float = DOUBT

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        return [best_supported(study, doubt=self.doubt) for study in studies]
