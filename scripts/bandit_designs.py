"""Logged bandits with known values, from obp's generators and from scikit-learn's bundled data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from obp import dataset
from scipy.special import expit, logit, softmax
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from ivope.ope.data.policies import draw_actions

POOL = 100_000


@dataclass
class Case:
    x: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    propensity: np.ndarray
    policy: Callable  # states to chances
    truth: float


def mixed(best, actions, epsilon):
    return (1 - epsilon) * np.eye(actions)[best] + epsilon / actions


def logged(x, logging, draw, policy, truth, rng):
    action, rows = draw_actions(logging, rng), np.arange(len(x))
    return Case(x, action, draw(rows, action).astype(float), logging[rows, action], policy, float(truth))


@cache
def population(function, actions, columns, beta, logger, target, state):
    """The truth is the mean over a pool of states, of which each log is a small sample."""
    binary = function.startswith("logistic")
    source = dataset.SyntheticBanditDataset(
        actions,
        columns,
        "binary" if binary else "continuous",
        getattr(dataset, function + "_reward_function"),
        behavior_policy_function=logger and getattr(dataset, logger + "_behavior_policy"),
        beta=beta,
        random_state=state,
    )
    pool = source.obtain_batch_bandit_feedback(POOL)
    x, mean = pool["context"], pool["expected_reward"]

    def scores(x):  # up to a constant, as obp shifts each batch by its own mean
        mean = source.calc_expected_reward(np.asarray(x, float))
        return logit(mean.clip(1e-15, 1 - 1e-15)) if binary else mean

    if target == "learned":  # a weighted classifier, as obp's IPWLearner is, from 2,000 rows that no log holds
        gain = (pool["reward"] - np.quantile(pool["reward"], 0.1)).clip(0) / pool["pscore"]
        learner = LogisticRegression(max_iter=300).fit(x[:2000], pool["action"][:2000], gain[:2000] / gain.mean())
    policy = {
        "softmax": lambda x: softmax(scores(x), axis=1),
        "greedy": lambda x: mixed(scores(x).argmax(1), actions, 0.1),
        "learned": lambda x: mixed(learner.predict(x), actions, 0.0),
        "uniform": lambda x: np.full((len(x), actions), 1 / actions),
    }[target]
    return x[2000:], mean[2000:], pool["pi_b"][2000:, :, 0], policy, (policy(x) * mean)[2000:].sum(1).mean()


def synthetic(function, actions, columns, beta, logger, target, rows, state, seed):
    x, mean, logging, policy, truth = population(function, actions, columns, beta, logger, target, state)
    rng = np.random.default_rng(seed)
    some = rng.choice(len(x), rows, replace=False)

    def draw(rows, action):
        centre = mean[some[rows], action]
        return rng.random(len(rows)) < centre if function.startswith("logistic") else rng.normal(centre)

    return logged(x[some], logging[some], draw, policy, truth, rng)


def labelled(name, forest, logger_epsilon, epsilon, seed):
    """obp's reduction: a right label pays 1. Both policies learn on 30% of the rows, and the truth is over the rest."""
    x, y = getattr(datasets, "load_" + name)(return_X_y=True)
    rng, actions = np.random.default_rng(seed), y.max() + 1
    train, rest = np.split(rng.permutation(len(x)), [int(0.3 * len(x))])
    logger = make_pipeline(StandardScaler(), LogisticRegression(C=0.01)).fit(x[train], y[train])
    learner = RandomForestClassifier(20, random_state=seed) if forest else LogisticRegression(max_iter=300)
    learner = make_pipeline(StandardScaler(), learner).fit(x[train], y[train])
    x, y = x[rest], y[rest]

    def policy(x):
        return mixed(learner.predict(x), actions, epsilon)

    logging, truth = mixed(logger.predict(x), actions, logger_epsilon), policy(x)[np.arange(len(x)), y].mean()
    return logged(x, logging, lambda rows, action: action == y[rows], policy, truth, rng)


@cache
def shop(level, actions, knows):
    """Conversion chances of about expit(level), and a policy that follows what decides them, blurred, if it `knows`."""
    rng = np.random.default_rng(actions)
    slopes, blur, habit = rng.normal(0, 0.35, (3, 8, actions))

    def policy(x):
        return mixed((x @ (knows * slopes + blur)).argmax(1), actions, 0.05)

    x = rng.normal(size=(4 * POOL, 8))
    return slopes, habit, policy, (policy(x) * expit(level + x @ slopes)).sum(1).mean()


