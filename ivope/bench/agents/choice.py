"""From a training run to the policies that a regime evaluates."""

from itertools import combinations, pairwise

import numpy as np

from ivope import progress
from ivope.bench.agents.agent import Agent
from ivope.bench.agents.network import QPolicy
from ivope.bench.agents.recipe import Recipe
from ivope.bench.tasks import Bsuite
from ivope.bench.tasks.catch import Catch
from ivope.bench.tasks.rollouts import rollout_returns
from ivope.bench.tasks.values import true_values
from ivope.bench.truth import catch_value
from ivope.ope.data.policies import Policy
from ivope.ope.returns import Return

CHECKPOINTS = 5
CHECKPOINT_EPSILON = 0.1
SCREENING_EPISODES = 256
FINALISTS = 4
FINAL_EPISODES = 2048
BISECTIONS = 8

Candidates = dict[str, tuple[int, QPolicy]]  # by name: the steps of training, and the policy


def choose_agents(
    task: Bsuite, recipe: Recipe, regime: str, snapshots: dict[int, QPolicy], seed: int, rng: np.random.Generator
) -> dict[str, Agent]:
    """Picks the regime's policies from a run's snapshots, then values them on episodes that had no say in the pick."""
    with progress.stage("choosing among checkpoints"):
        shared = int(rng.integers(2**31))
        chosen = _best(task, recipe, snapshots, shared) if regime == "near" else _spread(task, snapshots, shared)
    agents = {}
    with progress.stage("measuring true values", len(chosen)) as advance:
        for name, (steps, policy) in chosen.items():
            max_error = recipe.max_error if policy.epsilon else recipe.max_error_greedy
            # Two batches are enough to meet rare falls.
            truths = true_values(task, [Policy(name, policy)], Return(), rng, error=max_error, batches=(2, 10_000))
            agents[name] = Agent(policy, seed, steps, *truths[name])
            advance(1)
    return agents


def _best(task: Bsuite, recipe: Recipe, snapshots: dict[int, QPolicy], seed: int) -> Candidates:
    """The best snapshot, and its stochastic form if the recipe asks for one."""
    latest_first = sorted(snapshots, reverse=True)  # so that a tie goes to the longer trained
    ranked = sorted(latest_first, key=lambda steps: -_score(task, snapshots[steps], SCREENING_EPISODES, seed))
    steps = max(ranked[:FINALISTS], key=lambda steps: _score(task, snapshots[steps], FINAL_EPISODES, seed))
    chosen = {"dqn": (steps, snapshots[steps])}
    if recipe.stochastic_value is not None:
        chosen["stochastic"] = steps, _weakened(task, snapshots[steps], recipe.stochastic_value, seed)
    return chosen


def _weakened(task: Bsuite, policy: QPolicy, value: float, seed: int) -> QPolicy:
    """The policy with the epsilon that brings it down to about `value`, found by bisection."""
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if _score(task, policy.exploring(middle), FINAL_EPISODES, seed) > value:
            low = middle
        else:
            high = middle
    return policy.exploring(round((low + high) / 2, 3))


def _spread(task: Bsuite, snapshots: dict[int, QPolicy], seed: int) -> Candidates:
    """The final snapshot and four earlier ones, such that the two closest in value are as far apart as can be."""
    policies = {steps: policy.exploring(CHECKPOINT_EPSILON) for steps, policy in snapshots.items()}
    score = {steps: _score(task, policy, SCREENING_EPISODES, seed) for steps, policy in policies.items()}
    *earlier, final = policies

    def least_gap(others: tuple[int, ...]) -> float:
        return min(high - low for low, high in pairwise(sorted(score[steps] for steps in (*others, final))))

    chosen = max(combinations(earlier, min(CHECKPOINTS - 1, len(earlier))), key=least_gap)
    return {f"dqn_{steps}_steps": (steps, policies[steps]) for steps in (*chosen, final)}


def _score(task: Bsuite, policy: QPolicy, episodes: int, seed: int) -> float:
    """A quick value. Every candidate meets the same start states."""
    if isinstance(task, Catch):
        return catch_value(task, policy)
    rng = np.random.default_rng(seed)
    return float(rollout_returns(task, Policy("candidate", policy), task.start(episodes, rng), Return(), rng).mean())
