"""Rebuilds the network in an SB3 checkpoint from its readable settings and its weights, running nothing from it."""

import base64
import io
import json
import pickle
import pickletools
import pkgutil
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import dqn, ppo, sac, td3
from stable_baselines3.common import torch_layers
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from ivope.errors import InputError
from ivope.importing import importing_from_current_folder
from ivope.io import pickles
from ivope.io.logs.limits import check_model_size
from ivope.io.policies.training_trace import TrainingTrace

_STOCK_CLASSES = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in [
        *(getattr(a, name) for a in (dqn, ppo, sac, td3) for name in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")),
        *(getattr(torch_layers, name) for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")),
        *(getattr(torch.nn.modules.activation, name) for name in torch.nn.modules.activation.__all__),
        torch.nn.Identity,
    ]
}
# Named, not imported, since most checkpoints need none of them.
_CONTRIB_CLASSES = re.compile(
    r"""sb3_contrib\.( qrdqn\.policies\.(QRDQN|Cnn|MultiInput)Policy
                    | tqc\.policies\.(TQC|Cnn|MultiInput)Policy
                    | crossq\.policies\.CrossQPolicy
                    | ars\.policies\.ARS(Linear)?Policy
                    | common\.maskable\.policies\.Maskable(ActorCritic(Cnn)?|MultiInputActorCritic)Policy
                    | common\.recurrent\.policies\.Recurrent(ActorCritic(Cnn)?|MultiInputActorCritic)Policy)""",
    re.VERBOSE,
)
_NOT_FOR_ACTING = ("optimizer_class", "optimizer_kwargs", "device", "sde_net_arch", "renorm_warmup_steps")
_WEIGHT_NOT_FOR_ACTING = re.compile(r"((mlp_extractor\.)?value_net|vf_features_extractor|critic|\w+_target)\.")


@dataclass(frozen=True)
class Checkpoint:
    network: BasePolicy
    gamma: float | None
    exploration_rate: float | None
    trace: TrainingTrace


class _CustomCode(Exception):
    """The checkpoint uses something that is not among SB3's and torch's stock classes."""


def read(path: str, trust: bool) -> Checkpoint:
    try:
        data, weights = _contents(path)
        with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
            network = _network(data, weights, trust)
        last = [_unpickled(data, key) for key in ("_last_obs", "_last_original_obs")]
        gamma, rate = (
            None if data.get(key) is None else float(_unpickled(data, key)) for key in ("gamma", "exploration_rate")
        )
        trained = bool(data.get("num_timesteps")) and "_last_original_obs" in data
        trace = TrainingTrace(last[0], last[1], "buffer_size" not in data, network.observation_space, trained)
        return Checkpoint(network, gamma, rate, trace)
    except _CustomCode as need:
        raise InputError(
            f"{path} needs custom code ({need}), so nothing was run. If you trust the file, load it with --trust "
            "(in Python, ivope.load_policy(path, trust=True)), which runs the code in it"
        ) from None
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except Exception as error:  # damaged settings can make SB3's constructors raise nearly anything
        raise InputError(
            f"cannot load {path}: it is cut off, damaged or not a Stable-Baselines3 checkpoint ({error!r:.300})"
        ) from error


def _contents(path: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    if path.endswith((".pt", ".pth")):
        raise InputError("pickled torch files are not read; give module:name, or export the module to ONNX or .pt2")
    with zipfile.ZipFile(path) as archive:
        _check_size([archive.getinfo("data"), archive.getinfo("policy.pth")])
        data, saved = json.loads(archive.read("data")), io.BytesIO(archive.read("policy.pth"))
    if zipfile.is_zipfile(saved):  # torch's own format is a zip too
        _check_size(zipfile.ZipFile(saved).infolist())
    saved.seek(0)
    try:
        return data, torch.load(saved, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError("its policy.pth is damaged or holds more than tensors, so nothing was run") from None


def _check_size(members: list[zipfile.ZipInfo]) -> None:
    check_model_size(sum(member.file_size for member in members), "it unpacks to")


def _network(data: dict[str, Any], weights: dict[str, torch.Tensor], trust: bool) -> BasePolicy:
    try:
        kind, settings = _stock_class(_class_name(data["policy_class"])), _stock_settings(data["policy_kwargs"])
    except _CustomCode:
        if not trust:
            raise
        kind, settings = _run_pickle(data["policy_class"]), _run_pickle(data["policy_kwargs"])
        settings.pop("device", None)
    else:
        if max(_whole_numbers(settings), default=0) > max(size for weight in weights.values() for size in weight.shape):
            raise InputError("its settings describe a larger network than its weights")
    if issubclass(kind, ActorCriticPolicy):
        settings |= {"use_sde": bool(data.get("use_sde")), "ortho_init": False}
        settings, weights = _without_shared_layers(settings, weights)
    observation_space, action_space = (_space(_unpickled(data, key)) for key in ("observation_space", "action_space"))
    if any(base.__name__ == "ARSPolicy" for base in kind.__mro__):  # it has no optimiser
        settings.pop("optimizer_class", None)
        weights = {re.sub(r"^action_net\.(?=\D)", "action_net.0.", key): w for key, w in weights.items()}  # before 1.7
        network = kind(observation_space, action_space, **settings)
    else:
        network = kind(observation_space, action_space, lambda _: 0.0, **settings)
    needed = {key: weight for key, weight in weights.items() if not _WEIGHT_NOT_FOR_ACTING.match(key)}
    missing, unexpected = network.load_state_dict(needed, strict=False)
    # Before SB3 1.7 the one features extractor was saved under one name only.
    missing = [
        key for key in missing if not _WEIGHT_NOT_FOR_ACTING.match(key) and key.removeprefix("pi_") not in needed
    ]
    if missing or unexpected:
        raise InputError(f"its weights do not fit its settings, starting at {[*missing, *unexpected][0]}")
    return network.float().eval()  # SB3 feeds it float32, whatever the default


def _class_name(entry: dict[str, str]) -> str:
    """An importable class is pickled as its module and name, which can be read without unpickling."""
    words = [
        word for _, word, _ in pickletools.genops(base64.b64decode(entry[":serialized:"])) if isinstance(word, str)
    ]
    return ".".join(words).replace(" ", ".") if len(words) <= 2 else f"a class from {entry.get('__module__')}"


def _stock_class(name: str) -> Any:
    if _CONTRIB_CLASSES.fullmatch(name):
        return pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    if name not in _STOCK_CLASSES:
        raise _CustomCode(name)
    return _STOCK_CLASSES[name]


def _stock_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """`policy_kwargs` from its readable copy, in which whatever JSON could not hold is written as its repr."""
    settings = {key: value for key, value in saved.items() if key not in _NOT_FOR_ACTING and not key.startswith(":")}
    for key, value in settings.items():
        if isinstance(value, str):
            named = re.fullmatch(r"<class '(.*)'>", value)
            settings[key] = _stock_class(named[1] if named else f"{key}={value}")
    return settings | {"optimizer_class": _no_optimizer}


def _no_optimizer(*args: Any, **settings: Any) -> None:
    """Nothing is trained, and making the first real optimiser imports torch's compiler, which takes seconds."""


def _run_pickle(entry: dict[str, Any]) -> Any:
    if ":serialized:" not in entry:
        return entry
    try:
        with importing_from_current_folder():
            return pickle.loads(base64.b64decode(entry[":serialized:"]))
    except (ImportError, AttributeError) as error:
        raise InputError(f"its custom code is missing ({error}); install it, or run from its folder") from None


def _unpickled(data: dict[str, Any], key: str) -> Any:
    entry = data.get(key)
    return pickles.loads(base64.b64decode(entry[":serialized:"]), f"its {key}") if isinstance(entry, dict) else entry


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(item)


def _without_shared_layers(settings: dict[str, Any], weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Before SB3 1.8, `[64, {"pi": [32], ...}]` meant layers shared with the critic. The actor takes them over."""
    layers = settings.get("net_arch")
    has_shared = any(key.startswith("mlp_extractor.shared_net.") for key in weights)
    if not isinstance(layers, list) or not (has_shared or (layers and isinstance(layers[-1], dict))):
        return settings, weights
    shared = [width for width in layers if isinstance(width, int)]
    own = layers[-1].get("pi", []) if isinstance(layers[-1], dict) else []

    def renamed(key: str) -> str:
        match = re.fullmatch(r"mlp_extractor\.(shared|policy)_net\.(\d+)\.(\w+)", key)
        if not match:
            return key
        return f"mlp_extractor.policy_net.{int(match[2]) + 2 * len(shared) * (match[1] == 'policy')}.{match[3]}"

    return settings | {"net_arch": {"pi": shared + own, "vf": []}}, {renamed(key): w for key, w in weights.items()}


def _space(saved: Any) -> spaces.Space:
    match saved.kind:
        case "Box":
            return spaces.Box(saved.low, saved.high, dtype=saved.dtype)
        case "Discrete":
            return spaces.Discrete(int(saved.n), start=int(getattr(saved, "start", 0)))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(saved.nvec, start=getattr(saved, "start", None))
        case "MultiBinary":
            return spaces.MultiBinary(saved.n)
        case "Dict":  # given as pairs, since Gymnasium would sort a dict, and the order is that of the network's inputs
            return spaces.Dict([(key, _space(part)) for key, part in saved.spaces.items()])
    raise InputError(f"it uses a {saved.kind} space, which Stable-Baselines3 does not support")
