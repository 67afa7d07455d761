import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ivope
from ivope import executors, shipping
from ivope.bench.designs.sparse import SparseDesign
from ivope.bench.grid import runner
from ivope.bench.grid.axes import Grid
from ivope.bench.grid.suites import cells_of
from ivope.bench.regimes import load_log
from ivope.ope import running
from tests.bench.cells import Square, call, diary, die_once, timeless


@pytest.fixture(scope="module")
def pool():
    with executors.LocalPool(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        executors.dask_executor(cluster.scheduler_address) as executor,
    ):
        yield executor


@pytest.fixture(params=["pool", "cluster"])
def executor(request):
    return request.getfixturevalue(request.param)


def test_a_grid_survives_a_killed_worker_and_equals_the_serial_one(executor, tmp_path, monkeypatch):
    cells = list(cells_of(Grid.of({"tasks": "catch", "estimators": "2sls", "rows": 2000, "seeds": range(3)})))
    serial = runner.measure(cells, "cpu")
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path))
    fatal = Square(9, str(tmp_path), "dies")
    spread = runner.measure([fatal, *cells], "cpu", executor)
    assert spread.errors == {} and spread.rows[fatal] == [{"value": 81}] and diary(tmp_path) == [9, 9]
    assert [timeless(spread.rows[cell]) for cell in cells] == [timeless(serial.rows[cell]) for cell in cells]


def test_select_survives_a_killed_worker_and_equals_the_serial_one(executor, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "MOST_TOGETHER", 2)
    data, caller = load_log("cartpole", 0.3, rows=2000), os.getpid()

    def fatal(obs):
        if os.getpid() != caller:
            die_once(tmp_path / "died")
        return np.ones(len(obs), int)

    policies = {
        "lean": lambda obs: (obs[:, 2] > 0) * 2,
        "global coin": lambda obs: np.random.randint(3, size=len(obs)),  # noqa: NPY002
        "fatal": fatal,
    }
    estimators = ["2sls", ivope.KIV(centres=20)]
    results = [ivope.select(data, policies, gamma=0.7, estimator=estimators, executor=own) for own in (None, executor)]
    serial, spread = (result.to_dict() | {"estimates": timeless(result.to_dict()["estimates"])} for result in results)
    assert spread == serial and (tmp_path / "died").exists()
    np.testing.assert_array_equal(*(result.q("lean", "kiv")(data.obs[:5]) for result in results))


def test_shared_content_is_read_once_by_each_worker(executor, tmp_path):
    def note(content):
        with Path(tmp_path, "diary").open("a") as file:
            print(os.getpid(), file=file)
        return content.sum()

    def task(name, source):
        return shipping.received(name, source, note)

    parcel = shipping.Parcel(task, "a task")
    with shipping.shared(executor, np.ones(10**5)) as (name, source):
        assert not isinstance(source, bytes)
        futures = [executor.submit(call, parcel, name, source) for _ in range(8)]
        assert [future.result() for future in futures] == [10**5] * 8
    assert len(diary(tmp_path)) == len(set(diary(tmp_path)))


def test_a_task_that_always_kills_its_worker_fails_alone(pool):
    with pytest.raises(executors.WorkerDied):
        pool.submit(os._exit, 1).result()
    assert pool.submit(abs, -2).result() == 2


def test_what_cannot_travel_is_named():
    data, lock = load_log("catch", 0.0, rows=200), threading.Lock()
    policy = {"locked": lambda obs: np.full(len(obs), int(lock.locked()))}
    with ThreadPoolExecutor(1) as threads, pytest.raises(ivope.InputError, match="policy 'locked' cannot be sent"):
        ivope.evaluate(data, policy, executor=threads)
    with pytest.raises(ivope.InputError, match="executor is 2"):
        ivope.evaluate(data, policy, executor=2)


def test_a_sharded_regression_equals_the_serial_one(executor, tmp_path):
    data = SparseDesign("valid", 3000, 20, 20).whole(0)
    for at in range(0, 3000, 1000):
        ivope.save_shard(tmp_path / f"{at}.npz", **{name: value[at : at + 1000] for name, value in data.items()})
    serial, spread = (ivope.regress_files(tmp_path, estimator="pairwise", executor=own) for own in (None, executor))
    assert spread.converged and spread.coef == pytest.approx(serial.coef, abs=1e-9)
