"""A Stable-Baselines3 callback that evaluates the policy on a log while it trains."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from ivope.api import checked_policies, evaluate, prepare
from ivope.errors import InputError
from ivope.io.policies import load_policy
from ivope.numerics.devices import checked_seed, device_named
from ivope.numerics.isolation import isolated
from ivope.ope.evaluators.names import methods_named
from ivope.ope.result import Result
from ivope.ope.returns import Return
from ivope.selection import checked_margin, select

# SB3's printed table cuts longer keys, and raises if two are then alike.
LONGEST_PRINTED = 33


class EvaluateOnLog(BaseCallback):
    """Writes the current policy's estimated value to SB3's logger, and leaves training as it would have gone.

    It evaluates as training starts, so a log that does not suit the policy is refused at once, then between rollouts,
    then at the end. `results` holds each `(timesteps, Result)`.

    Args:
        data: a log of raw observations, or anything that `ivope.load` reads. It is read once, now.
        every: the timesteps between evaluations, over all environments.
        gamma: the discount. By default it is the model's own, or 1 with a horizon.
        horizon: makes the value the episode reward under this time limit.
        baseline, margin: as in `ivope.select`. A baseline adds the keys `lead`, `lead_low`, `lead_percent`, `better`.
        estimator, seed, device: as in `ivope.evaluate`. With several estimators, the first is logged.
        stochastic: evaluates the policy as it samples, and not its deterministic form.
        prefix: the logger's keys are `prefix/value`, `low`, `high`, `status`, `ok` and `seconds`, and those of
            each outcome and segment, such as `prefix/outcomes/NAME/value`.
    """

    def __init__(
        self,
        data: Any,
        every: int = 10_000,
        *,
        gamma: float | None = None,
        horizon: int | None = None,
        baseline: Any = None,
        margin: float = 0.0,
        estimator: Any = "auto",
        seed: int = 0,
        device: str = "auto",
        stochastic: bool = False,
        prefix: str = "ope",
    ) -> None:
        super().__init__()
        if not isinstance(every, int | np.integer) or every < 1:
            raise InputError(f"every is {every!r}; give a whole number of timesteps, at least 1")
        methods_named(estimator)
        device_named(device)
        returns, self.margin = Return.of(gamma, horizon), checked_margin(margin)
        if baseline is None and margin:
            raise InputError('margin needs a baseline; give baseline="log" or a policy')
        self.gamma, self.horizon = None if gamma is None and horizon is None else returns.gamma, returns.horizon
        self.every, self.stochastic, self.prefix = int(every), stochastic, prefix
        self._options: dict[str, Any] = {"estimator": estimator, "seed": checked_seed(seed), "device": device}
        # A checkpoint is read now, since training may write over its file.
        is_log = baseline is None or (isinstance(baseline, str) and baseline == "log")
        with isolated(seed):
            self.baseline = baseline if is_log else checked_policies([baseline])[0]
        self._prepared = prepare(data)
        self.data = self._prepared.data
        self.results: list[tuple[int, Result]] = []
        self._due = 0

    def _on_training_start(self) -> None:
        self._due = 0

    def _on_rollout_start(self) -> None:
        # The weights change only between rollouts.
        if self.model.num_timesteps >= self._due:
            self._evaluate()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._evaluate()

    def _evaluate(self) -> None:
        model: Any = self.model
        steps = model.num_timesteps
        self._due = (steps // self.every + 1) * self.every
        policy = load_policy(model, stochastic=self.stochastic, vecnormalize=model.get_vec_normalize_env() or False)
        gamma, name = model.gamma if self.gamma is None else self.gamma, f"{steps}_steps"
        options: dict[str, Any] = {**self._options, "gamma": gamma, "horizon": self.horizon}
        if self.baseline is None:
            result = evaluate(self._prepared, {name: policy}, **options)
        else:
            result = select(self._prepared, {name: policy}, baseline=self.baseline, margin=self.margin, **options)
        # Q-functions would pile up over a long run.
        self.results.append((steps, replace(result, q_functions={})))
        for key, value in _scalars(result):
            if value is not None:
                printed = len(key) <= LONGEST_PRINTED and not key.startswith("segments/")
                self.logger.record(f"{self.prefix}/{key}", value, exclude=None if printed else ("stdout", "log"))
        self.logger.record("time/total_timesteps", steps, exclude="tensorboard")
        self.logger.dump(steps)


def _scalars(result: Result) -> Iterator[tuple[str, Any]]:
    """What is logged of the first policy, by the first estimator."""
    first = result.estimates[0]
    rows = {"": first}
    for row in (*result.outcomes, *result.segments):
        if (row.policy, row.estimator) == (first.policy, first.estimator):
            label = f"segments/{row.segment}" if row.outcome is None else f"outcomes/{row.outcome}"
            # SB3 writes a CSV's header unquoted.
            rows[re.sub(r'[,"\r\n]', "_", label) + "/"] = row
    for start, row in rows.items():
        yield from ((start + key, getattr(row, key)) for key in ("value", "low", "high"))
        yield start + "ok", int(row.status == "ok")
    yield from {"status": first.status, "seconds": first.seconds}.items()
    if result.selected:
        yield "better", int(result.better)
        for lead in result.leads:
            yield from {"lead": lead.value, "lead_low": lead.low, "lead_percent": lead.percent}.items()
