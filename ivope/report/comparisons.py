"""The numbers in a benchmark's figures. Each function takes the rows as `scores.frame_of` gives them."""

from typing import Any

import numpy as np
import pandas as pd

from ivope.ope.result import Estimate
from ivope.report import published
from ivope.report.scores import LOG


def _largest(frame: pd.DataFrame) -> pd.DataFrame:
    """Each task and regime at one size of log: the largest of those that the most estimators ran on."""
    kind = ["task", "regime"]
    rivals = frame.groupby([*kind, "rows"]).estimator.transform("nunique")
    frame = frame[rivals == frame.assign(rivals=rivals).groupby(kind).rivals.transform("max")]
    return frame[frame.rows == frame.groupby(kind).rows.transform("max")]


def error_by_noise(frame: pd.DataFrame) -> pd.DataFrame:
    """The poster's figure 4: the near regime's DQN, on each task's largest logs. `source` is ours or published."""
    near = frame[(frame.regime == "near") & (frame.policy == "dqn")]
    near = near[near.rows == near.groupby("task").rows.transform("max")]
    errors = near.groupby(["task", "rows", "estimator", "noise"], sort=False).error
    ours = errors.agg(error="median", least="min", most="max", seeds="size").reset_index()
    theirs = published.errors().merge(ours[["task", "estimator"]].drop_duplicates())
    return pd.concat([ours.assign(source="ours"), theirs.assign(source="published")], ignore_index=True)


def against_truth(frame: pd.DataFrame) -> pd.DataFrame:
    return _largest(frame)[[*LOG, "policy", "estimator", "truth", "raw_value", "status"]]


def selection(frame: pd.DataFrame) -> pd.DataFrame:
    """For each estimator on each log of several policies: the regret of its choice, and Spearman's correlation."""
    logs: dict[tuple[Any, ...], list[Any]] = {}
    key = [*LOG, "estimator"]
    for row in _largest(frame)[[*key, "value", "low", "status", "truth"]].itertuples(index=False):
        logs.setdefault(row[: len(key)], []).append(row)
    scored = [(*log, *_scored(rows)) for log, rows in logs.items() if len({row.truth for row in rows}) > 1]
    return pd.DataFrame(scored, columns=[*key, "regret", "rank_correlation"])


def _scored(rows: list[Any]) -> tuple[float, float]:
    """Policies are ranked as `select` ranks them, and tied ones count alike. Regret is a percentage of the spread."""
    truth = np.array([row.truth for row in rows])
    keys = [Estimate("", "", _known(row.value), _known(row.low), status=row.status).rank_key for row in rows]
    chosen = np.array([key == min(keys) for key in keys])
    regret = 100 * (truth.max() - truth[chosen].mean()) / np.ptp(truth)
    return regret, 0.0 if chosen.all() else float(np.corrcoef(_ranks(keys), _ranks(list(-truth)))[0, 1])


def _known(value: Any) -> float | None:
    return None if pd.isna(value) else value


def _ranks(keys: list[Any]) -> list[float]:
    return [sum(other < key for other in keys) + keys.count(key) / 2 for key in keys]


def error_by_time(frame: pd.DataFrame) -> pd.DataFrame:
    groups = _largest(frame).groupby(["task", "regime", "rows", "estimator"], sort=False)
    return groups[["error", "seconds"]].median().reset_index()


def regression_medians(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Medians over seeds. A fit with no error figure failed, and counts as an infinite error."""
    frame = pd.DataFrame(rows).astype({"error": float, "seconds": float}).fillna({"error": np.inf})
    groups = frame.groupby(["design", "rows", "estimator"], sort=False)
    return groups.agg(error=("error", "median"), seconds=("seconds", "median"), fits=("seed", "size")).reset_index()
