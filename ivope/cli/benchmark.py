"""`ivope benchmark`: estimators against true values, over a grid."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from ivope import progress
from ivope.cli import executor_options, policy_options, wandb_options
from ivope.errors import InputError
from ivope.files import atomic_path, check_writable

_AXES = {
    "--task": ("tasks", str, "NAME", "catch, mountain_car, cartpole, a Gymnasium id such as CartPole-v1, or a family"),
    "--noise": ("noises", float, "P", "the chance that an action is replaced at random"),
    "--regime": ("regimes", str, "NAME", "near or replay; on a Gymnasium task, good or poor"),
    "--part": ("regimes", str, "NAME", "with families: tuning or set_aside (default: both)"),
    "--estimator": ("estimators", str, "NAME", "as in `ivope evaluate`"),
    "--seed": ("seeds", int, "S", "the seed of a log and of its fits"),
    "--rows": ("rows", int, "N", "a log's length"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help="quick (about five minutes), near, replay, gym, calibration, families, robots, episodes, "
        "demand, low-dimensional or dsprites, or a "
        "grid's .toml file; may be several",
    )
    axis = parser.add_argument_group(
        "axes", "Each takes one value or several. They change a suite or a file, or alone they make a grid."
    ).add_argument
    for flag, (name, kind, metavar, text) in _AXES.items():
        axis(flag, dest=name, type=kind, action="extend", nargs="+", metavar=metavar, help=text)
    axis("--first-seed", type=int, metavar="S", help="count a suite's seeds from S (default: 0)")
    axis("--gamma", type=float, help="the discount (default: 0.99, or 1 with --horizon)")
    axis("--horizon", type=int, metavar="N", help="estimate the reward of an episode's first N steps")
    own = parser.add_argument_group("your own policies, on any --task").add_argument
    kinds = "an SB3 zip, an ONNX file or module:function"
    own("--policy", dest="policies", action="extend", nargs="+", metavar="POLICY", help=kinds)
    own("--behaviour", metavar="POLICY", help="the policy that records the log")
    own("--behaviour-epsilon", type=float, default=0.0, metavar="P", help="its chance of a random action")
    policy_options.add_arguments(parser)
    add("--images", metavar="FILE", help="with dsprites: the real archive, in place of look-alikes")
    add("--device", help="auto, cpu or cuda[:N] (default: auto)")
    add("--json", action="store_true", help="print the result document instead of the tables")
    add("--out", metavar="FILE", help="also save the result document")
    add("--plot", metavar="FILE", help="with calibration: also save its plot, as .png, .svg or .pdf")
    executor_options.add_arguments(parser)
    wandb_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ivope.bench.grid.axes import Grid
    from ivope.bench.grid.benchmark import benchmark, to_json

    with contextlib.redirect_stdout(sys.stderr):  # a user's module may print
        asked = _asked(args)
    device = asked.pop("device", "auto")
    if args.plot and (
        "calibration" not in Grid.of(asked).suites or Path(args.plot).suffix not in (".png", ".svg", ".pdf")
    ):
        raise InputError("--plot goes with the calibration suite, and takes a .png, .svg or .pdf file")
    for path in filter(None, (args.out, args.plot)):
        check_writable(path)
    with contextlib.redirect_stdout(sys.stderr), executor_options.opened(args) as executor, progress.showing():
        document = benchmark(device=device, executor=executor, **asked)
    try:
        if args.out:
            _save(to_json(document), args.out)
    finally:
        print(to_json(document) if args.json else _tables(document))
        _tell_failures(document["failures"])
    if args.plot:
        _plot(document["rows"], args.plot)
    wandb_options.publish(args, document)
    return int(all(row.get("status") == "failed" for row in document["rows"]))


def _asked(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `benchmark`: the file's, and over them the command line's."""
    from ivope.bench.grid.axes import read_toml

    files = [word for word in args.suites if word.endswith(".toml")]
    if len(files) > 1:
        raise InputError(f"got {len(files)} TOML files; give one, and run the command again for the next")
    asked = read_toml(files[0]) if files else {}
    names = [*(name for name, *_ in _AXES.values()), "first_seed", "gamma", "horizon", "images", "device"]
    asked |= {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if suites := [word for word in args.suites if word not in files]:
        asked["suites"] = suites
    if args.policies:
        asked["policies"] = {policy.name: policy.act for policy in policy_options.load(args.policies, args)}
    if args.behaviour:
        exploring = argparse.Namespace(**vars(args) | {"epsilon": args.behaviour_epsilon})
        asked["behaviour"] = policy_options.load([args.behaviour], exploring)[0].act
    return asked


def _save(text: str, path: str) -> None:
    try:
        with atomic_path(path) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. The cells are cached; give another --out") from None


def _tables(document: dict[str, Any]) -> str:
    from ivope.report.scores import tables_of

    suites, parts = document["grid"]["suites"], []
    for suite in suites:
        tables = [table.markdown() for table in tables_of(document["rows"], suite)]
        parts += [f"## {suite}"] * (len(suites) > 1) + (tables or ["No cell was measured."])
    return "\n\n".join(parts)


def _tell_failures(failures: list[dict[str, str]]) -> None:
    by_error: dict[str, list[str]] = {}
    for failure in failures:
        by_error.setdefault(failure["error"], []).append(failure["cell"])
    for error, (first, *others) in by_error.items():
        print(f"ivope: failed: {first}{f' and {len(others)} more' * bool(others)}: {error}", file=sys.stderr)
    if failures:
        print("ivope: run the command again to retry the failed cells", file=sys.stderr)


def _plot(rows: list[dict[str, Any]], path: str) -> None:
    from ivope.report import plots, scores

    if own := [row for row in rows if "calibration" in row["suites"]]:
        plots.save_calibration(scores.frame_of(own), path)
