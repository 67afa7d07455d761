"""What was understood of a log, as a document of plain values."""

from typing import Any

import numpy as np

from ivope.ope.data.clock import hidden_steps
from ivope.ope.data.log import notes_on
from ivope.ope.data.log_return import log_return
from ivope.ope.data.observations import count
from ivope.ope.data.resets import reset_rows
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


def summarise(data: Transitions, gamma: float) -> dict[str, Any]:
    """The document that `ivope inspect --json` prints."""
    own_value = log_return(data, Return.of(gamma))
    runs = data.runs
    last = runs.last_rows
    terminated = int(data.terminated.sum())
    truncated = int((data.truncated & ~data.terminated).sum())
    notes = [*data.notes, *filter(None, [data.start_doubt])]
    if resets := int(reset_rows(data).sum()):
        notes.append(f"Truncated rows that hold the reset observation as next_obs: {resets:,}. Evaluation drops them.")
    notes += notes_on(data, hidden_steps(data))
    return {
        "format": 1,
        "rows": len(data),
        "episodes": len(last),
        "terminated": terminated,
        "truncated": truncated,
        "unfinished": int((~(data.terminated[last] | data.truncated[last])).sum()),
        "start_states": count(data.start_obs),
        "weighted": data.weight is not None,
        "observation": data.layout.describe(),
        "actions": _actions(data),
        "reward": _spread(data.reward),
        "episode_length": _spread(runs.lengths),
        "episode_reward": _spread(np.bincount(data.episode_index, data.reward)),
        "time_limit": data.time_limit,
        "outcomes": {name: _spread(values) for name, values in data.outcomes.items()},
        "propensity": None if data.propensity is None else _spread(data.propensity),
        "segments": None if data.segment is None else len(np.unique(data.segment)),
        "kept": [] if data.kept is None else data.kept.schema.names,
        "gamma": gamma,
        "log_return": own_value and {"value": own_value.value, "standard_error": own_value.standard_error},
        "notes": notes,
    }


def _actions(data: Transitions) -> dict[str, Any]:
    if data.n_actions is None:
        low, high = data.action.min(axis=0).tolist(), data.action.max(axis=0).tolist()
        return {"discrete": False, "size": len(low), "low": low, "high": high}
    shares = np.bincount(data.action, minlength=data.n_actions) / len(data)
    return {"discrete": True, "n_actions": data.n_actions, "labels": data.action_labels, "shares": shares.tolist()}


def _spread(values: np.ndarray) -> dict[str, float]:
    return {"min": values.min().item(), "mean": float(values.mean(dtype=float)), "max": values.max().item()}
