"""Optimisers for the layers of `Networks`. Every statistic is a member's own, so members stay independent."""

from collections.abc import Sequence

import torch
from torch import Tensor

LONGEST_AXIS = 130


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate at `step`: a short rise, a plateau, then a straight fall to nothing."""
    return min((step + 1) / min(30, steps / 4), 1.0, (steps - step) / (0.6 * steps))


class Soap:
    """Adam in the eigenbasis of each layer's gradient covariances (Vyas et al. 2024), which is held in `precision`."""

    def __init__(
        self,
        layers: Sequence[Tensor],
        rate: float,
        steps: int,
        momentum: float = 0.9,
        refresh: int = 50,
        precision: torch.dtype = torch.float32,
    ):
        self.layers, self.rate, self.steps, self.momentum, self.refresh = list(layers), rate, steps, momentum, refresh
        self.taken, self.precision = 0, precision
        self.mean = [torch.zeros_like(layer) for layer in layers]
        self.square = [torch.zeros_like(layer) for layer in layers]
        # For each layer and each of its two axes. A long axis is left unturned, as its eigenvectors cost too much.
        self.covariances = [
            {
                axis: layer.new_zeros(len(layer), size, size)
                for axis in (1, 2)
                if (size := layer.shape[axis]) <= LONGEST_AXIS
            }
            for layer in layers
        ]
        self.bases: list[dict[int, Tensor]] = [{} for _ in layers]

    @property
    def last_rate(self) -> float:
        return self.rate * schedule(self.taken - 1, self.steps)

    def descend(self, loss: Tensor) -> None:
        self.step(torch.autograd.grad(loss, self.layers))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        for index, gradient in enumerate(gradients):
            self._update(index, gradient)
        self.taken += 1

    def _update(self, index: int, gradient: Tensor, decay: float = 0.99) -> None:
        taken, mean, square = self.taken, self.mean[index], self.square[index]
        if taken % 2 == 0:
            for axis, covariance in self.covariances[index].items():
                side = gradient if axis == 1 else gradient.mT
                covariance.baddbmm_(side, side.mT, beta=decay**2)
        if taken % self.refresh == 0 or taken in (2, 6, 14):
            self._turn(index)
        turned = _rotated(gradient, self.bases[index])
        mean.lerp_(turned, 1 - self.momentum)
        square.mul_(decay).addcmul_(turned, turned, value=1 - decay)
        direction = _rotated(
            mean / square.sqrt().add_(1e-12), {axis: basis.mT for axis, basis in self.bases[index].items()}
        )
        rate = self.rate * schedule(taken, self.steps) * (1 - decay ** (taken + 1)) ** 0.5
        self.layers[index].add_(direction, alpha=-rate)

    def _turn(self, index: int) -> None:
        """Moves to the current eigenbases, carrying Adam's two moments along."""
        old, covariances = self.bases[index], self.covariances[index]
        self.bases[index] = {axis: _eigenvectors(own).to(self.precision) for axis, own in covariances.items()}
        change = {axis: basis.mT @ self.bases[index][axis] for axis, basis in old.items()}
        self.mean[index] = _rotated(self.mean[index], change)
        self.square[index] = _rotated(self.square[index], {axis: turn.square() for axis, turn in change.items()})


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


def _rotated(layer: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        layer = layer.to(basis.dtype)
        layer = torch.bmm(basis.mT, layer) if axis == 1 else torch.bmm(layer, basis)
    return layer.float()


def _eigenvectors(covariance: Tensor) -> Tensor:
    # A member that diverged must not take the others with it.
    covariance = covariance.double().nan_to_num_(0, 0, 0)
    return torch.linalg.eigh(covariance).eigenvectors.float()
