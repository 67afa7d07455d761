"""What each policy is called when the caller gives no names."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ivope.files import readable_name
from ivope.importing import is_function_spec
from ivope.io.policies.columns import PREFIX
from ivope.ope.data.policies import Declared, EpsilonGreedy, Policy


def default_names(sources: Sequence[Any]) -> list[str]:
    """A file's stem, or its path where stems collide; an object's own name, numbered where those collide."""
    short = [_short_name(source) for source in sources]
    uses = Counter(short)
    names = [_file_of(source) or name if uses[name] > 1 else name for source, name in zip(sources, short, strict=True)]
    uses = Counter(names)
    taken = {name for name in names if uses[name] == 1}
    for index, name in enumerate(names):
        if uses[name] > 1:
            names[index] = next(new for k in range(1, len(names) + 1) if (new := f"{name}_{k}") not in taken)
            taken.add(names[index])
    return list(map(readable_name, names))


def _file_of(source: Any) -> str | None:
    if isinstance(source, str | os.PathLike):
        return None if is_function_spec(source) or str(source).startswith(PREFIX) else os.fspath(source)
    return source.path if isinstance(source, Declared) else None


def _short_name(source: Any) -> str:
    if isinstance(source, Policy):
        return source.name
    if file := _file_of(source):
        return Path(file).stem
    if isinstance(source, str):
        return source
    if isinstance(source, EpsilonGreedy):
        return _short_name(source.act)
    name = getattr(source, "__name__", type(source).__name__)
    return name if name.isidentifier() else "policy"
