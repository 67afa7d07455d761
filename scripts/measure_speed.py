"""Times ivope beside its peers, through each interface and at several sizes. Linux only.

python scripts/measure_speed.py peers --peer peer/bin/python     see peer_d3rlpy.py for that environment
python scripts/measure_speed.py commands sizes readers sparse workers busy
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from drifting import drifting_log

import ivope
from ivope.bench.regimes import load_cases
from ivope.bench.scoring import FIVE

HERE = Path(__file__).parent
PEER_STEPS = 50_000
ESTIMATORS = ["auto", *FIVE, "2sls", "agmm", "deepiv", "model"]
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)
"""


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def peers(args):
    header("task", "method", "seconds", "times faster", "error")
    warm = load_cases("mountain_car", 0.3, rows=2000)[0]
    ivope.evaluate(warm.data, warm.policies, estimator=["2sls", "pairwise"])  # loads the compiled loops
    for task in args.task:
        case = load_cases(task, 0.3, seed=args.seed)[0]
        words = [args.peer, HERE / "peer_d3rlpy.py", task, str(args.seed), str(args.peer_steps)]
        peer = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
        whole, error = peer["seconds"] * PEER_STEPS / args.peer_steps, f"{peer['value'] - case.truth['dqn']:+.2f}"
        row(task, f"d3rlpy {peer['version']}", f"{whole:.0f}", "1", error * (args.peer_steps == PEER_STEPS))
        for name in ESTIMATORS[:7]:
            result, seconds = timed(lambda c=case, name=name: ivope.evaluate(c.data, c.policies, estimator=name))
            row(
                task,
                f"`{name}`",
                f"{seconds:.1f}",
                f"{whole / seconds:.0f}",
                f"{result.estimates[0].raw_value - case.truth['dqn']:+.2f}",
            )
        many = {f"epsilon {k / 50}": case.policies["dqn"].exploring(k / 50) for k in range(args.policies)}
        _, seconds = timed(lambda c=case, many=many: ivope.select(c.data, many))
        row(task, f"`select`, {args.policies} policies", f"{seconds:.0f}", f"{args.policies * whole / seconds:.0f}", "")


def command(words, folder, cache=None):
    """Its seconds, and the peak GB of its largest process."""
    environment = os.environ | {"PYTHONPATH": str(HERE)} | ({"IVOPE_CACHE": cache} if cache else {})
    # A child starts with its parent's peak, so a small process stands between.
    launch = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "ivope", *words.split()]
    done = subprocess.run(launch, cwd=folder, env=environment, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def lean(obs):
    """A policy for the commands."""
    return (obs[:, 2] + obs[:, 3] > 0) * 1


def commands(args):
    import pandas as pd

    header("command", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as folder:
        cost, hidden = np.random.default_rng(args.seed).normal(size=(2, 2_000_000))
        table = pd.DataFrame({"y": cost + 3 * hidden, "x": cost + hidden, "z": cost})
        table[:2000].to_csv(f"{folder}/2k.csv")
        table[:200_000].to_csv(f"{folder}/200k.csv")
        table.to_parquet(f"{folder}/2m.parquet")
        for words in (
            "--help",
            "evaluate --env cartpole --noise 0.3 --out result.json",
            "report result.json --html result.html",
            "collect --env cartpole --noise 0.3 --rows 2000000 --out 2m.npz",
            "inspect 2m.npz",
            "collect --env CartPole-v1 --rows 2000 --out 2k.npz",
            "evaluate --data 2k.npz --policy measure_speed:lean",
            "evaluate --data 2k.npz --policy measure_speed:lean --estimator 2sls",
            *(f"regress {name} --y y --x x --z z" for name in ("2k.csv", "200k.csv", "2m.parquet")),
        ):
            seconds, peak = command(words, folder)
            row(f"`ivope {words.replace('measure_speed:', 'rules:')}`", f"{seconds:.2f}", f"{peak:.2f}")


def one_size(name, *shape):
    data, policy = drifting_log(*shape)
    result, seconds = timed(lambda: ivope.evaluate(data, policy, gamma=0.95, estimator=name))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{seconds:.1f} s, {peak:.2f} GB" if result.estimates[0].value is not None else "failed"


def sizes(args):
    shapes = [(rows, 4, False) for rows in (2000, 200_000, 2_000_000)] + [(200_000, 48, True)]
    header("estimator", *(f"{rows:,} x {width}, {'continuous' if c else 'discrete'}" for rows, width, c in shapes))
    for name in args.estimator or ESTIMATORS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            row(f"`{name}`", *(fresh.submit(one_size, name, *shape, args.seed).result() for shape in shapes))


def workers(args):
    header("workers", "seconds")
    grid = "benchmark --task mountain_car cartpole --noise 0.1 0.4 --estimator kiv fqe pairwise dfiv --rows 100000"
    for jobs in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            row(str(jobs), f"{command(f'{grid} --jobs {jobs}', folder, cache=folder)[0]:.0f}")


def busy(args):
    """Beside one busy process for each core."""
    header("estimator", "idle, seconds", "busy, seconds")
    data, policy = drifting_log(10_000, 4, False, args.seed)
    for name in args.estimator or ["fqe", "auto"]:
        times = []
        for count in (0, 0, os.cpu_count()):  # the first run loads the libraries
            others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
            try:
                times.append(timed(lambda name=name: ivope.evaluate(data, policy, gamma=0.95, estimator=name))[1])
            finally:
                for other in others:
                    other.kill()
        row(f"`{name}`", *(f"{seconds:.1f}" for seconds in times[1:]))


def script(name):
    return lambda args: subprocess.run([sys.executable, HERE / name], check=True)


PARTS = {
    "peers": peers,
    "commands": commands,
    "sizes": sizes,
    "workers": workers,
    "busy": busy,
    "readers": script("measure_loading.py"),
    "sparse": script("measure_sparse.py"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--peer", help="the Python that has d3rlpy")
    parser.add_argument("--peer-steps", type=int, default=PEER_STEPS, help="with fewer, its time is scaled up")
    parser.add_argument("--estimator", nargs="+", help="for sizes (default: all)")
    parser.add_argument("--task", nargs="+", default=["mountain_car", "cartpole"], help="for peers")
    parser.add_argument("--policies", type=int, default=20, help="for peers: how many `select` compares")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "peers" in arguments.parts and not arguments.peer:
        parser.error("peers needs --peer")
    for part in arguments.parts:
        PARTS[part](arguments)
