"""Measures the one-step estimators beside Open Bandit Pipeline's (obp). Times are CPU-seconds.

pip install --target PEERS --no-deps --ignore-requires-python obp==0.5.7 seaborn tqdm pyyaml
PYTHONPATH=PEERS python scripts/measure_bandits.py equality | accuracy | luck | open-bandit DIR | million | speed
"""

import itertools
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from bandit_designs import LEARNERS, SET_ASIDE, TUNING, fitted, mixed
from obp import ope as obp
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge

import ivope
from ivope.ope.importance.sums import Steps, per_decision

app = typer.Typer(help=__doc__, add_completion=False)
OURS = ["auto", "ips", "snips", "dr"]


def transitions(case):
    ends = np.ones(len(case.x), bool)
    return ivope.Transitions(case.x, case.action, case.reward, case.x, ends, propensity=case.propensity)


def by_obp(x, action, reward, propensity, chances, model=None):
    """Its IPS, SNIPS, DM and DR, with a logistic or ridge model cross-fitted on three folds; and that model's Q."""
    model = model or (LogisticRegression(max_iter=300) if set(reward) <= {0, 1} else Ridge())
    q = obp.RegressionModel(model, chances.shape[1]).fit_predict(x, action, reward, n_folds=3, random_state=0)
    inputs = {"reward": reward, "action": action, "pscore": propensity, "action_dist": chances[:, :, None]}
    kinds = obp.InverseProbabilityWeighting, obp.SelfNormalizedInverseProbabilityWeighting, obp.DirectMethod
    values = [
        kind().estimate_policy_value(**inputs, estimated_rewards_by_reg_model=q) for kind in (*kinds, obp.DoublyRobust)
    ]
    return values, q[:, :, 0]


@app.command()
def equality():
    """The largest gap from obp over the designs: ips and snips as users call them, and dr given obp's model."""
    gaps = []
    for make in TUNING.values():
        case = make(0)
        chances, rows = case.policy(case.x), np.arange(len(case.x))
        (ips, snips, _, dr), q = by_obp(case.x, case.action, case.reward, case.propensity, chances)
        found = ivope.evaluate(transitions(case), case.policy, estimator=["ips", "snips"]).estimates
        ratio, residual = chances[rows, case.action] / case.propensity, case.reward - q[rows, case.action]
        ours = (chances * q).sum(1).mean() + per_decision(Steps.single(len(rows)), ratio, residual).value
        gaps.append([found[0].raw_value - ips, found[1].raw_value - snips, ours - dr])
    print("ips {:.1e}, snips {:.1e}, dr {:.1e}".format(*np.abs(gaps).max(0)))


@app.command()
def accuracy(logs: int = 30, aside: bool = False, first: int = 100):
    """auto's RMSE over that of obp's estimators, and how often our intervals hold."""
    print("| design | over DR | over the best | held: auto | ips | snips | dr | `ok` | width over ips's |")
    print("|---" * 9 + "|")
    table = []
    for name, make in (SET_ASIDE if aside else TUNING).items():
        errors, marks = [], []
        for seed in range(first, first + logs):
            case = make(seed)
            theirs, _ = by_obp(case.x, case.action, case.reward, case.propensity, case.policy(case.x))
            auto, ips, *_ = found = ivope.evaluate(transitions(case), case.policy, estimator=OURS).estimates
            errors.append(np.array([auto.value, *theirs]) - case.truth)
            held = [each.low <= case.truth <= each.high for each in found]
            marks.append([*held, auto.status == "ok", (auto.high - auto.low) / (ips.high - ips.low)])
        ours, *theirs = np.sqrt(np.square(errors).mean(0))
        table.append([ours / theirs[-1], ours / min(theirs), *np.mean(marks, axis=0)])
        show(name, table[-1])
    show("all", [*np.exp(np.log(np.array(table)[:, :2]).mean(0)), *np.mean(table, axis=0)[2:]])


