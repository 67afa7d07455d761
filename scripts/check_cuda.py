"""Runs every estimator on the CPU and on a GPU, compares their answers and times both.

    PYTHONPATH=. python scripts/check_cuda.py [--small] [--times]

It needs neither Gymnasium nor SB3.
"""

import argparse
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from drifting import drifting_log

import ivope
from ivope.bench.designs.causal import demand
from ivope.bench.designs.sparse import DESIGNS
from ivope.ope.evaluators.names import METHODS

ONE_STEP = "ips", "snips", "dr"


def robot_shaped(rows):
    """A deterministic, nonlinear system with HalfCheetah's sizes, and ten linear policies."""
    rng, count = np.random.default_rng(0), rows // 1000
    first, second = rng.normal(0, 0.4, (23, 64)), rng.normal(0, 0.03, (64, 17))
    action, states = rng.uniform(-1, 1, (count, 1000, 6)), rng.normal(size=(count, 1001, 17))
    for step in range(1000):
        states[:, step + 1] = 0.9 * states[:, step] + np.sin(np.c_[states[:, step], action[:, step]] @ first) @ second
    obs, next_obs = (np.float32(side).reshape(rows, -1) for side in (states[:, :-1], states[:, 1:]))
    ends = {"terminated": np.zeros(rows, bool), "truncated": np.arange(rows) % 1000 == 999}
    data = ivope.Transitions(obs, action.reshape(rows, -1), 1 + next_obs[:, 0], next_obs, **ends)
    return data, {
        str(k): lambda obs, gain=gain: np.tanh(obs @ gain) for k, gain in enumerate(rng.normal(size=(10, 17, 6)))
    }


def jobs(small):
    """Each has a label, and a function from a device and a seed to numbers."""
    data, steer = drifting_log(4000 if small else 200_000, 4, False, 0)
    policies = {
        str(k): lambda obs, k=k: (1 - k / 50) * np.eye(3)[steer(obs)] + k / 150 for k in range(2 if small else 20)
    }
    sparse = replace(
        DESIGNS["advertising"], **({"rows": 20_000, "treatments": 400, "instruments": 50} if small else {})
    )
    matrices, sample = sparse.whole(0), demand(500 if small else 5000, 0)

    def values(name, data, policies):
        def run(**where):
            rows = ivope.evaluate(data, policies, estimator=name, **where).estimates
            if failed := [row.flags for row in rows if row.status == "failed"]:
                raise RuntimeError(failed[0])
            return np.array([row.raw_value for row in rows], float)

        return run

    one_step = ivope.Transitions(data.obs, data.action, data.reward, data.next_obs, np.ones(len(data), bool))
    cells = np.sign(data.obs), data.action, data.reward, np.sign(data.next_obs), data.terminated, data.truncated
    logs = dict.fromkeys(ONE_STEP, one_step) | {"tabular": ivope.Transitions(*cells)}
    for name in METHODS:
        yield f"{name}, {len(policies)} policies", values(name, logs.get(name, data), policies)
    yield "auto, 10 policies on a robot's shape", values("auto", *robot_shaped(3000 if small else 300_000))
    for name in ("pairwise", "lbfgs"):
        yield (
            f"{name}, {sparse.rows:,} sparse rows",
            lambda n=name, **where: ivope.regress(**matrices, estimator=n, **where).coef,
        )
    for name in ("dfiv", "kiv", "deepgmm", "agmm", "deepiv", "control_function", "deep_pairwise"):
        yield (
            f"{name}, demand",
            lambda n=name, **where: ivope.regress(**sample.train, estimator=n, **where).predict(**sample.test),
        )


def timed(work, **where):
    start = time.perf_counter()
    return work(**where), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="a quick check of the answers")
    parser.add_argument("--times", action="store_true", help="only time the device")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", help="the jobs whose labels hold this text")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA GPU")
    warnings.simplefilter("ignore")
    print("| job | CPU seconds | device seconds | gap | gap between CPU seeds | agrees |\n|---|---|---|---|---|---|")
    faults = 0
    for label, work in (job for job in jobs(args.small) if args.only in job[0]):
        if args.times:
            print(f"| {label} | | {timed(work, device=args.device, seed=0)[1]:.1f} | | | |", flush=True)
            continue
        (cpu, cpu_seconds), (other, _) = (timed(work, device="cpu", seed=seed) for seed in (0, 1))
        there, seconds = timed(work, device=args.device, seed=0)
        gap, noise = (np.linalg.norm(own - cpu) / np.linalg.norm(cpu) for own in (there, other))
        agrees = gap <= 4 * noise + 0.01
        faults += not agrees
        print(f"| {label} | {cpu_seconds:.1f} | {seconds:.1f} | {gap:.2g} | {noise:.2g} | {agrees} |", flush=True)
    raise SystemExit(min(faults, 1))


if __name__ == "__main__":
    main()
