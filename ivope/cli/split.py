"""`ivope split LOG`: parts of a log by episode, to train a policy on one and judge it on another."""

import argparse
from pathlib import Path

from ivope.cli import log_options
from ivope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", metavar="LOG", help="a log file, a Minari folder or a local Minari id")
    add("--out", nargs="+", type=Path, metavar="FILE", help="an .npz file for each part (default: LOG-1.npz and so on)")
    add(
        "--shares",
        nargs="+",
        type=float,
        metavar="S",
        help="the first part's share, or a size for each (default: equal)",
    )
    add("--seed", type=int, default=0, help="the same seed gives the same parts (default: 0)")
    log_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ivope.files import check_writable
    from ivope.io.logs import split

    shares = args.shares or [1.0] * len(args.out or "12")
    count, source = max(2, len(shares)), Path(args.log)
    paths = args.out or [Path(f"{source.stem}-{number}.npz") for number in range(1, count + 1)]
    if len({path.resolve() for path in paths} - {source.resolve()}) != count or len(paths) != count:
        raise InputError(f"--out needs {count} different files, one for each part, and none may be the log itself")
    for path in paths:
        if path.suffix != ".npz":
            raise InputError(f"cannot write {path}: logs are saved as .npz, so give a name that ends in .npz")
        if not args.out and path.exists():
            raise InputError(f"{path} exists already; name the parts with --out")
        check_writable(path)
    parts = split(log_options.load(args.log, args), shares if len(shares) > 1 else shares[0], seed=args.seed)
    for part, path in zip(parts, paths, strict=True):
        part.save(path)
        print(f"Wrote {len(part):,} rows in {len(part.runs.starts):,} episodes to {path}")
    return 0
