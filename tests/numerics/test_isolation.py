import os
import sys
import time
from pathlib import Path

import numba.core.caching
import numpy as np
import pytest
import torch

import ivope
from ivope.numerics.compiled import kernel
from ivope.numerics.isolation import isolated
from tests.problems import Chain, always, only


def test_the_callers_type_and_precision_change_nothing_and_are_restored():
    def value():
        return only(Chain(0.1).log(600), always(1), gamma=0.9, estimator=ivope.FQE(steps=10, width=8)).value

    usual = value()
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert value() == usual and torch.is_autocast_enabled("cpu")
        assert (torch.get_default_dtype(), torch.get_float32_matmul_precision()) == (torch.float64, "medium")
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(sys.platform != "linux", reason="reads a thread's state from /proc")
def test_a_waiting_thread_sleeps(monkeypatch):
    def running():
        torch.ones(2**18).exp()
        time.sleep(2e-4)
        with_states = (Path("/proc/self/task", task, "stat").read_text() for task in os.listdir("/proc/self/task"))
        return sum(line.rpartition(") ")[2][0] == "R" for line in with_states)

    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with isolated(0):
            assert np.quantile([running() for _ in range(40)], 0.25) == 1
    finally:
        torch.set_num_threads(threads)
    assert "OMP_WAIT_POLICY" not in os.environ


def test_loops_compile_where_no_folder_is_writable(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert kernel(lambda x: x + 1)(1) == 2
