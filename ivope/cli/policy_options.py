"""The options that say how policies are loaded, shared by the commands that take them."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ivope.ope.data.policies import Policy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how policies act")
    group.add_argument("--epsilon", type=float, default=0.0, metavar="P", help="take a random action with chance P")
    group.add_argument("--stochastic", action="store_true", help="sample actions, as predict(deterministic=False) does")
    group.add_argument("--scores", action="store_true", help="functions and exported files return Q-values or logits")
    group.add_argument(
        "--vecnormalize", metavar="FILE", help="VecNormalize statistics, or 'none' (default: found beside a checkpoint)"
    )
    group.add_argument(
        "--action-bounds",
        nargs=2,
        type=numbers,
        metavar=("LOW", "HIGH"),
        help="the range to which an exported actor's output is rescaled or clipped; each a number, or a list as [0,-1]",
    )
    group.add_argument(
        "--masks", metavar="SOURCE", help="MaskablePPO's masks: module:function, or an observation's key"
    )
    group.add_argument("--trust", action="store_true", help="let a checkpoint run the custom code that it needs")


def load(specs: Sequence[str], args: argparse.Namespace) -> "list[Policy]":
    """The policies that `specs` name: SB3 zips, .onnx or .pt2 files, or module:function."""
    from ivope.io.policies import named_policies

    return named_policies(
        list(specs),
        epsilon=args.epsilon,
        stochastic=args.stochastic,
        trust=args.trust,
        vecnormalize=False if args.vecnormalize == "none" else args.vecnormalize,
        scores=args.scores,
        action_bounds=args.action_bounds,
        masks=args.masks,
    )


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.strip("[]").split(",")]
