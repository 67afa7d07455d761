"""The families' simulators and true values. No estimator is run on those that are set aside."""

import numpy as np
import pytest

from ivope.bench.families import FAMILIES, PARTS, load_family
from ivope.bench.tasks.rollouts import record, rollout_returns
from ivope.bench.tasks.task import Finite
from ivope.bench.tasks.values import true_values
from ivope.ope.data.policies import Policy
from ivope.report import documents, scores


def test_a_third_is_set_aside():
    assert len(FAMILIES) == sum(map(len, PARTS.values())) >= 24 and 3 * len(PARTS["set_aside"]) >= len(FAMILIES)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_true_value_is_that_of_the_process_that_makes_the_log(name):
    """Dynamic programming, or the quiet simulator, against plain episodes."""
    rng = np.random.default_rng(0)
    task = FAMILIES[name](rng)
    data, _ = record(task, [Policy("log", task.behaviour)], 2000, rng)
    policies = task.policies(data)
    assert list(policies) == list(task.covered) and len(policies) == 3 and not data.runs.broken.any()
    policy = Policy(*next(iter(policies.items())))
    plain = rollout_returns(task, policy, task.start(200 if task.time_limit else 20_000, rng), task.returns, rng)
    task.quiet, task.batch = True, len(plain)
    (truth,) = true_values(task, [policy], task.returns, rng, batches=(1, 1)).values()
    assert (truth.error == 0) == isinstance(task, Finite)
    assert plain.mean() == pytest.approx(truth.value, abs=4 * np.sqrt(plain.var() / len(plain) + truth.error**2))


def test_the_clinicians_are_worth_what_icu_sepsis_publishes():
    task = FAMILIES["sepsis"](np.random.default_rng(0))
    truths = true_values(task, [Policy("log", task.behaviour)], task.returns, np.random.default_rng(0))
    assert truths["log"].value == pytest.approx(0.78, abs=0.005)


def test_a_seed_draws_the_parameters_and_repeats():
    first, again, other = (load_family("quote", seed, 500) for seed in (0, 0, 1))
    assert np.array_equal(first.data.reward, again.data.reward) and first.truth == again.truth
    assert max(first.truth_error.values()) <= 0.0075 * np.ptp(list(first.truth.values()))
    assert max(abs(first.truth[name] - other.truth[name]) / first.truth_error[name] for name in first.truth) > 10


def test_each_figure_of_the_table():
    shared = {"task": "t", "regime": "tuning", "rows": 9, "seed": 0, "estimator": "e", "suites": ["families"]}
    shared |= {"log_truth": 5, "seconds": 1, "bound": 9} | dict.fromkeys(["noise", "tabular", "log_return"])
    keys = "policy", "truth", "value", "low", "high", "status", "covered", "winner", "beats_log"
    table = [
        ("holds", 10, 9, 7, 11, "ok", True, False, True),
        ("far out", 4, 11, 10, 12, "ok", True, True, True),
        ("flagged", 0, 0, -1, 1, "unreliable", True, False, False),
        ("uncovered", 1, None, None, None, "failed", False, False, None),
    ]
    rows = [
        shared | dict(zip(keys, row, strict=True)) | {"raw_value": row[2], "population_truth": row[1]} for row in table
    ]
    parts, families = (each.markdown() for each in scores.tables_of(rows, "families"))
    assert "| e | tuning | 4 | 50% | 50% | 50.0% | 67% | 0% | 0.5 | 0.3 | 60.0% | 1 of 3 |" in parts
    assert "| t | 4 | 50% | 50.0% | 67% |" in families
    blurred = [rows[1] | {"truth_error": error} for error in (3.5, 3.6)]  # it is 7 from the middle, and 1 each side
    assert list(scores.frame_of(blurred).holds) == [False, True]
    (chart,) = documents.contents_of({"kind": "benchmark", "rows": rows}).charts
    assert chart.sheet.titles == ["e, tuning"]
