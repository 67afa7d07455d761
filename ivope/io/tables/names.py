"""Names of columns and options, as they are compared and as messages show them."""

import re
from collections.abc import Iterable


def plain(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def listed(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(f"{name!r:.40}" for name in names[:most]) or "nothing") + more


def spelled(option: str) -> str:
    """An option as both Python and the command line spell it, for messages."""
    flag = "outcome" if option == "outcomes" else option.replace("_", "-")
    return f"{option}= (--{flag})"
