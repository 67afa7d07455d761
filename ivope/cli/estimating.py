"""The options and the output that `evaluate` and `select` share."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from ivope.cli import executor_options, log_options, wandb_options
from ivope.files import check_writable
from ivope.ope.evaluators.names import METHODS, methods_named

if TYPE_CHECKING:
    from ivope.ope.result import Result


def add_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument
    names = f"{', '.join(METHODS)}, or your own module:function"
    add("--estimator", action="append", metavar="NAME", help=f"{names}; may repeat (default: {default})")
    add("--horizon", type=int, metavar="N", help="count only the first N steps: the episode reward under that limit")
    add("--gamma", type=float, help="the discount (default: 0.99, or 1 with --horizon)")
    add("--seed", type=int, default=0, help="the same seed gives the same result (default: 0)")
    add("--device", default="auto", help="auto, cpu or cuda[:N] (default: auto)")
    add("--json", action="store_true", help="print the result document instead of a table")
    add("--out", metavar="FILE", help="also save the result document")
    add("--no-cache", action="store_true", help="neither read nor keep the models that are learned from --data")
    executor_options.add_arguments(parser)
    wandb_options.add_arguments(parser)


def checked_settings(args: argparse.Namespace, default: list[str]) -> dict[str, Any]:
    """The keywords of `ivope.evaluate`, refused now if they are wrong, before any log is read or made."""
    if args.out:
        check_writable(args.out)
    from ivope.numerics.devices import checked_name, checked_seed, device_named
    from ivope.ope.returns import Return

    estimator = args.estimator or default
    methods_named(estimator)
    (checked_name if args.scheduler else device_named)(args.device)
    returns = Return.of(args.gamma, args.horizon)
    return {
        "estimator": estimator,
        "gamma": returns.gamma,
        "horizon": returns.horizon,
        "seed": checked_seed(args.seed),
        "device": args.device,
    }


def prepared_log(args: argparse.Namespace) -> Any:
    from ivope.api import prepare

    return prepare(log_options.load(args.data, args), cache=not (args.no_cache or os.environ.get("IVOPE_NO_CACHE")))


def deliver(result: "Result", args: argparse.Namespace, text: str | None = None) -> int:
    """Saves the result, prints `text` or else the result, publishes it if asked, and returns the exit status."""
    try:
        if args.out:
            result.save(args.out)
    finally:
        if text != "":
            print(text or (result.to_json() if args.json else result))
    wandb_options.publish(args, result.to_dict())
    return int(all(row.value is None for row in result.estimates))
