"""Named columns or arrays as a log. Tables, .npz files, flat HDF5 files and dicts all come through here."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.boundaries import cut_where_rows_break
from ivope.io.logs.features import table_fields
from ivope.io.logs.names import Choice, choose, members, unused
from ivope.io.logs.options import Options, spelled
from ivope.io.logs.steps import CHECKS, Steps, ends_at
from ivope.io.tables.names import listed, plain
from ivope.ope.data import fields
from ivope.ope.data.observations import count, take
from ivope.ope.data.runs import group
from ivope.ope.data.schema import to_arrow

Read = Callable[[str], Any]

_CHECKS = CHECKS | {"start": fields.column, "step": fields.labels, "splits": fields.column, "lengths": fields.column}


def read_mapping(arrays: Mapping[Any, Any], options: Options) -> Steps:
    by_name = {str(key): value for key, value in arrays.items()}
    plan = choose(list(by_name), options)

    # Text makes it a table. Plain arrays may hold no gaps.
    firsts = [_first_cell(by_name[name]) for name in members(plan.get("obs", []))]
    is_table = bool(options.categorical) or any(isinstance(cell, str) for cell in firsts)

    def cells(name: str) -> Any:
        return to_arrow(by_name[name]) if np.isscalar(_first_cell(by_name[name])) else None

    return from_columns(list(by_name), plan, by_name.__getitem__, options, cells if is_table else None)


def _first_cell(column: Any) -> Any:
    cells = () if isinstance(column, Mapping) or not np.iterable(column) else column
    return next((cell for cell in cells if cell is not None), None)


def from_columns(
    available: list[str], plan: dict[str, Choice], read: Read, options: Options, cells: Read | None = None
) -> Steps:
    """Reads the columns of `plan`, each once, and works out where episodes end.

    Args:
        read, cells: from a name to its numbers; and, for a table, to its typed cells, or None if it holds lists.
    """
    if "start" in plan and plain(str(plan.get("terminated"))) == "isterminal" and not options.terminated:
        _refuse_flagged_states(plan)
    found = table_fields(plan, cells, options) if cells else {}
    found |= {field: _gather(field, choice, read) for field, choice in plan.items() if field not in (*found, "extras")}
    if not len(found["reward"]):
        raise InputError("the log has no rows")
    found.setdefault("obs", np.zeros((len(found["reward"]), 1), np.float32))
    markers = {field: found.pop(field, None) for field in ("start", "splits", "lengths", "step")}
    steps = Steps(**found)
    del found  # so that an array is freed when `steps` replaces it
    steps.read_infos(options, available, read, cells)
    if spare := unused(available, plan):
        steps.notes.append(f"Not used: {listed(spare)}.")
    if options.weight is None and (weights := [name for name in spare if plain(name) in ("weight", "weights")]):
        steps.notes.append(
            f"Rows are not weighted by {weights[0]!r}; give it as {spelled('weight')} if they should be."
        )
    if options.one_step:
        return steps

    if markers["step"] is not None and (steps.episode is not None or options.step):
        _put_in_time_order(steps, markers, str(plan["step"]), named=bool(options.step))
    bounded = _mark_boundaries(steps, markers)
    if count(steps.obs) > len(steps.reward) and steps.next_obs is None:
        _split_final_observations(steps)
    steps.check()
    _read_ends(steps, plan, bounded, options)
    return steps


def _refuse_flagged_states(plan: dict[str, Choice]) -> None:
    if "next_obs" not in plan:
        raise InputError(
            f"with {plan['start']!r} and {plan['terminated']!r}, a flagged row may be the final state and not the step "
            f"into it. If each row is a step with its own action and reward, name the flag with {spelled('terminated')}"
        )


def _gather(field: str, choice: Choice, read: Read) -> Any:
    def checked(name: str, check: Callable[[str, Any], Any]) -> Any:
        return check(field if name == field else f"{field} ({name!r})", read(name))

    if isinstance(choice, str):
        return checked(choice, _CHECKS.get(field, fields.observations))
    if isinstance(choice, dict):
        return {key: checked(name, fields.numbers) for key, name in choice.items()}
    # Filled a column at a time, so that the parts are never all held beside the whole.
    first = checked(choice[0], fields.numbers)
    if first.ndim > 1:
        vectors = [first, *(checked(name, fields.numbers) for name in choice[1:])]
        return np.concatenate([vector.reshape(len(vector), -1) for vector in vectors], axis=1)
    stack = np.empty((len(first), len(choice)), first.dtype)
    for index, name in enumerate(members(choice)):
        part = checked(name, fields.column) if index else first
        if len(part) != len(stack):
            raise InputError(f"{name!r} has {len(part):,} rows but {choice[0]!r} has {len(stack):,}")
        stack = stack.astype(np.result_type(stack, part), copy=False)
        stack[:, index] = part
    return stack


def _put_in_time_order(steps: Steps, markers: dict[str, Any], name: str, named: bool) -> None:
    """Sorts by the step column if rows are out of order, and refuses repeated or missing steps."""
    steps.check()
    step, advice = markers["step"], f"or pass '' as {spelled('step')} to take the rows in the order given"
    if len(step) != len(steps.reward) or step.dtype.kind in "US":
        raise InputError(f"{name!r} must hold a number or a time for each row; fix it, {advice}")
    episode = np.zeros(len(step), bool) if steps.episode is None else steps.episode
    order, first = group(episode)
    times, within = step if order is None else step[order], ~first[1:]
    if ((times[1:] <= times[:-1]) & within).any():
        order = np.arange(len(step)) if order is None else order
        order = order[np.lexsort((times, np.cumsum(first)))]
        times = step[order]
        if (repeated := (times[1:] == times[:-1]) & within).any():
            row = order[1:][repeated.argmax()]
            raise InputError(f"row {row} repeats {name!r} {step[row]} of its episode; remove the repeat, {advice}")
        if not named and plain(name) == "t" and (np.diff(times)[within] != 1).any():  # t may be no time at all
            raise InputError(
                f"the rows are not in the order of {name!r}; give it as {spelled('step')} to sort by it, {advice}"
            )
        steps.keep(order)
        markers["start"] = None if markers["start"] is None else markers["start"][order]
        steps.notes.append(f"Rows were put in the order of {name!r}.")
    counts_steps = times.dtype.kind in "iuf" and (times[first] == times[0]).all() and times[0] in (0, 1)
    if steps.next_obs is None and counts_steps:
        skips = (np.diff(times) != 1) & within
        if 0 < skips.sum() < within.sum() / 2:
            place = skips.argmax()
            raise InputError(
                f"{name!r} jumps from {times[place]} to {times[place + 1]} in an episode, so a next observation is "
                f"missing; restore the rows, {advice}"
            )


def _mark_boundaries(steps: Steps, markers: dict[str, Any]) -> bool:
    """Sets `cut` from start flags, split indices or lengths. Returns whether they close the last episode too."""
    rows, start = len(steps.reward), markers["start"]
    if start is not None and len(start) == rows:
        start = fields.flags("start", start)
        if steps.episode is None:
            steps.cut = np.r_[start[1:], False]
            steps.mid_episode = np.flatnonzero(~start[:1])
        return False
    lengths = markers["lengths"]
    stops = next((each for each in (markers["splits"], start) if each is not None), None)
    if stops is None and lengths is not None:
        stops = np.cumsum(lengths)
    if stops is None:
        return False
    if len(stops) == rows and stops.max() <= 1:  # end flags under a name that usually holds indices
        stops = np.flatnonzero(stops) + 1
    if (stops % 1).any() or (stops[1:] <= stops[:-1]).any() or (stops < 0).any() or (stops > rows).any():
        raise InputError(f"the episode boundaries must be rising row numbers up to {rows:,}, but are {stops}")
    steps.cut = ends_at(np.r_[stops[stops > 0].astype(int), rows], rows)
    if steps.terminated is not None and len(steps.terminated) == steps.cut.sum() != rows:  # one flag an episode
        steps.terminated = ends_at((np.flatnonzero(steps.cut) + 1)[steps.terminated], rows)
    return True


def _split_final_observations(steps: Steps) -> None:
    """Some formats keep one more observation than actions for each episode."""
    stored, steps.obs = steps.obs, steps.reward
    steps.check()
    last, steps.obs = steps.last_rows(), stored
    if count(stored) == len(last) + last.sum():
        final = ends_at(np.flatnonzero(last) + np.arange(last.sum()) + 2, count(stored))
        steps.obs, steps.next_obs = take(stored, ~final), take(stored, ~np.roll(final, 1))


def _read_ends(steps: Steps, plan: dict[str, Choice], bounded: bool, options: Options) -> None:
    """Leaves either a `terminated` that can be trusted, or a `done` to be explained."""
    if steps.truncated is not None and (steps.terminated is not None or steps.done is not None):
        return
    if steps.terminated is not None and steps.done is not None:
        return
    has_boundaries = steps.episode is not None or steps.cut is not None
    if steps.terminated is not None:
        vague = plain(str(plan["terminated"])) == "terminal" and not (options.terminated or options.time_limit)
        if vague:
            cut_where_rows_break(steps, options)
        if options.done_means or (vague and _ends_every_episode(steps)):
            steps.done, steps.terminated = steps.terminated, None
    elif steps.done is None and has_boundaries:
        steps.group_episodes()
        steps.done, steps.truncated, truncated = steps.last_rows(), None, steps.truncated
        steps.done[-1] = bounded or bool(options.done_means)  # otherwise it may be unfinished
        if truncated is not None:
            steps.done, steps.cut = steps.done & ~truncated, steps.done | truncated
    elif steps.done is None and steps.truncated is None:
        if options.done_means != "truncated" and not options.time_limit:
            raise InputError(
                f"nothing marks where episodes end; name a column with {spelled('terminated')}, {spelled('done')} or "
                f"{spelled('episode')}; or pass one_step=True (--one-step) if each row is a whole episode, or "
                "done_means='truncated' (--done-means truncated) if the task never ends"
            )
        steps.done = np.zeros(len(steps.reward), dtype=bool)


def _ends_every_episode(steps: Steps) -> bool:
    steps.group_episodes()
    return bool(steps.terminated[:-1][steps.last_rows()[:-1]].all())
