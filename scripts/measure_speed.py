"""Times ivope beside its peers, through each interface and at several sizes. Linux only.

python scripts/measure_speed.py peers robots --peer peer/bin/python     see peer_d3rlpy.py for that environment
python scripts/measure_speed.py commands further sizes robot-sizes workers busy
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from drifting import drifting_log

import ivope
from ivope.bench.cache import cached, fingerprint
from ivope.bench.regimes import load_cases
from ivope.bench.robots.cases import USUAL, load_robot
from ivope.bench.scoring import FIVE

HERE = Path(__file__).parent
PEER_STEPS = 50_000
ESTIMATORS = ["auto", *FIVE, "2sls"]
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


def peak():
    """In GB. Unlike getrusage's, it does not start from the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def afresh(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def peer(args, task, policy, steps=PEER_STEPS):
    words = [args.peer, HERE / "peer_d3rlpy.py", task, str(args.seed), str(steps), policy]
    return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)


def kept_peer(args, task, policy):
    """Kept, as a robot's twelve runs take twenty minutes."""
    name = f"peer/{fingerprint(task, args.seed, policy, PEER_STEPS)}.json"
    return json.loads(cached(name, lambda path: path.write_text(json.dumps(peer(args, task, policy)))).read_text())


def peers(args):
    case = load_cases("mountain_car", 0.3, rows=2000)[0]
    ivope.evaluate(case.data, case.policies, estimator=["2sls", "pairwise"])  # loads the compiled loops
    columns, titles = [], []
    for task in args.task or ["mountain_car", "cartpole"]:
        case, theirs = load_cases(task, 0.3, seed=args.seed)[0], peer(args, task, "dqn")
        found = {f"d3rlpy {theirs['version']}": (theirs["seconds"], 1, theirs["value"])}
        for name in ESTIMATORS:
            result, seconds = timed(partial(ivope.evaluate, case.data, case.policies, estimator=name))
            found[f"`{name}`"] = seconds, 1, result.estimates[0].raw_value
        many = {f"epsilon {k / 50}": case.policies["dqn"].exploring(k / 50) for k in range(20)}
        result, seconds = timed(partial(ivope.select, case.data, many))
        found["`auto`, 20 policies"] = seconds, len(many), result.estimates[0].raw_value
        titles += [f"{task}: seconds", "times faster", "error"]
        columns.append(
            [
                (f"{seconds:.1f}", f"{count * theirs['seconds'] / seconds:.0f}", f"{value - case.truth['dqn']:+.2f}")
                for seconds, count, value in found.values()
            ]
        )
    header("method", *titles)
    for label, *cells in zip(found, *columns, strict=True):
        row(label, *(cell for own in cells for cell in own))


