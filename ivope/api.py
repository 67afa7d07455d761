"""The public functions: readers and estimators, composed."""

from concurrent.futures import Executor
from typing import Any

from ivope.errors import InputError
from ivope.executors import checked_executor
from ivope.io.logs import load
from ivope.io.policies import named_policies
from ivope.iv import Problem
from ivope.numerics.devices import checked_name, checked_seed, device_named
from ivope.numerics.isolation import isolated
from ivope.ope.bellman import bellman_problem
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.evaluate import run
from ivope.ope.evaluators.names import methods_named
from ivope.ope.result import Result
from ivope.ope.returns import Return
from ivope.ope.shared import PreparedLog, Shared
from ivope.ope.study import Study


def evaluate(
    data: Any,
    policies: Any,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    estimator: Any = "auto",
    seed: int = 0,
    device: str = "auto",
    executor: Executor | None = None,
) -> Result:
    """Estimates each policy's expected return from the log's start states, and each outcome's and segment's.

    Args:
        data: `Transitions`, anything that `ivope.load` reads, or what `ivope.prepare` returned.
        policies: one policy, a list or a dict by name. A policy is a callable on a batch of observations, an SB3 model,
            or anything that `ivope.load_policy` reads.
        gamma: the discount, from 0 to 1. By default it is 0.99, or 1 with a horizon.
        horizon: counts only the first so many steps, as an episode's reward under a time limit does.
        estimator: a name, a configured estimator such as `ivope.DFIV(steps=1000)`, your own function
            `f(data, policy, *, gamma, horizon)` or `Evaluator`, or a list of them.
        seed: the same inputs and seed give the same result on one machine.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. With an executor, each worker chooses among its own.
        executor: any `concurrent.futures` executor, to run estimators and batches of policies side by side.
    """
    executor = checked_executor(executor)
    methods, seed, returns = methods_named(estimator), checked_seed(seed), Return.of(gamma, horizon)
    (device_named if executor is None else checked_name)(device)
    with isolated(seed):
        return run(prepare(data), checked_policies(policies), methods, returns, seed, str(device), executor)


def prepare(data: Any, *, cache: bool = False) -> PreparedLog:
    """A log to pass to `evaluate` or `select` again and again. What they learn from the log alone is learned once.

    With `cache`, the models are also kept on disk for other processes, as the commands keep them.
    """
    if isinstance(data, PreparedLog):
        return PreparedLog(data.data, cache) if cache and not data.on_disk else data
    return PreparedLog(load(data), cache)


def to_iv(data: Any, policy: Any, gamma: float | None = None, *, horizon: int | None = None, seed: int = 0) -> Problem:
    """One policy's Bellman equation as an IV problem, with `z` = (s, a), `x` = (s', a', s, a) and `y` = r.

    Any IV estimator's `fit` takes it, and `fit.apply((problem.target,)).mean()` is then the policy's value.
    """
    seed, returns = checked_seed(seed), Return.of(gamma, horizon)
    with isolated(seed):
        named = checked_policies(policy)
        if len(named) != 1:
            raise InputError(f"to_iv takes one policy, and got {len(named)}; call it once for each")
        shared = Shared(Log.of(prepare(data).data, named, returns), seed, device_named("cpu"))
        return bellman_problem(Study(shared, named[0]))


def checked_policies(policies: Any) -> list[Policy]:
    loaded = isinstance(policies, list) and policies and all(isinstance(policy, Policy) for policy in policies)
    return policies if loaded else named_policies(policies)
