"""Fits on disk: a tree of listed kinds as JSON, beside its arrays, in one safetensors file.

The kinds' names and their fields are the stored format. Changing one needs a new FORMAT and a migration.
Format 2 only adds kinds, and fields that have defaults.
"""

import copy
import dataclasses
import json
from typing import Any

import numpy as np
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
_NAMES = {kind: name for name, kind in KINDS.items()}


def save(fields: dict[str, Any], path: PathLike) -> None:
    arrays: dict[str, np.ndarray] = {}

    def stored(array: np.ndarray) -> str:
        arrays[str(len(arrays))] = np.array(array, order="C")
        return str(len(arrays) - 1)

    def flat(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return {"array": stored(value)}
        if isinstance(value, torch.Tensor):
            return {"tensor": stored(value.detach().cpu().numpy())}
        if isinstance(value, torch.nn.Module):
            return {"module": flat(value.state_dict())}
        if isinstance(value, torch.device):
            return {"cpu": None}
        if isinstance(value, dict):
            return {"dict": {key: flat(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return {"tuple": list(map(flat, value))} if isinstance(value, tuple) else list(map(flat, value))
        if dataclasses.is_dataclass(value):
            return {_NAMES[type(value)]: flat({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})}
        return value.item() if isinstance(value, np.generic) else value

    arrays["tree"] = np.frombuffer(json.dumps(flat(fields)).encode(), np.uint8)
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"ivope_regression": str(FORMAT)}))


def load(kind: Any, path: PathLike, network: Any) -> Any:
    def whole(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(whole, value)) if isinstance(value, list) else value
        ((tag, content),) = value.items()
        if tag in ("array", "tensor"):
            return file.get_tensor(content) if tag == "array" else torch.from_numpy(file.get_tensor(content))
        if tag == "module":
            return _filled(network, whole(content))
        if tag == "dict":
            return {key: whole(item) for key, item in content.items()}
        return (
            torch.device("cpu")
            if tag == "cpu"
            else tuple(whole(content))
            if tag == "tuple"
            else KINDS[tag](**whole(content))
        )

    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (version := int(file.metadata()["ivope_regression"])) > FORMAT:
                raise InputError(f"it has format {version}, from a later ivope; upgrade to open it")
            return kind(**whole(json.loads(file.get_tensor("tree").tobytes())))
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
