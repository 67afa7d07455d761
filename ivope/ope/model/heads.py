"""Learned models of a step's reward, and of whether it ends the episode."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivope.nn.ensemble import FOLDS, Rows, train
from ivope.nn.networks import Networks
from ivope.numerics.chunks import floats
from ivope.ope.data.log import Log


@dataclass(frozen=True, eq=False)
class Head:
    """offsets + scales * networks(inputs), or the offsets alone where nothing varies."""

    offsets: Tensor
    scales: Tensor
    networks: Networks | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.networks is None:
            return self.offsets.expand(*inputs.shape[:2], -1)
        return torch.addcmul(self.offsets, self.networks(inputs), self.scales)


def fit_ending(log: Log, rows: Rows, steps: int, generator: torch.Generator) -> Head:
    """The logit of the chance that the episode ends."""
    ended, device = log.terminated, generator.device
    if ended.all() or not ended.any():
        return Head(torch.tensor([100.0 if ended.any() else -100.0], device=device), torch.zeros(1, device=device))
    rate = float(np.clip(np.average(ended, weights=log.weight), 1e-9, 1 - 1e-6))
    offset, scale = float(np.log(rate / (1 - rate))), 5.0

    def loss(outputs: Tensor, end: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(offset + scale * outputs[..., 0], end, reduction="none")

    def judge(outputs: Tensor, end: Tensor) -> Tensor:
        # Bounded, or one end placed a step late would favour a model that spreads its ends over safe states.
        chance = 0.5 * torch.sigmoid(offset + scale * outputs[..., 0]) + 0.5 * rate
        return functional.binary_cross_entropy(chance, end, reduction="none")

    # Ends, and the steps just before them, are rare and carry the signal.
    boost = 1 + np.convolve(ended, np.r_[np.full(10, 0.05), 0.5])[10:] / rate
    rows = replace(rows, targets=floats(ended, device), boost=floats(boost, device))
    networks = Networks.new(FOLDS, (rows.inputs.shape[1], 32, 32, 1), generator)
    networks = train(networks, loss, rows, "learning the ends", steps, generator, judge=judge)
    return Head(torch.tensor([offset], device=device), torch.tensor([scale], device=device), networks)


def fit_reward(log: Log, signal: np.ndarray, rows: Rows, steps: int, generator: torch.Generator) -> Head:
    """The mean reward if the episode goes on, and if it ends. Either is exact where it is constant."""
    offsets, scales, standard = np.zeros(2), np.zeros(2), np.zeros(len(log))
    for index, which in enumerate((~log.terminated, log.terminated)):
        if which.any():
            reward, weight = signal[which], log.weight[which]
            offsets[index] = np.average(reward, weights=weight)
            scales[index] = np.average((reward - offsets[index]) ** 2, weights=weight) ** 0.5 * (np.ptp(reward) > 0)
            standard[which] = (reward - offsets[index]) / (scales[index] or 1)
    device = generator.device
    head = Head(floats(offsets, device), floats(scales, device))
    if not scales.any():
        return head

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        end, reward = targets.unbind(2)
        return (torch.lerp(outputs[..., 0], outputs[..., 1], end) - reward).square()

    boost = (
        1 + np.minimum(np.abs(standard), 50) + 0.2 * (scales[1] > 0) * log.terminated / max(log.terminated.mean(), 1e-9)
    )
    rows = replace(
        rows, targets=floats(np.column_stack([log.terminated, standard]), device), boost=floats(boost, device)
    )
    networks = Networks.new(FOLDS, (rows.inputs.shape[1], 48, 48, 2), generator)
    return replace(head, networks=train(networks, loss, rows, "learning the rewards", steps, generator))
