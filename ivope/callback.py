"""A Stable-Baselines3 callback that evaluates the policy on a log while it trains."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from ivope.api import evaluate
from ivope.errors import InputError
from ivope.io.logs import load
from ivope.io.policies import load_policy
from ivope.numerics.devices import checked_seed, device_named
from ivope.ope.evaluators.names import methods_named
from ivope.ope.result import Result
from ivope.ope.returns import Return


class EvaluateOnLog(BaseCallback):
    """Writes the current policy's estimated value to SB3's logger, and leaves training as it would have gone.

    It evaluates as training starts, so a log that does not suit the policy is refused at once, then between rollouts,
    then at the end. `results` holds each `(timesteps, Result)`.

    Args:
        data: a log of raw observations, or anything that `ivope.load` reads. It is read once, now.
        every: the timesteps between evaluations, over all environments.
        gamma: the discount. By default it is the model's own.
        estimator, seed, device: as in `ivope.evaluate`. With several estimators, the first is logged.
        stochastic: evaluates the policy as it samples, and not its deterministic form.
        prefix: the logger's keys are `prefix/value`, `low`, `high`, `status`, `ok` and `seconds`.
    """

    def __init__(
        self,
        data: Any,
        every: int = 10_000,
        *,
        gamma: float | None = None,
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
        self.gamma = None if gamma is None else Return.of(gamma).gamma
        self.every, self.stochastic, self.prefix = int(every), stochastic, prefix
        self._options: dict[str, Any] = {"estimator": estimator, "seed": checked_seed(seed), "device": device}
        self.data = load(data)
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
        gamma = model.gamma if self.gamma is None else self.gamma
        result = evaluate(self.data, {f"{steps}_steps": policy}, gamma=gamma, **self._options)
        # Q-functions would pile up over a long run.
        self.results.append((steps, Result.from_dict(result.to_dict())))
        row = result.estimates[0]
        logged = {"value": row.value, "low": row.low, "high": row.high, "status": row.status, "seconds": row.seconds}
        for key, value in (logged | {"ok": int(row.status == "ok")}).items():
            if value is not None:
                self.logger.record(f"{self.prefix}/{key}", value)
        self.logger.record("time/total_timesteps", steps, exclude="tensorboard")
        self.logger.dump(steps)
