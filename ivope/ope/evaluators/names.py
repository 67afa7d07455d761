"""The estimators by name."""

from collections.abc import Sequence
from typing import Any

from ivope.errors import InputError, unknown
from ivope.iv import AGMM, DFIV, KIV, DeepGMM, DeepIV, Estimator, Pairwise, TwoSLS
from ivope.ope.evaluators.adapter import find_by_fitting
from ivope.ope.evaluators.auto import Auto
from ivope.ope.evaluators.fqe import FQE
from ivope.ope.evaluators.model import Model
from ivope.ope.study import Finding, Study

Method = Estimator | Model | Auto

_KINDS: list[type[Method]] = [Auto, DFIV, KIV, DeepGMM, Pairwise, FQE, Model, DeepIV, AGMM, TwoSLS]
METHODS = {kind.name: kind for kind in _KINDS}


def methods_named(estimator: Any) -> dict[str, Method]:
    """From a name, a configured estimator or a list of them. A second setting of one method is `name#2`."""
    methods: dict[str, Method] = {}
    for asked in estimator if isinstance(estimator, list | tuple) else [estimator]:
        method = METHODS[asked]() if isinstance(asked, str) and asked in METHODS else asked
        if not isinstance(method, Method):
            raise unknown("estimator", asked, METHODS)
        if method not in methods.values():
            earlier = sum(known.name == method.name for known in methods.values())
            methods[f"{method.name}#{earlier + 1}" if earlier else method.name] = method
    if not methods:
        raise InputError(f"no estimator was given; choose from {', '.join(METHODS)}")
    return methods


def find(method: Method, studies: Sequence[Study]) -> list[Finding]:
    return find_by_fitting(method, studies) if isinstance(method, Estimator) else method.find(studies)
