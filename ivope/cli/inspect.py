"""`ivope inspect LOG`: what was understood of a log."""

import argparse
import json
import textwrap
from typing import Any

from ivope import progress
from ivope.cli import log_options

_SHOWN_ACTIONS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="a log file, a Minari folder or a local Minari id")
    parser.add_argument("--gamma", type=float, default=0.99, help="the discount of the log's return (default: 0.99)")
    parser.add_argument("--json", action="store_true", help="print a JSON document instead")
    log_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ivope.io.logs.summary import summarise

    with progress.showing(), progress.stage("Reading the log"):
        summary = summarise(log_options.load(args.log, args), args.gamma)
    print(json.dumps(summary, indent=2, allow_nan=False) if args.json else _readable(summary))
    return 0


def _readable(summary: dict[str, Any]) -> str:
    ends = ", ".join(f"{summary[kind]:,} {kind}" for kind in ("terminated", "truncated", "unfinished"))
    lines = [
        ("rows", f"{summary['rows']:,}" + ", weighted" * summary["weighted"]),
        ("episodes", f"{summary['episodes']:,}: {ends}"),
        ("start states", f"{summary['start_states']:,}"),
        ("observation", summary["observation"]),
        ("actions", _actions(summary["actions"])),
        ("reward", _spread(summary["reward"])),
        ("episode length", _spread(summary["episode_length"])),
        ("episode reward", _spread(summary["episode_reward"]) + " (undiscounted, as recorded)"),
        *([("time limit", f"{summary['time_limit']:,} steps")] if summary["time_limit"] else []),
        *(("outcome", f"{name}: {_spread(spread)}") for name, spread in summary["outcomes"].items()),
        *([("propensity", _spread(summary["propensity"]))] if summary["propensity"] else []),
        *([("segments", f"{summary['segments']:,}")] if summary["segments"] else []),
        *([("kept", ", ".join(summary["kept"]))] if summary["kept"] else []),
        ("log's return", _own_value(summary["log_return"], summary["gamma"])),
        *(("note", note) for note in summary["notes"]),
    ]
    return "\n".join(
        textwrap.fill(text, 110, initial_indent=f"{label:16}", subsequent_indent=" " * 16, break_on_hyphens=False)
        for label, text in lines
    )


def _spread(spread: dict[str, float]) -> str:
    return f"mean {spread['mean']:,.5g}, from {spread['min']:,.5g} to {spread['max']:,.5g}"


def _actions(actions: dict[str, Any]) -> str:
    if not actions["discrete"]:
        return f"continuous [{actions['size']}], from {min(actions['low']):.5g} to {max(actions['high']):.5g}"
    shares = actions["shares"]
    commonest = sorted(sorted(range(len(shares)), key=lambda action: -shares[action])[:_SHOWN_ACTIONS])
    text = ", ".join(f"{actions['labels'][action]}: {shares[action]:.1%}" for action in commonest)
    label = "shares" if len(commonest) == len(shares) else "the commonest are"
    return f"{len(shares)} discrete; {label} {text}" + f"; {shares.count(0)} never taken" * (0 in shares)


def _own_value(own: dict[str, float] | None, gamma: float) -> str:
    if own is None:
        return "unknown: the rows cannot be followed from the start states"
    error = f"standard error {own['standard_error']:.2g}"
    return f"{own['value']:,.5g}, {error} (discounted at gamma {gamma:g}, no time limit)"
