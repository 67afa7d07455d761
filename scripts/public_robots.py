"""The robots benchmark with the public agents of RL Baselines3 Zoo, in the v4 environments.

    python scripts/public_robots.py FOLDER [Hopper] [HalfCheetah]

FOLDER holds ALGORITHM-ROBOT/ROBOT-v3.zip, as github.com/DLR-RM/rl-trained-agents publishes them.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import ivope
from ivope.bench.cache import fingerprint
from ivope.bench.grid.accuracy import Choice, PolicyCell, Setting
from ivope.bench.robots.cases import ROWS, robot_case
from ivope.ope.returns import Return
from ivope.report.scores import Table, frame_of, robot_tables

ALGORITHMS = "sac", "tqc", "ppo", "trpo", "a2c"


@dataclass(frozen=True)
class Public(Setting):
    folder: Path = Path()

    def cases(self):
        robot = self.task.removesuffix("-v4")
        paths = {name: self.folder / f"{name}-{robot}" / f"{robot}-v3.zip" for name in ALGORITHMS}
        agents = {name: ivope.load_policy(path) for name, path in paths.items()}
        key = fingerprint(*(path.read_bytes() for path in paths.values()))
        return [robot_case(self.task, agents, key, self.rows, self.seed, Return())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("robots", nargs="*", default=["Hopper", "HalfCheetah"])
    args = parser.parse_args()
    settings = [Public(f"{robot}-v4", "checkpoints", ROWS, 0, folder=args.folder) for robot in args.robots]
    rows = [row for setting in settings for row in PolicyCell(setting, Choice("auto")).measure("auto")]
    print(
        Table(
            "auto", robot_tables(frame_of(rows))[0].frame.loc["auto"].drop(index="mean", columns="seconds")
        ).markdown()
    )
