"""Small networks, several at once: on a CPU or a GPU their cost is call overhead, which members share."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def generator_for(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


@dataclass(frozen=True, eq=False)
class Networks:
    """Independent perceptrons of one shape. A layer is `[members, inputs + 1, outputs]`, its last row the bias."""

    layers: list[Tensor]

    @classmethod
    def new(cls, members: int, sizes: Sequence[int], generator: torch.Generator, alike: bool = False) -> "Networks":
        """Members start at zero output. If `alike` they share a start, so a member does not depend on its place."""
        layers = []
        for inputs, outputs in itertools.pairwise(sizes):
            shape = (1 if alike else members, inputs + 1, outputs)
            layer = torch.randn(shape, generator=generator, device=generator.device) * (inputs + 1) ** -0.5
            layers.append(layer.expand(members, -1, -1).clone())
        layers[-1].zero_()
        return cls([layer.requires_grad_() for layer in layers])

    def hidden(self, points: Tensor) -> Tensor:
        """The last hidden layer, `[members, n, d]` to `[members, n, width]`."""
        for layer in self.layers[:-1]:
            points = functional.silu(affine(layer, points))
        return points

    def head(self, hidden: Tensor) -> Tensor:
        return affine(self.layers[-1], hidden)

    def __call__(self, points: Tensor) -> Tensor:
        return self.head(self.hidden(points))

    def copy(self) -> "Networks":
        return Networks([layer.detach().clone().requires_grad_() for layer in self.layers])

    def member(self, index: int) -> "Network":
        return Network(Networks([layer.detach()[index : index + 1] for layer in self.layers]))


@dataclass(frozen=True, eq=False)
class Network:
    """One trained member, on points `[n, d]`."""

    single: Networks

    def hidden(self, points: Tensor) -> Tensor:
        return self.single.hidden(points[None])[0]

    def __call__(self, points: Tensor) -> Tensor:
        return self.single(points[None])[0]


def affine(layer: Tensor, points: Tensor) -> Tensor:
    weight, bias = layer.split((layer.shape[1] - 1, 1), 1)
    return torch.baddbmm(bias, points, weight)
