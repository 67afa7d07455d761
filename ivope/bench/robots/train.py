"""Trains a robot's shipped checkpoints again: python -m ivope.bench.robots.train Hopper-v5 agents/robots"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from ivope.bench.robots.actor import Actor
from ivope.bench.robots.cases import ROBOTS, recipe


def train(name: str, checkpoints: list[int], folder: Path) -> None:
    """One PPO run by the recipe. Its actor is saved after each number of steps in `checkpoints`."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    settings = recipe()
    torch.set_num_threads(1)  # as in the shipped runs
    envs = VecNormalize(make_vec_env(name, settings["environments"], seed=settings["ppo"]["seed"]))
    model = PPO("MlpPolicy", envs, device="cpu", **settings["ppo"])

    def save(*_: Any) -> bool:
        if model.num_timesteps in checkpoints:
            actor_of(model, envs).save(folder / f"{name}_{model.num_timesteps}.safetensors")
        return True

    model.learn(max(checkpoints), callback=save)


def actor_of(model: Any, envs: Any) -> Actor:
    """The greedy actor of a PPO model with tanh layers, and the statistics of its `VecNormalize`."""
    linear = [*model.policy.mlp_extractor.policy_net[::2], model.policy.action_net]
    layers = [np.vstack([own.weight.detach().numpy().T, own.bias.detach().numpy()]) for own in linear]
    return Actor(envs.obs_rms.mean, np.sqrt(envs.obs_rms.var + envs.epsilon), layers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", choices=ROBOTS)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    train(args.robot, recipe()["checkpoints"][args.robot], args.folder)
