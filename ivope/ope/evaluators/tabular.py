"""`tabular`: the exact answer on a finite problem's counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ivope.iv import Settings
from ivope.ope.study import Finding, Study
from ivope.ope.trust.finite import counts_of, finite_finding

NOT_FINITE = "tabular needs discrete actions and states that recur, which this log lacks. Use the auto estimator."


@dataclass(frozen=True, kw_only=True)
class Tabular(Settings):
    """Dynamic programming on the logged frequencies. An action that a state lacks is like that state's others."""

    name: ClassVar[str] = "tabular"

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        return [
            replace(finite_finding(study, counts, allow_for_fit=False), chosen=None, why=None)
            if (counts := counts_of(study))
            else Finding(math.nan, flags=[NOT_FINITE])
            for study in studies
        ]
