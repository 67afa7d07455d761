"""Estimates beside their true values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ivope.bench.case import Case
from ivope.ope.result import Result

FIVE = ["dfiv", "kiv", "deepgmm", "pairwise", "fqe"]


def evaluate_cases(cases: Sequence[Case], **settings: Any) -> Result:
    """One result for all the cases. The truth joins it only after the estimates are made."""
    from ivope.api import evaluate  # loads torch, which a reader of FIVE may not need

    results = []
    for case in cases:
        result = evaluate(case.data, case.policies, **settings)
        known = result.gamma == case.gamma
        results.append(
            replace(
                result,
                estimates=[replace(row, truth=case.truth[row.policy] if known else None) for row in result.estimates],
                logs=[{"name": case.name} | log for log in result.logs],
                notes=result.notes + [f"True values are known only at gamma {case.gamma:g}."] * (not known),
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
