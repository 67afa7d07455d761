"""The `--wandb` option that commands share."""

import argparse
import contextlib
import sys
from typing import Any

from ivope import progress
from ivope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser, summary: str = "also log the result to this W&B project") -> None:
    parser.add_argument("--wandb", type=_project, metavar="PROJECT", help=summary)


def publish(args: argparse.Namespace, document: dict[str, Any]) -> None:
    """Logs the document if `--wandb` was given. The result is already out, so a failure here is only a warning."""
    if not args.wandb:
        return
    sys.stdout.flush()
    from ivope.report.tracking import log_document

    try:
        with contextlib.redirect_stdout(sys.stderr), progress.showing():
            log_document(document, project=args.wandb)
    except Exception as error:
        print(f"ivope: warning: the result was not logged to W&B: {error}", file=sys.stderr)


def _project(name: str) -> str:
    from ivope.report.connection import checked_project

    try:
        return checked_project(name)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
