"""A regression as the `Problem` that kernel and network estimators solve."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ivope.errors import InputError
from ivope.iv import Estimator, HeldOut, LeastSquares, Points, Problem, Term, nystrom
from ivope.iv.sparse import Shards
from ivope.nn.density import Density
from ivope.nn.ensemble import Rows, folds
from ivope.numerics.chunks import floats, in_chunks
from ivope.numerics.hashing import fingerprints
from ivope.numerics.sampling import generator_for, spread_rows
from ivope.regression.answer import Answer, weakness
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Clusters, Inputs, Layout
from ivope.regression.linear.exact import TwoStage
from ivope.regression.linear.totals import Totals
from ivope.regression.nonlinear.points import FEW_COLUMNS, OnDense, reducer, standardiser

LEAST_ROWS = 30
# A curve asks more of the instruments than a slope does.
WEAK_F = 30.0
MAX_NUMBERS = 10**9
STRENGTH_ROWS = 100_000
DENSITY_MEMBERS = 2
DENSITY_STEPS = 1200


@dataclass(frozen=True, eq=False)
class Prepared:
    """The problem, the map from a caller's rows to its points, and what is known of its first stage.

    `known` holds the attributes of its `HeldOut` setup.
    """

    problem: Problem
    on_dense: OnDense
    first_stage: Answer
    known: dict[str, Any]

    @classmethod
    def of(cls, inputs: Inputs, method: Any = None) -> "Prepared":
        inputs, layout = checked(inputs), inputs.layout
        x, z = dense(inputs.x), dense(inputs.z)
        own_x, own_z = (getattr(method, name, None) is not None for name in ("treatment_network", "instrument_network"))
        shared, shared_maps = np.zeros((len(x), 0), np.float32), []
        if layout.covariates and inputs.covariates is not None:
            shared_maps = [standardiser(dense(inputs.covariates), layout.covariates.shape)]
            shared = shared_maps[0](dense(inputs.covariates))
        z_points = standardiser(z, layout.z.shape)(z)
        if x.shape[1] > max(FEW_COLUMNS, z.shape[1]) and not isinstance(method, LeastSquares):
            x_map, moved = reducer(x, layout.x.shape, z_points, inputs.y)
            first_stage = _wide_first_stage(x_map.size, moved)
        else:
            x_map = standardiser(x, layout.x.shape)
            first_stage = _first_stage(x_map(x), z_points, shared, inputs.weight)
        on_dense = OnDense([None if own_x else x_map, *shared_maps], [e.width for e in layout.regressors], None)
        treatment = _term(np.hstack([x if own_x else x_map(x), shared]))
        instrument = _term(np.hstack([z if own_z else z_points, shared]))
        target = _term(treatment.points.values[:1])
        problem = Problem((treatment,), instrument, inputs.y, inputs.weight / inputs.weight.mean(), target)
        known = {
            "covariates": shared.shape[1],
            # Control functions serve only where the instruments can correct every direction that they use.
            "treatments": (x.shape[1] if own_x else x_map.size) * (x.shape[1] <= min(FEW_COLUMNS, z.shape[1])),
            "x_shape": layout.x.shape if own_x else None,
            "z_shape": layout.z.shape if own_z else None,
        }
        return cls(problem, on_dense, first_stage, known)

    def setup(self, seed: int, device: torch.device) -> HeldOut:
        redraw = Redraw(self.problem, self.known["covariates"], seed, device)
        return HeldOut(self.problem, device, redraw=redraw, standardised=True, **self.known)

    def solve(self, method: Estimator, seed: int, device: torch.device, setup: HeldOut | None = None) -> Answer:
        (fit,) = method.fit_all([setup or self.setup(seed, device)], seed=seed)
        answer = replace(
            self.first_stage, function=replace(self.on_dense, function=fit.function), curve=list(fit.losses)
        )
        if isinstance(method, LeastSquares):
            return Answer(answer.function, notes=["Plain regression ignores z, and is not causal."], curve=answer.curve)
        if not np.isfinite(fit(self.problem.stencil[0].points.values[:1000])).all():
            return replace(answer, flags=[*answer.flags, "did not converge. Lower the rate."], converged=False)
        return answer


def solve(method: Estimator, inputs: Inputs, seed: int, device: torch.device) -> Answer:
    return Prepared.of(inputs, method).solve(method, seed, device)


def checked(inputs: Inputs) -> Inputs:
    """The rows that have weight."""
    inputs = inputs if inputs.weight.all() else inputs.where(np.flatnonzero(inputs.weight))
    if (rows := len(inputs.y)) < LEAST_ROWS:
        raise InputError(f"x, z and y have only {rows} rows with weight; give at least {LEAST_ROWS}, or use 2sls")
    if (size := rows * (len(inputs.layout.shift) + inputs.layout.z.width)) > MAX_NUMBERS:
        raise InputError(
            f"x, z and covariates would fill {size:,} numbers, and a dense model takes {MAX_NUMBERS:,}; use "
            "deep_pairwise or a linear estimator"
        )
    for name in ("z", "x"):
        values = dense(getattr(inputs, name))
        if (values.max(0) == values.min(0)).all():
            raise InputError(f"{name} is constant, so no effect can be seen; give a column that varies")
    return inputs


def _term(points: np.ndarray) -> Term:
    return Term(Points(points.astype(np.float32, copy=False)), np.ones((len(points), 1)))


def _wide_first_stage(directions: int, moved: bool) -> Answer:
    note = f"x is wider than z. The fit follows {directions} of the directions that z moves, and is flat in the rest."
    fault = "not identified: the instruments move x no more than chance would. Use other instruments, or more rows."
    return Answer(None, [] if moved else [fault], [note], identified=None if moved else False)


def _first_stage(x: np.ndarray, z: np.ndarray, shared: np.ndarray, weight: np.ndarray) -> Answer:
    """The stronger of two first stages, on z and on its powers and products, given a flexible fit of `shared`."""
    some = spread_rows(len(x), STRENGTH_ROWS)
    x, z, shared, weight = x[some], z[some], shared[some], weight[some]
    few = z[:, :8].clip(-4, 4)
    richer = np.hstack([z, few**2, few**3, *(few * column[:, None] for column in shared.T[:8])])
    if shared.shape[1]:
        points = torch.from_numpy(shared)
        shuffled = points[torch.randperm(len(points), generator=generator_for(0, points.device))]
        shared = np.hstack([shared, in_chunks(nystrom(shuffled, min(40, len(x) // 20 + 1)), points)[:, 1:].numpy()])
    found = []
    for columns in (z, richer):
        piece = {"x": x, "z": columns, "y": weight, "covariates": shared if shared.shape[1] else None, "weight": weight}
        layout = Layout.of(partial(iter, [piece]), True)
        shards = Shards([Inputs.of(layout, piece, Clusters()).rows()])
        found.append(TwoStage(Totals.of(layout, shards), shards).first_stage())
    identified, flags, diagnostics = max(found, key=lambda own: (own[0], own[2]["first_stage_f"]))
    least = min(value for name, value in diagnostics.items() if name.endswith("_f"))
    flags = [flag for flag in flags if flag.startswith("not identified")] + weakness(least, WEAK_F)
    if identified and len(np.unique(fingerprints(z))) == 2 < len(np.unique(fingerprints(x))):
        identified, flags = False, ["not identified: z has two values, which show a slope but no curve. Use 2sls."]
    return Answer(None, flags, [], diagnostics, identified=None if identified else False)


@dataclass(frozen=True, eq=False)
class Redraw:
    """Draws a problem's treatments and y from their joint density given z, which it learns on first use."""

    problem: Problem
    covariates: int
    seed: int
    device: torch.device

    @cached_property
    def density(self) -> Density:
        problem, generator = self.problem, generator_for(self.seed, self.device)
        x = problem.x[:, : problem.x.shape[1] - self.covariates]
        targets = np.column_stack([x, (problem.y - problem.level) / problem.scale])
        columns = [floats(own, self.device) for own in (problem.z, targets, problem.weight)]
        return Density.fit(
            Rows(columns[0], columns[1], columns[2], folds(len(x), generator)),
            torch.full(targets.shape[1:], 1e-4, device=self.device),
            "learning x given z",
            members=DENSITY_MEMBERS,
            hidden=(64, 64),
            steps=DENSITY_STEPS,
            least_spread=0.01,
            generator=generator,
        )

    def __call__(self, rows: np.ndarray, generator: torch.Generator) -> Problem:
        problem, density, z = self.problem, self.density, self.problem.z[rows[len(rows) % DENSITY_MEMBERS :]]
        with torch.no_grad():
            drawn = density.draw(floats(z, self.device).unflatten(0, (DENSITY_MEMBERS, -1)), generator)
        values = drawn.flatten(0, 1).cpu().numpy()
        x = np.hstack([values[:, :-1], z[:, z.shape[1] - self.covariates :]])
        y = problem.level + problem.scale * values[:, -1].astype(np.float64)
        return Problem((_term(x),), _term(z), y, np.ones(len(z)), problem.target)
