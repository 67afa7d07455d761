"""Regressions of several kinds, each fitted once for each member of the ensemble.

A regression maps inputs `[members, n, inputs]` to means `[members, n, targets]`. Its inputs are the action's, then the
relevant state columns', then the others'.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivope.nn.ensemble import Rows, train
from ivope.nn.networks import Networks
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import spread_rows
from ivope.ope.supervised.trees import Booster

Regression = Callable[[Tensor], Tensor]

MOST_TERMS = 450
MOST_ROWS = 60_000  # for polynomials and trees
MOST_TREES = 50
RIDGES = 1e-3, 3.0, 30.0, 300.0, 3000.0
LOGIT_SCALE = 5.0


class Widths(NamedTuple):
    """How many of the first inputs belong to the action, and how many to it or to a relevant column."""

    action: int
    relevant: int


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A ridge regression on the first `linear` inputs and on the products of some `pairs` `[2, products]` of them."""

    linear: int
    pairs: Tensor
    coef: Tensor

    @classmethod
    def fits(cls, rows: Rows, widths: Widths) -> list["Polynomial"]:
        """Linear, with products of the action and the state, and quadratic; each with its best held-out ridge."""
        rows = rows.take(spread_rows(len(rows.inputs), MOST_ROWS))
        pairs = torch.triu_indices(widths.relevant, widths.relevant, device=rows.inputs.device)
        sample = rows.inputs[:2000]
        if pairs.shape[1] <= 20 * MOST_TERMS:  # two columns of a one-hot group have no product
            pairs = pairs[:, (sample[:, pairs[0]] * sample[:, pairs[1]]).any(0)]
        crossed = (pairs[0] < widths.action) & (pairs[1] >= widths.action)
        designs = {(rows.inputs.shape[1], 0): pairs[:, :0], (widths.relevant, 0): pairs[:, :0]}
        for own in (pairs[:, pairs[0] == pairs[1]], pairs[:, crossed], pairs):
            designs[widths.relevant, own.shape[1]] = own
        return [cls._fit(rows, linear, own) for (linear, size), own in designs.items() if linear + size <= MOST_TERMS]

    @classmethod
    def _fit(cls, rows: Rows, linear: int, pairs: Tensor) -> "Polynomial":
        terms = cls(linear, pairs, pairs)._terms(rows.inputs)
        table, size = torch.cat([terms, rows.targets], 1) * rows.weight[:, None].sqrt(), terms.shape[1]
        folds = rows.fold.unique()
        grams = torch.stack([(own := table[rows.fold == fold].double()).T @ own for fold in folds])
        out = torch.stack([replace(rows, fold=folds).held_out(member) for member in range(rows.members)])
        held = torch.einsum("mf,fij->mij", out.double(), grams)
        seen = grams.sum(0) - held
        seen.diagonal(0, 1, 2).mul_(1 + 1e-11)  # outweighs rounding, however large an outlier
        penalty = torch.diag(functional.pad(seen.new_ones(size - 1), (0, 1), value=1e-9))
        coefs = torch.stack(
            [
                torch.cholesky_solve(seen[:, :size, size:], torch.linalg.cholesky(seen[:, :size, :size] + r * penalty))
                for r in RIDGES
            ]
        )
        losses = (coefs * (held[:, :size, :size] @ coefs - 2 * held[:, :size, size:])).sum((1, 2))
        best = losses.argmin(0).expand(1, *coefs.shape[1:])
        return cls(linear, pairs, coefs.gather(0, best)[0].float())

    def __call__(self, inputs: Tensor) -> Tensor:
        # As a quadratic form, which never builds the products.
        means = torch.baddbmm(self.coef[:, -1:], inputs[..., : self.linear], self.coef[:, : self.linear])
        if self.pairs.shape[1]:
            form = self.coef.new_zeros(len(self.coef), self.linear, self.linear, self.coef.shape[2])
            form[:, self.pairs[0], self.pairs[1]] = self.coef[:, self.linear : -1]
            own = inputs[..., : self.linear]
            means += (torch.bmm(own, form.flatten(2)).unflatten(2, (self.linear, -1)) * own[..., None]).sum(2)
        return means

    def _terms(self, inputs: Tensor) -> Tensor:
        products = inputs[:, self.pairs[0]] * inputs[:, self.pairs[1]]
        return functional.pad(torch.cat([inputs[:, : self.linear], products], 1), (0, 1), value=1.0)


