"""The public functions: readers and estimators, composed."""

from concurrent.futures import Executor
from typing import Any

from ivope.errors import InputError
from ivope.executors import checked_executor
from ivope.io.logs import load
from ivope.io.policies import named_policies
from ivope.iv import Problem
from ivope.numerics.devices import checked_seed, device_named
from ivope.numerics.isolation import isolated
from ivope.ope.bellman import bellman_problem
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.evaluation import run
from ivope.ope.evaluators.names import methods_named
from ivope.ope.result import Result
from ivope.ope.returns import Return

# Roughly what a policy's problem holds for each row.
NUMBERS_PER_ROW = 16


def evaluate(
    data: Any,
    policies: Any,
    *,
    gamma: float = 0.99,
    estimator: Any = "auto",
    seed: int = 0,
    device: str = "auto",
    executor: Executor | None = None,
) -> Result:
    """Estimates each policy's expected discounted return from the log's start states, with no time limit.

    Args:
        data: `Transitions`, or anything that `ivope.load` reads.
        policies: one policy, a list or a dict by name. A policy is a callable on a batch of observations, an SB3 model,
            or anything that `ivope.load_policy` reads.
        gamma: the discount, at least 0 and below 1.
        estimator: a name, a configured estimator such as `ivope.DFIV(steps=4000)`, or a list of them.
        seed: the same inputs and seed give the same result on one machine.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        executor: any `concurrent.futures` executor, to run estimators and batches of policies side by side.
    """
    executor = checked_executor(executor)
    methods, seed, gamma = methods_named(estimator), checked_seed(seed), Return.of(gamma).gamma
    device_named(device)
    with isolated(seed):
        log, named = load(data), checked_policies(policies)
        place = device_named(device, NUMBERS_PER_ROW * len(log) * len(named))
        return run(log, named, methods, gamma, seed, place, executor)


def to_iv(data: Any, policy: Any, gamma: float = 0.99, *, seed: int = 0) -> Problem:
    """One policy's Bellman equation as an IV problem, with `z` = (s, a), `x` = (s', a', s, a) and `y` = r.

    Any IV estimator's `fit` takes it, and `fit.apply((problem.target,)).mean()` is then the policy's value.
    """
    seed, gamma = checked_seed(seed), Return.of(gamma).gamma
    with isolated(seed):
        named = checked_policies(policy)
        if len(named) != 1:
            raise InputError(f"to_iv takes one policy, and got {len(named)}; call it once for each")
        return bellman_problem(Log.of(load(data), named, Return(gamma)), named[0], seed)


def checked_policies(policies: Any) -> list[Policy]:
    loaded = isinstance(policies, list) and policies and all(isinstance(policy, Policy) for policy in policies)
    return policies if loaded else named_policies(policies)
