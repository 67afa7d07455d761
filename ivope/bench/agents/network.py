"""A trained Q-network as a policy, in plain NumPy."""

from dataclasses import dataclass, field

import numpy as np

from ivope.bench.tasks.bsuite import N_ACTIONS, Exploring

# Hidden layers of this many rows stay in the processor's cache.
CHUNK_ROWS = 1024


@dataclass(frozen=True, eq=False)
class QPolicy(Exploring):
    """Acts epsilon-greedily on a ReLU network of raw observations."""

    layers: tuple[np.ndarray, ...] = field(repr=False)  # float32 [inputs + 1, outputs]; the last row is the bias
    epsilon: float = 0.0

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """Integer actions [n] if greedy, else probabilities [n, 3]."""
        best = self.greedy(obs)
        if not self.epsilon:
            return best
        return ((1 - self.epsilon) * np.eye(N_ACTIONS) + self.epsilon / N_ACTIONS).take(best, axis=0)

    def greedy(self, obs: np.ndarray) -> np.ndarray:
        """The action with the greatest Q-value, [n]."""
        if len(obs) > CHUNK_ROWS:
            return np.concatenate([self.greedy(obs[at : at + CHUNK_ROWS]) for at in range(0, len(obs), CHUNK_ROWS)])
        signal = np.asarray(obs, np.float32)
        for depth, layer in enumerate(self.layers):
            if depth:
                np.maximum(signal, 0, out=signal)
            signal = signal @ layer[:-1]
            signal += layer[-1]
        return signal.argmax(axis=1)

    def exploring(self, epsilon: float) -> "QPolicy":
        """This policy, acting at random a further share `epsilon` of the time."""
        return QPolicy(self.layers, self.epsilon + epsilon * (1 - self.epsilon))
