"""bsuite's catch."""

from dataclasses import dataclass

import numpy as np

from ivope.bench.tasks.bsuite import N_ACTIONS, Bsuite
from ivope.bench.tasks.task import Finite, Step


@dataclass(frozen=True)
class Catch(Bsuite, Finite):
    """The state is the ball's row, the ball's column and the paddle's column. The observation is the flat board."""

    name = "catch"
    rows: int
    columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shape", (self.rows - 1, self.columns, self.columns))

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.starts()[rng.integers(self.columns, size=count)]

    def starts(self) -> np.ndarray:
        return np.array([(0, column, self.columns // 2) for column in range(self.columns)])

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The event is the action that is carried out."""
        return (1 - self.noise) * np.eye(N_ACTIONS)[action] + self.noise / N_ACTIONS

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        return self.push(state, event)

    def push(self, state: np.ndarray, action: np.ndarray) -> Step:
        ball_row, ball_column, paddle = state.T
        ball_row = ball_row + 1
        paddle = np.clip(paddle + action - 1, 0, self.columns - 1)
        landed = ball_row == self.rows - 1
        reward = np.where(landed, np.where(paddle == ball_column, 1.0, -1.0), 0.0)
        return np.array([ball_row, ball_column, paddle]).T, reward, landed

    def observe(self, state: np.ndarray) -> np.ndarray:
        ball_row, ball_column, paddle = state.T
        each = np.arange(len(paddle))
        board = np.zeros((len(each), self.rows, self.columns), np.float32)
        board[each, ball_row, ball_column] = 1
        board[each, -1, paddle] = 1
        return board.reshape(len(each), self.rows * self.columns)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        empty = np.zeros(self.rows * self.columns, np.float32)
        return empty, empty + 1
