"""`select`: candidates ranked, and held against a baseline."""

import copy
import math
import numbers
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from ivope.api import checked_policies, evaluate
from ivope.errors import InputError
from ivope.numerics.devices import checked_seed
from ivope.numerics.isolation import isolated
from ivope.ope.data.policies import Policy
from ivope.ope.result import Result

LOG = "log"
UNNAMED = "policy"  # what a lambda is called


def select(
    data: Any,
    policies: Any,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    baseline: Any = LOG,
    margin: float = 0.0,
    estimator: Any = "auto",
    seed: int = 0,
    device: str = "auto",
    executor: Executor | None = None,
) -> Result:
    """`evaluate`, ranked. The result names its `winner`, and says whether any candidate is `better` than the baseline.

    Args:
        baseline: "log" for the log's own return, the name of one of `policies`, or another policy.
        margin: the lead, in the value's units, that a candidate must be shown to exceed. It may be negative.
    """
    margin = checked_margin(margin)
    with isolated(checked_seed(seed)):
        named, name = with_baseline(checked_policies(policies), baseline)
    options: dict[str, Any] = {"estimator": estimator, "seed": seed, "device": device, "executor": executor}
    result = evaluate(data, named, gamma=gamma, horizon=horizon, **options)
    return replace(result, selected=True, baseline=name, margin=margin)


def checked_margin(margin: Any) -> float:
    if isinstance(margin, bool) or not isinstance(margin, numbers.Real) or not math.isfinite(margin):
        raise InputError(f"margin is {margin!r}; give a number in the value's own units, such as 0 or 2.5")
    return float(margin)


def with_baseline(policies: list[Policy], baseline: Any) -> tuple[list[Policy], str | None]:
    """The policies with the baseline among them, and its name, which is None for the log."""
    names = [policy.name for policy in policies]
    if baseline is None or (isinstance(baseline, str) and baseline == LOG):
        return policies, None
    if isinstance(baseline, str) and baseline in names:
        name = baseline
    else:
        loaded = _loaded(baseline, names)
        twin = next((policy for policy in policies if policy.act is loaded.act), None)
        if twin is None:
            twin = copy.copy(loaded)
            free = [loaded.name, "baseline", *(f"baseline_{number}" for number in range(1, len(names) + 1))]
            twin.name = next(name for name in free if name not in (*names, UNNAMED))
            policies = [*policies, twin]
        name = twin.name
    if len(policies) == 1:
        raise InputError(f"the baseline {name} is the only policy; give a candidate to compare with it")
    return policies, name


def _loaded(baseline: Any, names: list[str]) -> Policy:
    try:
        loaded = checked_policies([baseline])
    except InputError as error:
        raise InputError(f"the baseline must be {LOG}, a policy, or one of {', '.join(names)}: {error}") from error
    return loaded[0]
