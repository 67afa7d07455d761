"""`ivope collect`: a log from a benchmark task or from any Gymnasium environment."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ivope import progress
from ivope.cli import policy_options
from ivope.errors import InputError

if TYPE_CHECKING:
    from ivope.ope.data.transitions import Transitions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", required=True, help="catch, mountain_car, cartpole, or a Gymnasium id")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the .npz file to write")
    parser.add_argument("--rows", type=int, default=180_000, help="steps to record (default: 180000)")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same log (default: 0)")
    task = parser.add_argument_group("on a benchmark task")
    task.add_argument("--noise", type=float, help="chance that an action is replaced (default: 0)")
    task.add_argument("--regime", help="near, the default: the DQN with epsilon 0.2; replay: a training run's buffer")
    other = parser.add_argument_group("on a Gymnasium id")
    other.add_argument("--policy", help="a .zip, .onnx or .pt2 file, or module:function (default: random)")
    policy_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ivope.bench.tasks import TASKS
    from ivope.files import check_writable

    if args.out.suffix != ".npz":
        raise InputError(f"cannot write {args.out}: logs are saved as .npz, so give a name that ends in .npz")
    check_writable(args.out)
    if args.policy is None and _policy_options_given(args):
        raise InputError("the options on how policies act need --policy, with a Gymnasium id as --env")
    rescued: list[Transitions] = []
    try:
        with progress.showing():
            data = _from_task(args) if args.env in TASKS else _from_gymnasium(args, rescued)
    except BaseException as error:
        if not rescued:
            raise
        _save(rescued[0], args.out.with_suffix(".partial.npz") if args.out.exists() else args.out)
        if isinstance(error, InputError) or not isinstance(error, Exception):
            raise
        print(f"ivope: error: recording stopped early: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    _save(data, args.out)
    return 0


def _save(data: "Transitions", path: Path) -> None:
    data.save(path)
    print(f"Wrote {len(data):,} rows in {data.episode_index.max() + 1:,} episodes to {path}")


def _from_task(args: argparse.Namespace) -> "Transitions":
    from ivope.bench.regimes import load_log

    if args.policy is not None:
        from ivope import GYMNASIUM_IDS as IDS

        raise InputError(f"{args.env} is logged by its own DQN; to record --policy, use --env {IDS[args.env]}")
    regime = "near" if args.regime is None else args.regime
    return load_log(args.env, args.noise or 0.0, regime, args.rows, args.seed)


def _from_gymnasium(args: argparse.Namespace, rescued: "list[Transitions]") -> "Transitions":
    import gymnasium

    from ivope import GYMNASIUM_IDS as IDS
    from ivope.io.recorder import collect

    tasks = ", ".join(IDS)
    if args.noise is not None or args.regime is not None:
        raise InputError(f"--noise and --regime need a benchmark task, not {args.env!r}; choose from {tasks}")
    policy = None if args.policy is None else policy_options.load([args.policy], args)[0]
    try:
        return collect(args.env, policy, args.rows, args.seed, rescued.append)
    except InputError as error:
        if rescued or ":" in args.env or args.env in gymnasium.registry:
            raise
        raise InputError(f"{error} Give a Gymnasium id such as CartPole-v1, or choose from {tasks}") from None


def _policy_options_given(args: argparse.Namespace) -> bool:
    parser = argparse.ArgumentParser()
    policy_options.add_arguments(parser)
    return any(getattr(args, name) != default for name, default in vars(parser.parse_args([])).items())
