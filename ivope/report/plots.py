"""The calibration plot."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ivope.files import PathLike, atomic_path


def save_calibration(frame: pd.DataFrame, path: PathLike) -> None:
    """Each case's error against its interval's reach on that side. Points below the diagonal hold the truth."""
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    frame = frame.dropna(subset=["low", "high"])
    error = frame.value - frame.population_truth
    reach = np.where(error > 0, frame.value - frame.low, frame.high - frame.value)
    floor = 1e-4
    frame = frame.assign(x=np.maximum(reach, floor), y=error.abs().clip(lower=floor))
    for index, (task, rows) in enumerate(frame.groupby("task", sort=False)):
        axes.scatter(rows.x[rows.ok], rows.y[rows.ok], s=18, color=f"C{index}", label=task, alpha=0.8)
        axes.scatter(rows.x[~rows.ok], rows.y[~rows.ok], s=24, color=f"C{index}", marker="x", alpha=0.8)
    axes.scatter([], [], s=24, color="grey", marker="x", label="marked unreliable")
    axes.axline((1, 1), (10, 10), color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel=f"distance from the estimate to its interval's end, on the truth's side (at least {floor:g})",
        ylabel="absolute error",
        title=f"{frame.holds.sum()} of {len(frame)} intervals hold the truth (those below the line)",
    )
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110)
