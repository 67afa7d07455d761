"""Runs every estimator on the CPU and on a GPU, compares their answers and times both.

    PYTHONPATH=. python scripts/check_cuda.py [--small]

It needs torch, numpy, scipy and numba.
"""

import argparse
import importlib.util
import sys
import time
import warnings
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import torch
from drifting import drifting_log

import ivope
from ivope.bench.designs.causal import demand
from ivope.bench.designs.sparse import DESIGNS

ESTIMATORS = "auto", "dfiv", "kiv", "deepgmm", "pairwise", "fqe", "model", "deepiv", "agmm", "2sls"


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

    def values(name):
        def run(**where):
            rows = ivope.evaluate(data, policies, estimator=name, **where).estimates
            return np.array([row.raw_value for row in rows], float)

        return run

    for name in ESTIMATORS:
        yield f"{name}, {len(policies)} policies", values(name)
    for name in ("pairwise", "lbfgs"):
        yield (
            f"{name}, {sparse.rows:,} sparse rows",
            lambda n=name, **where: ivope.regress(**matrices, estimator=n, **where).coef,
        )
    for name in ("dfiv", "kiv", "deepgmm", "deepiv", "deep_pairwise"):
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
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", help="the jobs whose labels hold this text")
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA GPU")
    if not importlib.util.find_spec("threadpoolctl"):  # it only quietens NumPy's idle threads
        sys.modules["threadpoolctl"] = MagicMock()
    warnings.simplefilter("ignore")
    print("| job | CPU seconds | device seconds | gap | gap between CPU seeds | agrees |\n|---|---|---|---|---|---|")
    faults = 0
    for label, work in (job for job in jobs(args.small) if args.only in job[0]):
        (cpu, cpu_seconds), (other, _) = (timed(work, device="cpu", seed=seed) for seed in (0, 1))
        there, seconds = timed(work, device=args.device, seed=0)
        gap, noise = (np.linalg.norm(own - cpu) / np.linalg.norm(cpu) for own in (there, other))
        agrees = gap <= 4 * noise + 0.01
        faults += not agrees
        print(f"| {label} | {cpu_seconds:.1f} | {seconds:.1f} | {gap:.2g} | {noise:.2g} | {agrees} |", flush=True)
    raise SystemExit(min(faults, 1))


if __name__ == "__main__":
    main()
