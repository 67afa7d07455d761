import os
import re
import subprocess
import sys
from pathlib import Path

from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ROOT = Path(__file__).parents[1]


def episode_reward(path):
    return evaluate_policy(DQN.load(path), make_vec_env("CartPole-v1", 10, seed=0), n_eval_episodes=20)[0]


def test_the_page_runs_and_its_gate_deploys_only_what_is_better(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/sb3.md").read_text(encoding="utf-8")
    *blocks, (language, gate) = re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    exec("\n".join(code for kind, code in blocks if kind == "python"), {})
    assert language == "sh" and "--require-better" in gate

    script = f'ivope() {{ "$0" -m ivope "$@"; }}\n{gate}'
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(["sh", "-c", script, sys.executable], env=env, capture_output=True, text=True)
    assert "Better than the baseline deployed by over 10" in done.stderr
    before, after = Path("runs/dqn_2000_steps.zip"), Path("deployed.zip")
    if done.returncode == 0:
        assert episode_reward(after) > episode_reward(before) + 10
    else:
        assert done.returncode == 3 and after.read_bytes() == before.read_bytes()
