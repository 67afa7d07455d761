"""Fitted objects as safetensors: a tree of listed kinds as JSON, beside its arrays. Reading one runs no code."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Arrays = dict[str, np.ndarray]


def flattened(fields: Any, kinds: Mapping[str, Any]) -> Arrays:
    """`kinds` names the dataclasses and named tuples that may occur. Of a torch module only the weights are kept."""
    arrays: Arrays = {}
    names = {kind: name for name, kind in kinds.items()}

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
        if dataclasses.is_dataclass(value):
            return {names[type(value)]: flat({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})}
        if type(value) in names:
            return {names[type(value)]: flat(value._asdict())}
        if isinstance(value, list | tuple):
            return {"tuple": list(map(flat, value))} if isinstance(value, tuple) else list(map(flat, value))
        return value.item() if isinstance(value, np.generic) else value

    arrays["tree"] = np.frombuffer(json.dumps(flat(fields)).encode(), np.uint8)
    return arrays


def rebuilt(
    array: Callable[[str], np.ndarray],
    kinds: Mapping[str, Any],
    module: Callable[[Any], Any] = dict,
    device: torch.device | None = None,
) -> Any:
    """Undoes `flattened`, from its arrays by name. `module` makes a torch module from its weights."""
    place = device or torch.device("cpu")
    plain: dict[str, Callable[[Any], Any]] = {
        "array": array,
        "tensor": lambda name: torch.from_numpy(array(name)).to(place),
        "module": lambda weights: module(whole(weights)),
        "dict": lambda items: {key: whole(item) for key, item in items.items()},
        "tuple": lambda items: tuple(whole(items)),
        "cpu": lambda _: place,
    }

    def whole(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(whole, value)) if isinstance(value, list) else value
        ((tag, content),) = value.items()
        return plain[tag](content) if tag in plain else kinds[tag](**whole(content))

    return whole(json.loads(array("tree").tobytes()))
