"""Fitted Q evaluation (Le, Voloshin and Yue 2019): regress Q(s, a) on r + gamma E Q_old(s', a'), repeatedly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ivope.iv.estimators.network import NetworkEstimator
from ivope.iv.fit import Fit
from ivope.iv.setups.fixed_point import train_by_temporal_differences
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.counts import Table
from ivope.iv.solvers.last_layer import LastLayer
from ivope.iv.solvers.two_stage import Solution


@dataclass(frozen=True, kw_only=True)
class FQE(NetworkEstimator):
    """Gradient steps on a network, then exact regressions of its last layer until they settle.

    Attributes:
        ridge: pulls the last layer towards its trained value. It grows until the regressions settle.
    """

    name: ClassVar[str] = "fqe"
    usual_steps: ClassVar[int] = 2000

    ridge: float = 1e-2

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit:
        """Least squares on indicators is each cell's mean target."""
        q, losses = np.zeros(table.size), [table.loss(np.zeros(table.size))]
        for _ in range(500_000):
            q, old = table.outcome - table.others @ q, q
            if np.abs(q - old).max() < 1e-11 * table.problem.scale:
                return table.fit(q, [*losses, table.loss(q)])
        return table.fit(q, [*losses, table.loss(q)], converged=False)

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        networks = self.networks(setups, generator)
        curves = train_by_temporal_differences(setups, networks, self.schedule(setups[0]), generator)
        members = map(networks.member, range(len(setups)))
        lasts = (setup.last_layer(own, own.hidden) for setup, own in zip(setups, members, strict=True))
        return list(map(self._finish, lasts, curves))

    def _finish(self, last: LastLayer, losses: list[float]) -> Fit:
        sums = last.moments(last.features)
        outputs, width, _ = sums.gram.shape
        gram, response = torch.block_diag(*sums.gram), sums.response.flatten()
        carried = gram - sums.cross.flatten(0, 1)  # features times the next step's, discounted
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        penalty = identity.clone()
        penalty[::width, ::width] -= 1 / outputs  # the common level is free
        ridge = self.ridge / outputs
        while True:
            regression = torch.cholesky_inverse(torch.linalg.cholesky(gram + ridge * penalty))
            repeated = _repeat(regression @ carried, identity)
            if repeated is not None:
                break
            ridge *= 4
            if ridge > 1e6:
                raise FloatingPointError("the repeated regressions diverged")
        settled = repeated @ regression
        change, dual = (settled @ response).view(outputs, width), (sums.target @ settled).view(outputs, width)
        return last.fit(Solution(change.T.float(), (), dual.float()), last.features, losses)


def _repeat(step: Tensor, identity: Tensor, most_growth: float = 30.0) -> Tensor | None:
    """1 + step + step^2 + .., which is the regression repeated from zero, by doubling. None if it does not settle."""
    total, limit = identity, most_growth * float(step.norm() + identity.norm())
    for _ in range(24):
        total, step = total + step @ total, step @ step
        size = float(step.norm())
        if size < 1e-9:
            return total
        if not size < limit:
            break
    return None
