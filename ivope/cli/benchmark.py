"""`ivope benchmark SUITE`: the tables in the docs."""

import argparse
import json
from pathlib import Path

from ivope import progress
from ivope.errors import InputError
from ivope.files import atomic_path, check_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", choices=["near", "replay", "gym", "calibration"], help="which table; finished logs are cached")
    add("--task", action="append", default=[], metavar="NAME", help="only this task; may repeat")
    add(
        "--estimator", action="append", default=[], metavar="NAME", help="these in place of the suite's own; may repeat"
    )
    add("--seed", type=int, default=0, help="the first seed (default: 0)")
    add("--device", default="auto", help="auto, cpu or cuda[:N] (default: auto)")
    add("--out", metavar="FILE", help="also save every measured row, as JSON")
    add("--plot", metavar="FILE", help="with calibration: also save its plot, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    if args.suite == "calibration" and args.estimator:
        raise InputError("the calibration suite measures auto's intervals; leave out --estimator")
    if args.plot and (args.suite != "calibration" or Path(args.plot).suffix not in (".png", ".svg", ".pdf")):
        raise InputError("--plot goes with the calibration suite, and takes a .png, .svg or .pdf file")
    for path in filter(None, (args.out, args.plot)):
        check_writable(path)
    from ivope.bench.accuracy import jobs_of, measure
    from ivope.iv.devices import checked_seed, device_named
    from ivope.ope.estimators import methods_named
    from ivope.report import plots, scores

    methods_named(args.estimator or "auto")
    jobs = jobs_of(args.suite, checked_seed(args.seed), args.task, args.estimator)
    with progress.showing():
        rows = measure(jobs, str(device_named(args.device)))
    if args.out:
        with atomic_path(args.out) as scratch:
            scratch.write_text(json.dumps(rows), encoding="utf-8")
    frame = scores.frame_of(rows)
    print("\n\n".join(table.markdown() for table in scores.TABLES[args.suite](frame)))
    if args.plot:
        plots.save_calibration(frame, args.plot)
    return 0
