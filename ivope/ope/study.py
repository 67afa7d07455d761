"""One question about one policy, what an evaluator finds, and the protocol between them."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch

from ivope.iv import Fit
from ivope.numerics.isolation import isolated
from ivope.ope.data.log import Log
from ivope.ope.data.observations import Observations
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.shared import Shared
from ivope.ope.uncertainty import Uncertainty

T = TypeVar("T")


class Question(NamedTuple):
    """What is summed, as a column of `Log.signals`, and from which segment's start states. None is all of them."""

    signal: int = 0
    segment: int | None = None

    @staticmethod
    def all_of(log: Log) -> "list[Question]":
        """The reward, each outcome, and the reward in each segment."""
        signals = [Question(signal) for signal in range(1 + len(log.outcomes))]
        return signals + [Question(0, segment) for segment in range(len(log.segments))]


@dataclass(frozen=True, eq=False)
class Study:
    """A policy, a log and a question. An outcome stands as the reward in `log`, and a segment as its start states.

    `following` is the next policy's study, whose slow parts may be started early.
    """

    whole: Shared
    policy: Policy
    question: Question = field(default_factory=Question)
    kept: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    following: "Study | None" = field(default=None, repr=False)

    def about(self, question: Question) -> "Study":
        return replace(self, question=question)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed once for all the questions about this policy."""
        if key not in self.kept:
            # What a policy draws from the global generators must not depend on which estimator asked first.
            with isolated(self.seed):
                self.kept[key] = make()
        return self.kept[key]

    @property
    def shared(self) -> Shared:
        """The work that policies share, for this question's reward."""
        signal = self.question.signal
        return self.whole.for_outcome(list(self.whole.log.outcomes)[signal - 1]) if signal else self.whole

    @cached_property
    def log(self) -> Log:
        segment = self.question.segment
        return self.shared.log if segment is None else self.shared.log.of_segment(segment)

    @property
    def seed(self) -> int:
        return self.whole.seed

    @property
    def device(self) -> torch.device:
        return self.whole.device

    @property
    def gamma(self) -> float:
        return self.log.gamma

    @property
    def horizon(self) -> int | None:
        return self.log.returns.horizon

    @cached_property
    def data(self) -> Transitions:
        """The caller's log: with the outcome as its reward, or with only the segment's episodes."""
        data, (signal, segment) = copy.copy(self.log.data), self.question
        if signal:
            data.reward = list(data.outcomes.values())[signal - 1]
        if segment is not None:
            data = data.of_segment(self.log.segments[0])
        return data

    def act(self, obs: Observations, rng: np.random.Generator | None = None) -> np.ndarray:
        """The checked policy, on observations like `data.obs`: probabilities `[n, A]`, or actions `[n, k]`."""
        rng = rng or self.once("generator", lambda: np.random.default_rng(self.seed))
        return self.log.ask(self.policy, self.log.flat(obs), rng)

    @property
    def samples(self) -> bool:
        """Whether the policy answers the same observation in different ways."""

        def probe() -> bool:
            obs, rng = self.log.obs, np.random.default_rng(self.seed)
            obs = obs[rng.integers(len(obs), size=500)]
            return not np.array_equal(self.log.ask(self.policy, obs, rng), self.log.ask(self.policy, obs, rng))

        return self.once("samples", probe)

    def draws(self, obs: np.ndarray, wanted: int = 100_000) -> int:
        """How often to ask at each of `obs`, so that a policy that samples makes about `wanted` draws."""
        return math.ceil(min(wanted, 100 * wanted / obs.shape[1]) / len(obs)) if self.samples else 1

    def chances(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each discrete action's chance at flat observations `[n, A]`, averaged over draws where the policy samples."""
        draws = self.draws(obs)
        if draws == 1:
            return self.log.ask(self.policy, obs, rng)
        return self.log.ask(self.policy, np.tile(obs, (draws, 1)), rng).reshape(draws, len(obs), -1).mean(0)


@dataclass(frozen=True, eq=False)
class Finding:
    """An unclipped value. Any flag makes it unreliable. `fit` is Q on flat observations."""

    value: float
    fit: Fit | None = None
    uncertainty: Uncertainty | None = None
    flags: list[str] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    chosen: str | None = None
    why: str | None = None


@runtime_checkable
class Evaluator(Protocol):
    """An estimator of policies' values. It sees several policies at once, so that it can share work among them."""

    @property
    def name(self) -> str: ...

    def find(self, studies: Sequence[Study]) -> Sequence[Finding | float | tuple[float, float, float]]:
        """A value, or `(value, low, high)`, for each study.

        A study has `data`, `act` (the checked policy), `gamma`, `horizon` and `seed`. `study.shared.once(key, make)`
        keeps work for the log's other policies.
        """
