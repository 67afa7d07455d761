"""One learned model of (s', signals, terminated) given (s, a), which serves every policy."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope.nn.ensemble import Rows, folds
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import generator_for
from ivope.numerics.threads import threads_for
from ivope.ope.data.log import Log
from ivope.ope.model.deep import DeepChange
from ivope.ope.model.ends import Limits, find_limits
from ivope.ope.model.heads import Head, fit_chance, fit_signals
from ivope.ope.model.inputs import ActionInputs, StateInputs, relevant_columns
from ivope.ope.model.regressors import Widths
from ivope.ope.model.state_space import StateSpace
from ivope.ope.model.transition import Transition, continuous_columns
from ivope.ope.model.variables import discrete_variables

DEEP_COLUMNS = 8  # from so many continuous columns on, a mixture's few components describe the noise poorly
# A deep model of a log this long has fewer members, each trained for longer and kept from fewer rows.
LONG_LOG, LONG_MEMBERS, LONG_FOLDS = 60_000, 3, 30
DEEP_SHARE, LONG_SHARE = 0.4, 0.125  # of the usual number of rollouts


def steps_for(rows: int, most: int) -> int:
    """A log of fewer than 100,000 rows gets fewer training steps, and a very short one fewer still."""
    return max(8, round(most * min(1, rows / 100_000) ** 0.3 * min(1, max(rows, 500) / 8000) ** 0.5))


class Step(NamedTuple):
    """One drawn step for each row. Its backup is reward + gamma * survival * V(next_obs).

    Attributes:
        reward: the mean of each signal, `[n, signals]`.
        survival: the chance that the episode goes on to `next_obs`.
        excess: how far the draw lay outside the logged limits, in units of a column's range.
    """

    next_obs: np.ndarray
    reward: np.ndarray
    survival: np.ndarray
    excess: np.ndarray


@dataclass(frozen=True, eq=False)
class Dynamics:
    """An ensemble. Member m was not trained on the rows whose `fold` is m; -1 marks rows that all were trained on.

    Attributes:
        states: the inputs from the relevant columns, and from the others.
        limits, ending: ends that the next state shows, and the chance of any other.
        signals: their means if the episode goes on, and if it ends.
        episode_share: of the usual number of rollouts, as a large network is slower to ask.
    """

    STEPS: ClassVar[int] = 2200

    actions: ActionInputs
    states: tuple[StateInputs, StateInputs]
    widths: Widths
    transition: Transition
    limits: Limits
    ending: Head
    signals: tuple[Head, Head]
    fold: np.ndarray
    members: int
    device: torch.device
    episode_share: float

    @classmethod
    def fit(cls, log: Log, seed: int, device: torch.device, steps: int | None = None) -> "Dynamics":
        """`steps` is the most training steps for a small network; the others' are in proportion."""
        most, generator = steps or cls.STEPS, generator_for(seed, device)
        limits, passed, next_obs = find_limits(log)
        known = (passed | ~log.terminated) & ~log.borrowed
        obs, reached = (side if known.all() else side[known] for side in (log.obs, next_obs))
        space = StateSpace.of([log.obs, next_obs, log.start_obs], obs, reached)
        space = replace(space, tick=np.where(log.layout.features, space.tick, np.nan_to_num(space.tick)))
        variables, changing = discrete_variables(log, space, obs, reached), np.isnan(space.tick)
        relevant = relevant_columns(log, space, variables)
        relevant[limits.columns] = True
        actions = ActionInputs.of(log)
        near, far = (
            StateInputs.of(log, space, variables, mask) for mask in (relevant, log.layout.features & ~relevant)
        )
        parts = actions(log.action), near(log.obs), far(log.obs)
        widths = Widths(parts[0].shape[1], parts[0].shape[1] + parts[1].shape[1])
        inputs = floats(np.concatenate(parts, 1), device)
        del parts

        rows = Rows(inputs, inputs[:, :0], floats(log.weight, device), folds(len(log), generator))
        deep = None
        if (continuous_columns(changing, variables) & relevant).sum() >= DEEP_COLUMNS and not log.pixels.any():
            long = len(log) >= LONG_LOG
            deep = _deep_steps(len(log), most), 1024 if long else 256
            if long:
                fold = folds(len(log), generator, LONG_FOLDS)
                rows = replace(rows, fold=fold.where(fold < LONG_MEMBERS, -1), members=LONG_MEMBERS, kept_from=1)

        def head_steps(mask: np.ndarray) -> int:
            return steps_for(int(mask.sum()), most // 2)

        own = replace(rows, inputs=inputs[:, : widths.relevant])
        own = replace(own, weight=own.weight * floats(_early(log), device)) if deep else own
        settings = steps_for(len(log), most), deep, generator
        transition = Transition.fit(space, variables, changing, relevant, own.take(known), obs, reached, *settings)
        ending = fit_chance(rows.take(~passed), log.terminated[~passed], widths, head_steps(~passed), generator)
        going, last = (
            fit_signals(rows.take(mask), log.signals[mask], widths, head_steps(mask), generator)
            for mask in (~log.terminated, log.terminated)
        )
        share = 1.0 if not deep else LONG_SHARE if rows.members == LONG_MEMBERS else DEEP_SHARE
        models = transition, limits, ending, (going, last)
        return cls(actions, (near, far), widths, *models, rows.fold.cpu().numpy(), rows.members, device, share)

    @property
    def errs_beyond_noise(self) -> bool:
        """Whether most of its error is its own. Such error is smooth in time, as a hidden state's is."""
        return isinstance(self.transition.change, DeepChange) and self.transition.change.improving

    def with_whole_noise(self) -> "Dynamics":
        """With every member drawing all of its error, as a test of single steps against the log needs."""
        if not isinstance(change := self.transition.change, DeepChange):
            return self
        whole = replace(change, real=torch.ones_like(change.real))
        return replace(self, transition=replace(self.transition, change=whole))

    @torch.no_grad()
    @threads_for(0)
    def step(self, obs: np.ndarray, action: np.ndarray, generator: torch.Generator) -> Step:
        """One step from flat observations. The rows are dealt to the members in equal, consecutive parts."""
        parts = [self.actions(action), *(states(obs) for states in self.states)]
        inputs: Tensor = floats(np.concatenate(parts, 1), self.device).unflatten(0, (self.members, -1))
        next_obs = self.transition.draw(obs, inputs[..., : self.widths.relevant], generator)
        excess = self.transition.space.project(next_obs)
        survival = (1 - self.ending(inputs)[:, 0].cpu().numpy()) * ~self.limits.passed(next_obs)
        reward = self.signals[0](inputs).cpu().numpy()
        if (survival < 1).any():
            reward = reward + (1 - survival[:, None]) * (self.signals[1](inputs).cpu().numpy() - reward)
        return Step(next_obs, reward, survival, excess)


def _deep_steps(rows: int, most: int) -> int:
    """About 25 passes over a long log, and no fewer steps than a small network gets on a short one."""
    return max(steps_for(rows, most), round(3.2 * most * min(1, rows / 300_000) ** 0.7))


def _early(log: Log) -> np.ndarray:
    """Row weights that give half of the effort to the early steps of episodes, as the discount does."""
    order = np.argsort(log.episode, kind="stable")
    step = np.empty(len(log))
    step[order] = np.arange(len(log)) - np.searchsorted(log.episode[order], log.episode[order])
    return (1 + log.gamma**step / np.mean(log.gamma**step)) / 2
