"""`ips` and `snips`: the logged rewards, weighted by how much likelier the policy was to act so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ivope.ope.importance.weighting import Weighting
from ivope.ope.study import Finding, Study


@dataclass(frozen=True)
class IPS:
    """Inverse propensity scoring, per decision: the sum over t of gamma^t mean(rho_t r_t)."""

    name: ClassVar[str] = "ips"
    normalise: ClassVar[bool] = False

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        weightings = map(Weighting.of, studies)
        return [each.finding(each.study.log.reward[each.steps.rows], self.normalise) for each in weightings]


@dataclass(frozen=True)
class SNIPS(IPS):
    """The same, with each step's weights divided by their mean."""

    name: ClassVar[str] = "snips"
    normalise: ClassVar[bool] = True


@dataclass(frozen=True)
class WIS(SNIPS):
    """`snips`, under the name that it has over several steps."""

    name: ClassVar[str] = "wis"
