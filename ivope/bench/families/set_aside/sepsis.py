"""ICU-Sepsis, by Choudhary, Gupta and Thomas (2024; MIT licence), whose tables were estimated from MIMIC-III."""

import importlib.util
from pathlib import Path
from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family
from ivope.bench.families.fitted import tabular_greedy
from ivope.bench.tasks.task import Finite, Step
from ivope.bench.tasks.values import Process
from ivope.errors import InputError
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

PATIENT_STATES, SURVIVED = 713, 714  # death is 713


class Sepsis(Family, Finite):
    """The clinicians log. The state is a cluster's number, an action is two doses, and survival earns 1."""

    name, n_actions, time_limit, rows, returns = "sepsis", 25, 500, 50_000, Return(1.0)
    shape = (PATIENT_STATES,)
    covered: ClassVar = {"most_usual": True, "best_of_usual": True, "tabular_greedy": False}

    def __init__(self, rng: np.random.Generator) -> None:
        package = importlib.util.find_spec("icu_sepsis")  # only its data is read
        if package is None or package.origin is None:
            raise InputError("the sepsis family reads the icu-sepsis package; pip install 'ivope[families]'")
        with np.load(Path(package.origin).parent / "envs/assets/dynamics.npz") as tables:
            self.moves, self.first, self.clinicians = (
                tables[key][:PATIENT_STATES] for key in ("tx_mat", "d_0", "expert_policy")
            )
        self.usual = rng.uniform(0.3, 0.5)  # an action is usual if it has this share of the commonest one's chance

    def starts(self) -> np.ndarray:
        return self.states()

    def start_chances(self) -> np.ndarray:
        return self.first

    def observe(self, state: np.ndarray) -> np.ndarray:
        return state

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        return self.moves[state[:, 0], action]

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        return event[:, None], 1.0 * (event == SURVIVED), event >= PATIENT_STATES

    @staticmethod
    def from_table(table: np.ndarray) -> Act:
        return lambda obs: table[np.rint(obs[:, 0]).astype(int).clip(0, PATIENT_STATES - 1)]

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.from_table(self.clinicians)(obs)

    def policies(self, data: Transitions) -> dict[str, Act]:
        usual = self.clinicians >= self.usual * self.clinicians.max(axis=1, keepdims=True)
        process, planning = Process.of(self).within(usual), Return(0.99)
        best = process._replace(reward=np.where(usual, process.reward, -1)).q_values(None, planning).argmax(axis=1)
        most_usual = self.from_table(self.clinicians.argmax(axis=1))
        return {
            "most_usual": most_usual,
            "best_of_usual": self.from_table(best),
            "tabular_greedy": tabular_greedy(self, data, planning, most_usual),
        }
