"""Times the sparse solvers, from SciPy matrices to coefficients, beside SciPy and linearmodels.

python scripts/measure_sparse.py --plot docs/sparse.png     the two small designs, and the figure
python scripts/measure_sparse.py large scaling              the rest: 12 GB of memory and 8 GB of disk
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.optimize
import torch

import ivope
from ivope.bench.designs.sparse import DESIGNS
from ivope.iv.sparse.pair_loss import PairLoss, Shards
from ivope.regression.data.inputs import Clusters, Inputs, Layout
from ivope.regression.linear import iterative
from ivope.regression.linear.totals import Totals

SOLVERS = {"pairwise": ivope.Pairwise(), "rowwise": ivope.Rowwise(), "lbfgs": ivope.LBFGS()}
PAPERS = {f"one pair a step, {name}": ivope.Pairwise(sampler=name) for name in ("instrument", "uniform")}
PATIENCE = 8
warnings.simplefilter("ignore", ivope.RegressionWarning)


def distance(found, wanted):
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def timed(work, repeats=1):
    """The last result, and the median seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, float(np.median(seconds))


def prepared(data):
    layout = Layout.of(lambda: iter([data]), True)
    shards = Shards([Inputs.of(layout, data, Clusters()).rows()])
    return Totals.of(layout, shards), shards


def our_path(method, data, truth, goal):
    start, points = time.perf_counter(), []

    def watch(line):
        points.append((time.perf_counter() - start, distance(line.coef, truth)))
        return points[-1][1] < goal or points[-1][0] > PATIENCE

    iterative.solve(replace(method, epochs=10**6), *prepared(data), 0, torch.device("cpu"), watch)
    return points


def scipy_path(data, truth, goal):
    """L-BFGS-B with matrix-free gradients of the paper's loss."""
    start, points = time.perf_counter(), []
    x, z = (data[name].astype(float) for name in "xz")

    def loss(theta):
        moments = z.T @ (x @ theta - data["y"]) / x.shape[0]
        return moments @ moments / 2, x.T @ (z @ moments) / x.shape[0]

    def record(theta):
        points.append((time.perf_counter() - start, distance(theta, truth)))
        if points[-1][1] < goal or points[-1][0] > PATIENCE:
            raise StopIteration

    options = {"ftol": 0, "gtol": 0}
    scipy.optimize.minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B", callback=record, options=options)
    return points


def scipy_exact(data):
    return np.linalg.solve((data["z"].T @ data["x"]).toarray(), data["z"].T @ data["y"])


def small(name, seed):
    data, truth = DESIGNS[name].whole(seed), DESIGNS[name].truth(seed)
    exact, auto_seconds = timed(lambda: ivope.regress(**data).coef, 5)
    peer, peer_seconds = timed(lambda: scipy_exact(data), 3)
    error = distance(exact, truth)
    print(f"\n{name}\n\n| solver | seconds to 1.25 times the exact error | seconds to stop | error | from exact |")
    print(f"|---|---|---|---|---|\n| `auto` | | {auto_seconds:.2f} | {error:.3f} | |")
    print(f"| SciPy, forming Z'X | | {peer_seconds:.2f} | {distance(peer, truth):.3f} | {distance(peer, exact):.3f} |")
    paths = {label: our_path(method, data, truth, 1.03 * error) for label, method in (SOLVERS | PAPERS).items()}
    paths["SciPy's L-BFGS"] = scipy_path(data, truth, 1.03 * error)
    for label, points in paths.items():
        reached = next((f"{at:.2f}" for at, own in points if own <= 1.25 * error), f"over {PATIENCE}")
        rest = f"| | {points[-1][1]:.3f} | |"
        if label in SOLVERS:
            fit, seconds = timed(lambda label=label: ivope.regress(**data, estimator=label))
            note = "" if fit.converged else " (not converged)"
            rest = f"| {seconds:.2f}{note} | {distance(fit.coef, truth):.3f} | {distance(fit.coef, exact):.3f} |"
        print(f"| {label} | {reached} {rest}", flush=True)
    return paths, {"auto (exact)": (auto_seconds, error), "SciPy, forming Z'X": (peer_seconds, distance(peer, truth))}


