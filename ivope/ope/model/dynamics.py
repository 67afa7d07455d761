"""One learned model of (s', r, terminated) given (s, a), which serves every policy."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope.nn.density import Density
from ivope.nn.ensemble import FOLDS, Rows, folds
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import generator_for, spread_rows
from ivope.numerics.whitening import Whitener
from ivope.ope.data.log import Log
from ivope.ope.model.heads import Head, fit_ending, fit_reward
from ivope.ope.model.state_space import StateSpace

MEMBERS = FOLDS
ROUNDING = 3e-7  # of float32


def steps_for(log: Log, most: int) -> int:
    """A log of fewer than 100,000 rows gets fewer training steps, and a very short one fewer still."""
    return round(most * min(1, len(log) / 100_000) ** 0.3 * min(1, max(len(log), 1000) / 8000) ** 0.5)


class Step(NamedTuple):
    """A drawn next state `[n, d]`, given that the episode goes on; the mean of each signal `[n, signals]`; the chance
    that it goes on; and how far the draw lay outside the logged limits, in units of a column's range."""

    next_obs: np.ndarray
    reward: np.ndarray
    survival: np.ndarray
    excess: np.ndarray


@dataclass(frozen=True, eq=False)
class Encoder:
    """(s, a) as a network's input: the whitened state, then the one-hot or whitened action."""

    states: Whitener
    actions: Whitener | int
    device: torch.device

    @classmethod
    def of(cls, log: Log, device: torch.device) -> "Encoder":
        actions = log.n_actions or Whitener.of(log.action)
        return cls(Whitener.of(log.obs, log.pixels), actions, device)

    def __call__(self, obs: np.ndarray, action: np.ndarray) -> Tensor:
        if isinstance(self.actions, Whitener):
            encoded = self.actions(action)
        else:
            encoded = np.zeros((len(obs), self.actions), np.float32)
            encoded[np.arange(len(obs)), action] = 2
        return floats(np.concatenate([self.states(obs), encoded], 1), self.device)


@dataclass(frozen=True, eq=False)
class Dynamics:
    """An ensemble. Member m was not trained on the rows whose `fold` is m.

    Attributes:
        change: the density of s' - s given that the episode goes on. None if none ever does.
        ending: the logit of the chance that it ends.
        reward: the mean reward if it goes on, and if it ends.
    """

    STEPS: ClassVar[int] = 2200

    encode: Encoder
    space: StateSpace
    change: Density | None
    ending: Head
    rewards: list[Head]
    fold: np.ndarray
    members: int = MEMBERS
    episode_share: float = 1.0

    @property
    def device(self) -> torch.device:
        return self.encode.device

    @classmethod
    def fit(cls, log: Log, seed: int, device: torch.device, steps: int | None = None) -> "Dynamics":
        steps, generator = steps_for(log, steps or cls.STEPS), generator_for(seed, device)
        encode, fold = Encoder.of(log, device), folds(len(log), generator)
        moved = floats(log.next_obs - log.obs, device)
        rows = Rows(encode(log.obs, log.action), moved, floats(log.weight, device), fold)
        change = None
        if not log.terminated.all():
            width = 64 if encode.states.size <= 8 else 96
            change = Density.fit(
                rows.where(~log.terminated),
                floats(ROUNDING * np.abs(log.obs[spread_rows(len(log), 10_000)]).max(0), device),
                "learning the transitions",
                members=MEMBERS,
                hidden=(width, width),
                steps=steps,
                least_spread=0.005,
                generator=generator,
            )
        ending = fit_ending(log, rows, steps // 2, generator)
        rewards = [fit_reward(log, signal, rows, steps // 2, generator) for signal in log.signals.T]
        space = StateSpace.of(log)
        return cls(encode, space, change, ending, rewards, fold.cpu().numpy())

    @torch.no_grad()
    def step(self, obs: np.ndarray, action: np.ndarray, generator: torch.Generator) -> Step:
        """One step from flat observations. The rows are dealt to the members in equal, consecutive parts."""
        inputs = self.encode(obs, action).unflatten(0, (MEMBERS, -1))
        survival = torch.sigmoid(-self.ending(inputs).flatten().double())
        going, ending = torch.stack([head(inputs).flatten(0, 1).double().T for head in self.rewards], 2)
        reward, excess = torch.lerp(ending, going, survival[:, None]), np.zeros(len(obs))
        if self.change:
            obs, excess = self.space.project(obs + self.change.draw(inputs, generator).flatten(0, 1).cpu().numpy())
        return Step(obs, reward.cpu().numpy(), survival.cpu().numpy(), excess)
