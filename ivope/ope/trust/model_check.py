"""The learned model, tried on rows that it was not trained on, in the one direction that moves a policy's value.

Its error in the value is the sum, over the policy's visits, of the real backup r + gamma V(s') less the model's.
An approximate V serves, since its own error enters both backups and largely cancels.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ivope.iv import KIV, Fit, Scaled, visit_ratio
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import generator_for, spread_rows
from ivope.ope.bellman import simulated_problem
from ivope.ope.data.policies import draw_actions
from ivope.ope.model.dynamics import MEMBERS, Dynamics
from ivope.ope.model.rollouts import Visits
from ivope.ope.study import Study

ROWS_PER_MEMBER = 6000
DRAWS = 3
EXPLORATION = 0.15


@dataclass(frozen=True, eq=False)
class ModelCheck:
    """The evidence from held-out rows.

    Attributes:
        bias, bias_error: the truth less the model's value, as these rows measure it, and its standard error.
        influence: each row's influence on any estimate that trusts the rows where the policy goes.
        ratio: the policy's discounted visits over the log's, for each row.
        fit: the approximate Q.
    """

    bias: float
    bias_error: float
    influence: np.ndarray
    ratio: np.ndarray
    fit: Fit


def check_model(study: Study, dynamics: Dynamics, visits: Visits) -> ModelCheck:
    log, generator = study.log, generator_for(study.seed, study.device)
    fit, ratio = _model_q(study, dynamics, visits, generator), _ratio(study, visits)
    folds = [np.flatnonzero(dynamics.fold == member) for member in range(MEMBERS)]
    folds = [fold if len(fold) else np.arange(len(log)) for fold in folds]  # a log of a few rows
    count = min(ROWS_PER_MEMBER, 2**22 // log.obs.shape[1], *map(len, folds))
    rows = np.concatenate([fold[spread_rows(len(fold), count)] for fold in folds])

    def value(obs: np.ndarray) -> np.ndarray:
        # The same draws each time, so that a sampling policy's noise cancels.
        term = log.choice_term(obs, log.ask(study.policy, obs, np.random.default_rng(study.seed)))
        return np.clip(fit.apply((term,)), *log.bounds)

    steps = [dynamics.step(log.obs[rows], log.action[rows], generator) for _ in range(DRAWS)]
    modelled = np.array([step.reward[:, 0] + log.gamma * step.survival * value(step.next_obs) for step in steps])
    real = log.reward[rows] + log.gamma * ~log.terminated[rows] * value(log.next_obs[rows])
    terms = (log.weight * ratio)[rows] * (real - modelled.mean(0))

    influence = np.zeros(len(log))
    drawn_noise = np.mean((log.weight * ratio)[rows] ** 2 * modelled.var(0, ddof=1)) / DRAWS
    logged_share = max(1 - drawn_noise / max(terms.var(), 1e-300), 0.1)
    influence[rows] = (terms - terms.mean()) * np.sqrt(logged_share / len(rows) / len(log))
    # The value is the median member's, and so is its bias. A median is a fifth noisier than a mean.
    bias = float(np.median(terms.reshape(MEMBERS, -1).mean(1)))
    return ModelCheck(bias, 1.2 * float(terms.std() / np.sqrt(len(rows))), influence, ratio, fit)


def _model_q(study: Study, dynamics: Dynamics, visits: Visits, generator: torch.Generator) -> Fit:
    """Q in the model, by kernel IV on simulated steps from the policy's own visits, which keeps the fit stable."""
    log, rng = study.log, np.random.default_rng(study.seed)
    action = log.ask(study.policy, visits.obs, rng)
    action = draw_actions(action, rng) if log.n_actions else action
    others = rng.random(len(action)) < EXPLORATION
    action[others] = log.action[rng.integers(len(log), size=others.sum())]
    problem = simulated_problem(log, study.policy, dynamics, visits.obs, action, study.problem.target, generator)
    scaled = Scaled.of(problem, study.device, units=Scaled.of(study.problem, study.device))
    return KIV(centres=200, ridge2=2e-4).fit_one(scaled, generator)


def _ratio(study: Study, visits: Visits) -> np.ndarray:
    log, scaled = study.log, Scaled.of(study.problem, study.device)
    term = log.choice_term(visits.obs, log.ask(study.policy, visits.obs, np.random.default_rng(study.seed)))
    ratio = visit_ratio(scaled, (), floats(scaled.whitener(term.points.values), study.device)).double().cpu().numpy()
    return ratio * visits.weight.sum() / max(np.mean(ratio * log.weight), 1e-300)
