import dataclasses
import random

import numpy as np
import torch

from ivope.bench.agents import dqn
from ivope.bench.agents.recipe import load_recipe
from ivope.bench.tasks import load_task
from ivope.bench.truth import catch_value


def train(name, steps, seed=0):
    task = load_task(name, 0.3)
    recipe = load_recipe(task)
    recipe = dataclasses.replace(recipe, dqn=recipe.dqn | {"learning_starts": 200})
    return dqn.train(task, recipe, steps, np.random.default_rng(seed))


def test_a_short_run_learns_catch():
    first, *_, final = train("catch", 50_000).snapshots.values()
    task = load_task("catch", 0.3)
    assert catch_value(task, first) < 0 < catch_value(task) - 0.15 < catch_value(task, final)


def test_the_numpy_policy_acts_as_stable_baselines_does(monkeypatch):
    models, export = [], dqn._export
    monkeypatch.setattr(dqn, "_export", lambda model: models.append(model) or export(model))
    train("mountain_car", 2000)
    obs = np.random.default_rng(0).normal(scale=[1, 0.07, 1], size=(5000, 3)).astype(np.float32)
    theirs, _ = models[-1].predict(obs, deterministic=True)
    assert len(set(theirs)) > 1
    assert np.mean(export(models[-1])(obs) == theirs) > 0.999  # rounding may break a near tie


def test_the_buffer_keeps_every_step_from_the_first():
    buffer = train("cartpole", 1000).buffer  # 63 steps of 16 environments, which train_freq does not divide
    assert (buffer.full, buffer.pos, buffer.n_envs) == (False, 63, 16)
    np.testing.assert_array_equal(buffer.observations[0, :, -1], 0)
    fell = buffer.dones.astype(bool)
    assert fell.any()
    assert (buffer.next_observations[fell][:, 3] <= 0.8).all()  # the fallen pole, not the next start


def test_a_run_repeats_and_leaves_global_state_as_found():
    def global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return random.getstate(), *map(str, numpy_state), torch.get_rng_state().tolist(), torch.get_num_threads()

    before = global_state()
    first, again, other = (train("mountain_car", 640, seed).snapshots[640].layers[0] for seed in (1, 1, 2))
    assert global_state() == before
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
