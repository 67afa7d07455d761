"""What was learned from a log, kept on disk for later commands. Anything amiss here only means learning it again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.numpy
import torch

from ivope.files import atomic_path, cache_folder, source_digest
from ivope.nn.density import Density
from ivope.nn.mixture import Mixture
from ivope.nn.networks import Networks
from ivope.numerics.whitening import Whitener
from ivope.ope.data.log import Log
from ivope.ope.model import atoms, choices, deep, dynamics, ends, heads, inputs, regressors, state_space, transition
from ivope.ope.model.variables import Variable
from ivope.ope.supervised import basis, behaviour, trees
from ivope.storage import flattened, rebuilt

T = TypeVar("T")

MOST_BYTES = 500 * 10**6
CHECKSUM_BYTES = 32
KINDS = {
    kind.__name__: kind
    for kind in (
        *(Density, Mixture, Networks, Whitener, Variable, atoms.Atoms, choices.Choices, deep.DeepChange, deep.Hurdle),
        *(dynamics.Dynamics, ends.Limits, heads.Head, inputs.ActionInputs, inputs.StateInputs, state_space.StateSpace),
        *(regressors.Network, regressors.Polynomial, regressors.Trees, regressors.Widths, trees.Booster),
        *(transition.Drift, transition.Transition, basis.Basis, basis.Cells),
        *(behaviour.Constant, behaviour.Linear, behaviour.SideBySide, behaviour.Table),
    )
}


@dataclass(frozen=True)
class DiskCache:
    """The entries for one log, its settings and this code. Past `MOST_BYTES` in all, the longest unused are removed."""

    key: str
    device: torch.device

    @classmethod
    def of(cls, log: Log, seed: int, device: torch.device) -> "DiskCache":
        code = source_digest(("**/*.py",)), torch.__version__, np.__version__, trees.INSTALLED
        settings = log.returns, log.n_actions, log.layout.observed, log.layout.clock, seed, str(device)
        columns = log.layout.features, log.layout.levels, log.pixels
        rows = log.obs, log.action, log.signals, log.next_obs, log.terminated, log.borrowed, log.weight, log.episode
        digest = hashlib.sha256(repr((code, settings)).encode())
        for array in (*columns, *rows, log.start_obs, log.propensity, ends.final_states(log)):
            digest.update(b"none" if array is None else f"{array.dtype}{array.shape}".encode())
            digest.update(b"" if array is None else np.ascontiguousarray(array).data)
        return cls(digest.hexdigest(), device)

    def once(self, name: str, make: Callable[[], T]) -> T:
        path = cache_folder() / "learned" / f"{self.key}-{name}"
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(payload := content[CHECKSUM_BYTES:]).digest() == content[:CHECKSUM_BYTES]:
                path.touch()
                return rebuilt(safetensors.numpy.load(payload).__getitem__, KINDS, device=self.device)
        arrays = flattened(make(), KINDS)
        with suppress(OSError):
            _store(safetensors.numpy.save(arrays), path)
        return rebuilt(arrays.__getitem__, KINDS, device=self.device)


def as_if_stored(device: torch.device, name: str, make: Callable[[], T]) -> T:
    """`make()`, with its arrays laid out as stored ones are, so that the cache changes no rounding."""
    return rebuilt(flattened(make(), KINDS).__getitem__, KINDS, device=device)


def _store(payload: bytes, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # a model says much of the rows that it came from
    with atomic_path(path) as scratch:
        scratch.write_bytes(hashlib.sha256(payload).digest() + payload)
    total = 0
    for entry in sorted(os.scandir(path.parent), key=lambda entry: -entry.stat().st_mtime_ns):
        if (total := total + entry.stat().st_size) > MOST_BYTES:
            os.unlink(entry)
