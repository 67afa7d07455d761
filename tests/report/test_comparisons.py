import pytest
import scipy.stats

from ivope.report import comparisons
from ivope.report.scores import frame_of
from tests.documents import fits, row


def test_figure_4_takes_the_near_dqn_on_the_largest_logs():
    rows = [row(seed=seed, raw_value=value) for seed, value in enumerate([0.7, 0.3, None])]
    rows += [row(rows=10, raw_value=9), row(policy="worse", raw_value=9), row(regime="replay", rows=10**6, raw_value=9)]
    errors = comparisons.error_by_noise(frame_of(rows))
    ours, published = errors[errors.source == "ours"], errors[errors.source == "published"]
    assert list(ours.error) == [pytest.approx(0.3)]
    assert list(published.error) == [0.120, 0.107, 0.123, 0.134, 0.071, 0.073]


def scored(values, truths, **first):
    rows = [row(policy=str(truth), raw_value=value, truth=truth) for value, truth in zip(values, truths, strict=True)]
    rows[0] |= first
    return tuple(comparisons.selection(frame_of(rows)).loc[0, ["regret", "rank_correlation"]])


def test_regret_and_rank_correlation():
    values, truths = [9, 5, 5, 1], [30, 50, 20, 10]
    assert scored(values, truths) == pytest.approx((50, scipy.stats.spearmanr(values, truths)[0]))


def test_an_unreliable_estimate_is_ranked_by_its_low_end():
    assert scored([9, 5], [10, 20], status="unreliable", low=1) == pytest.approx((0, 1))


def test_a_constant_estimate_earns_nothing_from_the_order_of_the_rows():
    assert scored([100, 100], [20, 10]) == scored([100, 100], [10, 20]) == (50, 0)


def test_estimators_are_timed_on_the_same_size_of_log():
    rows = [row(estimator="kiv"), row(estimator="auto", seconds=5), row(estimator="auto", rows=9000, seconds=50)]
    assert list(comparisons.error_by_time(frame_of(rows)).seconds) == [1, 5]


def test_regression_medians():
    assert list(comparisons.regression_medians(fits()).error) == [0.002, 0.002, 0.0002, 0.0002]