def show(name, row):
    cells = [f"{row[0]:.2f}", f"{row[1]:.2f}", *(f"{share:.0%}" for share in row[2:-1]), f"{row[-1]:.2f}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


@app.command()
def luck(logs: int = 10):
    """Policies fitted on the log that judges them, and the same fitted on another: auto beside dr."""
    for learner, own in itertools.product(LEARNERS, [True, False]):
        marks = []
        for case in (fitted(learner, own, seed) for seed in range(logs)):
            found = ivope.evaluate(transitions(case), case.policy, estimator=["auto", "dr"]).estimates
            marks.append([[e.value - case.truth, e.low <= case.truth <= e.high, e.high - e.low] for e in found])
        said = ["bias {:+.3f}, {:.0%} held, width {:.2f}".format(*each) for each in np.mean(marks, axis=0)]
        print(f"{learner}, on {'this' if own else 'another'} log: auto {said[0]}; dr {said[1]}", flush=True)


@app.command()
def open_bandit(folder: Path):
    """The uniform policy, from the Thompson-sampling log. Its own log has a click rate of 0.0046."""
    path = folder / "bts-men.csv"
    columns = ["position", *(name for name in pd.read_csv(path, nrows=0) if name.startswith("user"))]
    data = ivope.load(path, obs=columns, action="item_id", reward="click", propensity="propensity_score", one_step=True)
    for each in ivope.evaluate(data, lambda obs: np.full((len(obs), 34), 1 / 34), estimator=OURS).estimates:
        print(f"{each.estimator}: {each.value:.5f} ({each.low:.5f} to {each.high:.5f}) {each.status}")
    log = pd.read_csv(path)
    inputs = log.click.to_numpy(), log.item_id.to_numpy(), np.full((len(log), 34, 1), 1 / 34)
    interval = obp.InverseProbabilityWeighting().estimate_interval
    print("obp's IPS:", interval(*inputs, pscore=log.propensity_score.to_numpy(), random_state=0))


def customers(rows, actions=100):
    """40 numbers, some with gaps, and 10 categories of 3 to 3,000 levels; five policies, and their true values."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((rows, 40), np.float32)).add_prefix("x")
    for k, levels in enumerate([3, 4, 5, 8, 12, 20, 50, 200, 1000, 3000]):
        frame[f"c{k}"] = pd.Categorical.from_codes(rng.integers(levels, size=rows), [f"v{i}" for i in range(levels)])
    frame.loc[rng.random(rows) < 0.1, "x39"] = np.nan
    slopes = rng.normal(0, 0.3, (3, 4, actions)).astype(np.float32)

    def scores(obs, kind):
        return obs[["x0", "x1", "x2", "x3"]].to_numpy(np.float32) @ slopes[kind]

    policies = {
        "best": lambda obs: scores(obs, 0).argmax(1),
        "soft": lambda obs: softmax(3 * scores(obs, 0), axis=1),
        "other": lambda obs: mixed(scores(obs, 1).argmax(1), actions, 0.1),
        "fixed": lambda obs: np.full(len(obs), 7),
        "uniform": lambda obs: np.full((len(obs), actions), 1 / actions),
    }
    obs, logged, truths = list(frame), [], dict.fromkeys(policies, 0.0)
    for start in range(0, rows, 20_000):
        part = frame[start : start + 20_000]
        mean = expit(scores(part, 0) - 3 + (part.c0 == "v1").to_numpy()[:, None])
        logging, every = softmax(scores(part, 2), axis=1), np.arange(len(part))
        action = (logging.cumsum(1)[:, :-1] < rng.random((len(part), 1))).sum(1)
        logged.append(np.c_[action, rng.random(len(part)) < mean[every, action], logging[every, action]])
        for name, policy in policies.items():
            answer = policy(part)
            truths[name] += (mean[every, answer] if answer.ndim == 1 else mean * answer).sum() / rows
    frame[["offer", "click", "p"]] = np.concatenate(logged)
    frame["offer"] = frame.offer.astype(int)
    return frame, {"obs": obs, "action": "offer", "reward": "click", "propensity": "p"}, policies, truths


@app.command()
def million(rows: int = 1_000_000):
    """auto on 50 mixed columns and 100 actions, for five policies, loading included."""
    frame, columns, policies, truths = customers(rows)
    cpu, wall = time.process_time(), time.perf_counter()
    found = ivope.evaluate(ivope.load(frame, **columns, one_step=True), policies).estimates
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time() - cpu:.0f} CPU-s, {time.perf_counter() - wall:.0f} s, {peak:.1f} GB at the peak")
    for each in found:
        print(f"{each.policy}: {truths[each.policy]:.4f}, {each.value:.4f} ({each.low:.4f} to {each.high:.4f})")


@app.command()
def speed(rows: int = 100_000):
    """dr beside obp's with boosted trees, on such a table. obp fits its model once for all five policies."""
    frame, columns, policies, truths = customers(rows)
    start = time.process_time()
    found = ivope.evaluate(ivope.load(frame, **columns, one_step=True), policies, estimator="dr").estimates
    middle = time.process_time()
    x = frame[columns["obs"]].apply(lambda column: column.cat.codes if column.dtype == "category" else column)
    logged = {"action": frame.offer.to_numpy(), "reward": frame.click.to_numpy()}
    model = obp.RegressionModel(HistGradientBoostingClassifier(random_state=0), 100)
    q, theirs = model.fit_predict(x.fillna(0).to_numpy(float), **logged, n_folds=2, random_state=0), []
    for policy in policies.values():
        answer = policy(frame)
        chances = np.eye(100)[answer] if answer.ndim == 1 else answer
        inputs = {"action_dist": chances[:, :, None], "pscore": frame.p.to_numpy(), "estimated_rewards_by_reg_model": q}
        theirs.append(obp.DoublyRobust().estimate_policy_value(**logged, **inputs))
    for name, seconds, values in (
        ("ours", middle - start, [each.value for each in found]),
        ("obp", time.process_time() - middle, theirs),
    ):
        error = np.sqrt(np.mean(np.square(np.array(values) - list(truths.values()))))
        print(f"{name}: {seconds:.1f} CPU-s, RMSE {error:.4f}")


if __name__ == "__main__":
    app()
