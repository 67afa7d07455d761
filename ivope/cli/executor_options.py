"""The options that say where work runs, shared by the commands that can spread it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ivope.errors import InputError

if TYPE_CHECKING:
    from concurrent.futures import Executor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where work runs").add_mutually_exclusive_group().add_argument
    add("--jobs", type=int, metavar="N", help="in N local processes (default: in this one)")
    add("--scheduler", metavar="ADDRESS", help="on a running Dask cluster, such as tcp://HOST:8786")


@contextmanager
def opened(args: argparse.Namespace) -> "Iterator[Executor | None]":
    """The executor that the options ask for, or None for this process."""
    from ivope import executors

    if args.jobs is not None and args.jobs < 1:
        raise InputError(f"--jobs is {args.jobs}; give 1 or more")
    if args.scheduler is not None:
        if not args.scheduler.strip():
            raise InputError("--scheduler is empty; give the address that `dask scheduler` prints")
        with executors.dask_executor(args.scheduler) as executor:
            if not executors.capacity(executor):
                print(f"ivope: waiting for a worker; start one with `dask worker {args.scheduler}`", file=sys.stderr)
            yield executor
    elif args.jobs in (None, 1):
        yield None
    else:
        try:
            with executors.LocalPool(args.jobs) as pool:
                yield pool
        except executors.WorkerDied as error:
            raise InputError(str(error)) from None
