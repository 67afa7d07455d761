"""Any Gymnasium environment as a `Task`."""

import dataclasses
from typing import Any

import numpy as np

from ivope.bench.tasks.task import Step, Task
from ivope.errors import InputError
from ivope.importing import importing_from_current_folder
from ivope.ope.data.observations import Observations

TIME_LIMIT = 1000  # of a recorded episode, where the environment registers none


@dataclasses.dataclass
class _Running:
    env: Any
    obs: Any
    truncated: bool = False


def registered_spec(name: str) -> Any:
    """The `EnvSpec` of an id or of `module:id`. It holds the class itself, so another process need not register it."""
    import gymnasium
    from gymnasium.envs.registration import load_env_creator

    try:
        with importing_from_current_folder():
            spec: Any = gymnasium.make(name).spec
            creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except Exception as error:  # the environment's own code may raise anything
        raise InputError(
            f"cannot make the task {name!r}: {type(error).__name__}: {error} Give catch, mountain_car, cartpole, a "
            "registered Gymnasium id, or module:id where importing the module registers it"
        ) from error
    return dataclasses.replace(spec, entry_point=creator)


class GymnasiumTask(Task):
    """Steps copies of an environment one by one, without its `TimeLimit`. A state is an array of those copies.

    `start` resets the same copies each time, so only the latest batch of states can be stepped.
    """

    batch, budget = 64, 500_000

    def __init__(self, spec: Any) -> None:
        """From an id, or from `registered_spec`."""
        from gymnasium import spaces

        self._spec = registered_spec(spec) if isinstance(spec, str) else spec
        self.name, self.time_limit = self._spec.id, self._spec.max_episode_steps or TIME_LIMIT
        self._envs = [self._make()]
        self._space = space = self._envs[0].action_space
        if isinstance(space, spaces.Discrete):
            self.n_actions = int(space.n)
        elif isinstance(space, spaces.Box):
            self.action_size = int(np.prod(space.shape))
        else:
            raise InputError(f"{self.name} has the actions {space}; wrap it so that they are Discrete or a Box")

    def _make(self) -> Any:
        import gymnasium

        with importing_from_current_folder():
            return gymnasium.make(self._spec, max_episode_steps=-1, disable_env_checker=True)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        self._envs += [self._make() for _ in range(count - len(self._envs))]
        seeds = rng.integers(2**31, size=count).tolist()
        return np.array([_Running(env, env.reset(seed=seed)[0]) for env, seed in zip(self._envs, seeds, strict=False)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        space = self._space
        # A copy, as an environment may change the action that it is handed.
        actions = (
            (action + space.start).tolist() if self.n_actions else action.astype(space.dtype).reshape(-1, *space.shape)
        )
        reward, terminated = np.zeros(len(state)), np.zeros(len(state), bool)
        for at, (running, act) in enumerate(zip(state, actions, strict=True)):
            running.obs, earned, terminated[at], running.truncated, _ = running.env.step(act)
            reward[at] = np.asarray(earned).item()
        return state, reward, terminated

    def observe(self, state: np.ndarray) -> Observations:
        if isinstance(state[0].obs, dict):
            return {key: np.array([running.obs[key] for running in state]) for key in state[0].obs}
        return np.array([running.obs for running in state])

    def truncated(self, state: np.ndarray) -> np.ndarray:
        return np.array([running.truncated for running in state], bool)