def sparse(level, actions, skew, seed, knows=1.0):
    """10,000 rows of clicks, or of lognormal revenue if `skew`."""
    slopes, habit, policy, truth = shop(level, actions, knows)
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(10_000, 8))

    def draw(rows, action):
        bought = rng.random(len(x)) < expit(level + x @ slopes)[rows, action]
        return bought * rng.lognormal(-(skew**2) / 2, skew, len(x))

    return logged(x, softmax(x @ habit, axis=1), draw, policy, truth, rng)


def hidden(strength, seed):
    """The logger saw a feature that the log lacks, and gave action 1 to those who would have paid more anyway."""
    rng = np.random.default_rng(seed)
    x, unseen = rng.normal(size=(5000, 4)), rng.normal(size=5000)
    logging = 0.85 * softmax(np.outer(2 * unseen, [0, 1, -1]), axis=1) + 0.05

    def draw(rows, action):
        return strength * unseen + x[:, 1] + 0.5 * x[:, 0] * (action == 1) + rng.normal(size=len(x))

    return logged(x, logging, draw, lambda x: mixed((x[:, 0] > 0) * 1, 3, 0.0), 0.5 / np.sqrt(2 * np.pi), rng)


def per_action(make, case):
    models = [make().fit(case.x[case.action == a], case.reward[case.action == a]) for a in range(4)]
    return lambda x: np.argmax([model.predict(x) for model in models], axis=0)


LEARNERS = {
    "ridge": Ridge,
    "tree of depth 3": partial(DecisionTreeRegressor, max_depth=3, min_samples_leaf=30),
    "forest": partial(RandomForestRegressor, 10, min_samples_leaf=5, max_features=0.4, random_state=0),
    "boosted trees": partial(HistGradientBoostingRegressor, max_iter=20),
    "network": partial(MLPRegressor, hidden_layer_sizes=32, solver="lbfgs", max_iter=60, random_state=0),
}


def fitted(learner, own, seed):
    """Four actions that differ little, and the best by a model of each: fitted on this log if `own`, or on another."""
    rng, slopes = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 0.05, (8, 4))

    def log():
        x = rng.normal(size=(4000, 8))
        noisy = x[:, :1] / 2 + x @ slopes + rng.normal(size=(4000, 1))
        return logged(x, np.full((4000, 4), 0.25), lambda rows, action: noisy[rows, action], None, 0, rng)

    case, x = log(), rng.normal(size=(20_000, 8))
    case.policy = per_action(LEARNERS[learner], case if own else log())
    case.truth = (x @ slopes)[np.arange(len(x)), case.policy(x)].mean()
    return case


# The estimator was developed on the first part. The second was run only once it was fixed.
TUNING = {
    "logistic, softmax": partial(synthetic, "logistic", 10, 5, -3, None, "softmax", 5000, 1),
    "logistic, learned": partial(synthetic, "logistic", 10, 5, 1, "linear", "learned", 5000, 2),
    "linear, greedy": partial(synthetic, "linear", 10, 5, 1, "linear", "greedy", 3000, 3),
    "polynomial, learned": partial(synthetic, "polynomial", 5, 4, 0, None, "learned", 3000, 4),
    "logistic sparse, greedy": partial(synthetic, "logistic_sparse", 10, 5, 1, None, "greedy", 3000, 5),
    "digits, forest": partial(labelled, "digits", True, 0.2, 0.1),
    "breast cancer": partial(labelled, "breast_cancer", False, 0.4, 0.1),
    "1% clicks": partial(sparse, -5.0, 10, 0.0),
    "skewed revenue": partial(sparse, -4.0, 20, 1.2),
    "1% clicks, blind policy": partial(sparse, -5.0, 15, 0.0, knows=0.0),
    "hidden feature": partial(hidden, 1.0),
}
SET_ASIDE = {
    "logistic, 30 actions": partial(synthetic, "logistic", 30, 8, 2, "linear", "greedy", 10_000, 6),
    "logistic polynomial, learned": partial(synthetic, "logistic_polynomial", 6, 3, -1, None, "learned", 4000, 7),
    "linear, uniform": partial(synthetic, "linear", 8, 10, 1, None, "uniform", 4000, 8),
    "sparse, softmax": partial(synthetic, "sparse", 6, 4, 0.5, "polynomial", "softmax", 5000, 9),
    "digits, uniform logger": partial(labelled, "digits", False, 1.0, 0.3),
    "wine, forest": partial(labelled, "wine", True, 0.3, 0.1),
    "iris": partial(labelled, "iris", False, 0.5, 0.2),
    "1% clicks, 30 actions": partial(sparse, -5.0, 30, 0.0),
    "very skewed revenue": partial(sparse, -3.5, 5, 1.6),
    "faint hidden feature": partial(hidden, 0.15),
}
