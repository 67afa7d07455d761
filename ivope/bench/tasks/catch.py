"""bsuite's catch."""

from dataclasses import dataclass

import numpy as np

from ivope.bench.tasks.bsuite import Step, Task


@dataclass(frozen=True)
class Catch(Task):
    """The state is the ball's row, the ball's column and the paddle's column. The observation is the flat board."""

    name = "catch"
    rows: int
    columns: int

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.starts()[:, rng.integers(self.columns, size=count)]

    def starts(self) -> np.ndarray:
        """Every start state. They are equally likely."""
        return np.array([(0, column, self.columns // 2) for column in range(self.columns)]).T

    def move(self, state: np.ndarray, action: np.ndarray) -> Step:
        ball_row, ball_column, paddle = state
        ball_row = ball_row + 1
        paddle = np.clip(paddle + action - 1, 0, self.columns - 1)
        landed = ball_row == self.rows - 1
        reward = np.where(landed, np.where(paddle == ball_column, 1.0, -1.0), 0.0)
        return np.array([ball_row, ball_column, paddle]), reward, landed

    def observe(self, state: np.ndarray) -> np.ndarray:
        ball_row, ball_column, paddle = state
        each = np.arange(len(paddle))
        board = np.zeros((len(each), self.rows, self.columns), np.float32)
        board[each, ball_row, ball_column] = 1
        board[each, -1, paddle] = 1
        return board.reshape(len(each), self.rows * self.columns)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        empty = np.zeros(self.rows * self.columns, np.float32)
        return empty, empty + 1
