"""Whether an SB3 model was trained under `VecNormalize`, which it does not record, judged by its last observations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.policies.normalisation import REMEDY, Statistics, files_beside, files_named_after
from ivope.ope.data.observations import Observations, count, parts, take
from ivope.ope.data.transitions import Transitions

_SAMPLE_ROWS = 20_000
_FEWEST_STARTS = 5  # fewer say too little of where a restart can land


@dataclass(frozen=True, eq=False)
class TrainingTrace:
    """A model's `_last_obs` (`seen`) and `_last_original_obs` (`original`), with one row for each environment.

    An on-policy model has `original` only under `VecNormalize`. An off-policy one always has it: under `VecNormalize`
    it is the raw form of `seen`, and otherwise it is the observation one step earlier. Loading a model with an
    environment clears `seen` and keeps `original`.
    """

    seen: Observations | None
    original: Observations | None
    on_policy: bool
    space: Any
    trained: bool = False

    def normalised(self) -> bool | None:
        """None where the trace alone cannot tell."""
        if self.original is None:
            return False if self.trained or self.seen is not None else None
        if self.on_policy:
            return True
        for key, seen, original in self._pairs():
            box = self.space[key] if key else self.space
            if seen.dtype != original.dtype or (_outside(seen, box) and not _outside(original, box)):
                return True
            if _rescaled(seen, original):
                return True
        return None

    def contradicts(self, statistics: Statistics) -> bool:
        """Whether the model evidently did not see observations through these statistics."""
        if self.original is None:
            return self.normalised() is False and bool(statistics.moments)
        if not statistics.fits(self.original):
            return True
        if self.normalised():
            return False
        moments = statistics.moments
        misfits = [_misfits(seen, original, *moments[key]) for key, seen, original in self._pairs() if key in moments]
        return bool(misfits) and all(if_normalised > if_raw for if_normalised, if_raw in misfits)

    def looks_normalised_on(self, data: Transitions) -> bool:
        """Whether `seen` is no plausible step or restart from `original` in this log, but is near its z-score."""
        if count(data.start_obs) < _FEWEST_STARTS:
            return False
        rows = slice(None, None, max(1, len(data) // _SAMPLE_ROWS))
        before, after, starts = parts(take(data.obs, rows)), parts(take(data.next_obs, rows)), parts(data.start_obs)
        for key, seen, original in self._pairs():
            if key not in before or before[key].shape[1:] != seen.shape[1:] or before[key].dtype.kind != "f":
                continue
            deviation = before[key].std(axis=0) + 1e-8
            reach = np.abs(after[key] - before[key]).max(axis=0) + deviation / 20
            start_reach = np.ptp(starts[key], axis=0) * (1 + 10 / len(starts[key])) + deviation / 20
            no_step = _any_column(np.abs(seen - original) > 1.5 * reach)
            no_restart = _any_column(np.abs(seen - starts[key].mean(axis=0)) > start_reach)
            if_normalised, if_raw = _misfits(seen, original, before[key].mean(axis=0), deviation)
            if if_normalised < min(0.5, if_raw / 2) and (no_step & no_restart).any():
                return True
        return False

    def _pairs(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """The key, `seen` and `original` of each part that could have been normalised."""
        if self.seen is None or self.original is None:
            return []
        original = parts(self.original)
        return [
            (key, seen, original[key])
            for key, seen in parts(self.seen).items()
            if seen.dtype.kind == "f" and key in original and original[key].shape == seen.shape
        ]


def find_statistics(trace: TrainingTrace, path: str | None) -> Statistics | None:
    """The statistics for the checkpoint at `path` (None for a live model), if it needs any."""
    name = path or "the model"
    candidates, others = files_beside(Path(path)) if path else ([], [])
    if trace.normalised() is False and not (path and files_named_after(Path(path))):
        return None
    if len(candidates) > 1:
        raise InputError(
            f"{name} has several VecNormalize files beside it: {', '.join(map(str, candidates))}; {REMEDY}"
        )
    if candidates:
        statistics = Statistics.given(candidates[0])
        if statistics and trace.contradicts(statistics):
            raise InputError(f"{candidates[0]} does not match the last observations saved in {name}; {REMEDY}")
        return statistics
    if trace.normalised() or any(_could_have_used(trace, file) for file in others):
        raise missing_statistics(name)
    return None


def missing_statistics(name: str) -> InputError:
    return InputError(
        f"{name} appears to have been trained under VecNormalize, but its statistics are missing; {REMEDY}"
    )


def _could_have_used(trace: TrainingTrace, file: Path) -> bool:
    statistics = Statistics.given(file)
    return statistics is not None and bool(statistics.moments) and not trace.contradicts(statistics)


def _misfits(seen: np.ndarray, original: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> tuple[float, float]:
    """How far `seen` is, in deviations, from the normalised `original` and from `original` itself."""
    return np.abs(seen - (original - mean) / deviation).mean(), np.abs((seen - original) / deviation).mean()


def _outside(obs: np.ndarray, box: Any) -> bool:
    return hasattr(box, "low") and bool(((obs < box.low - 0.01) | (obs > box.high + 0.01)).any())


def _rescaled(seen: np.ndarray, original: np.ndarray) -> bool:
    """Whether, across three or more environments, each column of `seen` is that of `original` at another scale."""
    if count(seen) < 3:
        return False
    after, before = (part.reshape(len(part), -1).astype(np.float64) for part in (seen, original))
    varied = (np.diff(np.sort(before, axis=0), axis=0) > 0).sum(axis=0) >= 2
    after, before = (part[:, varied] - part[:, varied].mean(axis=0) for part in (after, before))
    slope = (after * before).sum(axis=0) / (before**2).sum(axis=0)
    return bool(np.allclose(after, slope * before, atol=1e-5 * np.abs(after).max(initial=0)) and (slope > 1.5).any())


def _any_column(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))
