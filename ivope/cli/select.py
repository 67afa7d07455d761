"""`ivope select`: ranks checkpoints on a log."""

import argparse
import contextlib
import sys

from ivope import progress
from ivope.cli import estimating, executor_options, log_options, policy_options
from ivope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policies", nargs="+", metavar="CHECKPOINT", help="SB3 zips, ONNX files or module:function")
    parser.add_argument("--data", required=True, metavar="LOG", help="a log file, a Minari folder or a local Minari id")
    parser.add_argument("--winner", action="store_true", help="print only the winner's path; the table goes to stderr")
    estimating.add_arguments(parser, "auto")
    policy_options.add_arguments(parser)
    log_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.winner and args.json:
        raise InputError("--winner and --json both claim standard output; use --winner with --out FILE")
    settings = estimating.checked_settings(args, ["auto"])
    from ivope.api import select

    with contextlib.redirect_stdout(sys.stderr), executor_options.opened(args) as executor, progress.showing():
        data, policies = log_options.load(args.data, args), policy_options.load(args.policies, args)
        result = select(data, policies, executor=executor, **settings)
    if not args.winner:
        return estimating.deliver(result, args) or int(result.winner is None)
    print(result, file=sys.stderr)
    path = result.settings["policy_paths"].get(result.winner, result.winner)
    return estimating.deliver(result, args, path or "") or int(path is None)
