"""The evaluators by name. Reading the table loads none of them."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ivope.errors import InputError, unknown
from ivope.importing import import_object, is_function_spec

if TYPE_CHECKING:
    from ivope.ope.study import Evaluator

HOMES = {
    "auto": "ivope.ope.evaluators.auto:Auto",
    "dfiv": "ivope.iv:DFIV",
    "kiv": "ivope.iv:KIV",
    "deepgmm": "ivope.iv:DeepGMM",
    "pairwise": "ivope.iv:Pairwise",
    "fqe": "ivope.iv:FQE",
    "model": "ivope.ope.evaluators.model:Model",
    "deepiv": "ivope.iv:DeepIV",
    "agmm": "ivope.iv:AGMM",
    "2sls": "ivope.iv:TwoSLS",
    "lstd": "ivope.iv:LSTD",
    "tabular": "ivope.ope.evaluators.tabular:Tabular",
    "ips": "ivope.ope.evaluators.ips:IPS",
    "snips": "ivope.ope.evaluators.ips:SNIPS",
    "dr": "ivope.ope.evaluators.dr:DR",
    "wis": "ivope.ope.evaluators.ips:WIS",
    "wdr": "ivope.ope.evaluators.dr:WDR",
    "dice": "ivope.ope.evaluators.dice:DICE",
}


class _Classes(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(HOMES[name])

    def __iter__(self) -> Iterator[str]:
        return iter(HOMES)

    def __len__(self) -> int:
        return len(HOMES)


METHODS = _Classes()


def methods_named(estimator: Any) -> "dict[str, Evaluator]":
    """From a name, `module:function`, a function, an estimator or a list of them. A second of one name is `name#2`."""
    methods: dict[str, Evaluator] = {}
    for asked in estimator if isinstance(estimator, list | tuple) else [estimator]:
        method = _evaluator(asked)
        if method not in methods.values():
            earlier = sum(known.name == method.name for known in methods.values())
            methods[f"{method.name}#{earlier + 1}" if earlier else method.name] = method
    if not methods:
        raise InputError(f"no estimator was given; choose from {', '.join(METHODS)}")
    return methods


def _evaluator(asked: Any) -> "Evaluator":
    from ivope.iv import Estimator
    from ivope.ope.evaluators.adapter import Solving
    from ivope.ope.evaluators.function import Calling
    from ivope.ope.study import Evaluator

    found = asked
    if isinstance(asked, str):
        found = METHODS[asked] if asked in HOMES else import_object(asked) if is_function_spec(asked) else None
    found = found() if isinstance(found, type) else found
    if isinstance(found, Estimator):
        return Solving(found)
    if isinstance(found, Evaluator):
        return found
    if not callable(found):
        raise unknown("estimator", asked, [*METHODS, "module:function"])
    try:
        inspect.signature(found).bind("data", "policy", gamma=0.0, horizon=None)
    except (TypeError, ValueError) as error:
        name = Calling(found).name
        raise InputError(f"estimator {name!r} must take (data, policy, *, gamma, horizon): {error}") from None
    return Calling(found)
