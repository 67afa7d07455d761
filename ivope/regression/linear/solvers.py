"""Linear regression: the choice of solver, and the Bayesian bootstrap."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ivope import progress
from ivope.errors import InputError
from ivope.iv import LBFGS, Iterative, Pairwise, Rows, Shards, TwoSLS
from ivope.regression.answer import Answer
from ivope.regression.linear import iterative
from ivope.regression.linear.exact import MAX_COLUMNS, TwoStage
from ivope.regression.linear.totals import Totals

LinearMethod = TwoSLS | Iterative

# Costs in additions to a sparse sum, of which a core makes about a thousand million a second.
SECOND = 10**9
DENSE_SOLVE_COST = 0.5
ITERATIVE_PASSES = 100
# Stochastic steps repay their sketch when it holds this many rows for each column.
STOCHASTIC_ROWS = 50
TRIAL_EPOCHS = 15


def exact_cost(totals: Totals) -> float:
    columns = max(len(totals.x.scale), len(totals.z.scale))
    pairs = totals.entries**2 / sum(totals.shard_rows)
    # Dense rows go through matrix products, which do about 20 additions in the time of a sparse one.
    dense_pairs = sum(totals.shard_rows) * (len(totals.x.scale) + len(totals.z.scale)) ** 2
    passes = dense_pairs / 20 if pairs > dense_pairs / 16 else pairs / 2
    return passes + DENSE_SOLVE_COST * columns**3 if columns <= MAX_COLUMNS else np.inf


def solve(
    method: LinearMethod | None, totals: Totals, shards: Shards, seed: int, device: torch.device, draws: int = 0
) -> tuple[LinearMethod, Answer]:
    """With no method, the quickest. `draws` is the number of bootstrap fits."""
    totals.check(int(totals.z.live.sum()))
    solved = partial(_solved, totals=totals, shards=shards, seed=seed, device=device, diagnose=True)
    method, answer = (method, solved(method)) if method else _quickest(totals, solved)
    return method, _bootstrapped(method, answer, totals, shards, seed, device, draws) if draws else answer


def _quickest(totals: Totals, solved: Callable[[LinearMethod], Answer]) -> tuple[LinearMethod, Answer]:
    """The exact solve, which also gives standard errors, unless it would take a few seconds and be the slower.

    Then L-BFGS, which wins where the loss is well conditioned. Where it is not, stochastic steps do, given enough rows.
    """
    if exact_cost(totals) <= max(4 * SECOND, ITERATIVE_PASSES * totals.entries):
        return TwoSLS(), solved(TwoSLS())
    sketched = totals.rows * min(0.5, iterative.SKETCH_ENTRIES / totals.entries)
    if sketched < STOCHASTIC_ROWS * len(totals.x.scale):
        return LBFGS(), solved(LBFGS())
    trial = solved(LBFGS(epochs=TRIAL_EPOCHS))
    return (LBFGS(), trial) if trial.converged else (Pairwise(), solved(Pairwise()))


def _bootstrapped(
    method: LinearMethod, answer: Answer, totals: Totals, shards: Shards, seed: int, device: torch.device, draws: int
) -> Answer:
    mean, squares, converged = np.zeros(len(totals.x.scale) + 1), np.zeros(len(totals.x.scale) + 1), True
    centre = np.r_[answer.function.coef, answer.function.intercept]
    if isinstance(method, Iterative) and answer.diagnostics["ridge"]:
        method = replace(method, ridge=answer.diagnostics["ridge"])
    for draw in progress.steps("bootstrap", draws):
        weighted = _reweighted(shards, (seed, draw))
        other = _solved(method, Totals.of(totals.layout, weighted), weighted, seed, device, diagnose=False)
        change = np.r_[other.function.coef, other.function.intercept] - centre
        mean, squares, converged = mean + change / draws, squares + change**2 / draws, converged and other.converged
    errors = np.sqrt((squares - mean**2).clip(min=0) * draws / (draws - 1))
    notes = [note for note in answer.notes if not note.startswith("Standard errors")]
    return replace(
        answer,
        function=replace(answer.function, errors=errors, covariance=None),
        flags=answer.flags + ["some bootstrap fits did not converge. Raise the solver's epochs."] * (not converged),
        notes=[f"Standard errors are from {draws} Bayesian-bootstrap fits.", *notes],
        diagnostics=answer.diagnostics | {"bootstrap_draws": draws},
    )


def _solved(
    method: LinearMethod, totals: Totals, shards: Shards, seed: int, device: torch.device, diagnose: bool
) -> Answer:
    if isinstance(method, TwoSLS):
        if method != TwoSLS():
            raise InputError("TwoSLS's settings are for policy evaluation, and a regression is exact; leave them out")
        solved = TwoStage(totals, shards)
        return solved.answer() if diagnose else Answer(solved.linear)
    answer = iterative.solve(method, totals, shards, seed, device)
    if not diagnose:
        return answer
    if exact_cost(totals) > max(SECOND / 4, 10 * totals.entries):
        untested = "With this many columns, the instruments' strength is not tested."
        return replace(answer, notes=[*answer.notes, untested])
    identified, flags, diagnostics = TwoStage(totals, shards).first_stage()
    flags = list(dict.fromkeys(flags + answer.flags))
    return replace(answer, identified=identified, flags=flags, diagnostics=answer.diagnostics | diagnostics)


def _reweighted(shards: Shards, seed: tuple[int, int]) -> Shards:
    """Each row's weight, or each cluster's, times an exponential draw."""
    loaders = [partial(_with_draws, piece, seed, index) for index, piece in enumerate(shards.pieces)]
    return replace(shards, pieces=[load() for load in loaders] if iterative.in_memory(shards) else loaders)


def _with_draws(piece: Rows | Callable[[], Rows], seed: tuple[int, int], index: int) -> Rows:
    rows = piece if isinstance(piece, Rows) else piece()
    if rows.cluster is None:
        draws = np.random.default_rng([*seed, index]).exponential(size=len(rows.y))
    else:
        draws = np.random.default_rng(seed).exponential(size=int(rows.cluster.max()) + 1)[rows.cluster.numpy()]
    return rows._replace(weight=rows.weight * torch.from_numpy(draws))
