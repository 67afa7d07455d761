"""`ivope evaluate`: policies on a user's log, or on a benchmark task."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from ivope import progress
from ivope.cli import estimating, executor_options, log_options, policy_options
from ivope.errors import InputError

if TYPE_CHECKING:
    from ivope.ope.result import Result

_TASK_OPTIONS = ("noise", "regime", "rows")
# Shorter logs do not repay starting another process.
SIDE_BY_SIDE_ROWS = 20_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", metavar="LOG", help="a log file, a Minari folder or a local Minari id")
    source.add_argument("--env", metavar="TASK", help="a benchmark task: catch, mountain_car or cartpole")
    parser.add_argument(
        "--policy", action="extend", nargs="+", metavar="POLICY", help="an SB3 zip, an ONNX file or module:function"
    )
    estimating.add_arguments(parser, "auto with --data, and the five from dfiv to fqe with --env")
    task = parser.add_argument_group("with --env").add_argument
    task("--noise", type=float, metavar="P", help="the chance that an action is replaced at random (default: 0)")
    task("--regime", help="near or replay (default: near)")
    task("--rows", type=int, metavar="N", help="the log's length (default: 180000)")
    policy_options.add_arguments(parser)
    log_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # A user's policy may print, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr), progress.showing():
        result = _on_log(args) if args.env is None else _on_task(args)
    return estimating.deliver(result, args)


def _on_log(args: argparse.Namespace) -> "Result":
    if not args.policy:
        raise InputError("--data needs at least one --policy: an SB3 zip, an ONNX file or module:function")
    for option in _TASK_OPTIONS:
        if getattr(args, option) is not None:
            raise InputError(f"--{option} goes with --env; leave it out with --data")
    settings = estimating.checked_settings(args, ["auto"])
    from ivope.api import evaluate

    with executor_options.opened(args) as executor:
        data, policies = estimating.prepared_log(args), policy_options.load(args.policy, args)
        return evaluate(data, policies, executor=executor, **settings)


def _on_task(args: argparse.Namespace) -> "Result":
    if args.policy or args.epsilon or args.stochastic:
        raise InputError("--env brings its own policies; for yours, save a log with `ivope collect` and use --data")
    from ivope.bench.regimes import ROWS, check_setting, load_cases
    from ivope.bench.tasks import load_task

    noise, regime, rows = args.noise or 0.0, args.regime or "near", ROWS if args.rows is None else args.rows
    load_task(args.env, noise)
    check_setting(regime, rows)
    from ivope import executors
    from ivope.bench.scoring import FIVE, evaluate_cases

    settings = estimating.checked_settings(args, FIVE)
    with executor_options.opened(args) as executor:
        cases = load_cases(
            args.env, noise, regime, rows, args.seed, gamma=settings["gamma"], horizon=settings.get("horizon")
        )
        spare = args.jobs is None and executor is None and 1 < len(cases) <= executors.cores()
        return evaluate_cases(cases, spare and rows >= SIDE_BY_SIDE_ROWS, executor=executor, **settings)
