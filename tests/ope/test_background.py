"""Fits that run beside the caller's thread."""

import threading

import numpy as np
import pytest
import torch

import ivope
from ivope import progress
from ivope.numerics import background
from ivope.ope.model.dynamics import Dynamics
from tests.problems import Chain


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(Dynamics, "STEPS", 200)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_policies_stay_on_the_callers_thread_and_answers_do_not_depend_on_the_others(monkeypatch):
    callers, fitters, fit = set(), set(), Dynamics.fit

    def drawing(chance):
        def act(obs):
            callers.add(threading.current_thread())
            return (np.random.random(len(obs)) < chance).astype(int)  # noqa: NPY002

        return act

    monkeypatch.setattr(Dynamics, "fit", lambda *given: fitters.add(threading.current_thread()) or fit(*given))
    data, policies = Chain(0.1).log(600), {str(chance): drawing(chance) for chance in (0.2, 0.5, 0.8, 0.9)}
    together = ivope.evaluate(data, policies, gamma=0.8).estimates
    assert callers == {threading.current_thread()} and fitters and not fitters & callers
    monkeypatch.setattr("ivope.ope.running.background", lambda: progress.stage("no threads"))
    alone = ivope.evaluate(data, policies, gamma=0.8).estimates
    assert [(row.value, row.low) for row in together] == [(row.value, row.low) for row in alone]


def test_an_interrupt_stops_a_job_and_a_later_call_does_it_afresh():
    started, counts = threading.Event(), [3, 10**12]

    def work():
        count = counts.pop()
        started.set()
        return sum(progress.steps("counting", count))

    with pytest.raises(KeyboardInterrupt), background.background():
        job = background.Job(work)
        started.wait()
        raise KeyboardInterrupt
    assert not any(thread.name.startswith("ivope") for thread in threading.enumerate())
    assert job.result() == 3
