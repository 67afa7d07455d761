import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ivope import InputError, load

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=8),
}
NEXT = ["next_obs_0", "next_obs_1"]


def written(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "log [1]*.csv"
    path.write_bytes(text.encode(encoding))
    return path


def interleaved(frame):
    return frame.iloc[np.argsort(frame.groupby("episode").cumcount().to_numpy(), kind="stable")]


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_in_each_layout(suffix, frame, clean, assert_clean, tmp_path):
    def reloaded(table):
        WRITERS[suffix](table, tmp_path / f"log.{suffix}")
        return load(tmp_path / f"log.{suffix}")

    assert_clean(reloaded(frame))
    assert_clean(reloaded(frame.drop(columns="episode")))
    named = interleaved(frame.drop(columns=NEXT)).assign(episode=lambda table: "user-" + table.episode.astype(str))
    assert_clean(reloaded(named), has_next_obs=False)
    vectors = frame.drop(columns=["obs_0", "obs_1", *NEXT]).assign(
        obs=list(clean.obs), next_obs=clean.next_obs.tolist()
    )
    assert_clean(reloaded(vectors))


def test_frames_are_read_and_left_unchanged(frame, assert_clean):
    before = frame.copy()
    for table in (frame, frame.convert_dtypes(), frame.set_index("episode"), pa.table(frame)):
        data = load(table)
        assert_clean(data)
        data.reward[:] = 0
    pd.testing.assert_frame_equal(frame, before)


def test_a_frame_with_mixed_types_names_the_cell(frame):
    with pytest.raises(InputError, match="'lost' at row 20"):
        load(frame.assign(reward=[1.5] * 20 + ["lost"]))


def test_numbered_columns_win_over_a_look_alike(frame, assert_clean):
    assert_clean(load(frame.rename(columns=lambda name: name.replace("obs", "state")).assign(observation_time=1.0)))


def test_dict_observations(frame, clean, tmp_path):
    dotted = frame.rename(columns=lambda name: name.replace("obs_0", "obs.x").replace("obs_1", "obs.v"))
    nested = frame.drop(columns=["obs_0", "obs_1", *NEXT])
    for name in ("obs", "next_obs"):
        nested[name] = [{"x": x, "v": v} for x, v in getattr(clean, name)]
    nested.to_parquet(tmp_path / "log.parquet")
    for source in (dotted, nested, tmp_path / "log.parquet"):
        np.testing.assert_array_equal(load(source).next_obs["v"], clean.next_obs[:, 1])


def test_columns_are_ordered_by_number_not_by_place():
    columns = {f"obs_{index}": [index, index] for index in (10, 2, 0, 1, 3, 4, 5, 6, 7, 8, 9)}
    data = load(pd.DataFrame(columns | {"action": 0, "reward": 1.0, "terminated": True}))
    assert data.obs[0].tolist() == list(range(11))


def test_other_names_and_weights(frame, assert_clean):
    names = {"obs_0": "x", "obs_1": "v", "next_obs_0": "next_x", "next_obs_1": "next_v", "reward": "profit"}
    table = frame.rename(columns=names).iloc[:, ::-1].assign(w=np.arange(21.0))
    data = load(table, obs=["x", "v"], reward="profit", weight="w")
    assert_clean(data)
    assert data.weight.tolist() == list(range(21))
    with pytest.raises(InputError, match=r"obs= \(--obs\).*'profit'"):
        load(table)
    with pytest.raises(InputError, match=r"--reward\) names 'gain'"):
        load(table, reward="gain")


def test_a_step_column_orders_rows_and_shows_lost_ones(frame, assert_clean):
    table = frame.drop(columns=NEXT).assign(step=frame.groupby("episode").cumcount())
    assert_clean(load(table.sort_values(["episode", "step"], ascending=[True, False])), has_next_obs=False)
    with pytest.raises(InputError, match="jumps from 1 to 3"):
        load(table.drop(index=5))
    with pytest.raises(InputError, match="repeats 'step'"):
        load(pd.concat([table, table.iloc[[4]]]))
    with pytest.raises(InputError, match="not in the order of 't'"):
        load(frame.assign(t=frame.reward))
    times = (pd.Timestamp("2024-01-01") + pd.to_timedelta(table.pop("step"), "h")).astype(str)
    backwards = table.assign(at=times).sort_values(["episode", "at"], ascending=[True, False])
    assert_clean(load(backwards, step="at"), has_next_obs=False)


SAVED_FORMS = {
    "semicolons and decimal commas": lambda frame: frame.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: frame.to_csv(index=False, decimal=","),
    "byte-order mark and CRLF": lambda frame: "\ufeff" + frame.to_csv(index=False, lineterminator="\r\n"),
    "upper case": lambda frame: frame.to_csv(index=False).upper().replace("_", " "),
    "title": lambda frame: "Action, reward, and more\n,,,\n" + frame.to_csv(index=False),
    "blank rows": lambda frame: frame.to_csv(index=False).replace("\n", "\n\n,,,,,,,,\n  \n"),
    "padding": lambda frame: frame.to_csv(index=False).replace(",", " | "),
    "yes and no": lambda frame: frame.to_csv(index=False).replace("True", "Yes").replace("False", "no"),
    "floats": lambda frame: frame.astype(float).to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_text_as_people_save_it(form, frame, assert_clean, tmp_path):
    assert_clean(load(written(tmp_path, SAVED_FORMS[form](frame))))


def test_other_encodings_need_the_option(frame, assert_clean, tmp_path):
    path = written(tmp_path, frame.to_csv(index=False), "utf-16")
    with pytest.raises(InputError, match="--encoding"):
        load(path)
    assert_clean(load(path, encoding="utf-16"))


@pytest.mark.parametrize(("cell", "point", "comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)])
def test_an_ambiguous_mark_is_never_guessed(cell, point, comma, tmp_path):
    path = written(tmp_path, f"obs;action;reward;terminated\n0;0;{cell};1\n")
    with pytest.raises(InputError, match="--decimal"):
        load(path)
    assert [load(path, decimal=mark).reward[0] for mark in ".,"] == [point, comma]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0;0;1;1\n0;0;;1", "'reward' is empty or NaN at row 1"),
        ("0;0;1;1\n0;0;inf;1", "reward holds NaN or infinity, first at row 1"),
        ("0;0;5%;1", "'5%' at row 0"),
        ("0;0;1;2", "true or false"),
        ("0,5;0;0.5;1", "mixes decimal points"),
        ("0;0;1;1\n0;0", "the line '0;0' has 2"),
        ("[1, 2];0;1;1\n[1];0;1;1", "change length at row 1"),
        ("[1 ... 2];0;1;1", "not a number"),
        ("", "no rows"),
        (";;;", "no rows"),
    ],
)
def test_bad_cells_are_named(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(written(tmp_path, f"obs;action;reward;terminated\n{rows}\n"))


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"obs_1": "obs_2"}, "skip or repeat"),
        ({"episode": "Reward"}, "same name"),
        ({"next_obs_1": "other"}, "no next observation for 'obs_1'"),
    ],
)
def test_doubtful_headers_are_refused(rename, message, frame):
    with pytest.raises(InputError, match=message):
        load(frame.rename(columns=rename))


def test_compressed_text_stops_at_the_size_limit(tmp_path):
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"obs,action,reward,terminated\n" + b"0,0,0,1\n" * 200_000))
    with pytest.raises(InputError, match="--max-gb"):
        load(tmp_path / "log.csv.gz", max_gb=0.001)
