"""Prints the seconds and the estimate of d3rlpy's fitted Q evaluation on a benchmark task or a robot.

    peer/bin/python scripts/peer_d3rlpy.py TASK SEED STEPS POLICY

measure_speed.py runs it. d3rlpy pins an old Gymnasium, so it needs an environment of its own:

    python -m venv peer
    peer/bin/pip install d3rlpy numba scipy threadpoolctl platformdirs safetensors filelock rich cloudpickle lazy_loader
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
from ivope.bench.robots.cases import ROBOTS, load_robot
from ivope.ope.data.policies import Policy, draw_actions

START_DRAWS = 100


def measured(data, policy, steps):
    """Its defaults, on standardised observations. Only the updates are timed."""
    mean, spread = data.obs.mean(0), data.obs.std(0) + 1e-3
    rng = np.random.default_rng(0)

    def act(standard):
        obs = np.asarray(standard) * spread + mean
        if data.discrete:
            return draw_actions(policy.probabilities(obs, data.n_actions, rng), rng)
        return policy.actions(obs, data.action.shape[1], rng)

    d3rlpy.seed(0)
    cut = data.truncated & ~data.terminated
    log = d3rlpy.dataset.MDPDataset((data.obs - mean) / spread, data.action, data.reward, data.terminated, cut)
    target = SimpleNamespace(impl=SimpleNamespace(predict_best_action=lambda batch: torch.from_numpy(act(batch))))
    fqe = (d3rlpy.ope.DiscreteFQE if data.discrete else d3rlpy.ope.FQE)(target, d3rlpy.ope.FQEConfig())
    fqe.build_with_dataset(log)
    start = time.perf_counter()
    for _ in range(steps):
        fqe.update(log.sample_transition_batch(fqe.batch_size))
    seconds = time.perf_counter() - start
    starts = np.tile((data.start_obs - mean) / spread, (START_DRAWS, 1))
    value = float(fqe.predict_value(starts, act(starts)).mean())
    return {"version": d3rlpy.__version__, "seconds": seconds, "value": value}


if __name__ == "__main__":
    task, seed, steps, name = sys.argv[1:]
    case = load_robot(task, seed=int(seed)) if task in ROBOTS else load_cases(task, 0.3, seed=int(seed))[0]
    with contextlib.redirect_stdout(sys.stderr):  # d3rlpy logs to standard output
        found = measured(case.data, Policy(name, case.policies[name]), int(steps))
    print(json.dumps(found))
