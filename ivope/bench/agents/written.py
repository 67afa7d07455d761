"""For each task of the Gymnasium benchmark, five policies of clearly different value, best first."""

from dataclasses import dataclass

from ivope.bench.agents.rules import Arrows, Fans, Jittered, SwingUp, Threshold
from ivope.bench.tasks.classic import Acrobot, CartPole, Classic, FrozenLake, Pendulum, PendulumRow
from ivope.ope.data.policies import Act, Policy, epsilon_greedy


@dataclass(frozen=True)
class Proposals:
    task: Classic
    policies: dict[str, Act]
    narrow: str
    """The policy which, with a little noise, records the log of poor coverage."""
    wide_starts: bool = False
    """Whether start states differ so much in value that the truth must be taken from the log's own."""

    def noisy(self, policy: str, noise: float) -> Policy:
        """With discrete actions `noise` is epsilon; else a standard deviation, as a share of the largest action."""
        act, bound = self.policies[policy], self.task.action_bound
        if self.task.n_actions:
            return Policy(policy, epsilon_greedy(act, noise, self.task.n_actions))
        return Policy(policy, Jittered(act, noise * bound, bound))


_BALANCE = Threshold((0.1, 0.3, 3.0, 1.0))
_CAREFUL = Arrows("<^^^ <.<. ^v<. .>v.")
_PUMP = Threshold((0, 0, 0, 0, -1.0, 0.5), above=2)

_PROPOSALS = [
    Proposals(
        CartPole(),
        narrow="balance",
        policies={
            "balance": _BALANCE,
            "spin_only": Threshold((0, 0, 0, 1.0)),
            "shaky": epsilon_greedy(_BALANCE, 0.65, 2),
            "angle_only": Threshold((0, 0, 1.0, 0)),
            "random": epsilon_greedy(_BALANCE, 1.0, 2),
        },
    ),
    Proposals(
        Pendulum(),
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
    Proposals(
        FrozenLake(),
        narrow="direct",
        policies={
            "careful": _CAREFUL,
            "shaky": epsilon_greedy(_CAREFUL, 0.05, 4),
            "hasty": Arrows("<><< <.<. ^v>. .>>."),
            "sloppy": epsilon_greedy(_CAREFUL, 0.3, 4),
            "direct": Arrows("v>v< v.v. >vv. .>>."),
        },
    ),
    Proposals(
        Acrobot(),
        narrow="brake",
        policies={
            "pump": _PUMP,
            "shaky": epsilon_greedy(_PUMP, 0.3, 3),
            "sloppy": epsilon_greedy(_PUMP, 0.55, 3),
            "aimless": epsilon_greedy(_PUMP, 0.75, 3),
            "brake": Threshold((0, 0, 0, 0, 1.0, -0.5), above=2),
        },
    ),
    Proposals(
        PendulumRow(),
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

TASKS = {each.task.name: each for each in _PROPOSALS}
