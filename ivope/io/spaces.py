"""What a Gymnasium action space says about a log's actions."""

from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.pickles import is_a
from ivope.ope.data.actions import MAX_EVALUATED, combinations


def action_arguments(space: Any) -> dict[str, Any]:
    """Arguments of `Transitions`, from a space, its stand-in, or Minari's description of it."""
    kinds = ("Discrete", "MultiDiscrete", "MultiBinary")
    described = isinstance(space, dict)
    kind = space["type"] if described else next((name for name in kinds if is_a(space, name)), None)
    settings = space if described else vars(space)
    start = settings.get("start", 0)
    if kind == "Discrete":
        count = int(settings["n"])
        labels = list(range(int(start), int(start) + count)) if start else None
        return {"discrete": True, "n_actions": count, "action_labels": labels}
    if kind not in kinds:
        return {"discrete": False, "n_actions": None, "action_labels": None}
    sizes = np.ravel(settings["nvec"]) if kind == "MultiDiscrete" else np.full(int(np.prod(settings["n"])), 2)
    firsts = np.broadcast_to(np.ravel(start), len(sizes))
    choices = [range(int(first), int(first + size)) for first, size in zip(firsts, sizes, strict=True)]
    labels = list(choices[0]) if len(choices) == 1 else combinations(choices)
    if labels is None:
        note = f"The {kind} actions have over {MAX_EVALUATED:,} combinations, so each part was read as an amount."
        return {"discrete": False, "n_actions": None, "action_labels": None, "notes": [note]}
    return {"discrete": True, "n_actions": None, "action_labels": labels}


def checked_bounds(option: str, bounds: Any) -> np.ndarray:
    """float32 [2, k], from a Gymnasium `Box` or from (low, high), each a number or one for each component."""
    try:
        ends = (bounds.low, bounds.high) if hasattr(bounds, "low") else bounds
        low, high = np.broadcast_arrays(*(np.asarray(end, np.float32).ravel() for end in ends))
        if np.isfinite([low, high]).all() and (low < high).all():
            return np.stack([low, high])
    except (TypeError, ValueError):
        pass
    raise InputError(f"{option} is {bounds!r}; give (low, high), finite and with low below high")
