"""Families of small problems with random parameters. To add one, write its class and list it here."""

import copy
import sys
import zlib

import numpy as np

from ivope.bench.cache import code_digest
from ivope.bench.case import Case
from ivope.bench.families import (
    control,
    family,
    fitted,
    inventory,
    maintenance,
    marketing,
    medicine,
    navigation,
    pricing,
    queues,
)
from ivope.bench.families.family import Family
from ivope.bench.families.set_aside import driving, markets, operations, sepsis
from ivope.bench.tasks.rollouts import record
from ivope.bench.tasks.values import Truth, cached_values, true_values
from ivope.errors import unknown
from ivope.ope.data.policies import Policy

__all__ = ["FAMILIES", "PARTS", "Family", "load_family"]

ERROR_SHARE = 0.0075  # of the spread of true values

PARTS: dict[str, list[type[Family]]] = {
    "tuning": [
        control.Thermostat,
        control.Plant,
        control.Tank,
        inventory.Shelf,
        inventory.Bakery,
        queues.TwoLines,
        queues.Autoscaling,
        pricing.Quote,
        pricing.Seats,
        marketing.Coupons,
        marketing.Retention,
        maintenance.Bearing,
        maintenance.Press,
        navigation.Doors,
        navigation.Ledge,
        medicine.Dosing,
    ],
    "set_aside": [
        driving.Following,
        driving.Sailing,
        operations.Depot,
        operations.Routing,
        operations.Pumps,
        markets.Bidding,
        markets.Articles,
        markets.Fishery,
        sepsis.Sepsis,
    ],
}
FAMILIES = {kind.name: kind for kinds in PARTS.values() for kind in kinds}


def load_family(name: str, seed: int, rows: int | None = None) -> Case:
    """The problem that `seed` draws, with its log. True values are from its start distribution, and are cached."""
    if name not in FAMILIES:
        raise unknown("family", name, FAMILIES)
    parameters, logging, valuing = np.random.default_rng([zlib.crc32(name.encode()), seed]).spawn(3)
    task = FAMILIES[name](parameters)
    behaviour = Policy("log", task.behaviour)
    data, _ = record(task, [behaviour], rows or task.rows, logging)
    if task.logs_propensity:
        data.propensity = task.behaviour(np.asarray(data.obs), logging)[np.arange(len(data)), data.action]
    policies = task.policies(data)

    def find() -> dict[str, Truth]:
        quiet = copy.copy(task)
        quiet.quiet = True
        proposals = [Policy(*named) for named in policies.items()]
        truths = true_values(quiet, proposals, task.returns, valuing, share=ERROR_SHARE, batches=(1, 100))
        error = ERROR_SHARE * float(np.ptp([truth.value for truth in truths.values()]))
        return truths | true_values(quiet, [behaviour], task.returns, valuing, error=2 * error, batches=(1, 100))

    code = code_digest(sys.modules[type(task).__module__], family, fitted)
    truths = cached_values(name, (seed, code, ERROR_SHARE, zlib.crc32(data.reward.tobytes())), find)
    return Case.of(
        name, data, policies, truths, task.returns, covered=dict(task.covered), log_value=truths["log"].value
    )
