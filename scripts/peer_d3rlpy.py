"""Prints the seconds and the estimate of d3rlpy's fitted Q evaluation on a benchmark task: TASK SEED STEPS.

measure_speed.py runs it. d3rlpy pins an old Gymnasium, so it needs an environment of its own:

    python -m venv peer
    peer/bin/pip install d3rlpy numba scipy threadpoolctl platformdirs safetensors filelock rich cloudpickle
    peer/bin/pip install --no-deps .
"""

import contextlib
import json
import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

from ivope.bench.regimes import load_cases
from ivope.ope.data.policies import Policy, draw_actions


def measured(data, policy, steps):
    """Its defaults, on standardised observations. Only the updates are timed."""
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
    start = time.perf_counter()
    for _ in range(steps):
        fqe.update(log.sample_transition_batch(fqe.batch_size))
    seconds = time.perf_counter() - start
    starts, chances = (data.start_obs - mean) / spread, policy.probabilities(data.start_obs, data.n_actions, rng)
    q = [fqe.predict_value(starts, np.full(len(starts), action)) for action in range(data.n_actions)]
    return {
        "version": d3rlpy.__version__,
        "seconds": seconds,
        "value": float(np.einsum("an,na->", q, chances) / len(starts)),
    }


if __name__ == "__main__":
    task, seed, steps = sys.argv[1:]
    case = load_cases(task, 0.3, seed=int(seed))[0]
    with contextlib.redirect_stdout(sys.stderr):  # d3rlpy logs to standard output
        found = measured(case.data, Policy("dqn", case.policies["dqn"]), int(steps))
    print(json.dumps(found))
