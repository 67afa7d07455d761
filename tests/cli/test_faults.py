"""A machine that runs short, and odd file names."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import ivope
from ivope.cli import inspect
from ivope.cli.main import main
from ivope.files import cache_folder

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def program(*words, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment} | options
    return subprocess.run([sys.executable, "-m", "ivope", *words], check=False, **options)


def test_a_failed_write_leaves_the_old_file(capsys, tmp_path):
    assert main(["collect", "--env", "CartPole-v1", "--rows", "5", "--out", "log.npz"]) == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status = main(["collect", "--env", "CartPole-v1", "--rows", "500", "--out", "log.npz"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "cannot write log.npz: File too large" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["log.npz"] and len(ivope.load("log.npz")) == 5


def test_a_link_is_written_through():
    os.symlink("real.npz", "link.npz")
    assert main(["collect", "--env", "CartPole-v1", "--rows", "5", "--out", "link.npz"]) == 0
    assert os.path.islink("link.npz") and len(ivope.load("real.npz")) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, and a cap on memory that is enforced")
def test_a_memory_cap_and_a_full_output_give_a_message():
    with h5py.File("big.h5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (2 * 10**8,), "f4", chunks=True)
    capped = program("inspect", "big.h5", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)))
    assert capped.returncode == 2 and b"has 4.29 GB" in capped.stderr and b"Traceback" not in capped.stderr
    with open("/dev/full", "w") as full:
        printed = program("inspect", ROOT / "tests/stored/format1/log.npz", stdout=full)
    assert printed.returncode == 2 and printed.stderr.endswith(b"check free space and permissions\n")


def test_memory_that_runs_out_in_a_command_gives_a_message(monkeypatch, capsys):
    import torch

    for allocate in (lambda args: np.empty(10**15), lambda args: torch.empty(10**15)):
        monkeypatch.setattr(inspect, "run", allocate)
        assert main(["inspect", "log.npz"]) == 2 and "error: out of memory" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet"])
def test_a_name_that_is_not_utf8(suffix):
    frame = pd.DataFrame({"obs": [0, 1], "action": [0, 1], "reward": [1, 0], "next_obs": 1, "terminated": 1})
    (frame.to_parquet if suffix == ".parquet" else frame.to_csv)(f"plain{suffix}", index=False)
    os.rename(f"plain{suffix}", name := os.fsdecode(b"caf\xe9" + suffix.encode()))
    assert ivope.load(name).reward.tolist() == [1, 0]


def test_a_cache_that_cannot_be_written_is_replaced_for_the_run(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.delenv("IVOPE_CACHE")
    for variable in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    (cache_folder() / "note").write_text("kept")
    assert (cache_folder() / "note").read_text() == "kept"
