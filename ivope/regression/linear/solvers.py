"""Linear regression: the choice of solver, and the Bayesian bootstrap."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ivope import progress
from ivope.iv import LBFGS, Pairwise
from ivope.iv.sparse import Iterative, Rows, Shards
from ivope.regression.answer import Answer
from ivope.regression.data.inputs import Inputs
from ivope.regression.linear import inference, iterative, matrix_free
from ivope.regression.linear.exact import MAX_COLUMNS, TwoStage
from ivope.regression.linear.totals import Totals

LinearMethod = inference.Exact | Iterative

# Costs in additions to a sparse sum, of which a core makes about a thousand million a second.
SECOND = 10**9
DENSE_SOLVE_COST = 0.5
ITERATIVE_PASSES = 100
# Stochastic steps repay their sketch when it holds this many rows for each column.
STOCHASTIC_ROWS = 50
TRIAL_EPOCHS = 15
CPU = torch.device("cpu")


def exact_cost(totals: Totals) -> float:
    columns = max(len(totals.x.scale), len(totals.z.scale))
    pairs = totals.entries**2 / sum(totals.shard_rows)
    # Dense rows go through matrix products, which do about 20 additions in the time of a sparse one.
    dense_pairs = sum(totals.shard_rows) * (len(totals.x.scale) + len(totals.z.scale)) ** 2
    passes = dense_pairs / 20 if pairs > dense_pairs / 16 else pairs / 2
    return passes + DENSE_SOLVE_COST * columns**3 if columns <= MAX_COLUMNS else np.inf


@dataclass(frozen=True, eq=False)
class Line:
    """A linear problem, ready to be solved."""

    totals: Totals
    shards: Shards
    correction: str = "auto"
    seed: int = 0
    device: torch.device = CPU

    @classmethod
    def of(cls, inputs: Inputs, correction: str = "auto") -> "Line":
        shards = Shards([inputs.rows()])
        return cls(Totals.of(inputs.layout, shards), shards, correction)

    def solve(self, method: LinearMethod | None = None, draws: int = 0) -> tuple[LinearMethod, Answer]:
        """With no method, the quickest that is unbiased. `draws` is the number of bootstrap fits."""
        totals = self.totals
        totals.check(int(totals.z.live.sum()))
        # The exact solve gives the most tests, so it is taken unless it would need a few seconds and be the slower.
        quick = exact_cost(totals) <= max(4 * SECOND, ITERATIVE_PASSES * totals.entries)
        if isinstance(method, Iterative) or (method is None and not quick):
            method, answer = self._iterated(method)
        else:
            stage = TwoStage(totals, self.shards)
            cautious, method = method is None, method or inference.unbiased_method(stage)
            answer = inference.answer(method, stage, self.correction, cautious)
        return method, self._bootstrapped(method, answer, draws) if draws else answer

    def _iterated(self, method: Iterative | None) -> tuple[Iterative, Answer]:
        """L-BFGS wins where the loss is well conditioned. Where it is not, stochastic steps do, given enough rows."""
        totals, solved = self.totals, None
        if method is None:
            method, sketched = LBFGS(), totals.rows * min(0.5, iterative.SKETCH_ENTRIES / totals.entries)
            if sketched >= STOCHASTIC_ROWS * len(totals.x.scale):
                trial = self._descended(LBFGS(epochs=TRIAL_EPOCHS))
                method, solved = (method, trial) if trial.answer.converged else (Pairwise(), None)
        solved = solved or self._descended(method)
        cheap = exact_cost(totals) <= max(SECOND / 4, 10 * totals.entries)
        return method, matrix_free.tested(solved, totals, self.shards, self.correction, cheap)

    def _descended(self, method: Iterative) -> iterative.Solved:
        return iterative.solve(method, self.totals, self.shards, self.seed, self.device)

    def _bootstrapped(self, method: LinearMethod, answer: Answer, draws: int) -> Answer:
        centre = np.r_[answer.function.coef, answer.function.intercept]
        mean, squares, converged = np.zeros(len(centre)), np.zeros(len(centre)), True
        if isinstance(method, Iterative) and answer.diagnostics["ridge"]:
            method = replace(method, ridge=answer.diagnostics["ridge"])
        for draw in progress.steps("bootstrap", draws):
            shards = self.shards.changed(partial(_with_draws, (self.seed, draw)), range(len(self.shards.pieces)))
            totals = Totals.of(self.totals.layout, shards)
            if isinstance(method, Iterative):
                other = iterative.solve(method, totals, shards, self.seed, self.device).answer
            else:
                other = Answer(totals.line(inference.estimated(method, TwoStage(totals, shards))[0].theta))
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
            effect=None,
        )


def _with_draws(seed: tuple[int, int], rows: Rows, index: int) -> Rows:
    """Each row's weight, or each cluster's in each way, times an exponential draw."""
    if rows.cluster is None:
        draws = np.random.default_rng([*seed, index]).exponential(size=len(rows.y))
    else:
        ways = enumerate(rows.cluster.numpy().T[:2])
        draws = np.prod([np.random.default_rng([*seed, k]).exponential(size=way.max() + 1)[way] for k, way in ways], 0)
    return rows._replace(weight=rows.weight * torch.from_numpy(draws))
