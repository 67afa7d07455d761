"""Estimates beside their true values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ivope import executors, progress
from ivope.bench.case import Case
from ivope.ope.result import Result

FIVE = ["dfiv", "kiv", "deepgmm", "pairwise", "fqe"]


def evaluate_cases(cases: Sequence[Case], side_by_side: bool = False, **settings: Any) -> Result:
    """One result for all the cases. The truth joins it only after the estimates are made.

    If `side_by_side`, each case has a process of its own: small networks gain little from a second thread.
    """
    if side_by_side:
        threads = max(1, executors.cores() // len(cases))
        with executors.LocalPool(len(cases) - 1) as pool:
            others = [pool.submit(_evaluated, case, threads, settings) for case in cases[1:]]
            found = [_evaluated(cases[0], threads, settings)]
            with progress.stage(f"finishing {', '.join(name for case in cases[1:] for name in case.policies)}"):
                found += [other.result() for other in others]
    else:
        found = [_evaluated(case, None, settings) for case in cases]
    results = []
    for case, result in zip(cases, found, strict=True):
        known = (result.gamma, result.horizon) == (case.gamma, case.horizon)
        policies = ", ".join(case.policies)
        results.append(
            replace(
                result,
                estimates=[replace(row, truth=case.truth[row.policy] if known else None) for row in result.estimates],
                logs=[{"name": case.name} | log for log in result.logs],
                notes=[
                    note if all(note in other.notes for other in found) else f"On the log of {policies}: {note}"
                    for note in result.notes
                ],
            )
        )
    return replace(
        results[0],
        estimates=[row for result in results for row in result.estimates],
        differences=[row for result in results for row in result.differences],
        logs=[log for result in results for log in result.logs],
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        q_functions={key: q for result in results for key, q in result.q_functions.items()},
    )


def _evaluated(case: Case, threads: int | None, settings: dict[str, Any]) -> Result:
    from ivope.api import evaluate  # loads torch, which a reader of FIVE may not need

    if threads is None:
        return evaluate(case.data, case.policies, **settings)
    with executors.alone(threads):
        return replace(evaluate(case.data, case.policies, **settings), q_functions={})
