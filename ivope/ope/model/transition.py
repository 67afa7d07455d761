"""A draw of the next state. Each column goes to the model that suits it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivope.nn.density import Density
from ivope.nn.ensemble import Rows
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import spread_rows
from ivope.ope.model.atoms import Atoms
from ivope.ope.model.choices import Choices
from ivope.ope.model.deep import RESTING_SHARE, DeepChange
from ivope.ope.model.state_space import ROUNDING, StateSpace
from ivope.ope.model.variables import Variable


@dataclass(frozen=True, eq=False)
class Drift:
    """Columns that bear on nothing but the policy: next = slope * now + a logged row's residuals."""

    columns: np.ndarray
    slope: np.ndarray
    residuals: np.ndarray

    @classmethod
    def fit(cls, columns: np.ndarray, now: np.ndarray, then: np.ndarray) -> "Drift":
        centred = now - now.mean(0)
        slope = (centred * then).sum(0) / np.square(centred).sum(0).clip(1e-30)
        return cls(columns, slope, then - slope * now)


@dataclass(frozen=True, eq=False)
class Transition:
    """Steady columns tick. Discrete variables are drawn first, and then the change of the continuous `columns`.

    Attributes:
        choices, change: for the relevant columns.
        idle, drift: for the others.
    """

    space: StateSpace
    choices: Choices | None
    idle: Choices | None
    columns: np.ndarray
    rests: np.ndarray
    atoms: Atoms
    change: Density | DeepChange | None
    drift: Drift | None

    @classmethod
    def fit(
        cls,
        space: StateSpace,
        variables: list[Variable],
        changing: np.ndarray,
        relevant: np.ndarray,
        rows: Rows,
        obs: np.ndarray,
        next_obs: np.ndarray,
        steps: int,
        deep: tuple[int, int] | None,
        generator: torch.Generator,
    ) -> "Transition":
        """`changing` and `relevant` are masks of columns. `deep` is a `DeepChange`'s steps and batch, or None."""
        device, continuous = generator.device, continuous_columns(changing, variables)
        moving = [variable for variable in variables if changing[variable.columns].any()]
        near = [variable for variable in moving if relevant[variable.columns[0]]]
        far = [variable for variable in moving if not relevant[variable.columns[0]]]
        change: Density | DeepChange | None = None
        drift, columns = None, np.flatnonzero(continuous & relevant)
        atoms = Atoms.of(space, columns[:0] if deep else columns, obs, next_obs)
        events, choices, idle = atoms.events(obs, next_obs), None, None
        if near or atoms.variables:
            codes = _codes(near, obs, device, 0 * events), _codes(near, next_obs, device, events)
            choices = Choices.fit(near + atoms.variables, rows, *codes, steps * 2 // 3, generator)
        if far:
            idle = Choices.fit(far, rows, _codes(far, obs, device), _codes(far, next_obs, device), 0, generator)
        if len(others := np.flatnonzero(continuous & ~relevant)):
            some = spread_rows(len(obs), max(1000, 2**22 // len(others)))
            drift = Drift.fit(others, space.warp(obs[some], others), space.warp(next_obs[some], others))
        rests = np.full(len(columns), np.nan, obs.dtype)
        if len(columns):
            now, then = space.warp(obs, columns), space.warp(next_obs, columns)
            rests = _rests(now, then) if deep else rests
            rows = replace(rows, targets=floats(then - np.where(np.isnan(rests), now, rests), device))
            if choices:
                rows = replace(rows, inputs=torch.cat([rows.inputs, choices.features(*codes)], 1))
            rows = _off_atoms(rows, atoms.covered(events, columns), generator)
            resolution = floats(ROUNDING * np.abs(now).max(0), device)
            del now, then
            if deep:
                change = DeepChange.fit(rows, resolution, *deep, generator)
            else:
                hidden = (64, 64) if len(columns) <= 8 else (96, 96)
                settings: dict[str, Any] = {
                    "members": rows.members,
                    "hidden": hidden,
                    "steps": steps,
                    "least_spread": 0.005,
                }
                change = Density.fit(
                    rows, resolution, "learning the transitions", **settings, generator=generator, in_rounds=rows.few
                )
        return cls(space, choices, idle, columns, rests, atoms, change, drift)

    def draw(self, obs: np.ndarray, inputs: Tensor, generator: torch.Generator) -> np.ndarray:
        """From `[n, d]` and its inputs `[members, n / members, inputs]`. The result may lie outside the state space."""
        space, device, next_obs = self.space, inputs.device, obs + np.nan_to_num(self.space.tick).astype(obs.dtype)
        events = np.zeros((len(obs), len(self.atoms.variables)), int)
        for choices, unknown in ((self.idle, events[:, :0]), (self.choices, events)):
            if choices:
                variables = choices.variables[: len(choices.variables) - unknown.shape[1]]
                before = _codes(variables, obs, device, unknown).unflatten(0, inputs.shape[:2])
                after = choices.draw(inputs, before, generator)
                codes = after.flatten(0, 1).long().cpu().numpy()
                unknown[:] = codes[:, len(variables) :]
                for variable, own in zip(variables, codes.T, strict=False):
                    next_obs[:, variable.columns] = variable.values[own]
        if self.change:
            if self.choices:
                inputs = torch.cat([inputs, self.choices.features(before, after)], 2)
            change = self.change.draw(inputs, generator).nan_to_num_().flatten(0, 1).cpu().numpy()
            origin = np.where(np.isnan(self.rests), space.warp(obs, self.columns), self.rests)
            next_obs[:, self.columns] = space.unwarp(origin + change, self.columns)
            self.atoms.apply(events, obs, next_obs)
        if drift := self.drift:
            donors = torch.randint(len(drift.residuals), (len(obs),), generator=generator, device=device).cpu().numpy()
            drawn = drift.slope * space.warp(obs, drift.columns) + drift.residuals[donors]
            next_obs[:, drift.columns] = space.unwarp(drawn, drift.columns)
        return next_obs


def _codes(variables: list[Variable], obs: np.ndarray, device: torch.device, *events: np.ndarray) -> Tensor:
    return floats(np.column_stack([*(variable.codes(obs) for variable in variables), *events]), device)


def _rests(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """The value that each column keeps returning to, or NaN if it has none or stays put more often."""
    rows = spread_rows(len(now), 20_000)
    modes = [values[counts.argmax()] for values, counts in (np.unique(own, return_counts=True) for own in then[rows].T)]
    returns, stays = ((then[rows] == other).mean(0) for other in (np.array(modes), now[rows]))
    return np.where(returns > np.maximum(stays, RESTING_SHARE), np.array(modes), np.nan)


def _off_atoms(rows: Rows, covered: np.ndarray, generator: torch.Generator) -> Rows:
    """Without the targets that are `covered` `[n, columns]`. Where a row has others, a free row's stands in."""
    if not covered.any() or covered.all():
        return rows
    for column in np.flatnonzero(covered.any(0) & ~covered.all(0)):
        free, mask = np.flatnonzero(~covered[:, column]), np.flatnonzero(covered[:, column])
        donors = torch.randint(len(free), mask.shape, generator=generator, device=generator.device).cpu().numpy()
        rows.targets[mask, column] = rows.targets[free[donors], column]
    return rows.take(np.flatnonzero(~covered.all(1)))


def continuous_columns(changing: np.ndarray, variables: list[Variable]) -> np.ndarray:
    """The mask `changing`, less the columns of discrete variables."""
    return changing & ~np.isin(np.arange(len(changing)), [column for own in variables for column in own.columns])
