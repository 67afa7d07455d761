"""Every estimator on a pretend GPU, which catches tensors left on the wrong device. It says nothing of speed."""

import subprocess
import sys
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import ivope
from ivope.bench.designs.causal import low_dimensional
from ivope.bench.designs.sparse import SparseDesign
from ivope.numerics.devices import GPU_NUMBERS, device_named, on_device
from ivope.ope.evaluators.names import METHODS
from tests.pretend_gpu import GPU, Generator, PretendGpu
from tests.problems import Chain, Regulator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("ivope.ope.running.background", nullcontext)  # the pretence holds on one thread only
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "Generator", Generator)
    with PretendGpu() as mode:
        yield mode


def brief(kind, **more):
    settings = {"steps": 40, "width": 8, "epochs": 3, "episodes": 96, "draws": 2048, "prototypes": 4} | more
    return kind(**{name: value for name, value in settings.items() if hasattr(kind(), name)})


def test_the_pretence_catches_a_mix_up(gpu):
    with pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device=GPU) + torch.ones(2)
    with pytest.raises(TypeError):
        torch.ones(2).to(GPU).numpy()


def test_a_deep_model_with_a_resting_column(gpu, monkeypatch):
    monkeypatch.setattr("ivope.ope.model.dynamics.steps_for", lambda log, most: 12)
    obs, after = np.random.default_rng(0).normal(size=(2, 600, 9))
    after[:, 0] = after[:, 0].clip(0)
    data = ivope.Transitions(obs, obs[:, 1:3], after[:, 1], after, np.zeros(600, bool), np.ones(600, bool))
    result = ivope.evaluate(data, lambda obs: obs[:, 1:3], gamma=0.5, estimator=brief(ivope.Model), device="cuda:0")
    assert result.estimates[0].status != "failed" and gpu.operations > 100


@pytest.mark.parametrize("problem", ["discrete", "continuous", "finite"])
def test_policy_evaluation(gpu, monkeypatch, problem):
    monkeypatch.setattr("ivope.ope.model.dynamics.steps_for", lambda log, most: 12)
    chain = Chain(0.1 * (problem == "discrete"))
    data, policy = (
        (Regulator().log(600), lambda obs: -0.6 * obs)
        if problem == "continuous"
        else (chain.log(600), chain.policy(0.9))
    )
    methods = [brief(kind) for name, kind in METHODS.items() if name != "tabular" or problem == "finite"]
    result = ivope.evaluate(data, policy, gamma=0.5, estimator=methods, device="cuda:0")
    assert [row.flags for row in result.estimates if row.status == "failed"] == []
    assert gpu.operations > 100


@pytest.mark.parametrize("solver", [ivope.Pairwise(), ivope.LBFGS()], ids=["pairwise", "lbfgs"])
def test_sparse_solvers_give_the_cpus_answer(gpu, solver):
    data = SparseDesign("valid", 10_000, 30, 30).whole(0)
    found = ivope.regress(**data, estimator=solver, device="cuda:0").coef
    assert gpu.operations > 100
    np.testing.assert_allclose(found, ivope.regress(**data, estimator="2sls").coef, atol=2e-3)


@pytest.mark.parametrize("kind", [ivope.DFIV, ivope.KIV, ivope.DeepGMM, ivope.DeepIV, ivope.DeepPairwise])
@pytest.mark.parametrize("start", [0.5, 0])
def test_nonlinear_regression(gpu, monkeypatch, tmp_path, kind, start):
    monkeypatch.setattr("ivope.regression.nonlinear.problem.DENSITY_STEPS", 12)
    sample, module = low_dimensional(300, 0, "sin"), None if start else torch.nn.Linear(1, 1)
    method = brief(kind, warm_share=start, treatment_network=module, network=module)
    fit = ivope.regress(**sample.train, estimator=method, device="cuda:0")
    assert gpu.operations > 100
    fit.save(tmp_path / "fit")
    loaded = ivope.Regression.load(tmp_path / "fit", module)
    np.testing.assert_allclose(loaded.predict(**sample.test), fit.predict(**sample.test), atol=1e-5)


def test_auto_takes_the_gpu_only_for_large_data(gpu):
    assert [device_named("auto", size).type for size in (1000, GPU_NUMBERS)] == ["cpu", "cuda"]


def test_auto_goes_back_to_the_cpu(gpu):
    def work(device):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return "done"

    assert on_device("auto", GPU_NUMBERS, work) == "done"
    with pytest.raises(torch.OutOfMemoryError):
        on_device("cuda", GPU_NUMBERS, work)


def test_an_estimator_that_fails_on_the_gpu_that_auto_took_is_run_on_the_cpu(gpu, monkeypatch):
    def fit(self, setups, generator, real=ivope.KIV._fit):
        if setups[0].device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(self, setups, generator)

    monkeypatch.setattr(ivope.KIV, "_fit", fit)
    monkeypatch.setattr("ivope.numerics.devices.GPU_NUMBERS", 1)
    monkeypatch.setattr("ivope.ope.model.dynamics.steps_for", lambda log, most: 12)
    result = ivope.evaluate(Chain(0.1).log(300), Chain(0).policy(0.9), gamma=0.5, estimator="kiv")
    assert gpu.operations > 100 and result.settings["device"] == "cpu" and result.estimates[0].value is not None


def test_the_worker_chooses_the_device(monkeypatch):
    class OnAGpu(Executor):
        def submit(self, work, *given):
            with monkeypatch.context() as patch, PretendGpu():
                patch.setattr(torch.cuda, "device_count", lambda: 1)
                patch.setattr(torch, "Generator", Generator)
                (future := Future()).set_result(work(*given))
            return future

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    where = {"device": "cuda:0", "executor": OnAGpu()}
    result = ivope.evaluate(Chain(0).log(300), {"p": Chain(0).policy(0.9)}, estimator=brief(ivope.DFIV), **where)
    assert result.settings["device"] == "cuda:0" and result.estimates[0].curve
    with pytest.raises(ivope.InputError, match="worker's GPU"):
        result.q("p", "dfiv")(np.zeros((1, 1)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU must be one that does not work")
def test_a_listed_gpu_is_not_touched_by_a_check_nor_taken_unless_it_works(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert device_named("cuda") == GPU and device_named("auto", GPU_NUMBERS).type == "cpu"


def test_running_out_of_device_memory_is_explained(monkeypatch):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("ivope.iv.estimator.Estimator.fit_all", exhausted)
    monkeypatch.setattr("ivope.regression.linear.iterative.solve", exhausted)
    (row,) = ivope.evaluate(Chain(0.1).log(300), Chain(0).policy(0.9), estimator="kiv").estimates
    assert row.status == "failed" and "device cpu" in row.flags[0]
    for name in ("kiv", "lbfgs"):
        with pytest.raises(ivope.InputError, match="device cpu"):
            ivope.regress(**low_dimensional(300, 0, "sin").train, estimator=name)


@pytest.mark.parametrize("job", ["auto", "sparse"])
def test_the_cuda_check_needs_only_what_a_gpu_image_has(job):
    absent = ["dm_env", "gymnasium", "lightgbm", "platformdirs", "stable_baselines3", "wandb"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import check_cuda; check_cuda.main()"
    words = [sys.executable, "-c", program, "--small", "--device", "cpu", "--only", job]
    done = subprocess.run(words, cwd=Path(__file__).parents[1] / "scripts", capture_output=True, text=True)
    assert done.returncode == 0 and "| True |" in done.stdout, done.stderr
