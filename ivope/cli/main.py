"""The entry point. A subcommand's module is imported only when it runs, so that `--help` is instant."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from ivope.errors import InputError

# Each has a module of its name here, with `add_arguments(parser)` and `run(args) -> exit status`.
COMMANDS = {
    "evaluate": "estimate the value of policies from a log, or on a benchmark task",
    "select": "rank checkpoints from a log and name the one to deploy",
    "inspect": "show what was understood of a log",
    "collect": "record a log from a benchmark task or a Gymnasium environment",
    "train": "train a benchmark task's DQN policy",
    "benchmark": "measure accuracy and calibration against true values",
    "report": "turn saved results into one HTML page or a W&B report",
    "regress": "fit a causal regression with instruments to a table",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Returns 0 when done, 1 when no estimate could be made and 2 on bad input."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="ivope", description="How good is this policy, judged only from logged data?")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", title="commands")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"ivope.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    try:
        return args.run(args)
    except InputError as error:
        print(f"ivope: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ivope: interrupted", file=sys.stderr)
        return 130


def program() -> int:
    """`main`, as a process of its own. Searching torch's many objects for cycles would slow its start and its end."""
    gc.set_threshold(50_000)
    try:
        status = main()
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        gc.freeze()
