"""Finds which of a table's columns, or of a file's arrays, hold each field of a log."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from ivope.errors import InputError
from ivope.io.logs.options import COLUMNS, Options
from ivope.io.tables.names import listed, plain, spelled

# One column as it is, a list to stack side by side, or a dict observation's columns by key.
Choice: TypeAlias = str | list[str] | dict[str, str]

_OBS = ("obs", "observation", "observations", "state", "states")

# The usual names of each field, the preferred one first.
USUAL = {
    "obs": _OBS,
    "next_obs": tuple(form.format(name) for name in _OBS for form in ("next_{}", "{}_next", "new_{}")),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminated": ("terminated", "terminations", "termination", "terminateds", "is_terminal", "terminals", "terminal"),
    "truncated": ("truncated", "truncations", "truncation", "truncateds", "is_truncated", "timeouts", "timeout"),
    "done": ("done", "dones", "is_done", "episode_terminals"),
    "start": ("episode_starts", "episode_start", "is_first", "starts"),
    "episode": ("episode", "episode_id", "episode_ids", "episode_index", "episodes", "eps_id", "trajectory_id"),
    "step": ("step", "t", "timestep", "time_step", "step_index"),
    "splits": ("indices", "split_indices", "episode_ends"),
    "lengths": ("episode_lengths",),
    "initial_obs": ("initial_obs",),
}
_VECTORS = ("obs", "next_obs", "action")
_INFOS = ("info", "infos")


def members(choice: Choice) -> list[str]:
    return [choice] if isinstance(choice, str) else list(choice.values() if isinstance(choice, dict) else choice)


def choose(available: list[str], options: Options) -> dict[str, Choice]:
    """The columns of each field that is present. Named columns are claimed first, and no column serves twice."""
    plan: dict[str, Choice] = {}
    for field, wanted in options.named_columns.items():
        if wanted:
            plan[field] = _named(field, wanted, available)
    free = unused(available, plan)
    if "obs" in plan and "step" not in options.named_columns:
        free += [name for name in members(plan["obs"]) if plain(name) in map(plain, USUAL["step"])]  # an observed clock
    for field, usual in USUAL.items():
        if field in options.named_columns or (options.one_step and field not in ("obs", "action", "reward")):
            continue
        choice = _twins(plan["obs"], free) if field == "next_obs" and "obs" in plan else None
        if choice := choice or _find(usual, free, field):
            plan[field] = choice
            free = unused(free, {field: choice})
    for field in ("obs", "action", "reward"):
        if field not in plan and not (field == "obs" and options.one_step and options.obs is not None):
            raise InputError(
                f"nothing is named {field!r}; name {COLUMNS[field]} with {spelled(field)}. It holds {listed(available)}"
            )
    extras = [name for option, wanted in options.wanted_extras for name in extra_columns(option, wanted, available)]
    extras += filter(None, [info_column(available, options)])
    return plan | ({"extras": list(dict.fromkeys(extras))} if extras else {})


def extra_columns(option: str, wanted: str, available: list[str]) -> list[str]:
    """The column `wanted`, bare or as info.wanted; those that match a `*`; or, where several fit, wanted_LABEL."""
    if wanted in available:
        return [wanted]
    exactly = _finder(available)
    for name in (wanted, *(f"{info}{mark}{wanted}" for info in _INFOS for mark in "/._")):
        if found := exactly(name):
            return [found]
    if "*" in wanted and option in ("keep", "outcomes"):
        return [name for name in available if fnmatchcase(name, wanted)]
    family = re.compile(rf"{re.escape(wanted)}[_. ].+", re.IGNORECASE)
    return [name for name in available if family.fullmatch(name)] if option in ("keep", "allowed") else []


def info_column(available: list[str], options: Options) -> str | None:
    """The column of `info` dicts, if some extra is to be looked for there."""
    if all(extra_columns(option, wanted, available) for option, wanted in options.wanted_extras):
        return None
    return next((name for name in available if plain(name) in _INFOS), None)


def unused(available: list[str], plan: dict[str, Choice]) -> list[str]:
    used = {name for choice in plan.values() for name in members(choice)}
    return [name for name in available if name not in used and name.strip()]


def _named(field: str, wanted: str | list[str], available: list[str]) -> Choice:
    if not isinstance(wanted, str):
        return [name for each in wanted for name in members(_named(field, each, available))]
    choice: Choice | None = wanted if available.count(wanted) == 1 else _find([wanted], available, field)
    if not choice and field in _VECTORS:
        choice = [name for name in available if fnmatchcase(name, wanted)]
    if not choice:
        raise InputError(f"{spelled(field)} names {wanted!r}, but the log holds {listed(available)}")
    return choice


def _finder(available: list[str]) -> Callable[[str], str | None]:
    """A function that finds the column of a name, however either is spelled."""
    spellings = defaultdict(list)
    for name in available:
        spellings[plain(name)].append(name)

    def find(name: str) -> str | None:
        found = spellings[plain(name)]
        if len(found) > 1:
            raise InputError(f"{listed(found)} have the same name; remove or rename all but one")
        return found[0] if found else None

    return find


def _find(stems: Sequence[str], available: list[str], field: str) -> Choice | None:
    """The column `stem` or the family stem_0, stem_1..; failing those, for observations, stem.key or stem_name."""
    exactly = _finder(available)
    for stem in stems:
        if found := exactly(stem) or (_numbered(stem, available) if field in _VECTORS else None):
            return found
    for stem in stems if field in ("obs", "next_obs") else ():
        pattern = re.compile(rf"\s*{re.escape(stem)}([./_ -])(?!next\b|next_)(.+?)(?<!_next)\s*", re.IGNORECASE)
        if family := [match for name in available if (match := pattern.fullmatch(name)) and exactly(name)]:
            if all(match[1] in "./" for match in family):
                return {match[2]: match.string for match in family}
            return [match.string for match in family]
    return None


def _numbered(stem: str, available: list[str]) -> list[str]:
    pattern = re.compile(rf"{re.escape(plain(stem))}[.\[(/]?(\d+)[\])]?")
    found = sorted((int(match[1]), name) for name in available if (match := pattern.fullmatch(plain(name))))
    numbers = [number for number, _ in found]
    if found and numbers not in (list(range(len(found))), list(range(1, len(found) + 1))):
        raise InputError(
            f"{listed(name for _, name in found)} skip or repeat a number; fix the names, or list the columns to use"
        )
    return [name for _, name in found]


def _twins(obs: Choice, available: list[str]) -> Choice | None:
    """For observation columns x and v, the columns next_x and next_v (or x_next and v_next), in the same order."""
    exactly = _finder(available)
    twins = [exactly(f"next_{name}") or exactly(f"{name}_next") for name in members(obs)]
    found = [twin for twin in twins if twin]
    if not found:
        return None
    if len(found) < len(twins):
        lonely = [name for name, twin in zip(members(obs), twins, strict=True) if not twin]
        raise InputError(
            f"it has {listed(found)} but no next observation for {listed(lonely)}; name them with {spelled('next_obs')}"
        )
    return found[0] if isinstance(obs, str) else dict(zip(obs, found, strict=True)) if isinstance(obs, dict) else found