@dataclass(frozen=True, eq=False)
class Network:
    """Perceptrons on the relevant inputs. With `logit`, the log odds at the start, they give a chance."""

    networks: Networks
    logit: float | None = None

    @classmethod
    def of_means(cls, rows: Rows, widths: Widths, steps: int, generator: torch.Generator) -> "Network":
        boost = 1 + rows.targets.abs().amax(1).clamp(max=50)  # large targets are rare and carry the signal
        rows = replace(rows, inputs=rows.inputs[:, : widths.relevant], boost=boost)
        networks = Networks.new(rows.members, (widths.relevant, 48, 48, rows.targets.shape[1]), generator)

        def loss(outputs: Tensor, targets: Tensor) -> Tensor:
            return (outputs - targets).square().mean(2)

        return cls(train(networks, loss, rows, "learning the rewards", steps, generator, in_rounds=rows.few))

    @classmethod
    def of_chance(cls, rows: Rows, widths: Widths, rate: float, steps: int, generator: torch.Generator) -> "Network":
        logit = float(np.log(rate / (1 - rate)))

        def loss(outputs: Tensor, end: Tensor) -> Tensor:
            logits = logit + LOGIT_SCALE * outputs
            return functional.binary_cross_entropy_with_logits(logits, end, reduction="none")[..., 0]

        def judge(outputs: Tensor, end: Tensor) -> Tensor:
            # Bounded, or one end placed a step late would favour a model that spreads its ends over safe states.
            chance = 0.5 * torch.sigmoid(logit + LOGIT_SCALE * outputs).nan_to_num(rate) + 0.5 * rate
            return functional.binary_cross_entropy(chance, end, reduction="none")[..., 0]

        # Ends, and the steps just before them, are rare and carry the signal.
        boost = 1 + np.convolve(rows.targets[:, 0].cpu().numpy(), np.r_[np.full(10, 0.05), 0.5])[10:] / rate
        rows = replace(rows, inputs=rows.inputs[:, : widths.relevant], boost=floats(boost, generator.device))
        networks = Networks.new(rows.members, (widths.relevant, 32, 32, 1), generator)
        return cls(
            train(networks, loss, rows, "learning the ends", steps, generator, judge=judge, in_rounds=rows.few), logit
        )

    @property
    def width(self) -> int:
        return self.networks.layers[0].shape[1] - 1

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self.networks(inputs[..., : self.width])
        return outputs if self.logit is None else torch.sigmoid(self.logit + LOGIT_SCALE * outputs)


@dataclass(frozen=True, eq=False)
class Trees:
    """Boosted trees for one target, which follow steps and thresholds.

    They see the relevant inputs and an `output` of the `guide`, so they can sharpen a slanting step it blurs.
    """

    guide: Network
    output: int
    boosters: list[Booster]
    rounds: int = 0

    def grown(self, rows: Rows, objective: str, members: int) -> "Trees":
        """With trees for so many members. The first stops where it does best on its held-out rows, and so do all."""
        import lightgbm

        rows, boosters = rows.take(spread_rows(len(rows.inputs), MOST_ROWS)), list(self.boosters)
        rounds = self.rounds
        target, weight = rows.targets[:, 0].cpu().numpy(), rows.weight.cpu().numpy()
        settings = {"objective": objective, "learning_rate": 0.25, "num_leaves": 12, "min_data_in_leaf": 10}
        settings |= {"lambda_l2": 1.0, "num_threads": 1, "force_col_wise": True, "deterministic": True, "verbose": -1}
        for member in range(len(boosters), members):
            one = replace(self, guide=replace(self.guide, networks=self.guide.networks.member(member).single))
            points, held = one._points(rows.inputs[None])[0], rows.held_out(member).cpu().numpy()
            own = lightgbm.Dataset(points[~held], target[~held], weight=weight[~held])
            if boosters:
                found = lightgbm.train(settings, own, rounds)
            else:
                other = own.create_valid(points[held], target[held], weight=weight[held])
                stop = lightgbm.early_stopping(6, verbose=False)
                found = lightgbm.train(settings, own, MOST_TREES, valid_sets=[other], callbacks=[stop])
                rounds = max(1, found.best_iteration)
            boosters.append(Booster(found.model_to_string()))
        return replace(self, boosters=boosters, rounds=rounds)

    def __call__(self, inputs: Tensor) -> Tensor:
        """For as many members as have trees."""
        pairs = zip(self.boosters, self._points(inputs), strict=False)
        return floats(np.stack([own(points) for own, points in pairs])[..., None], inputs.device)

    @torch.no_grad()
    def _points(self, inputs: Tensor) -> np.ndarray:
        guess = self.guide(inputs)[..., self.output, None]
        return torch.cat([inputs[..., : self.guide.width], guess], 2).cpu().numpy()
