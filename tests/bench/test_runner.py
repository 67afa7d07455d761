import errno
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ivope import InputError, files, progress
from ivope.bench.grid import accuracy, cell, runner
from ivope.bench.grid.axes import Grid
from ivope.bench.grid.benchmark import benchmark
from ivope.bench.grid.suites import cells_of
from tests.bench.cells import Square, diary, timeless


@pytest.fixture
def squares(tmp_path):
    return [Square(number, str(tmp_path)) for number in (1, 3, 2)]


def test_longest_first_with_progress_and_then_from_the_cache(squares, tmp_path, capsys):
    with progress.showing():
        first = runner.measure(squares, "cpu")
    line = capsys.readouterr().err.splitlines()[1]
    assert line.startswith("[1/3] square 3") and line.endswith(" left")
    assert runner.measure(squares, "cpu") == first and diary(tmp_path) == [3, 2, 1]


@pytest.mark.parametrize(("fault", "error"), [("raises", "MemoryError: no room"), ("diverges", "It diverged.")])
def test_a_failure_spares_the_rest_and_is_retried(squares, tmp_path, fault, error):
    cells = [Square(9, str(tmp_path), fault), *squares]
    assert runner.measure(cells, "cpu").errors == {cells[0]: error}
    (tmp_path / "mended").touch()
    assert runner.measure(cells, "cpu").errors == {} and diary(tmp_path) == [9, 3, 2, 1, 9]


def test_a_full_disk_stops_the_run_and_keeps_what_was_stored(squares, tmp_path, monkeypatch):
    write = Path.write_text

    def fills_up(path, text, **options):
        if len(diary(tmp_path)) == 2:
            write(path, text[:3], **options)
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, text, **options)

    monkeypatch.setattr(Path, "write_text", fills_up)
    with pytest.raises(InputError, match="No space left"):
        runner.measure(squares, "cpu")
    assert len(runner.measure(squares, "cpu").rows) == 3 and diary(tmp_path) == [3, 2, 2, 1]


def test_a_damaged_cell_is_measured_again(squares, tmp_path):
    first = runner.measure(squares, "cpu")
    (cell.folder() / f"{squares[0].key('cpu')}.json").write_text('[{"val')
    assert runner.measure(squares, "cpu") == first and diary(tmp_path) == [3, 2, 1, 1]


def test_two_runs_share_the_work(squares, tmp_path, monkeypatch):
    both_busy, measured = threading.Barrier(2, timeout=30), runner._measured

    def meeting(cells, *rest):
        if cells[0].number > 1:
            both_busy.wait()
        return measured(cells, *rest)

    monkeypatch.setattr(runner, "_measured", meeting)
    with ThreadPoolExecutor(2) as runs:
        first, second = runs.map(lambda _: runner.measure(squares, "cpu"), range(2))
    assert first == second and len(first.rows) == 3 and sorted(diary(tmp_path)) == [1, 2, 3]


def test_a_worker_with_other_code_is_refused(squares):
    with pytest.raises(RuntimeError, match="differ from the caller's"):
        runner._measured(squares[:1], "cpu", "another key")


def test_the_key_follows_the_device_the_libraries_and_the_agents(tmp_path, monkeypatch):
    (one,) = cells_of(Grid.of({"tasks": "catch", "estimators": "kiv"}))
    for name in ("agents", "envs"):
        shutil.copytree(files.data_folder(name), tmp_path / name)
    keys = [one.key("cpu"), one.key("cuda:0")]
    monkeypatch.setattr(files, "data_folder", lambda name: tmp_path / name)
    monkeypatch.setattr(cell, "source_digest", cell.source_digest.__wrapped__)
    (tmp_path / "agents/catch/near_0.0.safetensors").write_bytes(b"")
    keys.append(one.key("cpu"))
    monkeypatch.setattr(cell, "versions", lambda: {"torch": "0"})
    assert len({*keys, one.key("cpu")}) == 4


def test_rows_do_not_depend_on_what_was_cached(tmp_path, monkeypatch):
    axes = {"tasks": "cartpole", "rows": 2000, "device": "cpu", "gamma": 0.7}
    estimators = ["2sls", {"name": "fqe", "steps": 5}, {"name": "kiv", "centres": 20}]
    together = benchmark(estimators=estimators, **axes)
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path))
    benchmark(estimators=estimators[0], **axes)
    calls, measure = [], accuracy.PolicyCell.measure_together

    def watched(cells, device):
        calls.append([str(each.estimator) for each in cells])
        return measure(cells, device)

    monkeypatch.setattr(accuracy.PolicyCell, "measure_together", watched)
    assert timeless(benchmark(estimators=estimators, **axes)["rows"]) == timeless(together["rows"])
    assert calls == [["fqe(steps=5)", "kiv(centres=20)"]] and len(together["rows"]) == 6


def test_calibration_shares_the_near_cells_at_three_noises():
    cells = cells_of(Grid.of({"suites": ["near", "calibration"]}))
    shared = [each for each, suites in cells.items() if len(suites) == 2]
    assert sum("near" in suites for suites in cells.values()) == 3 * 6 * 3 * 7
    assert len(shared) == 27 and {each.setting.noise for each in shared} == {0, 0.3, 0.5}
