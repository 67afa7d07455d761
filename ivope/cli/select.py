"""`ivope select`: ranks checkpoints on a log."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from ivope import progress
from ivope.cli import estimating, executor_options, log_options, policy_options
from ivope.errors import InputError

if TYPE_CHECKING:
    from ivope.ope.data.policies import Policy

NOT_SHOWN = 3  # the exit status when the log does not support deploying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policies", nargs="+", metavar="CHECKPOINT", help="SB3 zips, ONNX files or module:function")
    parser.add_argument("--data", required=True, metavar="LOG", help="a log file, a Minari folder or a local Minari id")
    parser.add_argument("--winner", action="store_true", help="print only the winner's path; the table goes to stderr")
    gate = parser.add_argument_group("a gate for pipelines").add_argument
    gate(
        "--baseline",
        default="log",
        metavar="POLICY",
        help="the policy to beat, or log for the log's own return (default)",
    )
    gate("--require-better", action="store_true", help="exit with 3 unless a candidate is ok and beats the baseline")
    gate("--margin", type=float, default=0.0, metavar="M", help="the lead to exceed, in the value's units (default: 0)")
    estimating.add_arguments(parser, "auto")
    policy_options.add_arguments(parser)
    log_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.winner and args.json:
        raise InputError("--winner and --json both claim standard output; use --winner with --out FILE")
    settings = estimating.checked_settings(args, ["auto"])
    from ivope.selection import checked_margin, select

    settings["margin"] = checked_margin(args.margin)
    with contextlib.redirect_stdout(sys.stderr), executor_options.opened(args) as executor, progress.showing():
        data, policies = estimating.prepared_log(args), policy_options.load(args.policies, args)
        result = select(data, policies, baseline=_baseline(args, policies), executor=executor, **settings)
    refused = args.require_better and not result.better
    text = None
    if args.winner:
        print(result, file=sys.stderr)
        refused = refused or result.leading[0].status != "ok"
        # Past a gate, only a policy that passed it may be named: `cp "$(...)"` does not look at the status.
        name = result.winner if not args.require_better else None if refused else result.passed[0]
        text = result.settings["policy_paths"].get(name, name) or ""
    failed = estimating.deliver(result, args, text) or result.winner is None
    return NOT_SHOWN if refused and (args.require_better or not failed) else int(failed)


def _baseline(args: argparse.Namespace, policies: "list[Policy]") -> Any:
    """The log, the name of a candidate, or another policy, which acts under the same options as they do."""
    if args.baseline == "log":
        return args.baseline
    for policy in policies:
        if os.path.isfile(args.baseline):
            if policy.path and os.path.samefile(policy.path, args.baseline):
                return policy.name
        elif policy.name == args.baseline:
            return policy.name
    return policy_options.load([args.baseline], args)[0]
