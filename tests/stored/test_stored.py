"""Files that release 0.1.0 wrote, by `make.py`, open whole; and the names that its manual shows still work."""

import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import ivope
from ivope.cli.main import main
from tests.stored import make

FOLDER = Path(__file__).parent / "format1"

# As module:attribute paths.
DOCUMENTED = """
    evaluate select to_iv load load_policy benchmark regress regress_files save_shard InputError RegressionWarning
    Auto Model FQE DFIV KIV DeepGMM AGMM DeepIV Pairwise TwoSLS Rowwise LBFGS DeepPairwise LeastSquares EvaluateOnLog
    IVRegressor.fit IVRegressor.predict IVRegressor.get_params KIV.fit Transitions.save
    RecordTransitions.merge RecordTransitions.transitions RecordTransitions.save
    Result.load Result.save Result.to_dict Result.to_frame Result.q Result.difference Result.log_wandb
    Regression.load Regression.save Regression.predict Regression.effect Regression.summary Regression.plot
    Regression.to_dict Regression.to_frame Regression.log_wandb
    bench.dm_environment:DmEnvironment bench.regimes:load_cases bench.truth:tabular_estimate
""".split()  # noqa: SIM905
NETWORK = "steps warm_share batch rate width treatment_network"
SETTINGS = {
    "DFIV": f"{NETWORK} stage_batch stage_rate stage1_updates ridge1 ridge2 novelty instrument_network",
    "DeepGMM": f"{NETWORK} game_batch game_rate critic_rate ridge1 ridge2 novelty instrument_network",
    "DeepIV": f"{NETWORK} draws product_batch product_rate ridge",
    "KIV": "centres bandwidth ridge1 ridge2",
    "FQE": "steps batch rate width ridge",
    "Model": "steps episodes",
    "Pairwise": "epochs rate ridge prototypes sampler tolerance",
    "TwoSLS": "prototypes ridge1 ridge2",
}


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def assert_holds(whole, part, place="document"):
    """Everything in `part` is in `whole`, whose dicts may have more keys."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert key in whole, f"{place} lacks {key}"
            assert_holds(whole[key], value, f"{place}.{key}")
    elif isinstance(part, list):
        for index, (ours, theirs) in enumerate(zip(whole, part, strict=True)):
            assert_holds(ours, theirs, f"{place}[{index}]")
    else:
        assert whole == part, place


def test_a_log_opens_with_every_field(tmp_path):
    given = make.log_arguments()
    ivope.load(FOLDER / "log.npz").save(tmp_path / "again.npz")
    for data in (ivope.load(FOLDER / "log.npz"), ivope.load(tmp_path / "again.npz")):
        for name in ("obs", "next_obs", "initial_obs", "action", "reward", "terminated", "truncated", "n_actions"):
            np.testing.assert_equal(getattr(data, name), given[name], err_msg=name)
        np.testing.assert_allclose(data.weight / data.weight[0], given["weight"], rtol=1e-6)
        assert data.episode_index.tolist() == [0] * 4 + [1] * 4 + [2] * 4
        assert list(data.notes) == given["notes"]


def test_a_log_keeps_its_continuous_actions():
    data = ivope.load(FOLDER / "continuous.npz")
    assert not data.discrete and data.action.tolist() == [[0], [1], [2]] * 2
    assert data.start_obs.tolist() == [[0], [3]]


@pytest.mark.parametrize("name", ["log.npz", "continuous.npz"])
def test_a_log_can_be_inspected(name, capsys):
    assert main(["inspect", str(FOLDER / name), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == len(ivope.load(FOLDER / name))


def test_a_shard_gives_the_regression_that_it_gave():
    fit = ivope.regress_files(FOLDER / "shard.npz", estimator="2sls", correction="none").to_dict()
    for ours, theirs in zip(fit["coefficients"], stored("regression")["coefficients"], strict=True):
        assert ours["name"] == theirs["name"]
        assert [ours["value"], ours["std_error"]] == pytest.approx([theirs["value"], theirs["std_error"]], rel=1e-5)


def test_an_evaluation_opens_whole():
    document, result = stored("evaluation"), ivope.Result.load(FOLDER / "evaluation.json")
    assert_holds(result.to_dict(), {key: value for key, value in document.items() if key != "format"})
    assert result.winner == "right" and len(result.to_frame()) == 4
    assert f"{document['estimates'][0]['value']:.2f}"[:3] in str(result)


def test_every_document_makes_a_page(tmp_path):
    files = [str(FOLDER / f"{name}.json") for name in ("evaluation", "benchmark", "regression")]
    assert main(["report", *files, "--html", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert [word for word in ("coin", "dfiv", "catch", "0.053", "covariates", "1.94") if word not in page] == []


@pytest.mark.parametrize("name", DOCUMENTED)
def test_documented_names_remain(name):
    assert callable(pkgutil.resolve_name(f"ivope.{name}" if ":" in name else f"ivope:{name}"))


@pytest.mark.parametrize("name", SETTINGS)
def test_documented_settings_remain(name):
    estimator = getattr(ivope, name)()
    assert [setting for setting in SETTINGS[name].split() if not hasattr(estimator, setting)] == []


def test_the_iv_view_of_a_log():
    obs, zeros = np.random.default_rng(0).integers(2, size=20_001), np.zeros(20_000)
    data = ivope.Transitions(obs[:-1], zeros, obs[:-1], obs[1:], zeros, initial_obs=[0])
    problem = ivope.to_iv(data, lambda obs: np.zeros(len(obs)), gamma=0.9)
    assert len(problem.z) == len(problem.x) == len(problem.y) == 20_000
    assert ivope.KIV().fit(problem).apply((problem.target,)).mean() == pytest.approx(0.9 * 0.5 / 0.1, abs=0.2)


def test_the_benchmark_tasks_from_python():
    import gymnasium

    from ivope.bench.dm_environment import DmEnvironment
    from ivope.bench.regimes import load_cases
    from ivope.bench.truth import tabular_estimate

    assert gymnasium.make("ivope/Cartpole-v0", noise=0.3).reset(seed=0)[0].ndim == 1
    assert DmEnvironment("cartpole", noise=0.3, seed=0).reset().first()
    (case,) = load_cases("catch", noise=0.3, regime="near", rows=9000, seed=0)
    assert case.truth["dqn"] == pytest.approx(0.5959, abs=0.02) and case.truth_error["dqn"] >= 0
    assert tabular_estimate(case.data, case.policies["dqn"], case.gamma) == pytest.approx(0.5959, abs=0.1)
