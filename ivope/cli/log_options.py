"""The options that every command which reads a log shares."""

import argparse
from typing import TYPE_CHECKING

from ivope.cli.policy_options import numbers
from ivope.io import logs
from ivope.io.logs.options import COLUMNS, DECIMALS, DONE_MEANS, EXTRAS, MAX_GB

if TYPE_CHECKING:
    from ivope.ope.data.transitions import Transitions

_READING: tuple[str, ...] = (
    "done_means",
    "time_limit",
    "discrete",
    "n_actions",
    "initial_obs",
    "decimal",
    "encoding",
    "max_gb",
)
_READING += ("one_step", "as_flagged", "action_labels", "categorical", "rescale")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading = parser.add_argument_group("reading the log")
    add = reading.add_argument
    add("--one-step", action="store_const", const=True, help="each row is a whole episode, as in a bandit's log")
    add("--done-means", choices=DONE_MEANS, help="what every episode end is, if the log does not say")
    add("--time-limit", type=int, metavar="N", help="episodes of N steps timed out, flagged or not")
    add("--as-flagged", action="store_const", const=True, help="believe the end flags, whatever the rows show")
    add("--discrete", action="store_const", const=True, help="read the actions as choices")
    add("--continuous", action="store_const", const=False, dest="discrete", help="read the actions as amounts")
    add("--n-actions", type=int, metavar="N", help="how many discrete actions there are, if more than the log shows")
    add("--action-labels", type=_list, metavar="A,B", help="every action's label, if more than the log shows")
    add("--categorical", type=_list, action="extend", metavar="A,B", help="columns whose numbers are labels")
    add("--rescale", nargs=2, type=numbers, metavar=("LOW", "HIGH"), help="the range of actions stored in [-1, 1]")
    add("--initial-obs", metavar="FILE", help="an .npy file of start states, in place of each episode's first row")
    add_text_arguments(reading)

    columns = parser.add_argument_group("columns of the log", "Needed only for unusual names. '' means there is none.")
    for field, meaning in COLUMNS.items():
        several = field in ("obs", "next_obs", "action")
        columns.add_argument(
            f"--{field.replace('_', '-')}",
            dest=f"{field}_column",
            metavar="A,B" if several else "NAME",
            type=_names if several else str,
            help=meaning,
        )
    extras = parser.add_argument_group("more columns, or info entries", "Read only when named.")
    for field, meaning in EXTRAS.items():
        several = field in ("outcomes", "keep")
        flag = "--outcome" if field == "outcomes" else f"--{field}"
        extras.add_argument(
            flag,
            dest=f"{field}_column",
            help=meaning,
            metavar="A,B" if several else "NAME",
            type=_list if several else str,
            action="extend" if several else "store",
        )


def add_text_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--decimal", choices=DECIMALS, metavar="MARK", help="a text table's decimal mark, '.' or ','")
    add("--encoding", metavar="NAME", help="a text table's encoding (default: utf-8)")
    add("--max-gb", type=float, metavar="GB", help=f"refuse a file that declares more data (default: {MAX_GB:g})")


def load(path: str, args: argparse.Namespace) -> "Transitions":
    columns = {field: getattr(args, f"{field}_column") for field in COLUMNS | EXTRAS}
    return logs.load(path, **columns, **{option: getattr(args, option) for option in _READING})


def _list(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def _names(text: str) -> str | list[str]:
    return _list(text) if "," in text else text
