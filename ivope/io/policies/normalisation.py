"""`VecNormalize` statistics: reading them, and finding the ones that belong to a checkpoint.

SB3 saves them apart from the checkpoint, and a policy that lacks them acts wrongly with no error.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io import pickles
from ivope.ope.data.observations import Observations, parts
from ivope.ope.data.policies import observation_shape

REMEDY = (
    "name the statistics with --vecnormalize FILE, or say --vecnormalize none if the policy takes raw observations "
    "(in Python, ivope.load_policy(policy, vecnormalize=FILE or False))"
)

_STEPS_CHECKPOINT = re.compile(r"(.*)_(\d+)_steps")
_STATISTICS_FILE = re.compile(r".*vec_?-?norm.*\.pkl", re.IGNORECASE)
_STEPS_STATISTICS = re.compile(r".*_vecnormalize_\d+_steps\.pkl")
_ZOO_CHECKPOINT = re.compile(r"best_model|rl_model_\d+_steps")


@dataclass(frozen=True, eq=False)
class Statistics:
    """The mean and deviation of each normalised part of an observation, by key. With none, it changes nothing."""

    moments: dict[str, tuple[np.ndarray, np.ndarray]]
    clip: float
    source: str
    frames: int = 1  # observations lie side by side along the last axis, as `VecFrameStack` lays them

    @classmethod
    def given(cls, source: Any) -> "Statistics | None":
        """A snapshot of a live `VecNormalize`, or of the one in a file. None for None or False."""
        if source is None or source is False:
            return None
        from_file = isinstance(source, str | os.PathLike)
        name, saved = (os.fspath(source), pickles.load(source)) if from_file else ("vecnormalize", source)
        if not pickles.is_a(saved, "VecNormalize"):
            raise InputError(f"{name} is a {type(saved).__name__}; give a VecNormalize, or the file that it saved")
        try:
            running = saved.obs_rms if saved.norm_obs else {}
            by_key = running if isinstance(running, dict) else {"": running}
            moments = {key: (np.array(rms.mean), np.sqrt(rms.var + saved.epsilon)) for key, rms in by_key.items()}
            return cls(moments, float(saved.clip_obs), name)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{name} is an incomplete VecNormalize: {error}") from None

    def for_shapes(self, shapes: dict[str, tuple[int, ...]]) -> "Statistics":
        """These statistics for a network with these inputs, which may be stacks of the frames that were normalised."""
        for key, (mean, _) in self.moments.items():
            if mean.ndim and len(shapes.get(key, ())) == mean.ndim:
                stacked = replace(self, frames=shapes[key][-1] // mean.shape[-1])
                if stacked.shapes.items() <= shapes.items():
                    return stacked
        return self

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {key: mean.shape for key, (mean, _) in self.moments.items()}
        return {key: (*shape[:-1], shape[-1] * self.frames) if shape else () for key, shape in shapes.items()}

    def fits(self, obs: Observations) -> bool:
        return self.shapes.items() <= {key: part.shape[1:] for key, part in parts(obs).items()}.items()

    def normalise(self, obs: Observations) -> Observations:
        if not self.fits(obs):
            wanted = self.shapes
            raise InputError(
                f"the statistics in {self.source} are for observations of shape {wanted.get('', wanted)}, "
                f"but these have shape {observation_shape(obs)}"
            )
        scaled = dict(parts(obs))
        for key, (mean, deviation) in self.moments.items():
            frames = np.stack(np.split(scaled[key], self.frames, axis=-1))  # [frame, n, ...], oldest first
            normalised = np.clip((frames - mean) / deviation, -self.clip, self.clip).astype(np.float32)
            # The zeros before an episode's first frame were put there after normalising.
            blank = ~frames[:-1].any(axis=tuple(range(2, frames.ndim)))
            normalised[:-1][np.logical_and.accumulate(blank)] = 0
            scaled[key] = np.concatenate(normalised, axis=-1)
        return scaled if isinstance(obs, dict) else scaled[""]


def files_named_after(checkpoint: Path) -> list[Path]:
    """Statistics whose name ties them to this checkpoint, as `CheckpointCallback` and the RL Zoo write them."""
    stem = checkpoint.stem
    names = [f"{stem}/vecnormalize.pkl", f"{stem}_vecnormalize.pkl", f"{stem}_vec_normalize.pkl"]
    if match := _STEPS_CHECKPOINT.fullmatch(stem):
        names.append(f"{match[1]}_vecnormalize_{match[2]}_steps.pkl")
    return [file for name in names if (file := checkpoint.parent / name).is_file()]


def files_beside(checkpoint: Path) -> tuple[list[Path], list[Path]]:
    """The statistics that may be this checkpoint's, and those nearby that were saved for another."""
    if named := files_named_after(checkpoint):
        return named, []
    folder = checkpoint.parent
    nearby = sorted(file for file in folder.glob("*.pkl") if _STATISTICS_FILE.fullmatch(file.name))
    if not nearby and not _ZOO_CHECKPOINT.fullmatch(checkpoint.stem):
        return [], []
    claimed = {file for other in folder.glob("*.zip") for file in files_named_after(other)}
    others = [file for file in nearby if file in claimed or _STEPS_STATISTICS.fullmatch(file.name)]
    loose = [file for file in nearby if file not in others]
    if _ZOO_CHECKPOINT.fullmatch(checkpoint.stem) and not others:  # the zoo keeps one file for the whole run
        loose += sorted(folder.glob("*/vecnormalize.pkl"))
    return loose, others
