"""A fitted curve beside plain regression's."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from ivope.errors import InputError
from ivope.files import PathLike, atomic_path
from ivope.iv import LeastSquares
from ivope.numerics.isolation import isolated
from ivope.regression.answer import mean_curve
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Clusters, Inputs, Layout
from ivope.regression.nonlinear import problem as nonlinear


def curves(fit: Any, data: dict[str, Any] | None, column: int, path: PathLike | None) -> Figure:
    """Each curve is the mean prediction over the rows, with that column of x set and the other columns as they are."""
    if not data or not ("inputs" in data or {"x", "y"} <= data.keys()):
        raise InputError("this fit keeps no rows to plot; pass x=, y= and any covariates= to plot")
    if not 0 <= column < fit.x.width:
        raise InputError(f"column is {column}; give 0 to {fit.x.width - 1}")
    inputs = data.get("inputs")
    if inputs is None:
        piece = data | {"z": data["x"]}
        outcome = Layout.of(lambda: iter([piece]), True).y
        inputs = Inputs.of(Layout(fit.x, fit.x, outcome, fit.covariates, True), piece, Clusters())
    matrix = dense(inputs.beside_covariates(inputs.x))
    low, high = np.quantile(matrix[:, column], [0.005, 0.995])
    grid = np.linspace(low, high, 100)
    figure = Figure(figsize=(6.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(matrix[:, column], inputs.y, s=5, color="0.75", linewidths=0, label="data")
    for label, function, style in (
        (f"{fit.chosen}, causal", fit.answer.function, "-"),
        ("plain regression, confounded", _plain(fit, inputs, matrix), "--"),
    ):
        axes.plot(grid, mean_curve(function, matrix, column, grid), style, label=label)
    if fit.band:
        band = {key: [point[key] for point in fit.band] for key in fit.band[0]}
        axes.fill_between(band["x"], band["low"], band["high"], color="C0", alpha=0.3, linewidth=0, label="95% band")
        axes.plot(band["x"], band["line"], ":", color="0.15", label="straight line, causal")
    axes.set_xlabel(fit.x.names[column], parse_math=False)
    axes.set_ylabel(inputs.layout.y.names[0], parse_math=False)
    axes.legend(frameon=False)
    if path is not None:
        with atomic_path(path) as scratch:
            figure.savefig(scratch, dpi=110)
    return figure


def _plain(fit: Any, inputs: Inputs, matrix: np.ndarray) -> Any:
    if not fit.linear:
        with isolated(0):
            return nonlinear.solve(LeastSquares(), inputs, 0, torch.device("cpu")).function
    mean, level = np.average(matrix, 0, inputs.weight), np.average(inputs.y, 0, inputs.weight)
    root = np.sqrt(inputs.weight)
    coef = np.linalg.lstsq(root[:, None] * (matrix - mean), root * (inputs.y - level))[0]
    return lambda rows: (rows - mean) @ coef + level
