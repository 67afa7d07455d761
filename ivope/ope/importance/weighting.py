"""What `ips`, `snips` and `dr` share: the ratios along each episode, the interval and the flags."""

from dataclasses import dataclass, replace

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.importance import weights
from ivope.ope.importance.sums import Steps, Sum, per_decision
from ivope.ope.study import Finding, Study
from ivope.ope.uncertainty import Uncertainty, Z, effective_rows, student

LEAST_EPISODES = 20
LEAST_FORESEEN = 2
MOST_UNKNOWN = 0.05  # of the rewards' range
MOST_DRAWS = 16


@dataclass(frozen=True, eq=False)
class Weighting:
    """A study's episodes, and the ratio `[kernels, n]` of each row. Discrete actions have one, with no kernel."""

    study: Study
    steps: Steps
    ratios: np.ndarray

    @classmethod
    def of(cls, study: Study) -> "Weighting":
        log = study.log
        ids, first = np.unique(log.episode, return_index=True)
        if log.start_episode is not None:
            first = first[np.isin(ids, log.start_episode)]
        steps = Steps.of(first, log.successor, log.terminated, log.returns.length(1e-12))
        return cls(study, steps, study.once("ratios", lambda: _ratios(study)))

    @property
    def first(self) -> np.ndarray:
        return self.steps.rows[: self.steps.edges[1]]

    def finding(self, y: np.ndarray, normalise: bool, starts: np.ndarray | None = None) -> Finding:
        """From `y` at each place of `steps`: rewards, or TD errors if `starts` holds V at each episode's start."""
        study, log, steps = self.study, self.study.log, self.steps
        own = log.weight[self.first] / log.weight[self.first].sum()
        found, *others = (per_decision(steps, each[steps.rows], y, log.gamma, normalise, own) for each in self.ratios)
        modelled = 0.0 if starts is None else float(own @ starts)
        value = found.value + (_beyond_records(found, log) if starts is None else modelled)
        influence = found.influence + (0 if starts is None else own * (starts - modelled))

        rows, count = np.zeros(len(log)), len(own)
        rows[self.first] = influence * student(count) * np.sqrt(count / max(count - 1, 1))
        used = y[found.weights > 0]
        variance = float(used.var()) if len(used) else 0.0
        spread = weights.guarded(Uncertainty(rows, np.zeros(0)), found.weights, variance, log.reward)

        matter = log.gamma ** np.arange(len(steps)) * np.diff(steps.edges)
        mean_weight = float(matter @ found.mean_weight / matter.sum())
        effective = float(matter.sum() / (matter @ (1 / found.effective.clip(1)))) * bool(len(used))
        estimated, flags = study.shared.behaviour.estimated, []
        if abs(mean_weight - 1) > weights.WEIGHT_TOLERANCE:
            flags.append(weights.mean_weight_flag(mean_weight, estimated))
        unknown, cause = _unknown(found, steps, log, self.ratios[0][steps.rows])
        unknown /= 1 + normalise  # normalised weights keep some estimate of it, and plain ones may lose it all
        lacking, gaps = weights.unsupported(log, self.ratios[0], _unlogged(study), matter.sum() / count)
        if unknown > MOST_UNKNOWN * log.span:
            flags.append(cause)
        flags += gaps
        blur = _blur(found, others)
        if blur > 2 * Z * spread.deviation + 0.02 * log.span:
            flags.append(
                "The answer depends on the kernel's width, as at a step in the reward. Use the auto estimator."
            )
        if log.start_episode is None and starts_differ(log, self.first):
            flags.append("The logged episodes do not start from initial_obs. Use the auto estimator.")
            unknown = log.span
        reach = unknown + blur + lacking * log.span
        spread = replace(spread, down=spread.down + reach, up=spread.up + reach)
        diagnostics = {"effective_rows": effective, "mean_weight": mean_weight, "estimated_propensities": estimated}
        return Finding(value, None, spread, flags, diagnostics, why=f"the {weights.source(estimated)}.")


def _ratios(study: Study) -> np.ndarray:
    """For continuous actions: under the chosen kernel, one twice as wide, and one a quarter as wide."""
    log, rng, logged = study.log, np.random.default_rng(study.seed), study.shared.behaviour.logged
    if log.n_actions:
        return (logged_chances(study, rng) / logged)[None]
    draws = [log.ask(study.policy, log.obs, rng) for _ in range(min(study.draws(log.obs, 10**6), MOST_DRAWS))]
    width = weights.bandwidth(log.action, draws[0])
    each = [[weights.kernel_ratio(log.action, one, logged, k * width) for k in (1, 2, 0.25)] for one in draws]
    return np.mean(each, axis=0)


