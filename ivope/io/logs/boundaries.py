"""Checks a log's end flags against its rows, for every reader. A fault is mended with a note, or refused."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.jumps import WINDOW, Ruler, numeric_action, restarts, signs
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.tables.names import spelled
from ivope.ope.data import fields
from ivope.ope.data.observations import row_hashes, same, take
from ivope.ope.data.resets import are_jumps
from ivope.ope.data.runs import chained

_FLAGS = ("terminated", "truncated", "done")
_LEAST_ENDS = 5
_CHANCE = 1e-6
_LONG_RECORD = 300  # rows, beyond which a record is looked at closely for resets
_CLOSE_LOOK = 6000  # rows
_BELIEVE = "as_flagged=True (--as-flagged)"


def check(steps: Steps, options: Options) -> None:
    if options.as_flagged:
        steps.checked = True
    doubted = not (steps.checked or steps.own) and steps.episode is None
    if not steps.checked:
        _drop(steps, _reset_steps)
    if doubted:
        _realign_flags(steps)
        cut_where_rows_break(steps, options)
    if not steps.checked:
        _drop(steps, partial(_rows_past_the_end, limit=int(options.time_limit or 0)))
    if options.time_limit:
        _cut_at_limit(steps, int(options.time_limit))
    elif doubted:
        _refuse_unflagged_resets(steps)


def _drop(steps: Steps, find: Callable[[Steps], np.ndarray]) -> None:
    """Drops the rows that `find` marks as no steps. It is shown the rows episode by episode."""
    if steps.any_of(*_FLAGS).all():
        return
    grouped = replace(steps)  # shares the notes
    grouped.group_episodes()
    if (false := find(grouped)).any():
        grouped.keep(~false)
        vars(steps).update(vars(grouped))


def cut_where_rows_break(steps: Steps, options: Options) -> None:
    """Where time-outs have no flag, one sign of them is a row that does not lead to the next."""
    if steps.next_obs is None or steps.initial_obs is not None or options.initial_obs is not None:
        return
    if steps.episode is not None or steps.cut is not None or options.as_flagged:
        return
    fields.check_same_shapes("next_obs", steps.next_obs, steps.obs)
    inside = ~steps.last_rows()[:-1]
    breaks = inside & ~chained(steps.obs, steps.next_obs)[1:]
    if 0 < breaks.sum() <= inside.sum() / 4:
        steps.cut = np.r_[breaks, False]
        steps.notes.append(
            f"Rows with no end flag that do not lead to the next row: {breaks.sum():,}. They were marked truncated."
        )


def _realign_flags(steps: Steps) -> None:
    """Moves flags that sit one row from where the observations go back to the start."""
    last, rows = steps.last_rows(), len(steps.reward)
    ordinary = np.flatnonzero(~(last | np.roll(last, 1) | np.roll(last, -1))[:WINDOW])
    if len(ordinary) < 20 or last.sum() <= _LEAST_ENDS:
        return
    ruler, present = Ruler(steps), [name for name in _FLAGS if steps.any_of(name).any()]
    for names in [present, *([name] for name in present if len(present) > 1)]:
        ends = ruler.sample(np.flatnonzero((steps.any_of(*names) & ~steps.any_of("cut"))[2 : rows - 3]) + 2)
        if len(ends) >= _LEAST_ENDS and (offset := _offset_of_resets(steps, ruler, ends, ordinary)):
            return _shift(steps, names, ends, offset, ordinary)


def _offset_of_resets(steps: Steps, ruler: Ruler, ends: np.ndarray, ordinary: np.ndarray) -> int:
    """-1 or 1 if the resets follow the rows before or after `ends`; else 0."""
    offsets = np.array([0, -1, 1, -2, 2])
    rows = (offsets[:, None] + ends).ravel()
    always = restarts(ruler, rows).reshape(len(offsets), -1).min(1)
    if always[0]:
        return 0
    for sign in signs(steps, ruler, ordinary):
        shares = sign(rows).reshape(len(offsets), -1).mean(1)
        best = int(shares.argmax())
        if shares[0] > 0.3:
            return 0
        # A reset from near a fixed start looks like a step, so fewer need to show.
        clear = shares[best] > (0.3 if always[best] else 0.6) and np.sort(shares)[-2] < shares[best] / 3
        if clear and abs(offsets[best]) == 1 and shares[0] <= 0.15:
            return int(offsets[best])
    return 0


def _shift(steps: Steps, names: list[str], ends: np.ndarray, offset: int, ordinary: np.ndarray) -> None:
    reward, flagged = steps.reward.astype(float), steps.any_of(*names)
    if offset == 1 and not reward[ends + 1].any() and steps.next_obs is None:
        steps.keep(~np.r_[False, flagged[:-1]])
        steps.notes.append(
            f"The row after each of {flagged.sum():,} ends has reward 0 and leads to a reset, so it only holds a final "
            "observation, as a vector environment's reset step does. It was left out."
        )
        return
    if (
        offset == -1
        and np.abs(reward[ends] - reward[ends + 1]).mean() > 4 * np.abs(reward[ordinary + 1] - reward[ordinary]).mean()
    ):
        raise InputError(
            "each flagged row has an episode's last reward but the next episode's first observation, so obs seems to "
            f"be the observation after the step; record the one before it, or pass {_BELIEVE}"
        )
    for name in names:
        flag = getattr(steps, name)
        setattr(steps, name, np.r_[False, flag[:-1]] if offset == 1 else np.r_[flag[1:], False])
    steps.notes.append(
        f"The end flags sat one row {'before' if offset == 1 else 'after'} the place where the observations jump back "
        f"to the start, and were moved; {_BELIEVE} leaves them."
    )


def _reset_steps(steps: Steps) -> np.ndarray:
    """bool [n]: the false row that a vector environment yields after each end, from the final state to the reset."""
    ended, false = steps.any_of(*_FLAGS), np.zeros(len(steps.reward), bool)
    firsts = np.flatnonzero(steps.last_rows()[:-1] & ~ended[1:]) + 1
    enough = max(3, ended[:-1].sum() * (0.98 if steps.episode is None else 0.8))
    if steps.next_obs is None or (steps.reward[firsts] == 0).sum() < enough:
        return false
    if steps.episode is None:
        follows = ended[firsts - 1] & same(take(steps.next_obs, firsts - 1), take(steps.obs, firsts))
    else:  # the episodes of one environment need not be neighbours
        follows = np.isin(row_hashes(take(steps.obs, firsts)), row_hashes(take(steps.next_obs, ended)))
    suspects = firsts[follows & (steps.reward[firsts] == 0)]
    if len(suspects) < max(enough, 0.9 * follows.sum()):
        return false
    false[suspects] = True
    # A log cut into pieces, or one that stores the reset as next_obs, also chains across its ends.
    if not (steps.reward[0] and np.mean(steps.reward[~false] == 0) ** len(suspects) < _CHANCE):
        ruler = Ruler(steps)
        start, sample = ruler.flat(steps.obs, np.zeros(1, int)), ruler.sample(suspects)
        before, after = (ruler.between(start, ruler.flat(obs, sample)).mean() for obs in (steps.obs, steps.next_obs))
        action = numeric_action(steps)
        ordinary = np.flatnonzero(~(ended | false))
        if before < 0.8 * after or not are_jumps(steps.obs, steps.next_obs, action, ordinary, suspects):
            return np.zeros_like(false)
    steps.notes.append(
        f"Rows that lead from an episode's final state to the next reset, as a vector environment yields: "
        f"{len(suspects):,}. They were left out."
    )
    return false


def _rows_past_the_end(steps: Steps, limit: int) -> np.ndarray:
    """bool [n]: the rows after a termination, where the recorded walk goes on at the goal and is flagged again."""
    flag, none = steps.any_of("terminated", "done"), np.zeros(len(steps.reward), bool)
    sure = replace(steps, terminated=None, done=None).last_rows()
    flag = flag if steps.terminated is not None else flag & ~steps.any_of("truncated")
    fell = np.flatnonzero(flag & ~sure)
    again = flag[fell + 1].mean() if len(fell) >= 2 * _LEAST_ENDS else 0.0
    if again < 0.3 or not (going := ~(flag | sure)[:-1]).any() or flag[1:][going].mean() > again / 3:
        return none
    if sure.sum() == 1 and limit:
        sure[limit - 1 :: limit] = True
        fell = np.flatnonzero(flag & ~sure)
    starts, ruler = np.flatnonzero(np.roll(sure, 1)), Ruler(steps)
    sample = ruler.sample(fell)
    to_start = ruler.between(ruler.flat(steps.obs, sample), ruler.flat(steps.obs, np.resize(starts, len(sample))))
    if flag[starts].mean() > again / 3 or ruler.moves(sample).mean() >= to_start.mean() / 2:
        return none
    if len(starts) == 1:
        raise InputError(
            f"{again:.0%} of terminal rows are followed by another, near the same state, so the recording seems to go "
            f"on at the goal; give the episodes' length as {spelled('time_limit')} or their ids as "
            f"{spelled('episode')}, or pass {_BELIEVE}"
        )
    earlier = np.cumsum(flag) - flag
    past = earlier > np.repeat(earlier[starts], np.diff(starts, append=len(flag)))
    steps.notes.append(
        f"The recording goes on after {len(np.unique(np.cumsum(np.roll(sure, 1))[past])):,} episodes terminate. "
        f"Those {past.sum():,} rows were left out; {_BELIEVE} keeps them."
    )
    return past


def _steps_in_record(last: np.ndarray) -> np.ndarray:
    """For each row, how many rows its record has had, itself included. `last` marks where records stop."""
    rows = np.arange(len(last))
    return rows + 1 - np.maximum.accumulate(rows * np.r_[True, last[:-1]])


def _cut_at_limit(steps: Steps, limit: int) -> None:
    """Marks the time-outs that have no flag."""
    last = steps.last_rows()
    counts = _steps_in_record(last)
    unflagged = (counts % limit == 0) & ~last & ~np.roll(steps.any_of("final_obs"), -1)
    if not unflagged.any():
        return
    if steps.episode is not None or steps.any_of("truncated", "done").any():  # these should have marked them
        ruler, ordinary = Ruler(steps), np.flatnonzero(~(last | unflagged)[:WINDOW])
        rows = ruler.sample(np.flatnonzero(unflagged))
        if len(ordinary) < 20 or not any(sign(rows).mean() > 0.3 for sign in signs(steps, ruler, ordinary)):
            raise InputError(f"{spelled('time_limit')} is {limit}, but an episode has {counts.max():,} steps")
    steps.cut = steps.any_of("cut") | unflagged
    steps.notes.append(f"Episodes that reach {limit:,} steps with no flag: {unflagged.sum():,}. They were cut there.")


def _refuse_unflagged_resets(steps: Steps) -> None:
    """Refuses a log with no time-outs whose observations jump after a fixed number of steps."""
    if steps.any_of("truncated", "cut")[:-1].any() or steps.any_of(*_FLAGS).mean() > 0.2 or len(steps.reward) < 30:
        return
    ruler = Ruler(steps)
    last = steps.last_rows()[: ruler.most]
    counts, rows = _steps_in_record(last), np.flatnonzero(~last[:-1])
    if len(rows) < 20:
        return
    period = _period_of_restarts(counts[rows], restarts(ruler, rows))
    for sign, most in zip(signs(steps, ruler, rows, 0.85), (len(rows), _CLOSE_LOOK), strict=True):
        if not period and (most == len(rows) or counts.max() >= _LONG_RECORD):
            period = _period_of_jumps(rows[:most], counts, sign(rows[:most]))
    if period and not _only_wraps(ruler, rows, counts[rows] % period):
        raise InputError(
            f"the observations jump every {period:,} steps, as at a reset, but no flag says so; pass "
            f"time_limit={period} (--time-limit {period}) if episodes timed out there, or {_BELIEVE} if not"
        )


def _period_of_jumps(rows: np.ndarray, counts: np.ndarray, jumped: np.ndarray) -> int:
    """The number of steps after which most records jump, as they rarely do otherwise; or 0."""
    at = rows[jumped]
    gaps = np.bincount(np.minimum(np.diff(at, prepend=-1), counts[at]), minlength=1)
    since_start = np.bincount(np.gcd(counts[at][:-1], counts[at][1:]), minlength=1)
    for period in sorted({*np.argsort(-gaps)[:3].tolist(), *np.flatnonzero(since_start)[-10:].tolist()}):
        due = counts[rows] % max(period, 1) == 0
        if period > 2 and due.sum() >= _LEAST_ENDS and jumped[due].mean() > 0.6 and jumped[~due].mean() < 0.05:
            return int(period)
    return 0


def _period_of_restarts(counts: np.ndarray, restarted: np.ndarray) -> int:
    """The number of steps after which every record is back in its first state, more often than by chance; or 0."""
    missed = np.bincount(counts[~restarted], minlength=counts.max() + 1) > 0
    for period in np.unique(counts[restarted & ~missed[counts]])[:1000].tolist():
        if period > 2 and not missed[::period].any() and (due := np.flatnonzero(counts % period == 0)).size:
            # The chance of being there anyway is judged two steps before, as a walk on a grid alternates.
            chance = max(restarted.mean(), restarted[due - 2].mean(), restarted[due - 1].mean())
            if len(due) >= _LEAST_ENDS and chance ** len(due) < _CHANCE / counts.max():
                return int(period)
    return 0


def _only_wraps(ruler: Ruler, rows: np.ndarray, phase: np.ndarray) -> bool:
    """Whether the jumps at phase 0 are only those of columns that count, as the hour of the day does."""
    before, after = ruler.flat(ruler.obs, rows), ruler.flat(ruler.obs, rows + 1)
    _, first, kind = np.unique(phase, return_index=True, return_inverse=True)
    counting = (before == before[first][kind]).all(0) & (np.ptp(before, axis=0) > 0)
    moves = ruler.between(before, np.where(counting, before, after))
    return bool(counting.any() and np.mean(moves[phase == 0] > 2 * np.quantile(moves, 0.85) + 1e-9) <= 0.6)
