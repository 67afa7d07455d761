"""Reads an HDF5 file's own data and nothing else: links and storage that lead outside it are refused."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s

from ivope.errors import InputError
from ivope.io.logs.limits import Budget

_DEEPEST = 8


class Group:
    """A group of an open file. It uses h5py's low-level calls, as some formats have five arrays an episode."""

    def __init__(self, handle: h5g.GroupID, budget: Budget) -> None:
        self._handle, self.budget = handle, budget

    def names(self) -> list[str]:
        names: list[bytes] = []
        self._handle.links.iterate(names.append)
        return [name.decode(errors="replace") for name in names]

    def paths(self, *names: str, depth: int = 0) -> Iterator[str]:
        """The path of each array below these names (by default all), and of each link, which is not followed."""
        for name in names or self.names():
            hard = self._handle.links.get_info(name.encode()).type == h5l.TYPE_HARD
            if hard and depth < _DEEPEST and isinstance(node := self._open(name), h5g.GroupID):
                yield from (f"{name}/{path}" for path in Group(node, self.budget).paths(depth=depth + 1))
            else:
                yield name

    def attributes(self) -> Any:
        return h5py.Group(self._handle).attrs

    def group(self, name: str) -> "Group":
        return Group(self._open(name), self.budget)

    def declared_bytes(self, name: str) -> int:
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self._datasets(name).values())

    def read(self, name: str, text: bool = False) -> Any:
        """An array, or for a group the arrays below it by path. With `text`, strings are read too, as bytes."""
        arrays = {}
        for path, dataset in self._datasets(name).items():
            shape, dtype = dataset.shape, dataset.dtype
            self.budget.spend(math.prod(shape) * dtype.itemsize)
            arrays[path] = array = np.empty(shape, dtype)
            allowed = (np.uint8, bytes, str) if text else (np.uint8,)
            if array.dtype.hasobject and h5py.check_vlen_dtype(array.dtype) not in allowed:
                raise InputError(f"{name!r} holds text or objects, not numbers")
            if array.size:
                dataset.read(h5s.ALL, h5s.ALL, array)
        return arrays.get("", arrays)

    def _open(self, name: str) -> Any:
        if "/" in name:  # a step at a time, so that no link on the way is followed
            first, rest = name.split("/", 1)
            return self.group(first)._open(rest)
        key = name.encode()
        if not name or not self._handle.links.exists(key):
            raise InputError(f"it has no {name!r}")
        # A soft link is refused too, since its path may run through an external one.
        if self._handle.links.get_info(key).type != h5l.TYPE_HARD:
            raise InputError(f"{name!r} is a link, and links are not followed; copy the data into the file")
        return h5o.open(self._handle, key)

    def _datasets(self, name: str, depth: int = 0) -> dict[str, h5d.DatasetID]:
        node = self._open(name)
        if isinstance(node, h5d.DatasetID):
            storage = node.get_create_plist()
            if storage.get_external_count() or storage.get_layout() == h5d.VIRTUAL:
                raise InputError(f"{name!r} is stored in other files, which are not read; copy the data into the file")
            return {"": node}
        if depth == _DEEPEST:
            raise InputError(f"groups are nested more than {_DEEPEST} deep at {name!r}")
        group = Group(node, self.budget)
        return {
            f"{child}/{path}".rstrip("/"): dataset
            for child in group.names()
            for path, dataset in group._datasets(child, depth + 1).items()
        }


@contextmanager
def opened(path: Path, budget: Budget) -> Iterator[Group]:
    with h5py.File(path, "r", locking=False) as file:
        yield Group(file["/"].id, budget)