def robots(args):
    """The first, middle and last greedy checkpoints. A named estimator's time includes `auto`'s, which is its check."""
    columns = {}
    for task in args.task or USUAL:
        case = load_robot(task, seed=args.seed)
        policies = {name: act for name, act in case.policies.items() if name.endswith("noise 0")}
        policies, spread = dict(list(policies.items())[::2]), np.ptp(list(case.truth.values()))

        def cell(values, seconds, flagged=0, case=case, policies=policies, spread=spread):
            errors = (np.array(values, float) - [case.truth[name] for name in policies]) / spread
            return f"{np.sqrt(np.mean(errors**2)):.2f} in {seconds:.0f} s" + f" ({flagged})" * bool(flagged)

        seconds = len(policies) * 20 * peer(args, task, next(iter(policies)), PEER_STEPS // 20)["seconds"]
        theirs = [kept_peer(args, task, name) for name in policies]
        seconds = min(seconds, sum(own["seconds"] for own in theirs))  # on wide rows its threads can stall each other
        column = {"d3rlpy": cell([own["value"] for own in theirs], seconds)}
        rows = ivope.evaluate(case.data, policies, estimator=["auto", *FIVE]).estimates
        for name in ["auto", *FIVE]:
            own = [one for one in rows if one.estimator == name]
            seconds = sum(one.seconds for one in rows if one.estimator in ("auto", name))
            column[f"`{name}`"] = cell([one.value for one in own], seconds, sum(one.status != "ok" for one in own))
        columns[task] = column
    header("method", *columns)
    for label in column:
        row(label, *(own[label] for own in columns.values()))


def one_robot(task, rows, seed):
    case = load_robot(task, rows, seed)
    result, seconds = timed(lambda: ivope.select(case.data, case.policies))
    errors = [one.value - case.truth[one.policy] for one in result.estimates]
    error = np.sqrt(np.mean(np.square(errors))) / np.ptp(list(case.truth.values()))
    return task, f"{rows:,}", f"{seconds:.0f}", f"{peak():.1f}", f"{error:.3f}"


def robot_sizes(args):
    header("ten policies on", "rows", "seconds", "peak GB", "RMSE")
    for task, rows in ("HalfCheetah-v5", 300_000), ("HalfCheetah-v5", 1_000_000):
        row(*afresh(one_robot, task, rows, args.seed))


def command(words, folder):
    """Its seconds, and the peak GB of its largest process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parent))), "IVOPE_CACHE": folder}
    # A child starts with its parent's peak, so a small process stands between.
    launch = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "ivope", *words.split()]
    done = subprocess.run(launch, cwd=folder, env=environment, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def commands(args):
    import pandas as pd

    header("command, with start-up and an empty cache", "seconds", "peak GB")
    with tempfile.TemporaryDirectory() as folder:
        cost, hidden = np.random.default_rng(args.seed).normal(size=(2, 2_000_000))
        table = pd.DataFrame({"y": cost + 3 * hidden, "x": cost + hidden, "z": cost})
        table[:2000].to_csv(f"{folder}/2k.csv")
        table.to_parquet(f"{folder}/2m.parquet")
        Path(folder, "rules.py").write_text("def lean(obs):\n    return obs[:, 2] + obs[:, 3] > 0\n")
        command("collect --env CartPole-v1 --rows 2000 --out 2k.npz", folder)
        for words in (
            "evaluate --env cartpole --noise 0.3",
            "evaluate --data 2k.npz --policy rules:lean",
            *(f"regress {name} --y y --x x --z z" for name in ("2k.csv", "2m.parquet")),
        ):
            row(f"`ivope {words}`", *(f"{figure:.1f}" for figure in command(words, folder)))


def further(args):
    """On 180,000 rows of CartPole-v1, with untrained PPO networks as the policies."""
    from stable_baselines3 import PPO

    header("seconds for", "the first policy", "a further one")
    with tempfile.TemporaryDirectory() as folder:
        command("collect --env CartPole-v1 --rows 180000 --out log.npz", folder)
        models = [PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=seed) for seed in (0, 1)]
        for index, model in enumerate(models):
            model.save(f"{folder}/{index}.zip")
        log, callback = ivope.prepare(f"{folder}/log.npz"), ivope.EvaluateOnLog(f"{folder}/log.npz", every=64)
        times = {"`evaluate`, on a prepared log": [timed(partial(ivope.evaluate, log, model))[1] for model in models]}
        models[0].learn(64, callback=callback)
        times["the SB3 callback"] = [result.estimates[0].seconds for _, result in callback.results]
        words = [f"evaluate --data log.npz --policy {index}.zip" for index in range(2)]
        times["`ivope evaluate`, with start-up"] = [command(own, folder)[0] for own in words]
    for label, seconds in times.items():
        row(label, *(f"{own:.1f}" for own in seconds))


def one_size(name, *shape):
    data, policy = drifting_log(*shape)
    result, seconds = timed(lambda: ivope.evaluate(data, policy, gamma=0.95, estimator=name))
    return f"{seconds:.1f} s, {peak():.2f} GB" if result.estimates[0].value is not None else "failed"


def sizes(args):
    shapes = [(rows, 4, False) for rows in (20_000, 200_000, 2_000_000)] + [(200_000, 48, True)]
    header("estimator", *(f"{rows:,} x {width}, {'continuous' if c else 'discrete'}" for rows, width, c in shapes))
    for name in args.estimator or ESTIMATORS:
        row(f"`{name}`", *(afresh(one_size, name, *shape, args.seed) for shape in shapes))


def workers(args):
    header("workers", "seconds")
    grid = "benchmark --task mountain_car cartpole --noise 0.1 0.4 --estimator kiv fqe pairwise dfiv --rows 100000"
    for jobs in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            row(str(jobs), f"{command(f'{grid} --jobs {jobs}', folder)[0]:.0f}")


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


PARTS = {
    "peers": peers,
    "robots": robots,
    "commands": commands,
    "further": further,
    "sizes": sizes,
    "robot-sizes": robot_sizes,
    "workers": workers,
    "busy": busy,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--peer", help="the Python that has d3rlpy")
    parser.add_argument("--estimator", nargs="+", help="for sizes (default: all)")
    parser.add_argument("--task", nargs="+", help="for peers and robots")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if {"peers", "robots"} & set(arguments.parts) and not arguments.peer:
        parser.error("peers and robots need --peer")
    for part in arguments.parts:
        PARTS[part](arguments)
