"""Trained policies with their true values, and the pair of files that holds them."""

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from ivope.bench.agents.network import QPolicy
from ivope.files import atomic_path


@dataclass(frozen=True)
class Agent:
    """A policy, the seed and steps of its training, and its true value with the standard error."""

    policy: QPolicy
    seed: int
    steps: int
    value: float
    error: float


def save_agents(agents: dict[str, Agent], record: Path) -> None:
    """Writes the networks to a safetensors file, and only then the JSON `record` beside it."""
    tensors = {
        f"{agent.steps}.{depth}": layer for agent in agents.values() for depth, layer in enumerate(agent.policy.layers)
    }
    with atomic_path(record.with_suffix(".safetensors")) as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors))
    facts = {
        name: {"epsilon": agent.policy.epsilon} | {key: fact for key, fact in vars(agent).items() if key != "policy"}
        for name, agent in agents.items()
    }
    with atomic_path(record) as scratch:
        scratch.write_text(json.dumps(facts, indent=2) + "\n", encoding="utf-8")


def read_agents(record: Path) -> dict[str, Agent]:
    """The agents in a JSON record and the safetensors file beside it."""
    tensors = safetensors.numpy.load_file(record.with_suffix(".safetensors"))
    agents = {}
    for name, facts in json.loads(record.read_text(encoding="utf-8")).items():
        prefix = f"{facts['steps']}."
        depths = range(sum(key.startswith(prefix) for key in tensors))
        policy = QPolicy(tuple(tensors[f"{prefix}{depth}"] for depth in depths), facts.pop("epsilon"))
        agents[name] = Agent(policy, **facts)
    return agents
