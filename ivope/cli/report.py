"""`ivope report`: saved results as a page, as files, or as a W&B Report."""

import argparse
import contextlib
import sys
from pathlib import Path

from ivope.cli import wandb_options
from ivope.errors import InputError
from ivope.files import check_writable, readable_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="+", metavar="RESULT", help="files saved by evaluate, select, regress or benchmark")
    add("--html", metavar="FILE", help="write one self-contained page")
    add("--export", metavar="FOLDER", help="write each figure as PNG and SVG, and the numbers as CSV")
    add("--title", help="the report's heading")
    wandb_options.add_arguments(parser, "build a W&B Report in this project, and print its address")


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    from ivope.report import documents, exports, page

    loaded = [documents.read(path) for path in args.results]
    reports = [contents for _, contents in loaded]
    for path, contents in zip(args.results, reports, strict=True):
        shared = sum(Path(other).name == Path(path).name for other in args.results) > 1
        contents.source = readable_name(path if shared else Path(path).name)
    if args.html:
        page.save(reports, args.html, args.title)
        print(f"Wrote {args.html}", file=sys.stderr)
    if args.export:
        exports.save(reports, args.export)
        print(f"Wrote the figures and tables to {args.export}", file=sys.stderr)
    if args.wandb:
        from ivope.report import wandb_report

        with contextlib.redirect_stdout(sys.stderr):
            address = wandb_report.publish(loaded, args.wandb, args.title)
        print(address)
    return 0


def _check_outputs(args: argparse.Namespace) -> None:
    if not (args.html or args.export or args.wandb):
        raise InputError("there is nowhere to put the report; give --html FILE, --export FOLDER or --wandb PROJECT")
    if args.html:
        check_writable(args.html)
        if Path(args.html).resolve() in [Path(path).resolve() for path in args.results]:
            raise InputError(f"--html would overwrite the result {args.html}; give another file name")
    if args.export:
        check_writable(Path(args.export, "figure.png"))
