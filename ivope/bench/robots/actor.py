"""A checkpoint's greedy actor in NumPy, so that shipped policies need neither SB3 nor Gymnasium."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from ivope.files import atomic_path

CLIP_OBS = 10.0  # as in SB3's VecNormalize


@dataclass(frozen=True, eq=False)
class Actor:
    """A tanh perceptron on standardised observations. Each layer is `[inputs + 1, outputs]`, its last row the bias."""

    mean: np.ndarray
    deviation: np.ndarray
    layers: list[np.ndarray]

    @classmethod
    def load(cls, path: Path) -> "Actor":
        arrays = load_file(path)
        mean, deviation = arrays.pop("mean"), arrays.pop("deviation")
        return cls(mean, deviation, [arrays[name] for name in sorted(arrays)])

    def save(self, path: Path) -> None:
        arrays = {"mean": self.mean, "deviation": self.deviation}
        arrays |= {f"layer_{index}": layer for index, layer in enumerate(self.layers)}
        with atomic_path(path) as scratch:
            scratch.write_bytes(save({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}))

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        hidden = np.clip((obs - self.mean) / self.deviation, -CLIP_OBS, CLIP_OBS).astype(np.float32)
        for layer in self.layers[:-1]:
            hidden = np.tanh(hidden @ layer[:-1] + layer[-1])
        return np.clip(hidden @ self.layers[-1][:-1] + self.layers[-1][-1], -1, 1)