def logged_chances(study: Study, rng: np.random.Generator) -> np.ndarray:
    """The policy's chance of each logged action `[n]`."""
    log = study.log

    def asked(part: slice) -> np.ndarray:
        obs = log.obs[part]
        chances = study.chances(obs, rng) if study.samples else log.ask(study.policy, obs, rng, np.float64)
        return chances[np.arange(len(obs)), log.action[part]]

    return np.concatenate([asked(part) for part in chunks(len(log), (log.n_actions or 1) // 2)])


def _unlogged(study: Study) -> np.ndarray:
    """The policy's mean chance of each action `[A]`, if there is any that the log never holds."""
    log = study.log
    if log.n_actions is None or np.bincount(log.action, minlength=log.n_actions).all():
        return np.zeros(log.n_actions or 0)
    obs = log.obs[spread_rows(len(log), 20_000)]
    return study.chances(obs, np.random.default_rng(study.seed)).mean(0)


def starts_differ(log: Log, first: np.ndarray) -> bool:
    """Whether the start states that were given are unlike those of the rows `first`, in any column's mean or spread."""
    given, logged = (obs[:, log.layout.features].astype(np.float64) for obs in (log.start_obs, log.obs[first]))
    centre = logged.mean(0)
    given, logged = (np.column_stack([x, np.abs(x - centre)]) for x in (given, logged))
    error = np.sqrt(given.var(0) / len(given) + logged.var(0) / len(logged))
    return bool((np.abs(given.mean(0) - logged.mean(0)) > 4 * error + 1e-6 * np.abs(logged).mean(0)).any())


def _beyond_records(found: Sum, log: Log) -> float:
    """What is earned past the longest record, if rewards and ends go on as in the later half of the steps."""
    done, late = len(found.means), slice(len(found.means) // 2, None)
    left, alive = log.returns.length(1e-12) - done, found.alive[late].sum()
    if left <= 0 or not found.goes_on[-1] > 0:
        return 0.0
    decay = log.gamma * found.goes_on[late].sum() / alive
    steps = left if decay > 1 - 1e-12 else (1 - decay**left) / (1 - decay)
    return float(log.gamma**done * found.goes_on[-1] * steps * found.means[late].sum() / alive)


def _unknown(found: Sum, steps: Steps, log: Log, ratio: np.ndarray) -> tuple[float, str]:
    """The range of what may be earned once the records stop, or the weight has gathered on a few episodes; and why."""
    count, horizon = int(steps.edges[1]), log.returns.horizon
    # A log seldom holds the long episodes that would weigh most, so their effective number is foreseen from one step's.
    recorded, kept = np.diff(steps.edges), effective_rows(ratio) / len(ratio)
    foreseen = recorded * kept ** np.arange(1, len(steps) + 1)
    thin = (found.effective < min(LEAST_EPISODES, count / 4)) | (foreseen < np.minimum(LEAST_FORESEEN, recorded / 4))
    step = int(thin.argmax()) if thin.any() else len(steps)
    if horizon and step >= horizon:
        return 0.0, ""
    alive = found.goes_on[step - 1] if step else 1.0
    if thin.any():
        alive = min(max(alive, recorded[step] / count), 1.0)
    low, high = replace(log.returns, horizon=horizon and horizon - step).likely_bounds(log.reward, log.terminated)
    left = min(found.effective[step], foreseen[step]) if thin.any() else 0
    when = f"from step {step + 1} on, " if len(steps) > 1 else ""
    cause = (
        f"Heavy weights: {when}the estimate rests on the equivalent of {left:.0f} of the {count:,} "
        "episodes. Use the auto estimator, or log a policy nearer this one."
        if thin.any()
        else f"The records stop after {step:,} steps, and later ones still count. Give a horizon, or use auto."
    )
    lifetime = 2 / max(1 - log.gamma * (1 - log.terminated.mean()), 1e-12)  # twice the log's, in discounted steps
    width = min(high - low, lifetime * (max(log.reward.max(), 0) - min(log.reward.min(), 0)))
    return float(log.gamma**step * alive * width), cause


def _blur(found: Sum, others: list[Sum]) -> float:
    """The kernel's bias: a third of what doubling it adds, if the reward is smooth; more, if narrowing it tells."""
    if not others:
        return 0.0
    wide, narrow = others
    gap, noise = abs(narrow.value - found.value), float(np.linalg.norm(narrow.influence - found.influence))
    return abs(wide.value - found.value) / 3 + (2 * gap if gap > 3 * noise else 0.0)
