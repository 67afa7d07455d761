"""The next values of discrete variables: a softmax over each one's moves and jumps, given those drawn before it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivope.nn.ensemble import Rows, train
from ivope.nn.networks import Networks
from ivope.numerics.sampling import spread_rows
from ivope.ope.model.variables import Variable

MOST_STAGES = 4
MOST_NUMBERS = 2**25
WIDTH = 64
LOGIT_SCALE = 3.0
IMPOSSIBLE = -1e4


@dataclass(frozen=True, eq=False)
class Choices:
    """Option k takes variable v from code c to c * relative[v, k] + offset[v, k], kept within 0 and top[v].

    Variables are drawn in stages, and the network sees what earlier stages drew. Without one they follow `prior`.
    """

    variables: list[Variable]
    relative: Tensor
    offset: Tensor
    top: Tensor
    prior: Tensor
    stage: Tensor
    centre: Tensor
    spreads: Tensor
    networks: Networks | None = None

    @classmethod
    def fit(
        cls,
        variables: list[Variable],
        rows: Rows,
        before: Tensor,
        after: Tensor,
        steps: int,
        generator: torch.Generator,
    ) -> "Choices":
        """From the codes `before` and `after` each step, `[n, variables]`."""
        device, count = generator.device, len(variables)
        options = max(len(variable.moves) + len(variable.jumps) for variable in variables)
        relative, offset, real = torch.zeros(3, count, options, device=device)
        for index, variable in enumerate(variables):
            own = torch.from_numpy(np.r_[variable.moves, variable.jumps]).to(device)
            offset[index, : len(own)], relative[index, : len(variable.moves)], real[index, : len(own)] = own, 1, 1
        top = torch.tensor([len(variable.values) - 1.0 for variable in variables], device=device)
        stages = min(count, MOST_STAGES)
        some = spread_rows(len(before), MOST_NUMBERS // (stages * (rows.inputs.shape[1] + count * (options + 6))))
        before, after = before[some], after[some]
        spreads = torch.stack([after.std(0, correction=0), (after - before).std(0, correction=0)]).clamp(min=0.5)
        stage = torch.arange(count, device=device) * stages // count
        self = cls(variables, relative, offset, top, real, stage, after.mean(0), spreads)

        # Several options can lead to one code, so their shares are found by expectation maximisation.
        matches, shares = (self._outcomes(before[:20_000]) == after[:20_000, :, None]) * real, real
        for _ in range(20):
            credit = matches * shares
            shares = (credit / credit.sum(2, keepdim=True).clamp(min=1e-30)).sum(0) + 0.1 * real
        self = replace(self, prior=(shares / shares.sum(1, keepdim=True)).log().clamp(min=IMPOSSIBLE))
        if not steps:
            return self

        inputs = torch.cat([self._inputs(rows.inputs[some], before, after, index) for index in range(stages)])
        targets = torch.cat([torch.stack([before, after, (stage == k).expand_as(after)], 1) for k in range(stages)])
        weight, fold, few = rows.weight[some].repeat(stages), rows.fold[some].repeat(stages), rows.few
        # Rare outcomes, such as a bump into a wall, are drawn more often.
        rarity = 1 / (self.prior.exp() * (self._outcomes(before) == after[..., None])).sum(2).clamp(min=1e-3)
        boost = torch.cat([1 + (rarity / rarity.mean(0) * (stage == k)).amax(1) for k in range(stages)])
        rows = replace(rows, inputs=inputs, targets=targets, weight=weight, fold=fold, boost=boost)
        networks = Networks.new(rows.members, (inputs.shape[1], WIDTH, WIDTH, count * options), generator)
        networks = train(networks, self._loss, rows, "learning the counts", steps, generator, in_rounds=few)
        return replace(self, networks=networks)

    def draw(self, inputs: Tensor, before: Tensor, generator: torch.Generator) -> Tensor:
        """Next codes from inputs `[members, n, inputs]` and codes `[members, n, variables]`."""
        outcomes, after = self._outcomes(before), before.clone()
        place = torch.rand((*before.shape, 1), generator=generator, device=before.device)
        for stage in range(min(len(self.variables), MOST_STAGES) if self.networks else 1):
            own: Tensor | slice = slice(None)
            logits = self.prior
            if self.networks:
                own = (self.stage == stage).nonzero()[:, 0]
                logits = self._logits(self.networks(self._inputs(inputs, before, after, stage)))[:, :, own]
            running = logits.softmax(-1).cumsum(-1)
            chosen = (running < place[:, :, own] * running[..., -1:]).sum(-1, keepdim=True)
            after[:, :, own] = outcomes[:, :, own].gather(-1, chosen)[..., 0]
        return after

    def features(self, before: Tensor, after: Tensor, known: Tensor | None = None) -> Tensor:
        """What was drawn, as inputs to a network. Variables that are not `known` give zeros."""
        known = torch.ones_like(self.top) if known is None else known
        change = after - before
        parts = [(after - self.centre) / self.spreads[0], change / self.spreads[1], change != 0]
        parts = [part * known for part in parts]
        for index, variable in enumerate(self.variables):
            if variable.category and len(variable.jumps) > 2:
                jumps = self.offset[index, len(variable.moves) :][: len(variable.jumps)]
                parts.append((after[..., index, None] == jumps) * known[index])
        return torch.cat(parts, -1)

    def _inputs(self, inputs: Tensor, before: Tensor, after: Tensor, stage: int) -> Tensor:
        if len(self.variables) == 1:
            return inputs
        return torch.cat([inputs, self.features(before, after, (self.stage < stage).float())], -1)

    def _outcomes(self, before: Tensor) -> Tensor:
        return torch.minimum((before[..., None] * self.relative + self.offset).clamp(min=0), self.top[:, None])

    def _logits(self, outputs: Tensor) -> Tensor:
        return self.prior + LOGIT_SCALE * outputs.unflatten(-1, self.prior.shape)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        before, after, counted = targets.unbind(2)
        chances = functional.softmax(self._logits(outputs), -1)
        chance = (chances * (self._outcomes(before) == after[..., None])).sum(-1)
        return -((chance + 1e-9).log() * counted).sum(-1)
