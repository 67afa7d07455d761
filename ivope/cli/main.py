"""The entry point. A subcommand's module is imported only when it runs, so that `--help` is instant."""

import argparse
import gc
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence

from ivope.errors import InputError

# Each has a module of its name here, with `add_arguments(parser)` and `run(args) -> exit status`.
COMMANDS = {
    "evaluate": "estimate the value of policies from a log, or on a benchmark task",
    "select": "rank checkpoints from a log and name the one to deploy",
    "inspect": "show what was understood of a log",
    "split": "split a log by episode, to train on one part and judge on another",
    "collect": "record a log from a benchmark task or a Gymnasium environment",
    "train": "train a benchmark task's DQN policy",
    "benchmark": "measure accuracy and calibration against true values",
    "report": "turn saved results into one HTML page or a W&B report",
    "regress": "fit a causal regression with instruments to a table",
}

# How torch, Arrow, the loader of shared libraries and Python's threads say it.
_NO_MEMORY = re.compile("allocate memory|out of memory|bad_alloc|failed to map segment|start new thread", re.IGNORECASE)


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
        status = args.run(args)
        sys.stdout.flush()
        return status
    except InputError as error:
        print(f"ivope: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("ivope: interrupted", file=sys.stderr)
        return 130
    except (MemoryError, OSError, RuntimeError, ImportError) as error:
        if not (fault := _machine_fault(error)):
            raise
        print(f"ivope: error: {fault}", file=sys.stderr)
        return 2


def _machine_fault(error: Exception) -> str | None:
    """The cause and the remedy, if the machine ran short of something. Any other error is a bug, with its traceback."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        detail = str(error).partition("\n")[0] or type(error).__name__
        return f"out of memory ({detail:.200}); use fewer rows or --jobs, or raise the limit on memory"
    if isinstance(error, OSError) and error.errno and not isinstance(error, BrokenPipeError):
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}; check free space and permissions"
    return None


def program() -> int:
    """`main`, as a process of its own. Searching torch's many objects for cycles would slow its start and its end."""
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name is printed as its own bytes, so a script can use it
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace")
    try:
        return main()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 141
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # or Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        gc.freeze()
