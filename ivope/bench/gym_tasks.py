"""The Gymnasium benchmark's tasks: for each, five policies of clearly different value, best first."""

from dataclasses import dataclass

import numpy as np

from ivope.bench.agents.rules import Arrows, Fans, Jittered, SwingUp, Threshold
from ivope.bench.tasks.classic import Acrobot, CartPole, FrozenLake, Pendulum, PendulumRow, Simulator
from ivope.ope.data.policies import Act, Policy, draw_actions, epsilon_greedy


@dataclass(frozen=True)
class GymTask:
    name: str
    simulator: Simulator
    time_limit: int
    policies: dict[str, Act]
    narrow: str
    """The policy which, with a little noise, records the log of poor coverage."""
    n_actions: int | None = None
    action_size: int = 1
    action_bound: float = 1.0
    wide_starts: bool = False
    """Whether start states differ so much in value that the truth must be taken from the log's own."""

    def noisy(self, policy: str, noise: float) -> Policy:
        """With discrete actions `noise` is epsilon; else a standard deviation, as a share of the largest action."""
        act = self.policies[policy]
        if self.n_actions:
            return Policy(policy, epsilon_greedy(act, noise, self.n_actions))
        return Policy(policy, Jittered(act, noise * self.action_bound, self.action_bound))

    def draw(self, policy: Policy, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One action for each observation."""
        if self.n_actions:
            return draw_actions(policy.probabilities(obs, self.n_actions, rng), rng)
        return policy.actions(obs, self.action_size, rng)


_BALANCE = Threshold((0.1, 0.3, 3.0, 1.0))
_CAREFUL = Arrows("<^^^ <.<. ^v<. .>v.")
_PUMP = Threshold((0, 0, 0, 0, -1.0, 0.5), above=2)

_TASKS = [
    GymTask(
        "CartPole-v1",
        CartPole(),
        time_limit=500,
        n_actions=2,
        narrow="balance",
        policies={
            "balance": _BALANCE,
            "spin_only": Threshold((0, 0, 0, 1.0)),
            "shaky": epsilon_greedy(_BALANCE, 0.65, 2),
            "angle_only": Threshold((0, 0, 1.0, 0)),
            "random": epsilon_greedy(_BALANCE, 1.0, 2),
        },
    ),
    GymTask(
        "Pendulum-v1",
        Pendulum(),
        time_limit=200,
        action_bound=2.0,
        narrow="half_swing",
        wide_starts=True,
        policies={
            "swing_up": SwingUp(),
            "shaky": Jittered(SwingUp(torque=1.2), 1.0, 2.0),
            "half_swing": SwingUp(energy=-10.0, catches=False),
            "random": Jittered(SwingUp(torque=0.0), 1.0, 2.0),
            "brake": SwingUp(torque=1.0, energy=-30.0, catches=False),
        },
    ),
    GymTask(
        "FrozenLake-v1",
        FrozenLake(),
        time_limit=100,
        n_actions=4,
        narrow="direct",
        policies={
            "careful": _CAREFUL,
            "shaky": epsilon_greedy(_CAREFUL, 0.05, 4),
            "hasty": Arrows("<><< <.<. ^v>. .>>."),
            "sloppy": epsilon_greedy(_CAREFUL, 0.3, 4),
            "direct": Arrows("v>v< v.v. >vv. .>>."),
        },
    ),
    GymTask(
        "Acrobot-v1",
        Acrobot(),
        time_limit=500,
        n_actions=3,
        narrow="brake",
        policies={
            "pump": _PUMP,
            "shaky": epsilon_greedy(_PUMP, 0.3, 3),
            "sloppy": epsilon_greedy(_PUMP, 0.55, 3),
            "aimless": epsilon_greedy(_PUMP, 0.75, 3),
            "brake": Threshold((0, 0, 0, 0, 1.0, -0.5), above=2),
        },
    ),
    GymTask(
        "PendulumRow-v0",
        PendulumRow(),
        time_limit=200,
        action_size=3,
        narrow="damped",
        policies={
            "damped": Fans(1.0, angle_gain=2.0, spin_gain=2.0),
            "steady": Fans(0.7),
            "shaky": Jittered(Fans(1.0), 0.6, 1.0),
            "idle": Fans(0.0),
            "backward": Jittered(Fans(-0.3, spin_gain=0.5), 0.2, 1.0),
        },
    ),
]

TASKS = {task.name: task for task in _TASKS}
