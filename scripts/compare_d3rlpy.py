"""Times ivope's estimators and d3rlpy's fitted Q evaluation on one log and one policy, in one process.

d3rlpy pins an old Gymnasium, so it needs an environment of its own:

    python -m venv peer
    peer/bin/pip install d3rlpy numba scipy threadpoolctl platformdirs safetensors filelock rich
    peer/bin/pip install --no-deps .
    peer/bin/python scripts/compare_d3rlpy.py mountain_car
"""

import argparse
import contextlib
import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

import ivope
from ivope.bench.regimes import load_cases
from ivope.bench.scoring import FIVE
from ivope.ope.policies import Policy, draw_actions


def d3rlpy_estimates(data, policy, steps):
    """Its defaults, on standardised observations. Yields the steps taken and the value, five times."""
    mean, spread = data.obs.mean(0), data.obs.std(0)
    rng = np.random.default_rng(0)

    def act(standard):
        chances = policy.probabilities(standard.numpy() * spread + mean, data.n_actions, rng)
        return torch.from_numpy(draw_actions(chances, rng))

    d3rlpy.seed(0)
    log = d3rlpy.dataset.MDPDataset((data.obs - mean) / spread, data.action, data.reward, data.terminated)
    target = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    fqe = d3rlpy.ope.DiscreteFQE(target, d3rlpy.ope.FQEConfig())
    fqe.build_with_dataset(log)
    starts, chances = (data.start_obs - mean) / spread, policy.probabilities(data.start_obs, data.n_actions, rng)
    for taken in range(steps // 5, steps + 1, steps // 5):
        for _ in range(steps // 5):
            fqe.update(log.sample_transition_batch(fqe.batch_size))
        q = [fqe.predict_value(starts, np.full(len(starts), action)) for action in range(data.n_actions)]
        yield taken, float(np.einsum("an,na->", q, chances) / len(starts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["catch", "mountain_car", "cartpole"])
    parser.add_argument("--steps", type=int, default=50_000, help="d3rlpy's updates")
    args = parser.parse_args()
    torch.set_num_threads(1)
    case = load_cases(args.task, 0.3)[-1]
    ((name, act),) = case.policies.items()
    output = sys.stdout

    def report(method, value, start):
        print(
            f"| {method} | {value - case.truth[name]:+.2f} | {time.process_time() - start:.1f} |",
            file=output,
            flush=True,
        )

    print(f"{case.name}\n\n| method | error | CPU-seconds |\n|---|---|---|")
    for method in ["auto", *FIVE, "2sls"]:
        start = time.process_time()
        report(method, ivope.evaluate(case.data, act, estimator=method, device="cpu").estimates[0].raw_value, start)
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):  # d3rlpy logs to standard output
        for taken, value in d3rlpy_estimates(case.data, Policy(name, act), args.steps):
            report(f"d3rlpy {d3rlpy.__version__} FQE, {taken:,} steps", value, start)


if __name__ == "__main__":
    main()
