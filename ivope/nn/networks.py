"""Small networks, several at once: on a CPU or a GPU their cost is call overhead, which members share."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ivope.errors import InputError

CACHED_NUMBERS = 2**17  # a hidden layer this large stays in the processor's cache


def own_copy(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """A copy of a caller's module that can be trained, and that draws no random numbers."""
    module = copy.deepcopy(module).to(device).float().eval()
    for part in module.modules():
        if isinstance(part, torch.nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            part.train().dropout = 0.0
    return module


def applied(module: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """A caller's own module on a batch, as `[n, outputs]`."""
    try:
        return module(inputs).reshape(len(inputs), -1)
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise InputError(
            f"your network failed on a float32 batch of shape {tuple(inputs.shape)} ({error!s:.300}); make it "
            "take that and return a row for each"
        ) from error


@dataclass(frozen=True, eq=False)
class Encoder:
    """A caller's module on the first columns of the points, with its parameters held as layers of one member."""

    module: torch.nn.Module
    shape: tuple[int, ...]
    names: list[str]

    @classmethod
    def of(cls, module: torch.nn.Module, shape: tuple[int, ...], device: torch.device) -> "Encoder":
        module = own_copy(module, device)
        return cls(module, shape, [name for name, value in module.named_parameters() if value.requires_grad])

    def layers(self) -> list[Tensor]:
        values = (self.module.get_parameter(name).detach().clone() for name in self.names)
        return [value.reshape(1, len(torch.atleast_1d(value)), -1).requires_grad_() for value in values]

    def __call__(self, layers: Sequence[Tensor], points: Tensor) -> Tensor:
        size, named = math.prod(self.shape), zip(self.names, layers, strict=False)
        values = {name: layer.view_as(self.module.get_parameter(name)) for name, layer in named}
        inputs = points[0, :, :size].reshape(-1, *self.shape)
        features = applied(lambda batch: torch.func.functional_call(self.module, values, batch), inputs)
        return torch.cat([features[None], points[..., size:]], 2)


@dataclass(frozen=True, eq=False)
class Networks:
    """Independent perceptrons of one shape. A layer is `[members, inputs + 1, outputs]`, its last row the bias.

    With an `encoder`, its layers come first.
    """

    layers: list[Tensor]
    encoder: Encoder | None = None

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

    @property
    def size(self) -> int:
        """Of the largest layer, over all members."""
        return max(layer.numel() for layer in self.layers)

    def hidden(self, points: Tensor) -> Tensor:
        """The last hidden layer, `[members, n, d]` to `[members, n, width]`."""
        points, first = (self.encoder(self.layers, points), len(self.encoder.names)) if self.encoder else (points, 0)
        for layer in self.layers[first:-1]:
            points = functional.silu(affine(layer, points))
        return points

    def head(self, hidden: Tensor) -> Tensor:
        return affine(self.layers[-1], hidden)

    def __call__(self, points: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self.encoder or not points.is_cpu:
            return self.head(self.hidden(points))
        parts = points.split(max(64, CACHED_NUMBERS // (len(points) * self.layers[-1].shape[1])), 1)
        return torch.cat([self.head(self.hidden(part)) for part in parts], 1)

    def copy(self) -> "Networks":
        return replace(self, layers=[layer.detach().clone().requires_grad_() for layer in self.layers])

    def member(self, index: int) -> "Network":
        return Network(replace(self, layers=[layer.detach()[index : index + 1] for layer in self.layers]))


@dataclass(frozen=True, eq=False)
class Network:
    """One trained member, on points `[n, d]`."""

    single: Networks

    @property
    def hidden(self) -> "Hidden":
        return Hidden(self.single)

    def __call__(self, points: Tensor) -> Tensor:
        return self.single(points[None])[0]


@dataclass(frozen=True, eq=False)
class Hidden:
    """Its last hidden layer."""

    single: Networks

    def __call__(self, points: Tensor) -> Tensor:
        return self.single.hidden(points[None])[0]


@dataclass(frozen=True, eq=False)
class OuterProduct:
    """Features psi(x) (x) xi(o) `[n, (k + 1)(j + 1)]`, each factor with a constant.

    o is the last `covariates` columns of the points, and x the rest, or all of them if not `apart`.
    """

    psi: Callable[[Tensor], Tensor]
    xi: Callable[[Tensor], Tensor]
    covariates: int
    apart: bool = True

    def __call__(self, points: Tensor) -> Tensor:
        x = points[..., : -self.covariates] if self.apart else points
        return outer(with_constant(self.psi(x)), with_constant(self.xi(points[..., -self.covariates :])))


def with_constant(features: Tensor) -> Tensor:
    return functional.pad(features, (1, 0), value=1.0)


def outer(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :]).flatten(-2)


def affine(layer: Tensor, points: Tensor) -> Tensor:
    weight, bias = layer.split((layer.shape[1] - 1, 1), 1)
    return torch.baddbmm(bias, points, weight)
