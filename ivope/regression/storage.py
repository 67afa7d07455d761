"""Fits on disk, each in one safetensors file.

The kinds' names and their fields are the stored format. Changing one needs a new FORMAT and a migration.
Format 2 only adds kinds, and fields that have defaults.
"""

import copy
from functools import partial
from typing import Any

import safetensors
import safetensors.numpy
import torch

from ivope.errors import InputError
from ivope.files import PathLike, atomic_path
from ivope.iv import Features, Kernel, Restored, Sum
from ivope.nn.networks import Encoder, Hidden, Network, Networks, OuterProduct
from ivope.numerics.whitening import Whitener
from ivope.regression.answer import Answer, Linear
from ivope.regression.data.categories import Column
from ivope.regression.data.encoding import Encoding
from ivope.regression.intervals import AndersonRubin, Effect
from ivope.regression.nonlinear.deep_pairwise import OnRows, SparseNetwork
from ivope.regression.nonlinear.points import OnDense
from ivope.regression.nonlinear.terms import Expansion
from ivope.storage import flattened, rebuilt

FORMAT = 2
KINDS: dict[str, Any] = {
    "anderson_rubin": AndersonRubin,
    "answer": Answer,
    "column": Column,
    "effect": Effect,
    "encoder": Encoder,
    "encoding": Encoding,
    "expansion": Expansion,
    "features": Features,
    "hidden": Hidden,
    "kernel": Kernel,
    "linear": Linear,
    "network": Network,
    "networks": Networks,
    "on_dense": OnDense,
    "on_rows": OnRows,
    "outer_product": OuterProduct,
    "restored": Restored,
    "sparse_network": SparseNetwork,
    "sum": Sum,
    "whitener": Whitener,
}


def save(fields: dict[str, Any], path: PathLike) -> None:
    arrays = flattened(fields, KINDS)
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"ivope_regression": str(FORMAT)}))


def load(kind: Any, path: PathLike, network: Any) -> Any:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (version := int(file.metadata()["ivope_regression"])) > FORMAT:
                raise InputError(f"it has format {version}, from a later ivope; upgrade to open it")
            return kind(**rebuilt(file.get_tensor, KINDS, partial(_filled, network)))
    except (InputError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"cannot read {path}: it is cut off, or was not written by a regression's save") from None


def _filled(network: Any, state: dict[str, torch.Tensor]) -> torch.nn.Module:
    if not isinstance(network, torch.nn.Module):
        raise InputError("it holds the weights of your own torch module, but not its code; pass one as network=")
    module = copy.deepcopy(network).cpu().float().eval()
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"network is not of the shape that was fitted: {error!s:.300}") from None
    return module
