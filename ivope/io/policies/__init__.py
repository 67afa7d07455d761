"""Turns whatever the user has into callables on a batch of observations."""

import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ivope.errors import InputError
from ivope.importing import import_object, is_function_spec
from ivope.io.pickles import is_a
from ivope.io.policies.columns import PREFIX, ColumnPolicy
from ivope.io.policies.functions import Adapted
from ivope.io.policies.graphs import Graph
from ivope.io.policies.names import default_names
from ivope.io.policies.normalisation import REMEDY, Statistics, files_named_after
from ivope.io.policies.sklearn_models import SklearnPolicy, is_sklearn_model
from ivope.io.spaces import checked_bounds
from ivope.ope.data.policies import Act, Declared, Policy, epsilon_greedy

__all__ = ["load_policy", "named_policies"]

# A file's suffix, and its class. Any other file is tried as an SB3 checkpoint.
_GRAPHS = {".onnx": "onnx:OnnxGraph", ".pt2": "exported:ExportedGraph"}


def load_policy(
    source: Any,
    *,
    epsilon: float = 0.0,
    stochastic: bool = False,
    trust: bool = False,
    vecnormalize: Any = None,
    scores: bool = False,
    action_bounds: Any = None,
    masks: Any = None,
) -> Act:
    """A callable on a NumPy batch of raw observations.

    Args:
        source: an SB3 model or the path of its zip, an .onnx or .pt2 file, "module:name", a torch module or a callable.
        epsilon: how often the action is replaced by a uniform draw from all the discrete actions.
        stochastic: an SB3 policy samples, as in `predict(deterministic=False)`, and scores go through a softmax.
        trust: lets a checkpoint run the custom code that it needs.
        vecnormalize: a `VecNormalize` or the path of its file; False for none. By default a checkpoint's own is found.
        scores: a function, module or exported file returns Q-values or logits, and the highest is taken.
        action_bounds: the environment's (low, high), for an exported actor. A final tanh is rescaled to them, and any
            other output is clipped.
        masks: for MaskablePPO, a function from a batch of observations to the allowed actions, bool [n, actions]; or
            the key of a dict observation that holds them.
    """
    if isinstance(source, Policy):
        source = source.act
    elif isinstance(source, str) and source.startswith(PREFIX):
        source, stochastic = ColumnPolicy(source.removeprefix(PREFIX)), False
    elif is_function_spec(source):
        source = import_object(source)
    if is_sklearn_model(source):
        source, stochastic = SklearnPolicy(source, stochastic), False
    act = _load(source, stochastic, trust, vecnormalize, scores, action_bounds, masks)
    return epsilon_greedy(act, epsilon) if epsilon != 0 else act


def named_policies(policies: Any, **options: Any) -> list[Policy]:
    """One policy, a list or a dict by name, each loaded with the options of `load_policy`."""
    if isinstance(policies, Mapping):
        names, sources = [str(name) for name in policies], list(policies.values())
    else:
        several = hasattr(policies, "__iter__") and not (callable(policies) or isinstance(policies, str))
        several = several and not is_sklearn_model(policies)  # a forest iterates over its trees
        sources = _without_repeated_files(list(policies)) if several else [policies]
        names = default_names(sources)
    if not sources:
        raise InputError("no policies were given; give at least one")
    if len(set(names)) < len(names):
        raise InputError(f"two policies have the same name among {', '.join(names)}; give each its own")
    return [Policy(name, load_policy(source, **options)) for name, source in zip(names, sources, strict=True)]


def _load(source: Any, stochastic: bool, trust: bool, vecnormalize: Any, scores: bool, bounds: Any, masks: Any) -> Act:
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    masks = import_object(masks) if is_function_spec(masks) else masks
    if not (masks is None or callable(masks) or isinstance(masks, str)):
        raise InputError(f"masks is a {type(masks).__name__}; give a function of the observations, or their key")
    if path is not None and Path(path).suffix.lower() not in _GRAPHS:
        from ivope.io.policies import sb3

        return sb3.from_file(_existing(path), stochastic, trust, vecnormalize, masks)
    if is_a(source, "BaseAlgorithm", "BasePolicy") and hasattr(source, "observation_space"):
        from ivope.io.policies import sb3

        return sb3.from_model(source, stochastic, vecnormalize, masks)
    if masks is not None:
        raise InputError("masks are for MaskablePPO; any other policy must apply its own")
    if path is not None:
        source = _graph(_existing(path), vecnormalize, bounds)
    elif bounds is not None:
        raise InputError("action_bounds is for .onnx and .pt2 files; a function or module must scale its own actions")
    elif isinstance(source, type) or not callable(source):
        what = f"the class {source.__name__}, not an instance" if isinstance(source, type) else type(source).__name__
        raise InputError(
            "a policy must be a callable on a batch of observations, a torch module, an SB3 model, "
            f"a .zip, .onnx or .pt2 file, or module:function; got {what}"
        )
    elif isinstance(source, Declared):
        if stochastic or vecnormalize:
            raise InputError("this policy is already loaded; give stochastic and vecnormalize where it is first loaded")
        return source
    elif is_a(source, "Module") and hasattr(source, "parameters"):
        from ivope.io.policies.torch_modules import TorchModule

        source = TorchModule(source)
    statistics = Statistics.given(vecnormalize)
    return Adapted(source, statistics, scores, stochastic, path) if statistics or scores or path else source


def _graph(path: str, vecnormalize: Any, bounds: Any) -> Graph:
    if vecnormalize is None and (beside := files_named_after(Path(path))):
        raise InputError(f"{beside[0]} lies beside {path}, and the graph may or may not apply it already; {REMEDY}")
    graph = pkgutil.resolve_name(f"{__name__}.{_GRAPHS[Path(path).suffix.lower()]}")(path)
    graph.bounds = None if bounds is None else checked_bounds("action_bounds", bounds)
    return graph


def _existing(path: str) -> str:
    """`path`, with the .zip that SB3's `save` adds if the caller left it off."""
    for candidate in (path, f"{path}.zip"):
        if os.path.isfile(expanded := os.path.expanduser(candidate)):
            return expanded
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder; name the checkpoints in it, such as {os.path.join(path, '*.zip')}")
    raise InputError(f"no such policy file: {path}; give an SB3 .zip, an .onnx or .pt2 file, or module:function")


def _without_repeated_files(sources: list[Any]) -> list[Any]:
    """Overlapping shell patterns name a file twice."""
    keys = [os.fspath(item) if isinstance(item, str | os.PathLike) else index for index, item in enumerate(sources)]
    return list(dict(zip(keys, sources, strict=True)).values())
