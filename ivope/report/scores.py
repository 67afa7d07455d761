"""Benchmark rows as Markdown tables. Errors are of the unclipped value."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

LOG = ["task", "regime", "rows", "noise", "seed"]


def frame_of(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows)
    numeric = ["noise", "raw_value", "low", "high", "tabular", "log_return"]
    frame[numeric] = frame[numeric].astype(float)
    frame["noise"] = frame.noise.fillna(0)
    return frame.assign(
        # A failure is an infinite error, so that no mean can skip it.
        error=(frame.raw_value - frame.truth).abs().fillna(np.inf),
        miss=frame.raw_value - frame.population_truth,
        holds=(frame.low <= frame.population_truth) & (frame.population_truth <= frame.high),
        ok=frame.status == "ok",
    )


def markdown(title: str, table: pd.DataFrame) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "" if np.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return str(value)

    table = table.reset_index()
    lines = [
        list(map(str, table.columns)),
        ["---"] * table.shape[1],
        *(map(cell, row) for row in table.itertuples(index=False)),
    ]
    return f"{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _with_baselines(frame: pd.DataFrame) -> pd.DataFrame:
    once = frame[frame.estimator == frame.estimator.iloc[0]]
    baselines = {"(tabular)": "tabular", "(log's return)": "log_return", "(bound)": "bound"}
    extra = [
        once.assign(estimator=name, error=(once[column] - once.truth).abs(), ok=True, seconds=np.nan).dropna(
            subset="error"
        )
        for name, column in baselines.items()
    ]
    return pd.concat([frame, *extra])


def near_tables(frame: pd.DataFrame) -> list[str]:
    frame = _with_baselines(frame)
    frame["column"] = frame.task + np.where(frame.policy == "dqn", "", ", " + frame.policy)
    medians = frame.groupby(["estimator", "column", "noise"], sort=False).error.median()
    table = medians.groupby(["estimator", "column"], sort=False).mean().unstack(sort=False)
    table["rows ok"] = frame[frame.seconds.notna()].groupby("estimator").ok.agg(lambda ok: f"{ok.sum()} of {len(ok)}")
    return [markdown("Median absolute error over seeds, averaged over noises:", table.fillna({"rows ok": ""}))]


def replay_tables(frame: pd.DataFrame) -> list[str]:
    def summary(rows: pd.DataFrame) -> str:
        flagged = int((~rows.ok).sum())
        return f"{rows.error.mean():.3g}" + f" ({flagged})" * bool(flagged)

    table = (
        _with_baselines(frame).groupby(["estimator", "task"], sort=False).apply(summary).unstack(sort=False).fillna("")
    )
    table["worst ok error"] = frame[frame.ok].groupby("estimator").error.max()
    return [markdown("Mean absolute error over the checkpoints (and how many were not ok):", table)]


def gym_tables(frame: pd.DataFrame) -> list[str]:
    def summary(rows: pd.DataFrame) -> str:
        allowed = np.maximum(0.02 * np.ptp(rows.truth), 0.01 * rows.truth.abs())
        ordered = list(rows.raw_value.rank()) == list(rows.truth.rank())
        return f"{rows.error.mean():.3g} / {(rows.error / allowed).max():.2g}" + " (misordered)" * (not ordered)

    table = frame.groupby(["estimator", "task"], sort=False).apply(summary).unstack(sort=False)
    return [markdown("Mean absolute error / worst error over the allowance:", table)]


def _share(flags: pd.Series) -> str:
    return f"{flags.mean():.0%}" if len(flags) else ""


def width_ratio(rows: pd.DataFrame) -> float:
    """The ok rows' median width over their root mean squared error."""
    rows = rows[rows.ok]
    return float((rows.high - rows.low).median() / np.sqrt((rows.miss**2).mean())) if len(rows) else np.nan


def calibration_tables(frame: pd.DataFrame) -> list[str]:
    def summary(rows: pd.DataFrame) -> pd.Series:
        ratios = {
            f"width / error, {size}": width_ratio(rows[rows.rows.between(*limits)])
            for size, limits in {"2k": (0, 9999), "20k": (10_000, 99_999), "100k+": (100_000, np.inf)}.items()
        }
        shares = {"holds": _share(rows.holds), "ok": _share(rows.ok), "ok that hold": _share(rows.holds[rows.ok])}
        return pd.Series({"cases": len(rows)} | shares | ratios)

    table = frame.groupby("task", sort=False).apply(summary)
    table.loc["all"] = summary(frame).iloc[:4]
    large = frame[frame.regime.isin(["near", "replay"]) & (frame.rows >= 20_000)]
    return [
        markdown("95% intervals:", table),
        f"Of the {len(large)} near and replay cases with 20,000 rows or more, {_share(large.ok)} are ok.",
        markdown("Selection among five candidates, and intervals for their differences:", _selection(frame)),
    ]


def _selection(frame: pd.DataFrame) -> pd.DataFrame:
    def one_log(rows: pd.DataFrame) -> pd.Series:
        score = rows.value.where(rows.ok, rows.low).to_numpy(float)
        truth, widths = rows.truth.to_numpy(), (rows.high - rows.low).to_numpy()
        # Best first, keep each candidate that differs from the last kept by more than their intervals' mean width.
        order = np.argsort(-truth)
        apart = [order[0]]
        for index in order[1:]:
            if truth[apart[-1]] - truth[index] > (widths[apart[-1]] + widths[index]) / 2:
                apart.append(index)
        true_value = dict(zip(rows.policy, rows.population_truth, strict=True))
        held = [
            low <= true_value[policy] - true_value[other] <= high
            for policy, gains in zip(rows.policy, rows.gains, strict=True)
            for other, (low, high) in gains.items()
        ]
        return pd.Series(
            {
                "regret, % of spread": 100 * (truth.max() - truth[score.argmax()]) / np.ptp(truth),
                "rank correlation": scipy.stats.spearmanr(score[apart], truth[apart])[0] if len(apart) > 1 else np.nan,
                "differences held, %": 100 * np.mean(held),
            }
        )

    several = frame[frame.regime != "near"]
    if several.empty:
        return pd.DataFrame()
    logs = several.groupby(LOG).apply(one_log).reset_index()
    logs["logs"] = np.where(
        logs.regime == "poor", "poor coverage", np.where(logs.rows < 20_000, "2k rows", "20k rows or more")
    )
    table = logs.drop(columns=LOG).groupby("logs").mean()
    table.loc["all"] = logs.drop(columns=[*LOG, "logs"]).mean()
    table.insert(0, "count", pd.concat([logs.logs.value_counts(), pd.Series({"all": len(logs)})]))
    return table


TABLES: dict[str, Callable[[pd.DataFrame], list[str]]] = {
    "near": near_tables,
    "replay": replay_tables,
    "gym": gym_tables,
    "calibration": calibration_tables,
}
