"""States and actions as the inputs of a model, and which columns of a wide state matter."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ivope.numerics.chunks import floats
from ivope.numerics.sampling import spread_rows
from ivope.numerics.whitening import Whitener
from ivope.ope.data.log import Log
from ivope.ope.model.state_space import StateSpace
from ivope.ope.model.variables import Variable

NARROW = 12  # so few columns are all kept
FALSE_ALARMS = 0.2  # columns that a round of tests is expected to keep by chance
SCREENING_ROUNDS = 8
ACTION_CONTRASTS = 6


@dataclass(frozen=True, eq=False)
class StateInputs:
    """Some columns of the state: numbers warped and standardised, then categories one-hot."""

    space: StateSpace
    numbers: np.ndarray
    standard: Whitener
    categories: list[Variable]

    @classmethod
    def of(cls, log: Log, space: StateSpace, variables: list[Variable], columns: np.ndarray) -> "StateInputs":
        """`columns` is a mask."""
        own = [variable for variable in variables if columns[variable.columns[0]] and variable.category]
        numbers = columns & (space.logged[1] > space.logged[0])
        for variable in own:
            # Undeclared codes may be ordered after all, so they stay as a number too.
            numbers[variable.columns] &= len(variable.columns) == 1 and not log.layout.levels[variable.columns[0]]
        own = [variable for variable in own if len(variable.values) > 2 or not numbers[variable.columns[0]]]
        index = np.flatnonzero(numbers)
        points = space.warp(log.obs[spread_rows(len(log), 2**25 // log.obs.shape[1])], index)
        pixels = log.pixels[index]
        return cls(space, index, Whitener.of(points, pixels) if pixels.any() else Whitener.standardising(points), own)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        # Past the log's last tick nothing is known of a clock's effect, so it is taken to stay as it was.
        if (clocks := np.flatnonzero(np.nan_to_num(self.space.tick))).size:
            obs = obs.copy()
            obs[:, clocks] = obs[:, clocks].clip(*(limit[clocks] for limit in self.space.logged))
        hot = [one_hot(variable.codes(obs), len(variable.values)) for variable in self.categories]
        return np.concatenate([self.standard(self.space.warp(obs, self.numbers)), *hot], 1)


@dataclass(frozen=True, eq=False)
class ActionInputs:
    """A standardised action. A discrete one is one-hot, beside its number, which is often an amount."""

    standard: Whitener
    count: int | None

    @classmethod
    def of(cls, log: Log) -> "ActionInputs":
        return cls(Whitener.standardising(log.action.reshape(len(log), -1)), log.n_actions)

    def __call__(self, action: np.ndarray) -> np.ndarray:
        number = self.standard(action.reshape(len(action), -1))
        return np.hstack([number, one_hot(action, self.count)]) if self.count and self.count > 2 else number


def one_hot(codes: np.ndarray, count: int) -> np.ndarray:
    table = np.zeros((len(codes), count), np.float32)
    table[np.arange(len(codes)), codes] = 2  # about the step of a standardised flag
    return table


def relevant_columns(log: Log, space: StateSpace, variables: list[Variable]) -> np.ndarray:
    """A mask of the columns that predict a signal, the end, or the next value of a column that does.

    Each round regresses those on the columns kept so far, and keeps any other whose bases, alone or times an action,
    are correlated with the residuals or their sizes. A column's variance plays no part.
    """
    varies = log.layout.features & (space.logged[1] > space.logged[0])
    if varies.sum() <= NARROW or log.pixels.any():
        return varies
    index, cpu = np.flatnonzero(varies), torch.device("cpu")
    rows = spread_rows(len(log), max(2000, min(20_000, 2**22 // len(index))))
    now, then = (_tamed(floats(space.warp(side[rows], index), cpu)) for side in (log.obs, log.next_obs))
    bases = torch.stack([now, now.abs(), now > 1.2, now < -1.2], 2)
    bases -= bases.mean(0)
    action = floats(ActionInputs.of(log)(log.action[rows]), cpu)
    action = functional.pad(_tamed(action[:, :ACTION_CONTRASTS]), (1, 0), value=1.0)
    signals, going = log.signals[rows], floats(~log.terminated[rows], cpu)[:, None]
    aims = _tamed(floats(np.column_stack([signals - np.median(signals, 0), log.terminated[rows]]), cpu), 10)
    changes = torch.from_numpy(np.isnan(space.tick[index]))

    kept = torch.zeros(len(index), dtype=torch.bool)
    for _ in range(SCREENING_ROUNDS):
        given = torch.cat([action, bases[:, kept].flatten(1)], 1).double()
        residuals = [_residuals(aims, given, torch.ones_like(going)), _residuals(then[:, kept & changes], given, going)]
        targets = (torch.cat(residuals, 1)[:, :, None] * action[:, None]).flatten(1)
        tests = bases[:, ~kept].flatten(1)
        scores = (tests.T @ targets).abs() / (tests.square().T @ targets.square()).sqrt().clamp(min=1e-6)
        found = scores.view(int((~kept).sum()), -1).amax(1) > math.sqrt(2 * math.log(scores.numel() / FALSE_ALARMS / 5))
        kept[(~kept).nonzero()[found, 0]] = True
        if kept.sum() > max(len(index) / 2, len(index) - NARROW / 2):
            return varies
        if not found.any():
            break
    mask = np.zeros_like(varies)
    mask[index[kept.numpy()]] = True
    for variable in variables:
        mask[variable.columns] = mask[variable.columns].any()
    return mask


def _tamed(values: Tensor, limit: float = 4.0) -> Tensor:
    return ((values - values.mean(0)) / values.std(0, correction=0).clamp(min=1e-30)).clamp(-limit, limit)


def _residuals(targets: Tensor, given: Tensor, counted: Tensor) -> Tensor:
    """Residuals of a regression on the rows that are `counted`, beside their centred sizes."""
    given, targets = given * counted, (targets * counted).double()
    gram = given.T @ given + 1e-3 * torch.eye(given.shape[1])
    residual = (targets - given @ torch.cholesky_solve(given.T @ targets, torch.linalg.cholesky(gram))).float()
    size = residual.abs()
    return torch.cat([residual, (size - size.sum(0) / counted.sum().clamp(min=1)) * counted], 1)
