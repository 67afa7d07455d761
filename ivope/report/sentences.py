"""What an evaluation says in words, for the terminal and the page alike."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ivope.ope import choice
from ivope.ope.estimates import Estimate
from ivope.report.cells import Digits
from ivope.report.text import counted

if TYPE_CHECKING:
    from ivope.ope.result import Result

# Past these, a figure is no useful advice.
MOST_GROWTH = 1000
MOST_EPISODES = 10_000


def value(result: "Result") -> str:
    """What a value is."""
    if result.one_step:
        return "the mean reward of one decision"
    if result.horizon is None:
        if result.gamma == 1:
            return "the episode reward, undiscounted, no time limit"
        return f"the return discounted at gamma {result.gamma:g}, no time limit"
    steps = "the first step" if result.horizon == 1 else f"the first {result.horizon:,} steps"
    if result.gamma == 1:
        return f"the episode reward over {steps}, undiscounted"
    return f"the return over {steps}, discounted at gamma {result.gamma:g}"


def reasons(result: "Result") -> list[str]:
    """Each reason once, with the estimators that gave it, and the policies unless it holds for all."""
    rows: dict[str, list[Estimate]] = {}
    for row in result.estimates:
        if row.why:
            rows.setdefault(row.why, []).append(row)
    lines = []
    for why, own in rows.items():
        estimators, policies = (dict.fromkeys(getattr(row, key) for row in own) for key in ("estimator", "policy"))
        some = f" for {', '.join(policies)}" * (len(policies) < len(result.ranking))
        lines.append(f"{', '.join(estimators)}{some}: {why}")
    return lines


def notes(result: "Result") -> list[str]:
    narrow = dict.fromkeys(row.estimator for row in result.estimates if row.interval == "sampling")
    return [*result.notes, *[f"The intervals of {', '.join(narrow)} allow for sampling error only."] * bool(narrow)]


def verdict(result: "Result") -> list[str]:
    """The winner, how the others stand to it, and whether any candidate beats the baseline."""
    if result.winner is None:
        return ["No winner: every estimate failed."]
    digits = Digits.of(result.estimates)
    return [*_standings(result, digits), *_best_guess(result, digits), *_gate(result, digits)]


def _standings(result: "Result", digits: Digits) -> Iterator[str]:
    best = result.leading[0]
    remarks = ["the baseline"] * (best.policy == result.baseline) + ["its estimate is unreliable"] * (
        best.status != "ok"
    )
    yield f"Winner: {best.policy}" + f" ({'; '.join(remarks)})" * bool(remarks)
    if gaps := [gap for name in result.no_worse if (gap := result.difference(best.policy, name))]:
        behind = ", ".join(f"{gap.other} (at most {digits(gap.high)} behind)" for gap in gaps)
        yield f"No worse than the winner, as far as the log shows: {behind}."
    if unknown := result.unknown:
        yield f"Unknown, and may be far better or far worse: {', '.join(unknown)}."
    tied = result.tied
    if worse := [name for name in result.ranking[1:] if name not in tied]:
        yield f"Worse than the winner: {', '.join(worse)}." if tied else "It is better than every other policy."


def _best_guess(result: "Result", digits: Digits) -> Iterator[str]:
    best = result.leading[0]
    guess = next(row for row in result.leading if row.policy == result.best_guess)
    assert guess.value is not None and best.value is not None
    if guess is not best and guess.value > best.value:
        ahead = f"{guess.policy}, at {digits(guess.value)} against {digits(best.value)}"
        yield f"Best guess: {ahead}, but that estimate is unreliable. {best.policy} is the safe choice."
        deviation = _episode_deviation(result)
        count = math.inf if deviation is None else choice.episodes_to_tell(guess.value - best.value, deviation)
        if count <= MOST_EPISODES:
            proviso = "if the gap is as estimated and returns vary as the log's do"
            yield f"To settle it, log about {_rounded_up(count):,} episodes of each of the two, {proviso}."
        else:
            yield f"To settle it, log episodes of {guess.policy}."
    elif unknown := result.unknown:
        doubtful = [row.policy for row in result.leading if row.status == "unreliable"]
        if names := [name for name in doubtful if name in (best.policy, *unknown)]:
            yield f"To settle it, log episodes of {', '.join(names)}."


def _episode_deviation(result: "Result") -> float | None:
    """The standard deviation of one logged episode's return, from the interval for their mean."""
    log = result.logs[0] if len(result.logs) == 1 else {}
    if log.get("low") is None:
        return None
    return (log["high"] - log["low"]) / (2 * choice.critical_value()) * math.sqrt(log["start_states"])


def _gate(result: "Result", digits: Digits) -> Iterator[str]:
    plain = {None: "the logging policy", "baseline": "the baseline"}
    baseline = plain.get(result.baseline, f"the baseline {result.baseline}")
    question = f"Better than {baseline}" + f" by over {result.margin:g}" * bool(result.margin)
    sound = {row.policy for row in result.candidates if row.status == "ok"}
    leads = [lead for lead in result.leads if lead.policy in sound and lead.low is not None]
    if not leads:
        cause = "there is no interval for the difference" if sound else "no candidate's estimate is reliable"
        yield f"{question}: not shown, because {cause}."
        return
    passed, count = result.passed, len(result.candidates)
    lead = next((lead for lead in leads if lead.passes), leads[0])
    ruled_out = sum(known.high is not None and known.high < result.margin for known in leads) == count
    answer = ", ".join(passed) if passed else "none" if ruled_out else "not shown"
    allowance = f", allowing for {counted(count, 'candidate')}" * (count > 1)
    least = f"at least {digits(lead.low, '+')} at 95%{allowance}"
    yield f"{question}: {answer}. The lead of {lead.policy} is {digits.lead(lead)}, and {least}."
    if not passed and lead.value > result.margin:
        if lead.more_data and lead.more_data < MOST_GROWTH:
            yield f"If that lead is real, a log about {_rounded_up(lead.more_data):,} times as long should show it."
        else:
            yield f"More rows of the same kind are unlikely to show it. Log episodes of {lead.policy} itself."


def _rounded_up(number: float) -> int:
    """To two digits."""
    unit = 10 ** max(0, math.floor(math.log10(number)) - 1)
    return math.ceil(number / unit) * unit
