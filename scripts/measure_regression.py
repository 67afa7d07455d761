"""Measures the default regression: its intervals' coverage, the textbook models, and the speed of absorb.

python scripts/measure_regression.py coverage [--designs NAME ..] [--runs 100] [--keep runs.jsonl]
python scripts/measure_regression.py textbook absorb

Runs that are already in the --keep file are not made again.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from regression_designs import DEVELOPED, SET_ASIDE

import ivope

warnings.simplefilter("ignore", ivope.RegressionWarning)

REGIONS = " ".join(f"reg66{k}" for k in range(2, 10))
YEARS = " ".join(f"y{year}" for year in range(74, 85, 2))
# The data set, y, x, z and the covariates: Wooldridge's Introductory Econometrics, and Cameron and Trivedi's MEPS.
TEXTBOOK = [
    ("mroz", "lwage", "educ", "fatheduc", ""),
    ("mroz", "lwage", "educ", "motheduc fatheduc", "exper expersq"),
    ("mroz", "hours", "lwage", "exper expersq", "educ age kidslt6 nwifeinc"),
    ("mroz", "lwage", "hours", "age kidslt6 nwifeinc", "educ exper expersq"),
    ("wage", "lwage", "educ", "sibs", ""),
    ("wage", "lwage", "IQ", "KWW", "educ exper tenure married south urban black"),
    ("birthweight", "lbwght", "packs", "cigprice", ""),
    ("card", "lwage", "educ", "nearc4", "exper expersq black smsa south"),
    ("card", "lwage", "educ", "nearc4", f"exper expersq black smsa south smsa66 {REGIONS}"),
    (
        "fertility",
        "kids",
        "educ",
        "meduc feduc",
        f"age agesq black east northcen west farm othrural town smcity {YEARS}",
    ),
    ("jobtraining", "clscrap", "chrsemp", "cgrant", ""),
    ("fringe", "hrearn", "hrbens", "ind1 ind2 ind3 ind4 ind5 ind6 ind7 ind8", "educ exper expersq tenure union male"),
    ("meps", "ldrugexp", "hi_empunion", "ssiratio", "totchr female age linc blhisp"),
    ("meps", "ldrugexp", "hi_empunion", "ssiratio multlc", "totchr female age linc blhisp"),
    ("meps", "ldrugexp", "hi_empunion", "ssiratio lowincome multlc firmsz", "totchr female age linc blhisp"),
]


def run(design, seed):
    sample, start = design(np.random.default_rng(seed)), time.process_time()
    fit = ivope.regress(**sample.arguments)
    effect, row = fit.average_effect, {"design": design.__name__, "seed": seed, "seconds": time.process_time() - start}
    row |= {"ok": fit.status == "ok", "held": effect.low <= sample.effect <= effect.high, "chosen": fit.chosen}
    row |= {"error": effect.value - sample.effect, "width": effect.high - effect.low}
    if fit.band and sample.curve and "covariates" not in sample.arguments:
        row["band_held"] = np.mean([point["low"] <= sample.curve(point["x"]) <= point["high"] for point in fit.band])
    return row | ({} if sample.curve else {"false_curve": not fit.linear})


def coverage(names, seeds, keep):
    rows = [json.loads(line) for line in keep.read_text().splitlines()] if keep and keep.exists() else []
    designs = [design for design in DEVELOPED + SET_ASIDE if not names or design.__name__ in names]
    done = {(row["design"], row["seed"]) for row in rows}
    for design, seed in ((d, seed) for d in designs for seed in seeds if (d.__name__, seed) not in done):
        rows.append(run(design, seed))
        if keep:
            with keep.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
    frame = pd.DataFrame(rows).query("seed in @seeds")
    print("| design | mostly chosen | ok | held, of those | held, of all | median error | median width | CPU s |")
    print("|---" * 8 + "|")
    parts = {"those developed on": DEVELOPED, "those set aside": SET_ASIDE}
    for label, part in [*((design.__name__.replace("_", " "), [design]) for design in designs), *parts.items()]:
        if len(own := frame[frame.design.isin([design.__name__ for design in part])]):
            cells = [own.chosen.mode()[0], own.ok.sum(), f"{own.held[own.ok].mean():.1%}", f"{own.held.mean():.1%}"]
            cells += [f"{own.error.median():+.3f}", f"{own.width.median():.2f}", f"{own.seconds.mean():.2f}"]
            print(f"| {label} | {' | '.join(map(str, cells))} |")
    straight = frame.get("false_curve", pd.Series()).dropna()
    print(f"\nA constant effect was reported as a curve in {straight.sum()} of {len(straight):,} runs.")
    if "band_held" in frame:
        print(f"Bands held the true curve at {frame.band_held.mean():.1%} of their points.")


def textbook():
    from linearmodels import datasets
    from linearmodels.iv import IV2SLS

    print("| data | treatment, instruments | linearmodels | default | apart, in standard errors | chosen | flags |")
    print("|---" * 7 + "|")
    for name, y, x, z, covariates in TEXTBOOK:
        path, z, covariates = Path(datasets.__file__).parent / name / f"{name}.csv.bz2", z.split(), covariates.split()
        data = pd.read_csv(path)[[y, x, *z, *covariates]].dropna().assign(one=1.0)
        peer = IV2SLS(data[y], data[["one", *covariates]], data[x], data[z]).fit()
        fit = ivope.regress_files(path, y=y, x=x, z=z, covariates=covariates)
        wanted, error, found = peer.params[x], peer.std_errors[x], fit.average_effect.value
        cells = [
            name,
            f"{x}, {len(z)}",
            f"{wanted:.4g} ({error:.2g})",
            f"{found:.4g}",
            f"{abs(found - wanted) / error:.2f}",
        ]
        print(f"| {' | '.join(cells)} | {fit.chosen} | {', '.join(flag.split(':')[0] for flag in fit.flags)} |")


def absorb(rows=10**6):
    import pyfixest

    rng = np.random.default_rng(0)
    worker, firm, (z, w, u, e) = (
        rng.integers(100_000, size=rows),
        rng.integers(1000, size=rows),
        rng.normal(size=(4, rows)),
    )
    levels = rng.normal(size=100_000)[worker] + rng.normal(size=1000)[firm]
    data = pd.DataFrame({"worker": worker, "firm": firm, "z": z + levels, "w": w, "x": z + u + levels})
    data["y"] = data.x + w + u + e + levels

    def ours(data):
        roles = {"x": data.x, "z": data.z, "y": data.y, "covariates": data.w}
        return ivope.regress(**roles, absorb=data[["worker", "firm"]], cluster=data.worker).std_errors[0]

    def theirs(data):
        return pyfixest.feols("y ~ w | worker + firm | x ~ z", data, vcov={"CRV1": "worker"}).se()["x"]

    seconds = {ours: [], theirs: []}
    for work in [ours, theirs] * 4:  # the first of each loads compiled code, and is not counted
        start = time.process_time()
        error = work(data)
        seconds[work].append(time.process_time() - start)
        if len(seconds[work]) == 4:
            label = "ivope" if work is ours else f"pyfixest {pyfixest.__version__}"
            print(f"{label}: {np.median(seconds[work][1:]):.2f} CPU s, standard error {error:.9f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["coverage", "textbook", "absorb"])
    parser.add_argument("--designs", nargs="+")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0, help="development used seeds from 1,000")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    if "coverage" in args.parts:
        coverage(args.designs, list(range(args.first_seed, args.first_seed + args.runs)), args.keep)
    if "textbook" in args.parts:
        textbook()
    if "absorb" in args.parts:
        absorb()


if __name__ == "__main__":
    main()
