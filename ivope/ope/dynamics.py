"""One learned model of (s', r, terminated) given (s, a), which serves every policy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivope.iv.density import Density
from ivope.iv.ensemble import Rows, folds, train
from ivope.iv.networks import Networks, generator_for
from ivope.iv.problem import Points
from ivope.iv.scaled import floats, whitener_of
from ivope.iv.whitening import Whitener
from ivope.ope.log import Log
from ivope.ope.state_space import StateSpace

MEMBERS = 4


class Step(NamedTuple):
    """A drawn next state `[n, d]`, given that the episode goes on; the mean reward; and the chance that it goes on."""

    next_obs: np.ndarray
    reward: np.ndarray
    survival: np.ndarray


@dataclass(frozen=True, eq=False)
class Encoder:
    """(s, a) as a network's input: the whitened state, then the one-hot or whitened action."""

    states: Whitener
    actions: Whitener | int
    device: torch.device

    @classmethod
    def of(cls, log: Log, device: torch.device) -> "Encoder":
        points = log.logged.points if log.n_actions else log.derived("states", lambda: Points(log.obs))
        actions = log.n_actions or log.derived("action whitener", lambda: Whitener.of(log.action))
        return cls(whitener_of(points), actions, device)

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
        outcome: networks for the logit of ending, and the standardised mean reward if it goes on and if it ends.
        offsets, scales: what turns those three outputs into a logit and rewards.
    """

    encode: Encoder
    space: StateSpace
    change: Density | None
    outcome: Networks
    offsets: Tensor
    scales: Tensor
    fold: np.ndarray

    @classmethod
    def of(cls, log: Log, seed: int, device: torch.device, steps: int = 0) -> "Dynamics":
        """Fitted once for each log. With `steps` 0, training is longer for longer logs."""
        steps = steps or int(np.clip(14 * len(log) ** 0.45, 300, 3000))

        def fit() -> "Dynamics":
            with torch.inference_mode(False), torch.enable_grad():
                return cls._fit(log, steps, generator_for(seed, device))

        return log.derived((cls, seed, device, steps), fit)

    @classmethod
    def _fit(cls, log: Log, steps: int, generator: torch.Generator) -> "Dynamics":
        device = generator.device
        encode, fold = Encoder.of(log, device), folds(len(log), generator)
        inputs, weight = encode(log.obs, log.action), floats(log.weight, device)
        change = None
        if not log.terminated.all():
            moves = Rows(inputs, floats(log.next_obs - log.obs, device), weight, fold).where(~log.terminated)
            # A discrete action is left to the mixture, whose components can then be the same for all actions.
            linear_inputs = encode.states.size if log.n_actions else inputs.shape[1]
            width = 64 if encode.states.size <= 8 else 96
            change = Density.fit(
                moves,
                linear_inputs,
                "learning the transitions",
                members=MEMBERS,
                hidden=(width, width),
                steps=steps,
                least_spread=0.003,
                generator=generator,
            )
        outcome = _fit_outcome(log, inputs, weight, fold, steps // 2, generator)
        space = StateSpace.of(log.obs, log.next_obs, log.start_obs)
        return cls(encode, space, change, *outcome, fold.cpu().numpy())

    @torch.no_grad()
    def step(self, obs: np.ndarray, action: np.ndarray, generator: torch.Generator) -> Step:
        """One step from flat observations. The rows are dealt to the members in equal, consecutive parts."""
        inputs = self.encode(obs, action).unflatten(0, (MEMBERS, -1))
        logit, going, ending = torch.addcmul(self.offsets, self.outcome(inputs), self.scales).flatten(0, 1).double().T
        survival = torch.sigmoid(-logit)
        reward = torch.lerp(ending, going, survival)
        if self.change:
            obs = self.space.project(obs + self.change.draw(inputs, generator).flatten(0, 1).cpu().numpy())
        return Step(obs, reward.cpu().numpy(), survival.cpu().numpy())


def _fit_outcome(
    log: Log, inputs: Tensor, weight: Tensor, fold: Tensor, steps: int, generator: torch.Generator
) -> tuple[Networks, Tensor, Tensor]:
    ended = log.terminated
    rate = float(np.average(ended, weights=log.weight))
    mixed = ended.any() and not ended.all()
    offsets, scales = [np.log(rate / (1 - rate)) if mixed else 100.0 * (1 if ended.any() else -1)], [5.0 * mixed]
    standard = np.zeros(len(log))
    for rows in (~ended, ended):
        reward, share = (log.reward[rows], log.weight[rows]) if rows.any() else (np.zeros(1), None)
        offsets.append(np.average(reward, weights=share))
        scales.append(np.average((reward - offsets[-1]) ** 2, weights=share) ** 0.5 if np.ptp(reward) else 0.0)
        standard[rows] = (log.reward[rows] - offsets[-1]) / (scales[-1] or 1)

    # Ends, the steps just before them and unusual rewards are rare, and carry the signal.
    boost = 1 + np.minimum(np.abs(standard), 50)
    if mixed:
        boost += np.convolve(ended, np.r_[np.full(10, 0.05), 0.5])[10:] / rate
    rarity = -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)) if mixed else 1.0

    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        (logit, going, ending), (end, reward) = outputs.unbind(2), targets.unbind(2)
        surprise = functional.binary_cross_entropy_with_logits(offsets[0] + scales[0] * logit, end, reduction="none")
        return surprise / rarity + (torch.lerp(going, ending, end) - reward).square()

    device = generator.device
    rows = Rows(inputs, floats(np.column_stack([ended, standard]), device), weight, fold, floats(boost, device))
    networks = Networks.new(MEMBERS, (inputs.shape[1], 48, 48, 3), generator)
    networks = train(networks, loss, rows, "learning rewards and ends", steps if any(scales) else 0, generator)
    return networks, floats(np.array(offsets), device), floats(np.array(scales), device)
