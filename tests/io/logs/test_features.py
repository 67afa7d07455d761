"""Tables as analysts hold them, and the policies that they write for them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import ivope
from ivope import InputError, load
from ivope.cli.main import main
from ivope.io.policies import named_policies
from ivope.ope.data.log import Log
from ivope.ope.returns import Return

OFFERS = ["discount", "gift", "none"]
OBS = ["age", "country", "spend", "joined", "member"]
OPTIONS = {"obs": OBS, "action": "offer", "reward": "revenue", "propensity": "p", "one_step": True}


@pytest.fixture
def table():
    rng, n = np.random.default_rng(0), 300
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n),
            "country": rng.choice(["NA", "Côte d'Ivoire", "US", None], n),
            "spend": np.where(rng.random(n) < 0.2, np.nan, rng.gamma(2, 900, n).round(2)),
            "joined": pd.Timestamp("2021-03-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
            "member": rng.random(n) < 0.5,
            "offer": rng.choice(OFFERS, n),
            "revenue": rng.normal(size=n).round(3),
            "p": 0.25,
        }
    )
    return frame.assign(new=rule(frame))


def rule(frame):
    return np.where(frame.spend.isna(), "none", np.where(frame.country == "NA", "gift", "discount"))


def asked(data, policy, at="obs", **options):
    (named,) = named_policies(policy, **options)
    log = Log.of(data, [named], Return())
    return log.ask(named, getattr(log, at), np.random.default_rng(0))


def chances(labels, order=OFFERS):
    return np.asarray(labels)[:, None] == np.array(order)


def handed(data):
    seen = []
    asked(data, lambda obs: seen.append(obs) or np.full((len(obs), data.n_actions), 1 / data.n_actions))
    return seen[-1]


def assert_same_cells(found, table):
    alike = (
        f.assign(country=f.country.astype("string"), joined=f.joined.dt.as_unit("us")) for f in (found, table[OBS])
    )
    pd.testing.assert_frame_equal(*alike, check_dtype=False)


def saved(suffix, write):
    return lambda frame, folder: write(frame, folder / f"log.{suffix}") or folder / f"log.{suffix}"


SOURCES = {
    "pandas": lambda frame, _: frame,
    "nullable": lambda frame, _: frame.convert_dtypes(),
    "categories": lambda frame, _: frame.astype({"country": "category", "offer": "category", "new": "category"}),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "lazy": lambda frame, _: pl.from_pandas(frame).lazy().cast({"country": pl.Categorical, "joined": pl.Date}),
    "dict": lambda frame, _: {name: column.to_numpy() for name, column in frame.items()},
    "parquet": saved("parquet", lambda frame, path: frame.to_parquet(path, row_group_size=100)),
    "csv": saved("csv", lambda frame, path: frame.to_csv(path)),
    "jsonl": saved("jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso")),
    "european": saved(
        "csv", lambda frame, path: frame.to_csv(path, sep=";", decimal=",", na_rep="#N/A", date_format="%d.%m.%Y")
    ),
    "american": saved("csv", lambda frame, path: frame.to_csv(path, date_format="%m/%d/%Y")),
    "currency": saved(
        "csv", lambda frame, path: frame.assign(spend=frame.spend.map("${:,.2f}".format, "ignore")).to_csv(path)
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_policy_is_handed_the_original_columns(source, table, tmp_path):
    data = load(SOURCES[source](table, tmp_path), **OPTIONS, keep=["new"])
    data.save(tmp_path / "again.npz")
    for each in (data, load(tmp_path / "again.npz")):
        assert each.action_labels == OFFERS
        assert np.isfinite(each.obs).all()
        assert_same_cells(handed(each), table)
        for policy in (rule, "column:new"):
            np.testing.assert_array_equal(asked(each, policy), chances(table.new))
    assert data.layout.levels.tolist() == [0, 4, 0, 0, 0, 0, 3]
    assert data.layout.features.tolist() == [True] * 6 + [False]


def test_a_table_of_numbers_hands_arrays(table):
    data = load(table, **OPTIONS | {"obs": ["age", "member"]}, keep="new")
    np.testing.assert_array_equal(handed(data), table[["age", "member"]].to_numpy(int), strict=True)
    assert handed(load(table, **OPTIONS | {"obs": "age"}, categorical="age")).age.equals(table.age)


def test_times_keep_their_zone_and_gaps(table):
    times = pd.Series(pd.date_range("2019-11-24 00:01:03.979311", periods=300, freq="37h", tz="Asia/Tokyo"))
    table = table.assign(joined=times.where(table.member), member=table.member.astype(object).where(table.age > 30))
    assert_same_cells(handed(load(table, **OPTIONS)), table)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_scikit_learn_models_get_what_they_were_fitted_on(gap, table):
    table["country"] = pd.Series([cell if isinstance(cell, str) else gap for cell in table.country], dtype=object)
    encode = make_column_transformer((OneHotEncoder(), ["country"]), (SimpleImputer(add_indicator=True), ["spend"]))
    pipeline = make_pipeline(encode, DecisionTreeClassifier()).fit(table[["spend", "country"]], table.new)
    np.testing.assert_array_equal(asked(load(table, **OPTIONS), pipeline), chances(table.new))

    gaps, two = table[["age", "spend"]].to_numpy(), table.offer.where(table.offer == "none", "gift")
    forest = RandomForestClassifier(3, random_state=0).fit(gaps, two)
    found = asked(load(table, **OPTIONS | {"obs": ["age", "spend"]}), forest, stochastic=True)
    np.testing.assert_allclose(found, np.c_[np.zeros(300), forest.predict_proba(gaps)], atol=1e-6)

    (policy,) = named_policies(pipeline)
    with pytest.raises(InputError, match=r"fitted on 'country'.*--keep"):
        policy.check(load(table, **OPTIONS | {"obs": ["spend"]}))
    policy.check(load(table, **OPTIONS | {"obs": ["spend"]}, keep=["country"]))
    assert policy.logged_only


def test_probabilities_are_matched_to_labels_by_name(table):
    shares = pd.DataFrame(np.random.default_rng(0).dirichlet([1, 1, 1], 300), columns=OFFERS)
    data = load(table.join(shares[OFFERS[::-1]].add_prefix("soft_")), **OPTIONS, keep=["soft"])
    listed = load(table.assign(soft=list(shares.to_numpy())), **OPTIONS, keep=["soft"])
    for log, policy in [(data, "column:soft"), (listed, "column:soft"), (data, lambda _: shares[OFFERS[::-1]])]:
        np.testing.assert_allclose(asked(log, policy), shares, atol=1e-6)


def test_ids_are_labels_in_a_one_step_log(table):
    data = load(table.assign(offer=table.offer.map({"discount": 10, "gift": 30, "none": 900_000})), **OPTIONS)
    assert data.action_labels == [10, 30, 900_000]
    assert asked(data, lambda frame: np.full(len(frame), 30))[0].tolist() == [0, 1, 0]
    data = load(table.assign(offer=table.offer.map({"discount": 0, "gift": 1, "none": 3})), **OPTIONS)
    wide = asked(data, lambda frame: np.tile([0.1, 0.2, 0.3, 0.4], (len(frame), 1)))
    np.testing.assert_allclose(wide[0], [0.1, 0.2, 0.4, 0.3])
    with pytest.raises(InputError, match="--continuous"):
        asked(data, lambda frame: frame.age / 7)


def test_a_column_policy_follows_the_episode():
    frame = pd.DataFrame({"episode": list("ababa"), "city": list("xyyzz"), "action": list("uvuvu"), "reward": 1.0})
    data = load(frame.assign(new=list("vvuuv"), terminated=[0, 0, 0, 1, 1]), obs="city", keep="new")
    assert asked(data, "column:new", "start_obs").argmax(1).tolist() == [1, 1]
    assert asked(data, "column:new", "next_obs").argmax(1)[~data.terminated].tolist() == [0, 1, 0]


def test_empty_next_observations_are_no_missing_features():
    frame = pd.DataFrame({"episode": [0, 0, 0, 1, 1], "x": [1, 2, 3, 1, 2], "action": 0, "reward": 1.0})
    frame = frame.assign(next_x=frame.groupby("episode").x.shift(-1), terminated=[0, 0, 1, 0, 0])
    data = load(frame, obs="x")
    assert (data.next_obs.tolist(), data.borrowed.tolist()) == ([2, 3, 3, 2, 3], [0, 0, 0, 0, 1])


def test_allowed_actions_are_honoured(table):
    mask = np.c_[np.ones(300, bool), (table.age > 40) | (table.offer == "gift"), np.ones(300, bool)]
    columns = pd.DataFrame(mask, columns=[f"can_{offer}" for offer in OFFERS]).iloc[:, ::-1]
    tree = DecisionTreeClassifier().fit(np.zeros((6, 1)), ["gift"] * 3 + ["none"] * 2 + ["discount"])
    for source in (table.join(columns), table.assign(can=list(mask))):
        data = load(source, **OPTIONS | {"obs": ["age"]}, allowed="can")
        uniform = mask / mask.sum(1, keepdims=True)
        np.testing.assert_allclose(asked(data, lambda obs: np.full((len(obs), 3), 1 / 3)), uniform, atol=1e-6)
        np.testing.assert_allclose(asked(data, lambda obs: ["none"] * len(obs), epsilon=1.0), uniform, atol=1e-6)
        for policy in (tree, lambda obs, allowed: np.where(allowed[:, 1], "gift", "none")):
            np.testing.assert_array_equal(asked(data, policy).argmax(1), np.where(mask[:, 1], 1, 2))
        with pytest.raises(InputError, match="not allowed at row"):
            asked(data, lambda obs: ["gift"] * len(obs))
    with pytest.raises(InputError, match="rules out"):
        load(table.assign(can=list(~mask)), **OPTIONS, allowed="can")


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("offer", None, "'offer' is empty or NaN at row 7"),
        ("offer", "Gift", "differ only in letter case"),
        ("revenue", None, "'revenue' is empty or NaN at row 7"),
        ("p", 1.5, "at most 1, but row 7"),
        ("p", 0, "above 0.*row 7"),
        ("age", "unknown", "'unknown' at row 7.*--categorical"),
        ("spend", np.inf, "infinity, first at row 7"),
        ("joined", "soon", "'soon' at row 7"),
        ("new", None, "'new' is empty at row 7"),
    ],
)
def test_bad_cells_are_named(column, cell, message, table, tmp_path):
    table = table.astype({column: object})
    table.loc[7, column] = cell
    table.to_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match=message):
        asked(load(tmp_path / "log.csv", **OPTIONS, keep="new"), "column:new")


@pytest.mark.parametrize(
    ("cells", "message"),
    [(lambda t: t.joined.dt.strftime("%m/01/%Y"), "write dates as"), (lambda t: t.age.map("{} kg".format), "plain")],
)
def test_amounts_in_disguise_never_become_labels(cells, message, table, tmp_path):
    table.assign(spend=cells).to_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "log.csv", **OPTIONS)
    assert load(tmp_path / "log.csv", **OPTIONS, categorical=["spend"]).layout.levels[2] > 20


def test_no_option_is_ignored(table, clean):
    for options, message in [({"episode": "age"}, "leave out episode"), ({"categorical": "new"}, "columns in use")]:
        with pytest.raises(InputError, match=message):
            load(table, **OPTIONS | options)
    with pytest.raises(InputError, match=r"--outcome\) names 'cost'"):
        load(clean, outcomes="cost")
    with pytest.raises(InputError, match=r"--segment\) names a column"):
        load(clean, segment="city")
    assert "--encoding" in load(clean, encoding="cp1252").notes[0]


def test_weights_must_be_asked_for(frame):
    data = load(frame.assign(weight=70.0))
    assert data.weight is None
    assert "not weighted by 'weight'" in data.notes[-1]


def test_outcomes_and_segments_from_columns_and_infos(frame, clean, tmp_path):
    frame = frame.assign(info=[{"is_success": True} if end else {} for end in clean.terminated], city=None)
    frame.loc[:8, "city"] = "Oslo"
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (frame, tmp_path / "log.parquet"):
        data = load(source, outcomes=["is_success", "reward"], segment="city")
        np.testing.assert_equal(data.outcomes, {"is_success": clean.terminated * 1.0, "reward": clean.reward})
        assert data.start_segments.tolist() == ["Oslo"] * 2 + ["(missing)"] * 3
    assert len(data.of_segment("Oslo")) == 9
    assert list(load(data, outcomes="is_success", segment="city").outcomes) == ["is_success"]


def test_frames_as_arguments_and_labels_that_the_log_lacks(table):
    arguments = table[OBS], table.offer, table.revenue, table[OBS[::-1]], table.member
    data = ivope.Transitions(*arguments, initial_obs=table.head(5))
    np.testing.assert_array_equal(data.next_obs, data.obs)
    np.testing.assert_array_equal(asked(data, rule, "start_obs"), chances(table.new[:5]))
    elsewhere, unknown = (table.head(5).assign(country=country) for country in ("Peru", None))
    np.testing.assert_array_equal(data.layout.encode(elsewhere), data.layout.encode(unknown))
    with pytest.raises(InputError, match="'country'"):
        ivope.Transitions(*arguments, initial_obs=elsewhere)


def test_values_on_a_table_and_an_action_that_it_never_holds(table):
    table = pd.concat([table] * 2).assign(revenue=lambda t: (t.offer == t.new) * 1.0)
    data = load(table.sample(500, random_state=0), **OPTIONS | {"obs": ["country", "member"], "propensity": None})
    policies = {"free": lambda frame: ["voucher"] * len(frame), "gift": lambda frame: ["gift"] * len(frame)}
    free, gift = ivope.evaluate(data, policies).estimates
    assert (free.status, gift.status) == ("unreliable", "ok")
    assert "voucher" in free.flags[0]
    assert gift.low < (table.new == "gift").mean() < gift.high


def test_split_keeps_episodes_whole(frame, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame.assign(action=frame.action.map(dict(enumerate(OFFERS)))).to_csv("log.csv")
    assert main(["split", "log.csv", "--shares", "0.6"]) == 0
    parts = [load(f"log-{number}.npz") for number in (1, 2)]
    assert [len(part.start_obs) for part in parts] == [3, 2]
    assert sorted(np.concatenate([part.reward for part in parts])) == sorted(frame.reward)
    for part in parts:
        assert part.action_labels == OFFERS
        assert part.to_frame().obs_0.tolist() == frame.obs_0[frame.episode.isin(part.episode)].tolist()
    assert main(["split", "log.csv"]) == 2
    assert "exists already" in capsys.readouterr().err
    with pytest.raises(InputError, match="too few"):
        ivope.split(frame, 0.01)


def test_open_bandit_as_shipped(outside):
    options = {"action": "item_id", "reward": "click", "propensity": "propensity_score", "one_step": True}
    data = load(outside / "open-bandit/bts-men.csv", obs=["timestamp", "position", "user*"], **options)
    assert (len(data), data.action_labels, data.reward.mean()) == (10_000, list(range(34)), 0.0069)
    assert handed(data).shape == (10_000, 40)
