"""Turns whatever the user has into callables on a batch of observations."""

from collections.abc import Mapping
from typing import Any

from ivope.errors import InputError
from ivope.io.policies.functions import import_object, is_function_spec
from ivope.io.policies.names import default_names
from ivope.ope.policies import Act, Policy, epsilon_greedy


def load_policy(source: Any, *, epsilon: float = 0.0) -> Act:
    """A callable on a NumPy batch of observations."""
    act = import_object(source) if is_function_spec(source) else source
    act = act.act if isinstance(act, Policy) else act
    return epsilon_greedy(act, epsilon) if epsilon else act


def named_policies(policies: Any, **options: Any) -> list[Policy]:
    """One policy, a list or a dict by name, each loaded with `options` as `load_policy` does."""
    if isinstance(policies, Mapping):
        names, sources = [str(name) for name in policies], list(policies.values())
    else:
        sources = list(policies) if isinstance(policies, list | tuple) else [policies]
        names = default_names(sources)
    if not sources:
        raise InputError("no policies were given; give at least one")
    return [Policy(name, load_policy(source, **options)) for name, source in zip(names, sources, strict=True)]