def beside_linearmodels(seed):
    from linearmodels.iv import IV2SLS

    data = replace(DESIGNS["valid"], rows=50_000, treatments=100, instruments=100).whole(seed)
    x, z = (data[name].toarray().astype(float) for name in "xz")
    peer, peer_seconds = timed(lambda: IV2SLS(data["y"], np.ones(len(x)), x, z).fit(cov_type="robust"))
    fit, seconds = timed(lambda: ivope.regress(**data), 3)
    gap = distance(fit.std_errors, peer.std_errors[1:])
    print(f"\n50,000 rows, 100 columns: auto {seconds:.3f} s, linearmodels {peer_seconds:.1f} s")
    print(f"Their standard errors differ by {gap:.0e}")


def draw(panels, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, (name, (paths, marks)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for label, points in paths.items():
            axes.plot(*np.transpose(points), label=label, linestyle="-" if label in SOLVERS else "--")
        for (label, point), marker in zip(marks.items(), "*s", strict=True):
            axes.plot(*point, marker, color="black", label=label)
        axes.set(title=name, xlabel="seconds, set-up included", yscale="log", xlim=(0, PATIENCE))
    figure.axes[0].set_ylabel("distance from the true coefficients, over their norm")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def memory(field):
    """In GB, on Linux."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def with_peak(work):
    """The result, its seconds, and the most memory that the process held meanwhile."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return *timed(work), memory("VmHWM")


def streamed(folder, estimator):
    warnings.simplefilter("ignore", ivope.RegressionWarning)
    return with_peak(lambda: ivope.regress_files(folder, estimator=estimator))


def large(name, seed):
    data = DESIGNS[name].whole(seed)
    size = sum(data[side].data.nbytes + data[side].indices.nbytes + data[side].indptr.nbytes for side in "xz") / 1e9
    wanted = ivope.regress(**data, estimator=ivope.LBFGS(tolerance=0.001)).coef
    print(f"\n{name}, {size:.1f} GB\n\n| solver | seconds | extra GB | from the minimiser |\n|---|---|---|---|")

    def report(label, fit, seconds, peak):
        label += f" ({fit.chosen})" * (fit.estimator == "auto") + ", not converged" * (not fit.converged)
        print(f"| {label} | {seconds:.0f} | {peak:.2f} | {distance(fit.coef, wanted):.3f} |", flush=True)

    for estimator in ("auto", "pairwise", "rowwise"):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory that was freed, and is used again, would not count
        before = memory("VmRSS")
        fit, seconds, peak = with_peak(lambda estimator=estimator: ivope.regress(**data, estimator=estimator))
        report(estimator, fit, seconds, peak - before)
    if name == "advertising":
        with tempfile.TemporaryDirectory() as folder:
            for at in range(0, len(data["y"]), 500_000):
                ivope.save_shard(Path(folder, f"{at:09}.npz"), **{key: data[key][at : at + 500_000] for key in data})
            for estimator in ("auto", "pairwise"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    report(f"streamed, whole process: {estimator}", *fresh.submit(streamed, folder, estimator).result())


def scaling(seed):
    print("\n| rows | non-zeros a row | ms for a gradient |\n|---|---|---|")
    for rows, density in ((400_000, 1), (4_000_000, 1), (400_000, 10)):
        totals, shards = prepared(replace(DESIGNS["valid"], rows=rows, density=density).whole(seed))
        loss, theta = PairLoss(shards, totals.x, totals.z, totals.weight), totals.x.zeros() + 1
        _, seconds = timed(lambda loss=loss, theta=theta: loss.gradient(theta, loss.moments(theta)), 7)
        print(f"| {rows:,} | {totals.entries / rows:.0f} | {1000 * seconds:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["small"], help="small, scaling, large, or one large design")
    parser.add_argument("--plot", help="where to save the figure")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tiny = replace(DESIGNS["valid"], rows=5000, treatments=20, instruments=20).whole(0)
    for method in (*SOLVERS.values(), *(replace(method, epochs=1) for method in PAPERS.values())):
        ivope.regress(**tiny, estimator=method)  # compiles the loops, or loads them
    if "small" in args.parts:
        panels = {name: small(name, args.seed) for name in ("valid", "as-printed")}
        beside_linearmodels(args.seed)
        if args.plot:
            draw(panels, args.plot)
    for name in ("advertising", "million-columns"):
        if {name, "large"} & set(args.parts):
            large(name, args.seed)
    if "scaling" in args.parts:
        scaling(args.seed)


if __name__ == "__main__":
    main()
