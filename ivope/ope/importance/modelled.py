"""One policy on a one-step log, as the reward model sees it."""

from dataclasses import dataclass

import numpy as np
import scipy.special

from ivope.ope.importance import glm, weights
from ivope.ope.importance.choices import Choices
from ivope.ope.importance.rewards import RewardModel, states, tree_member
from ivope.ope.study import Study
from ivope.ope.supervised.folds import convex_weights, held_out
from ivope.ope.uncertainty import effective_rows

EDGE = 1e-4  # keeps log-odds finite
MOST_CHANCES = 2_000_000  # rows x actions, up to which the logger's chances are listed
NEAREST = 20


@dataclass(frozen=True, eq=False)
class Modelled:
    """Held-out predictions, `[n]` each.

    Attributes:
        values, residual: the policy's mean reward in each state, and each logged reward less its prediction.
        variance: the predicted square of each residual.
        doubt: for continuous actions, how far the value moves if the nearest logged actions stand for the policy's.
    """

    values: np.ndarray
    residual: np.ndarray
    variance: np.ndarray
    doubt: float = 0.0


def choices_of(study: Study) -> Choices:
    return study.once(Choices, lambda: Choices.of(study))


def reward_model(study: Study) -> RewardModel:
    return study.shared.once(RewardModel, lambda: RewardModel.fit(study.shared.log, study.seed))


def logger_chances(study: Study) -> np.ndarray | None:
    """The logger's held-out chances `[n, A]`, unless they are known to be even or would cost too much."""
    log, behaviour = study.log, study.shared.behaviour
    if not log.n_actions or len(log) * log.n_actions > MOST_CHANCES:
        return None
    if log.propensity is not None and np.allclose(log.propensity, 1 / log.n_actions, rtol=0.01):
        return None
    return study.whole.once("logger's chances", lambda: behaviour.held_out(np.arange(len(log))))


@dataclass(frozen=True, eq=False)
class Pairs:
    """The model's answers for the n logged pairs of a row and an action, and then for the policy's."""

    model: RewardModel
    choices: Choices
    rows: np.ndarray
    action: np.ndarray
    answers: np.ndarray
    amount: np.ndarray

    @classmethod
    def of(cls, study: Study) -> "Pairs":
        model, choices, log = reward_model(study), choices_of(study), study.log
        rows, action = np.r_[np.arange(len(log)), choices.rows], np.concatenate([log.action, choices.action])
        return cls(model, choices, rows, action, *model.ask(rows, action))

    def plain(self) -> Modelled:
        """By the shared model, which knows nothing of the policy."""
        return self._modelled(self.answers @ self.model.shares)

    def informed(self, study: Study) -> Modelled:
        """By that model refitted with what the policy knows."""
        return self._by_preferences(study) if study.log.n_actions else self._by_offsets()

    def _by_preferences(self, study: Study) -> Modelled:
        """A policy's preference for an action is evidence about its reward, and so is the logger's.

        Both are functions of the state, so they may be features of a small regression that starts from the stack.
        """
        model, log, choices = self.model, self.model.log, self.choices
        answers = np.column_stack([self.answers @ model.shares, self.answers[:, 1:]])
        answers = scipy.special.logit(answers.clip(EDGE, 1 - EDGE)) if model.binary else answers
        stack, sample = answers[:, 0], model.folds.sample
        columns = [stack - stack[0], answers[:, 1:] - stack[:, None], np.r_[choices.logged_scores, choices.scores]]
        if (chances := logger_chances(study)) is not None:
            logs = np.log(chances + EDGE)
            columns += [chances[self.rows, self.action], logs[self.rows, self.action] - logs.mean(1)[self.rows]]
        features = np.column_stack([np.ones(len(stack)), *columns])
        centre, spread = features[sample, 1:].mean(0), features[sample, 1:].std(0)
        features[:, 1:] -= centre
        features[:, 1:] /= np.where(spread > 1e-5 * np.abs(centre) + 1e-300, spread, np.inf)
        groups, one = np.minimum(np.arange(features.shape[1]), 1), np.zeros(len(sample), int)
        data = model.target[sample], log.weight[sample], model.folds, model.binary, stack[sample]
        theta = glm.cross_fitted(features[sample], groups, one, 1, *data)[:, 0]
        scores = stack + (features @ theta.T)[np.arange(len(stack)), model.folds.fold[self.rows]]
        return self._modelled(scipy.special.expit(scores) if model.binary else scores)

    def _by_offsets(self) -> Modelled:
        """Trees on the action less the policy's join the stack, which is weighted anew on the rows near the policy.

        A step in the reward that the policy follows is then one split.
        """
        model, log, n = self.model, self.model.log, len(self.model.log)
        action, sample = (
            np.column_stack([self.action, self.action - self.choices.action[self.rows]]),
            model.folds.sample,
        )
        data = states(log, sample), action[sample], model.target[sample], model.folds, model.binary
        trees = tree_member(log, *data, max_bin=1023, learning_rate=0.3)
        answers = np.column_stack(
            [self.answers, held_out(trees, model.folds.fold[self.rows], states(log, self.rows), action)]
        )
        offset = log.action - self.choices.action
        order = np.argsort(np.square(offset / offset.std(0).clip(1e-12)).sum(1))
        near = order[: max(n // 4, min(n, 200))]
        found = self._modelled(answers @ convex_weights(answers[near] - model.target[near, None]))
        nearest = order[:NEAREST]
        doubt = abs(float(np.mean((log.reward - found.residual - found.values)[nearest])))
        return Modelled(found.values, found.residual, found.variance, doubt)

    def _modelled(self, target: np.ndarray) -> Modelled:
        model, n = self.model, len(self.model.log)
        mean = model.base + target * self.amount
        residual, paid = model.log.reward - mean[:n], model.target > 0
        if model.binary:
            spread = np.mean(np.square((model.log.reward - model.base - self.amount[:n])[paid]))
            chance = target[:n].clip(0, 1)
            variance = chance * (1 - chance) * self.amount[:n] ** 2 + chance * spread
        else:  # the mean square in each tenth of the predictions, drawn a little to that of all
            tenth = np.searchsorted(np.quantile(mean[:n], np.arange(1, 10) / 10), mean[:n])
            variance = ((np.bincount(tenth, residual**2) + 10 * residual.var()) / (np.bincount(tenth) + 10))[tenth]
        return Modelled(self.choices.mean(mean[n:]), residual, variance)


def ratios_of(study: Study, chosen: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Each row's importance ratio, from the policy's chance of the logged action `[n]`, or its action `[n, k]`.

    The kernel smooths only residuals, so it may widen until it holds enough rows.
    """
    log, logged = study.log, study.shared.behaviour.logged[rows]
    if log.n_actions:
        return chosen / logged
    width = weights.bandwidth(log.action, choices_of(study).action)
    for factor in 1.5 ** np.arange(4):
        ratio = weights.kernel_ratio(log.action[rows], chosen, logged, factor * width)
        if effective_rows(ratio) >= len(log) ** 0.6:
            break
    return ratio
