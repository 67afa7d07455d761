"""Optimisers for the layers of `Networks`. Every statistic is a member's own, so members stay independent."""

from collections.abc import Sequence

import torch
from torch import Tensor


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate at `step`: a short rise, a plateau, then a straight fall to nothing."""
    return min((step + 1) / min(30, steps / 4), 1.0, (steps - step) / (0.6 * steps))


class Soap:
    """Adam in the eigenbasis of each layer's gradient covariances (Vyas et al. 2024)."""

    def __init__(self, layers: Sequence[Tensor], rate: float, steps: int, momentum: float = 0.9, refresh: int = 40):
        self.layers, self.rate, self.steps, self.momentum, self.refresh = list(layers), rate, steps, momentum, refresh
        self.taken = 0
        self.mean = [torch.zeros_like(layer) for layer in layers]
        self.square = [torch.zeros_like(layer) for layer in layers]
        self.covariances = [[_identities(layer, axis) * 0 for axis in (1, 2)] for layer in layers]
        self.bases = [[_identities(layer, axis) for axis in (1, 2)] for layer in layers]

    def descend(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.layers)
        with torch.no_grad():
            for index, gradient in enumerate(gradients):
                self._update(index, gradient)
        self.taken += 1

    def _update(self, index: int, gradient: Tensor, decay: float = 0.99) -> None:
        taken, mean, square = self.taken, self.mean[index], self.square[index]
        if taken % 2 == 0:
            rows, columns = self.covariances[index]
            rows.baddbmm_(gradient, gradient.mT, beta=decay**2)
            columns.baddbmm_(gradient.mT, gradient, beta=decay**2)
        if taken % self.refresh == 0 or taken in (2, 6, 14):
            self._turn(index)
        left, right = self.bases[index]
        turned = torch.bmm(torch.bmm(left.mT, gradient), right)
        mean.lerp_(turned, 1 - self.momentum)
        square.mul_(decay).addcmul_(turned, turned, value=1 - decay)
        direction = mean / square.sqrt().add_(1e-12)
        rate = self.rate * schedule(taken, self.steps) * (1 - decay ** (taken + 1)) ** 0.5
        self.layers[index].baddbmm_(torch.bmm(left, direction), right.mT, alpha=-rate)

    def _turn(self, index: int) -> None:
        """Moves to the current eigenbases, carrying Adam's two moments along."""
        old_left, old_right = self.bases[index]
        self.bases[index] = left, right = [_eigenvectors(covariance) for covariance in self.covariances[index]]
        left, right = left.mT @ old_left, old_right.mT @ right
        self.mean[index].copy_(left @ self.mean[index] @ right)
        self.square[index].copy_(left.square() @ self.square[index] @ right.square())


class OptimisticAdam:
    """Adam that takes twice the new step and undoes the last, which damps a game's cycles (Daskalakis et al. 2018)."""

    def __init__(self, layers: Sequence[Tensor], rate: float, steps: int):
        self.layers, self.rate, self.steps = list(layers), rate, steps
        self.taken = 0
        self.state = [[torch.zeros_like(layer) for _ in range(3)] for layer in layers]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], momentum: float = 0.5, decay: float = 0.99) -> None:
        rate = self.rate * schedule(self.taken, self.steps)
        self.taken += 1
        for layer, gradient, (mean, square, last) in zip(self.layers, gradients, self.state, strict=True):
            mean.lerp_(gradient, 1 - momentum)
            square.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
            direction = mean / (square / (1 - decay**self.taken)).sqrt_().add_(1e-12)
            layer.add_(2 * direction - last, alpha=-rate)
            last.copy_(direction)


def _identities(layer: Tensor, axis: int) -> Tensor:
    return torch.eye(layer.shape[axis], device=layer.device).repeat(len(layer), 1, 1)


def _eigenvectors(covariance: Tensor) -> Tensor:
    # A member that diverged must not take the others with it.
    covariance = covariance.double().nan_to_num_(0, 0, 0)
    return torch.linalg.eigh(covariance).eigenvectors.float()
