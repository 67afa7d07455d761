"""Made-up result documents of each kind."""

import itertools

import numpy as np

from ivope.ope.result import Difference, Estimate, Result

ODD_NAMES = ["<b>x</b>", "=1+1", r"$\broken{$ [a](b) 方策"]
SCALES = {"catch": 1, "mountain_car": -100, "cartpole": 100}


def evaluation(names=("new", "old")):
    estimates = []
    for place, name in enumerate(names):
        value = 90.0 - 10 * place
        measured = {"effective_rows": 1234.5, "novel_share": 0.02}
        estimates += [
            Estimate(name, "auto", value, value - 2, value + 2, raw_value=value, chosen="model", diagnostics=measured),
            Estimate(name, "fqe", 120.0, status="unreliable", flags=["Out of bounds."], curve=[3.0, 2.0, 1.0, 0.5]),
            Estimate(name, "kiv", None, status="failed", flags=["kiv diverged."]),
        ]
    log = {"policies": list(names), "rows": 5000, "start_states": 40, "return": 70.0, "low": 68.0, "high": 72.0}
    gains = [Difference(names[0], None, 20.0, 17.0, 23.0)]
    return Result(0.99, estimates, gains, [log | {"bounds": [0, 100]}], ["A note."], {"seed": 7}, selected=True)


def selection():
    """Under a horizon, with a baseline, outcomes and segments, and a policy in each standing to the winner."""
    worth = {"bold": (480, 150, 500), "new": (440, 425, 455), "twin": (436, 420, 452), "deployed": (400, 388, 412)}
    unsupported = {"status": "unreliable", "flags": ["Leaves the log's support."]}

    def rows(scale, **labels):
        measured = {"effective_rows": 812.3, "chance": labels.get("outcome") == "crash"}
        return [
            Estimate(name, "dr", *(scale * end for end in ends), diagnostics=measured, **labels, **more)
            for name, ends in worth.items()
            for more in [unsupported if name == "bold" else {}]
        ]

    def own(scale):
        return {"return": 300 * scale, "low": 290 * scale, "high": 310 * scale}

    gaps = [
        Difference(a, b, gap, gap - 1.96 * 5 - 320 * (a == "bold"), gap + 1.96 * 5, 5.0)
        for a, b in itertools.combinations([*worth, None], 2)
        for gap in [worth[a][0] - worth.get(b, [300])[0]]
    ]
    log = {"policies": list(worth), "rows": 90_000, "start_states": 300, "bounds": [0, 500], "time_limit": 500}
    log |= own(1) | {"outcomes": {"crash": own(1e-4), "=cost": own(30)}, "segments": {"north": own(1.1)}}
    parts = {
        "outcomes": rows(1e-4, outcome="crash") + rows(30, outcome="=cost"),
        "segments": rows(1.02, segment="north") + rows(0.9, segment="<b>south</b>"),
    }
    return Result(1.0, rows(1), gaps, [log], selected=True, horizon=500, baseline="deployed", margin=10.0, **parts)


def row(**changes):
    plain = {"task": "catch", "regime": "near", "rows": 1000, "seed": 0, "noise": 0.0, "policy": "dqn"}
    plain |= {"estimator": "kiv", "raw_value": 0.5, "low": None, "high": None, "truth": 0.6, "seconds": 1.0}
    plain |= {"status": "ok", "flags": [], "tabular": None, "log_return": 0.3, "bound": 100.0, "gains": {}}
    plain |= {"suites": [changes.get("regime", "near")]} | changes
    return {"value": plain["raw_value"], "population_truth": plain["truth"]} | plain


def grid(tasks=("catch",), noises=(0.0, 0.3), estimators=("dfiv", "kiv"), seeds=2, regimes=("near", "replay")):
    rng, rows = np.random.default_rng(0), []
    for task, noise, estimator, seed, regime in itertools.product(tasks, noises, estimators, range(seeds), regimes):
        scale, cost = SCALES.get(task, 50), 1 + estimators.index(estimator)
        for place, policy in enumerate(["dqn"] if regime == "near" else ["a", "b", "c", "d", "e"]):
            truth = scale * (0.95 - 0.5 * noise - 0.1 * place)
            cell = {"task": task, "regime": regime, "noise": noise, "estimator": estimator, "seed": seed}
            value = truth + 0.002 * cost**2 * scale * rng.normal()
            rows.append(row(**cell, policy=policy, truth=truth, raw_value=value, seconds=30 / cost))
    return rows


def fits():
    cells = itertools.product([1000, 10_000], ["2sls", "pairwise"], range(3))
    return [
        {"design": "demand", "rows": rows, "estimator": name, "seed": seed, "error": (1 + seed) / rows, "seconds": 2.0}
        for rows, name, seed in cells
    ]


def benchmark(rows, failures=()):
    facts = {"grid": {"seeds": [0, 1]}, "machine": {"cores": 2}}
    return {"format": 1, "kind": "benchmark", "rows": rows, "failures": list(failures)} | facts


def regression(count=2):
    coefficients = [
        {"name": f"x{index}", "value": -1.5 + index, "std_error": 0.1, "low": -1.7 + index, "high": -1.3 + index}
        for index in range(count)
    ]
    fit = {"estimator": "auto", "chosen": "2sls", "status": "unreliable", "flags": ["Weak instruments."], "rows": 900}
    measured = {"diagnostics": {"first_stage_f": 4.5, "sargan_p": None}, "curve": [4.0, 2.0, 1.0], "seconds": 0.2}
    return {"format": 1, "kind": "regression", "settings": {"seed": 0}, "coefficients": coefficients} | fit | measured
