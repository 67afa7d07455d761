"""`ivope train`: a benchmark task's DQN policies, and their true values."""

import argparse
from pathlib import Path

from ivope import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", required=True, metavar="TASK", help="catch, mountain_car or cartpole")
    parser.add_argument("--noise", type=float, default=0.0, help="chance that an action is replaced (default: 0)")
    parser.add_argument(
        "--regime", default="near", help="near keeps the best checkpoint, replay five that differ (default: near)"
    )
    parser.add_argument("--seed", type=int, help="of a fresh run with --out (default: 0)")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="train afresh and write there; without it, train into the cache only if not yet shipped or cached",
    )


def run(args: argparse.Namespace) -> int:
    from ivope.bench.agents.agent import save_agents
    from ivope.bench.regimes import check_setting, load_agents, record_name, train_agents
    from ivope.bench.tasks import load_task
    from ivope.errors import InputError
    from ivope.files import check_writable

    task = load_task(args.env, args.noise)
    seed = args.seed or 0
    check_setting(args.regime, seed=seed)
    if args.out is None:
        if args.seed is not None:
            raise InputError("--seed is for a fresh run; give --out FOLDER too")
        with progress.showing():
            agents = load_agents(task, args.regime)
        ending = "These policies are ready for ivope evaluate. Give --out FOLDER to train them afresh."
    else:
        record = args.out / record_name(task, args.regime)
        check_writable(record)
        with progress.showing():
            agents = train_agents(task, args.regime, seed)
        save_agents(agents, record)
        ending = f"Wrote {record} and the weights beside it."

    print(f"{'policy':<18}{'seed':>5}{'steps':>9}{'epsilon':>9}{'true value':>12}{'std. error':>12}")
    for name, agent in agents.items():
        training = f"{agent.seed:>5}{agent.steps:>9,}"
        print(f"{name:<18}{training}{agent.policy.epsilon:>9.3f}{agent.value:>12.4f}{agent.error:>12.4f}")
    print(ending)
    return 0
