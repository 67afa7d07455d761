"""Small problems whose answers are known without ivope."""

import numpy as np

import ivope

SOLVERS = ["dfiv", "kiv", "deepgmm", "pairwise", "fqe", "deepiv", "agmm", "2sls", "lstd"]
EVERY = [*SOLVERS, "model", "auto"]
NETWORKS = {
    "dfiv": ivope.DFIV,
    "deepgmm": ivope.DeepGMM,
    "agmm": ivope.AGMM,
    "fqe": ivope.FQE,
    "deepiv": ivope.DeepIV,
    "lstd": ivope.LSTD,
}


def quick(name):
    """The estimator, with less training where it has a network for Q."""
    return NETWORKS[name](steps=600 if name in ("fqe", "lstd") else 150, width=32) if name in NETWORKS else name


def only(data, policy, **settings):
    (row,) = ivope.evaluate(data, policy, **settings).estimates
    return row


def always(action):
    return lambda obs: np.full(len(obs), action)


class Chain:
    """Five states in a line. An action moves left or right, and slips the other way 30% of the time.

    Rewards are paid at the right end. With `blur`, observations are the state plus uniform noise, so that none repeats.
    """

    gamma, states, slip = 0.9, 5, 0.3
    rewards = np.array([0, 0, 0, 0.2, 1.0])

    def __init__(self, blur=0.0):
        self.blur = blur

    def moved(self, state, right):
        return np.clip(state + 2 * right - 1, 0, self.states - 1)

    def log(self, rows, seed=0, chance_right=0.5, length=20, **extra):
        rng, episodes = np.random.default_rng(seed), rows // length
        actions = (rng.random((episodes, length)) < chance_right).astype(int)
        states = np.zeros((episodes, length + 1), int)
        for step in range(length):
            states[:, step + 1] = self.moved(states[:, step], actions[:, step] ^ (rng.random(episodes) < self.slip))
        obs = (states + self.blur * rng.uniform(-1, 1, states.shape))[..., None]
        columns = (
            obs[:, :-1].reshape(-1, 1),
            actions.ravel(),
            self.rewards[states[:, :-1]].ravel(),
            obs[:, 1:].reshape(-1, 1),
        )
        return ivope.Transitions(*columns, np.zeros(rows, bool), np.arange(rows) % length == length - 1, **extra)

    @staticmethod
    def policy(chance_right):
        return lambda obs: np.tile([1 - chance_right, chance_right], (len(obs), 1))

    def values(self, chance_right, gamma=0.9, steps=400):
        """By dynamic programming."""
        right, state = chance_right * (1 - self.slip) + (1 - chance_right) * self.slip, np.arange(self.states)
        values = np.zeros(self.states)
        for _ in range(steps):
            values = self.rewards + gamma * (
                right * values[self.moved(state, 1)] + (1 - right) * values[self.moved(state, 0)]
            )
        return values


class Regulator:
    """s' = 0.8 s + 0.5 a + noise and r = -s^2 - 0.1 a^2, with continuous actions. Every episode starts near 1."""

    gamma, noise = 0.8, 0.2

    def log(self, rows, seed=0, length=10, spread=0.8):
        rng, episodes = np.random.default_rng(seed), rows // length
        states = np.empty((episodes, length + 1))
        states[:, 0] = rng.normal(1, 0.1, episodes)
        actions = rng.normal(0, spread, (episodes, length))
        for step in range(length):
            states[:, step + 1] = 0.8 * states[:, step] + 0.5 * actions[:, step] + rng.normal(0, self.noise, episodes)
        obs, action = states[:, :-1].ravel(), actions.ravel()
        ends = np.arange(rows) % length == length - 1
        return ivope.Transitions(
            obs[:, None], action, -(obs**2) - 0.1 * action**2, states[:, 1:].reshape(-1, 1), 0 * ends, ends
        )

    def value(self, gain, jitter=0.0):
        """Of a = -gain s + N(0, jitter^2), in closed form."""
        curve = (1 + 0.1 * gain**2) / (1 - self.gamma * (0.8 - 0.5 * gain) ** 2)
        each_step = 0.1 * jitter**2 + self.gamma * curve * (self.noise**2 + 0.25 * jitter**2)
        return -curve * (1 + 0.1**2) - each_step / (1 - self.gamma)


def bandit(action, reward, obs=None, **extra):
    """One-step episodes."""
    obs = np.zeros((len(action), 1)) if obs is None else obs
    return ivope.Transitions(obs, action, reward, obs, np.ones(len(action), bool), **extra)
