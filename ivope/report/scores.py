"""Benchmark rows as titled tables. Errors are of the unclipped value."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats

LOG = ["task", "regime", "rows", "noise", "seed"]
THREE_NOISES = (0.0, 0.3, 0.5)


class Table(NamedTuple):
    """A title and its figures. The index holds the row labels. With an empty frame, the title is a plain sentence."""

    title: str
    frame: pd.DataFrame

    def text(self) -> list[list[str]]:
        """The header and then each row, with the figures rounded for display."""
        flat = self.frame.reset_index()
        return [list(map(str, flat.columns)), *(list(map(_text, row)) for row in flat.itertuples(index=False))]

    def markdown(self) -> str:
        if self.frame.empty:
            return f"{self.title}."
        header, *body = self.text()
        lines = [header, ["---"] * len(header), *body]
        return f"{self.title}:\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def tables_of(rows: Sequence[dict[str, Any]], suite: str) -> list[Table]:
    """The tables of one suite, from those of a result's rows that belong to it."""
    own = [row for row in rows if suite in row["suites"]]
    return TABLES[suite](frame_of(own)) if own else []


def frame_of(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Rows that estimate a policy's value gain the columns `error`, `miss`, `holds` and `ok`."""
    frame = pd.DataFrame(rows)
    if "policy" not in frame:
        return frame
    numeric = ["noise", "raw_value", "low", "high", "tabular", "log_return"]
    frame[numeric] = frame[numeric].astype(float)
    frame["noise"] = frame.noise.fillna(0)
    if "horizon" in frame:  # episode rewards are not to be averaged with discounted values
        frame["task"] += frame.horizon.map(lambda steps: "" if pd.isna(steps) else f", horizon {steps:.0f}")
    # The truth's own noise would make a right interval seem to miss, so it is added to each side in quadrature.
    centre, blur = (frame.low + frame.high) / 2, 1.96 * frame.reindex(columns=["truth_error"]).truth_error.fillna(0)
    inside = (frame.low <= frame.population_truth) & (frame.population_truth <= frame.high)
    return frame.assign(
        # A failure is an infinite error, so that no mean can skip it.
        error=(frame.raw_value - frame.truth).abs().fillna(np.inf),
        miss=frame.raw_value - frame.population_truth,
        holds=inside | ((frame.population_truth - centre).abs() <= np.hypot(frame.high - centre, blur)),
        ok=frame.status == "ok",
    )


def _with_baselines(frame: pd.DataFrame) -> pd.DataFrame:
    once = frame.drop_duplicates([*LOG, "policy"])
    baselines = {"(tabular)": "tabular", "(log's return)": "log_return", "(bound)": "bound"}
    extra = [
        once.assign(estimator=name, error=(once[column] - once.truth).abs(), ok=True, seconds=np.nan).dropna(
            subset="error"
        )
        for name, column in baselines.items()
    ]
    return pd.concat([frame, *extra])


def _for_each_size(tables: Callable[[pd.DataFrame], list[Table]]) -> Callable[[pd.DataFrame], list[Table]]:
    """Errors on logs of different lengths are not to be averaged."""

    def split(frame: pd.DataFrame) -> list[Table]:
        if frame.rows.nunique() == 1:
            return tables(frame)
        sizes = frame.groupby("rows")
        return [Table(f"{title}, on {size:,} rows", table) for size, rows in sizes for title, table in tables(rows)]

    return split


def grid_tables(frame: pd.DataFrame) -> list[Table]:
    setting = ["task", "regime", "rows", "noise"]
    frame = _with_baselines(frame)
    errors = frame.groupby([*setting, "estimator", "seed"]).error.mean().groupby([*setting, "estimator"]).median()
    table = errors.unstack()[frame.estimator.unique()]
    return [Table("Absolute error, averaged over policies, then the median over seeds", table)]


@_for_each_size
def near_tables(frame: pd.DataFrame) -> list[Table]:
    several = set(frame.noise) > set(THREE_NOISES)
    return [_near_table(rows) for rows in (frame, *[frame[frame.noise.isin(THREE_NOISES)]] * several)]


def _near_table(frame: pd.DataFrame) -> Table:
    frame = _with_baselines(frame)
    frame["column"] = frame.task + np.where(frame.policy == "dqn", "", ", " + frame.policy)
    medians = frame.groupby(["estimator", "column", "noise"], sort=False).error.median()
    table = medians.groupby(["estimator", "column"]).mean().unstack()
    table = table.loc[frame.estimator.unique(), frame.column.unique()].rename_axis(index="estimator")
    table["rows ok"] = frame[frame.seconds.notna()].groupby("estimator").ok.agg(lambda ok: f"{ok.sum()} of {len(ok)}")
    noises = ", ".join(f"{noise:g}" for noise in sorted(set(frame.noise)))
    return Table(f"Median absolute error over seeds, averaged over noises {noises}", table.fillna({"rows ok": ""}))


@_for_each_size
def replay_tables(frame: pd.DataFrame) -> list[Table]:
    def summary(rows: pd.DataFrame) -> str:
        flagged = int((~rows.ok).sum())
        return f"{rows.error.mean():.3g}" + f" ({flagged})" * bool(flagged)

    table = (
        _with_baselines(frame).groupby(["estimator", "task"], sort=False).apply(summary).unstack(sort=False).fillna("")
    )
    table["worst ok error"] = frame[frame.ok].groupby("estimator").error.max()
    return [Table("Mean absolute error over the checkpoints (and how many were not ok)", table)]


@_for_each_size
def gym_tables(frame: pd.DataFrame) -> list[Table]:
    def summary(rows: pd.DataFrame) -> str:
        logs = rows.groupby(LOG[1:])
        allowed = np.maximum(0.02 * logs.truth.transform(np.ptp), 0.01 * rows.truth.abs())
        ordered = list(logs.raw_value.rank()) == list(logs.truth.rank())
        return f"{rows.error.mean():.3g} / {(rows.error / allowed).max():.2g}" + " (misordered)" * (not ordered)

    table = frame.groupby(["estimator", "task"], sort=False).apply(summary).unstack(sort=False)
    return [Table("Mean absolute error / worst error over the allowance", table)]


def _share(flags: pd.Series, decimals: int = 0) -> str:
    return f"{flags.mean():.{decimals}%}" if len(flags) else ""


def width_ratio(rows: pd.DataFrame) -> float:
    """The ok rows' median width over their root mean squared error."""
    rows = rows[rows.ok]
    return float((rows.high - rows.low).median() / np.sqrt((rows.miss**2).mean())) if len(rows) else np.nan


def calibration_tables(frame: pd.DataFrame) -> list[Table]:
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
    share = f"Of the {len(large)} near and replay cases with 20,000 rows or more, {_share(large.ok)} are ok"
    selection = Table("Selection among five candidates, and intervals for their differences", _selection(frame))
    return [
        Table("95% intervals", table),
        *[Table(share, pd.DataFrame())] * (not large.empty),
        *[selection] * (not selection.frame.empty),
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


def episode_tables(frame: pd.DataFrame) -> list[Table]:
    def summary(rows: pd.DataFrame) -> pd.Series:
        spread = rows.groupby(LOG[1:]).truth.transform(np.ptp)
        allowances = rows.error / np.maximum(0.03 * spread, 0.01 * rows.truth.abs())
        figures = {"rows": len(rows), "spread": spread.mean(), "mean error": rows.error.mean()}
        shares = {"within allowance": _share(allowances <= 1), "holds": _share(rows.holds), "ok": _share(rows.ok)}
        return pd.Series(figures | {"worst / allowance": allowances.max()} | shares)

    table = frame.groupby(["estimator", "task"], sort=False).apply(summary)
    return [Table("Episode reward. The allowance is 3% of the policies' spread, or 1% of the value", table)]


def with_spread(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds the spread of true values on each row's log, and the row's miss and width as shares of it."""
    logs = frame.groupby([*LOG, "estimator"]).truth
    spread = logs.transform(np.ptp)
    return frame.assign(
        relative_miss=(frame.value.astype(float) - frame.truth) / spread,
        relative_width=(frame.high - frame.low) / spread,
        regret=(logs.transform("max") - frame.truth) / spread,
    )


def family_tables(frame: pd.DataFrame) -> list[Table]:
    def summary(rows: pd.DataFrame) -> pd.Series:
        ok, winners = rows[rows.ok], rows[rows.winner.astype(bool)]
        logs = rows.groupby(LOG).ngroups
        no_better = rows[rows.truth <= rows.log_truth]
        figures = {
            "rows": len(rows),
            "ok that hold": _share(ok.holds),
            "out by a width": _share(ok.relative_miss.abs() > ok.relative_width + 1e-9, 1),
            "covered that are ok": _share(rows.ok[rows.covered.astype(bool)]),
            "uncovered that are ok": _share(rows.ok[~rows.covered.astype(bool)]),
            "RMSE": float(np.sqrt((ok.relative_miss**2).mean())),
            "width": float(ok.relative_width.median()),
            # A log with no winner loses the whole spread.
            "regret": f"{(winners.regret.sum() + logs - len(winners)) / logs:.1%}",
            "false beats_log": f"{no_better.beats_log.eq(True).sum()} of {len(no_better)}",
        }
        return pd.Series(figures)

    frame = with_spread(frame).assign(part=frame.regime, family=frame.task.str.partition(",")[0])
    parts = frame.groupby(["estimator", "part"], sort=False).apply(summary)
    held = frame[frame.ok].groupby(["estimator", "part", "family"]).holds.mean().groupby(["estimator", "part"]).min()
    parts.insert(2, "in the worst family", held.map("{:.0%}".format).reindex(parts.index).fillna(""))
    scale = "RMSE and median width are of ok rows; they and regret are over the spread of true values"
    return [Table(f"By part. {scale}", parts)] + [
        Table(f"{estimator}, on each family of the part {part}", rows.groupby("family", sort=False).apply(summary))
        for (estimator, part), rows in frame.groupby(["estimator", "part"], sort=False)
    ]


@_for_each_size
def robot_tables(frame: pd.DataFrame) -> list[Table]:
    def one_log(rows: pd.DataFrame) -> pd.Series:
        winner = rows[rows.winner.astype(bool)]
        return pd.Series(
            {
                "spread": np.ptp(rows.truth),
                "RMSE": np.sqrt(np.mean(rows.relative_miss.fillna(np.inf) ** 2)),
                "rank correlation": rows.value.astype(float).corr(rows.truth, method="spearman"),
                "regret, %": 100 * (winner.regret.sum() if len(winner) else 1.0),
                "holds, %": 100 * rows.holds.mean(),
                "ok, %": 100 * rows.ok.mean(),
                "width": rows.relative_width.median(),
                "seconds": rows.seconds.sum(),
            }
        )

    logs = with_spread(frame).groupby(["estimator", "task", "seed"], sort=False).apply(one_log)
    table = logs.groupby(["estimator", "task"], sort=False).mean()
    for estimator, rows in table.groupby("estimator", sort=False):
        table.loc[(estimator, "mean"), :] = rows.mean().drop("spread")
    return [
        Table("Ten policies on each robot. RMSE, regret and median width are over the spread of true values", table)
    ]


def regression_tables(frame: pd.DataFrame) -> list[Table]:
    frame = frame.assign(column=frame.design + ", " + frame.rows.map("{:,}".format))
    medians = frame.groupby(["estimator", "column"], sort=False)[["error", "seconds"]].median()
    table = medians.error.unstack(sort=False)
    table["most seconds"] = frame.groupby("estimator").seconds.max()
    return [Table("Median squared error over seeds, by design and rows", table)]


TABLES: dict[str, Callable[[pd.DataFrame], list[Table]]] = {
    "grid": grid_tables,
    "quick": near_tables,
    "near": near_tables,
    "replay": replay_tables,
    "gym": gym_tables,
    "calibration": calibration_tables,
    "families": family_tables,
    "robots": robot_tables,
    "episodes": episode_tables,
    "demand": regression_tables,
    "low-dimensional": regression_tables,
    "dsprites": regression_tables,
}
