"""Nonlinear IV problems with known structural functions. docs/nonlinear.md gives their sources."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ivope.errors import InputError


@dataclass(frozen=True)
class Sample:
    """Arguments for `regress` and for `predict`, and what the latter should return."""

    train: dict[str, Any]
    test: dict[str, np.ndarray]
    truth: np.ndarray

    def error(self, fit: Any) -> float:
        return float(np.mean((fit.predict(**self.test) - self.truth) ** 2))


def demand(rows: int, seed: int, noise: float = 1.0, rho: float = 0.5) -> Sample:
    """Hartford et al. (2017): ticket sales against price, with fuel cost as the instrument."""

    def season(time: np.ndarray) -> np.ndarray:
        return 2 * ((time - 5) ** 4 / 600 + np.exp(-4 * (time - 5) ** 2) + time / 10 - 2)

    def sales(price: np.ndarray, time: np.ndarray, kind: np.ndarray) -> np.ndarray:
        return 100 + (10 + price) * kind * season(time) - 2 * price

    rng = np.random.default_rng(seed)
    kind, time, (cost, shock, other) = rng.integers(1, 8, rows), rng.uniform(0, 10, rows), rng.normal(size=(3, rows))
    price = 25 + (cost + 3) * season(time) + shock
    y = sales(price, time, kind) + noise * (rho * shock + (1 - rho**2) ** 0.5 * other)
    grid = np.stack(np.meshgrid(np.linspace(10, 25, 20), np.linspace(0, 10, 20), np.arange(1, 8))).reshape(3, -1)
    train = {"x": price, "z": cost, "y": y, "covariates": np.column_stack([time, kind])}
    return Sample(train, {"x": grid[0], "covariates": grid[1:].T}, sales(*grid))


CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "abs": np.abs,
    "linear": lambda x: x,
    "sin": np.sin,
    "step": lambda x: (x >= 0) * 1.0,
}


def low_dimensional(rows: int, seed: int, curve: str) -> Sample:
    """Bennett et al. (2019), with the outcome standardised. The test points are new treatments."""
    rng = np.random.default_rng(seed)
    z, confounder = rng.uniform(-3, 3, (rows + 2000, 2)), rng.normal(size=rows + 2000)
    x = z[:, 0] + confounder + rng.normal(0, 0.1, rows + 2000)
    truth = CURVES[curve](x)
    y = (truth + confounder + rng.normal(0, 0.1, rows + 2000))[:rows]
    train = {"x": x[:rows], "z": z[:rows], "y": (y - y.mean()) / y.std()}
    return Sample(train, {"x": x[rows:]}, (truth[rows:] - y.mean()) / y.std())


LATENTS = (6, 40, 32, 32)  # scale, orientation, and position across and down
SIDE = 64


def sprites(rows: int, seed: int, file: str | None = None) -> Sample:
    """Xu et al. (2021): a heart's image is the treatment, and its height confounds. `file` is the dSprites archive."""
    rng = np.random.default_rng(seed)
    latents = rng.integers(LATENTS, size=(rows, 4))
    places = np.arange(0, 32, 5)
    grid = np.stack(np.meshgrid([0, 3, 5], [0, 10, 20, 30], places, places)).reshape(4, -1).T
    wanted = np.vstack([latents, grid])
    images = (_look_alikes(wanted) if file is None else _real_hearts(wanted, Path(file))).astype(np.float32)
    images[:rows] += 0.1 * rng.standard_normal(images[:rows].shape, np.float32)
    weights = np.random.default_rng(0).random((SIDE**2, 10), np.float32)
    truth = (np.square(images.reshape(len(images), -1) @ weights, dtype=float).mean(1) - 5000) / 1000
    y = truth[:rows] + latents[:, 3] - 16 + rng.normal(0, 0.5, rows)
    z = latents[:, :3] / (np.array(LATENTS[:3]) - 1) * [0.5, 2 * np.pi, 1] + [0.5, 0, 0]
    return Sample({"x": images[:rows], "z": z, "y": y}, {"x": images[rows:]}, truth[rows:])


def _look_alikes(latents: np.ndarray) -> np.ndarray:
    """Hearts of about 58 to 225 pixels, from the curve (x^2 + y^2 - 1)^3 = x^2 y^3, whose area is 3.66."""
    radius = np.linspace(58**0.5, 225**0.5, LATENTS[0])[:, None, None, None] / 3.66**0.5
    angle = np.linspace(0, 2 * np.pi, LATENTS[1])[:, None, None]
    down, across = np.mgrid[:32, :32] - 15.5
    x = (across * np.cos(angle) + down * np.sin(angle)) / radius
    y = (across * np.sin(angle) - down * np.cos(angle)) / radius + 0.25
    hearts = (x**2 + y**2 - 1) ** 3 <= x**2 * y**3
    images = np.zeros((len(latents), SIDE, SIDE), bool)
    for image, (scale, turn, left, top) in zip(images, latents, strict=True):
        image[top : top + 32, left : left + 32] = hearts[scale, turn]
    return images


def _real_hearts(latents: np.ndarray, path: Path) -> np.ndarray:
    """Hearts are the last third of the archive's images. It is read once, in order, and never held whole."""
    hearts = int(np.prod(LATENTS))
    numbers, places = np.unique(2 * hearts + np.ravel_multi_index(tuple(latents.T), LATENTS), return_inverse=True)
    try:
        with zipfile.ZipFile(path) as archive, archive.open("imgs.npy") as entry:
            npy.read_magic(entry)
            if npy.read_array_header_1_0(entry) != ((3 * hearts, SIDE, SIDE), False, np.uint8):
                raise ValueError("its images are not dSprites'")
            start, images = entry.tell(), []
            for number in numbers.tolist():
                entry.seek(start + number * SIDE**2)
                images.append(np.frombuffer(entry.read(SIDE**2), np.uint8).reshape(SIDE, SIDE))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as the dSprites archive: {error}; give its 64 x 64 .npz file") from None
    return np.stack(images)[places]
