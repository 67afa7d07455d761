"""`ivope regress FILE --y .. --x .. --z ..`: causal regression on a table."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

from ivope import progress
from ivope.cli import executor_options, log_options, wandb_options
from ivope.errors import InputError
from ivope.files import atomic_path, check_writable

_COLUMNS = {
    "y": "the outcome",
    "x": "the treatments",
    "z": "the instruments",
    "covariates": "exogenous columns, which join both the treatments and the instruments",
    "weight": "row weights",
    "cluster": "one or two columns of labels, for clustered standard errors",
    "absorb": "labels, whose fixed effects are taken out",
    "categorical": "columns of numbers that are labels; columns of words are so already",
}
_SETTINGS = (
    "estimator",
    "intercept",
    "bootstrap",
    "missing",
    "correction",
    "stream",
    "seed",
    "device",
    "decimal",
    "encoding",
    "max_gb",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="CSV, TSV, JSON Lines, Parquet or Stata files, or shards, or their folder",
    )
    column = parser.add_argument_group(
        "columns", "Separate names by spaces or commas; * matches anything."
    ).add_argument
    for name, meaning in _COLUMNS.items():
        column(f"--{name}", action="extend", nargs="+", default=[], metavar="NAME", help=meaning)
    names = "2sls, liml, jive, partially_linear, spline, pairwise, rowwise, lbfgs, deep_pairwise, dfiv, kiv, deepgmm, "
    names += "agmm, deepiv or control_function"
    add("--estimator", default="auto", metavar="NAME", help=f"auto (the default), {names}")
    add("--no-intercept", dest="intercept", action="store_false", help="fit a linear model through the origin")
    add("--bootstrap", type=int, default=0, metavar="N", help="standard errors from N Bayesian-bootstrap fits")
    add("--missing", default="drop", choices=["drop", "raise"], help="rows with a missing value (default: drop)")
    corrections = ["auto", "standard", "jackknife", "none"]
    add("--correction", default="auto", choices=corrections, help="of standard errors in small samples (default: auto)")
    add("--stream", action="store_true", help="hold one piece of the data at a time (default: for large files)")
    add("--seed", type=int, default=0, help="the same seed gives the same result (default: 0)")
    add("--device", default="auto", help="auto, cpu or cuda[:N] (default: auto)")
    add("--json", action="store_true", help="print the result document instead of a table")
    add("--out", metavar="FILE", help="also save the result document")
    add("--table", metavar="FILE", help="also save every coefficient, or a curve's band, as CSV")
    add("--save", metavar="FILE", help="also save the fit, for ivope.Regression.load")
    add("--plot", metavar="FILE", help="also draw the first treatment's curve, as .png, .svg or .pdf")
    log_options.add_text_arguments(parser.add_argument_group("reading the table"))
    executor_options.add_arguments(parser)
    wandb_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.out, args.table, args.save, args.plot)):
        check_writable(path)
        if any(Path(path).resolve() == Path(file).resolve() for file in args.files):
            raise InputError(f"{path} is also an input, and would be overwritten; give another path")
    if args.plot and Path(args.plot).suffix not in (".png", ".svg", ".pdf"):
        raise InputError("--plot takes a .png, .svg or .pdf file")
    from ivope.io.regression_files import regress_files
    from ivope.regression.regress import RegressionWarning

    columns = {key: [name for word in getattr(args, key) for name in word.split(",") if name] for key in _COLUMNS}
    settings: dict[str, Any] = columns | {name: getattr(args, name) for name in _SETTINGS}
    with progress.showing(), executor_options.opened(args) as executor, warnings.catch_warnings():
        warnings.simplefilter("ignore", RegressionWarning)  # the summary shows them
        fit = regress_files(args.files, **settings, executor=executor)
    document = fit.to_dict() if args.json or args.out or args.wandb else {}
    try:
        _save(fit, document, args)
    finally:
        print(json.dumps(document, indent=1) if args.json else fit)
    wandb_options.publish(args, document)
    return 0


def _save(fit: Any, document: dict[str, Any], args: argparse.Namespace) -> None:
    if args.save:
        fit.save(args.save)
    if args.out:
        with atomic_path(args.out) as scratch:
            scratch.write_text(json.dumps(document, indent=1), encoding="utf-8")
    if args.table and (fit.linear or fit.band):
        import pandas as pd

        from ivope.report.exports import csv

        with atomic_path(args.table) as scratch:
            scratch.write_bytes(csv(fit.to_frame().reset_index() if fit.linear else pd.DataFrame(fit.band)))
    if args.plot:
        if fit.sample is None:
            raise InputError("--plot needs rows in memory and at most 64 columns; leave it out")
        fit.plot(args.plot)
    if args.table and not (fit.linear or fit.band):
        raise InputError(f"--table needs coefficients, and {fit.chosen} has none; add --estimator 2sls")
