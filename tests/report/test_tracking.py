import argparse
import json
import shutil
import socket
import struct
import subprocess
import sys

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import ivope
from ivope.bench.designs.causal import low_dimensional
from ivope.cli import wandb_options
from ivope.cli.main import main
from ivope.report.tracking import log_document
from tests import documents

KEY = "0" * 40
BLOCK, HEADER = 32768, 7


def records(path):
    """An offline run's log: LevelDB blocks, whose chunks of kind 1 or 4 end a record."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


class Saved:
    def __init__(self, path):
        self.path, self.records = path, list(records(path))
        self.run = self.of("run")[0]
        self.history = [self.values(record.item) for record in self.of("history")]
        updates = [self.run.config, *self.of("config")]
        self.config = {key: value for record in updates for key, value in self.values(record.update).items()}

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @staticmethod
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def saved_runs(folder):
    wandb.teardown()
    return [Saved(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


@pytest.fixture
def offline(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    assert server.received == []


def test_a_regression_is_logged(offline, tmp_path):
    ivope.regress(**low_dimensional(100, 0, "linear").train).log_wandb(project="trial")
    (saved,) = saved_runs(tmp_path)
    assert any(step.get("ivope/status") == "ok" for step in saved.history) and saved.of("artifact")


def test_a_run_holds_the_result_and_nothing_of_the_machine(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["private_script.py", "--private-flag"])
    monkeypatch.setattr(socket, "gethostname", lambda: "private-host")
    if shutil.which("git"):
        subprocess.run(["git", "init", "-q"], check=True)
        subprocess.run(["git", "remote", "add", "origin", "private-remote"], check=True)
    result = documents.evaluation(["new", *documents.ODD_NAMES])
    result.log_wandb(project="trial")

    (saved,) = saved_runs(tmp_path)
    last = saved.history[-1]
    assert (saved.run.project, saved.run.job_type) == ("trial", "evaluation")
    assert saved.config["ivope"] == {"kind": "evaluation", "gamma": 0.99, "margin": 0, "seed": 7}
    assert [step["ivope/new/fqe/loss"] for step in saved.history[:-1]] == [3, 2, 1, 0.5]
    assert [last[f"ivope/new/auto/{key}"] for key in ("low", "value", "high", "status")] == [88, 90, 92, "ok"]
    table = json.loads((saved.path.parent / "files" / last["ivope/tables/estimates.path"]).read_text())
    assert {row[0] for row in table["data"]} == set(result.ranking)
    assert (saved.path.parent / "files" / last["ivope/figures/policies.path"]).read_bytes().startswith(b"\x89PNG")
    (artifact,) = [artifact for artifact in saved.of("artifact") if artifact.type == "result"]
    assert ivope.Result.load(artifact.manifest.contents[0].local_path) == result
    assert b"private" not in saved.path.read_bytes()
    assert (saved.run.host, saved.run.git.commit) == ("", "")


def test_a_callers_run_stays_open(offline, tmp_path):
    with wandb.init(project="theirs", settings={"x_disable_stats": True, "x_disable_machine_info": True}) as run:
        documents.evaluation().log_wandb(run=run)
        log_document(documents.regression(), project="trial")
        assert wandb.run is run
        run.log({"later": 1})

    runs = {saved.run.project: saved for saved in saved_runs(tmp_path)}
    ours, later = runs["theirs"].history
    assert (ours["ivope/winner"], later["later"], later["_step"]) == ("new", 1, 1)
    assert [step["ivope/loss"] for step in runs["trial"].history[:-1]] == [4, 2, 1]
    assert runs["trial"].history[-1]["ivope/first_stage_f"] == 4.5


def test_a_run_of_any_id_gets_the_gate_and_the_outcomes(offline, tmp_path):
    with wandb.init(id="lr=0.1 (方)+" + "x" * 50, settings={"x_disable_stats": True, "x_disable_meta": True}) as run:
        documents.selection().log_wandb(run=run)

    (saved,) = saved_runs(tmp_path)
    (step,) = saved.history
    assert {"horizon": 500, "baseline": "deployed", "margin": 10}.items() <= saved.config["ivope"].items()
    assert (step["ivope/better"], step["ivope/best_guess"], step["ivope/new/lead/percent"]) == (True, "bold", 10)
    assert step["ivope/new/dr/outcomes/crash/value"] == pytest.approx(0.044)
    assert step["ivope/new/dr/segments/north/low"] == pytest.approx(433.5)
    assert "result" in [artifact.type for artifact in saved.of("artifact")]


@pytest.mark.parametrize("context", [{"SWEEP_ID": "sweep"}, {"LAUNCH": "true"}])
def test_a_sweeps_trial_is_left_alone(context, offline, tmp_path, monkeypatch):
    for name, value in (context | {"RUN_ID": "trial", "PROJECT": "theirs", "NAME": "mine", "RESUME": "allow"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    log_document(documents.regression(0) | {"curve": []}, project="ours")
    with wandb.init(settings={"x_disable_stats": True, "x_disable_meta": True}) as run:
        log_document(documents.regression(0) | {"curve": []}, project="ours")
        run.log({"later": 1})

    runs = saved_runs(tmp_path)
    (theirs,) = [saved for saved in runs if saved.run.run_id == "trial"]
    assert (theirs.run.project, theirs.run.sweep_id) == ("theirs", context.get("SWEEP_ID", ""))
    assert not any(key.startswith("ivope") for step in theirs.history for key in step) and not theirs.of("artifact")
    ours = [(saved.run.project, saved.run.sweep_id, saved.run.display_name) for saved in runs if saved is not theirs]
    assert ours == [("ours", "", "")] * 2


def test_a_grids_cells_are_grouped(offline, tmp_path):
    log_document(documents.benchmark([documents.row(), documents.row(seed=1), documents.fits()[0]]), project="trial")
    runs = saved_runs(tmp_path)
    cells = {saved.run.display_name: saved for saved in runs if saved.run.job_type == "cell"}
    assert len(runs) == 4 and len({saved.run.run_group for saved in runs} - {""}) == 1
    assert cells["catch-near-1000-0.0-kiv-1"].config["seed"] == 1
    assert cells["catch-near-1000-0.0-kiv-1"].history[-1]["dqn/error"] == pytest.approx(0.1)
    assert cells["demand-1000-2sls-0"].history[-1]["error"] == 0.001


@pytest.mark.parametrize("trouble", ["no key", "refused", "all", "UpsertBucket", "CreateArtifact"])
def test_a_result_outlives_the_server(trouble, server, tmp_path, monkeypatch, capfd):
    for wait in ("HTTP", "INIT", "FINISH"):
        monkeypatch.setenv(f"WANDB_{wait}_TIMEOUT", "1")
    if trouble != "no key":
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    if trouble == "refused":
        server.shutdown()
        server.server_close()
    server.stalls.add(trouble)
    wandb_options.publish(argparse.Namespace(wandb="trial"), documents.regression(0) | {"curve": []})

    (saved,) = saved_runs(tmp_path)
    out, err = capfd.readouterr()
    assert out == "" and "`wandb sync`" in err
    assert saved.history[-1]["ivope/status"] == "unreliable"
    assert "result" in [artifact.type for artifact in saved.of("artifact")]


def test_a_report_shows_its_runs_figures_and_tables(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(socket, "gethostname", lambda: "private-host")
    documents.evaluation(documents.ODD_NAMES).save("result.json")
    assert main(["report", "result.json", "--wandb", "trial", "--title", "Ours"]) == 0

    assert capsys.readouterr().out == f"{server.url}/team/trial/reports/Ours--saved\n"
    (view,) = server.variables_of("upsertView")
    blocks, sent = json.loads(view["spec"])["blocks"], b"".join(server.received).decode()
    grids = [json.dumps(block) for block in blocks if block["type"] == "panel-grid"]
    run_id = server.variables_of("UpsertBucket")[0]["name"]
    assert grids and all(run_id in grid for grid in grids)
    for key in ("ivope/figures/policies", "ivope/tables/estimates"):
        assert any(key in grid for grid in grids) and sent.count(key) > view["spec"].count(key)
    headings = [block["children"][0]["text"] for block in blocks if block["type"] == "heading"]
    assert all(f"{name}, by auto (ok)" in headings for name in documents.ODD_NAMES)
    assert "markdown-block" not in view["spec"] and "private-host" not in sent


@pytest.mark.parametrize(("mode", "cause"), [("offline", "offline mode"), ("online", "no API key")])
def test_a_report_with_no_server_still_writes_the_page(mode, cause, server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", mode)
    (tmp_path / "fit.json").write_text(json.dumps(documents.regression(0) | {"curve": []}))
    assert main(["report", "fit.json", "--html", "page.html", "--wandb", "trial"]) == 2
    assert cause in capsys.readouterr().err
    assert (tmp_path / "page.html").exists() and server.received == []


def test_nothing_is_logged_unasked_or_to_a_bad_name(server, tmp_path, capsys):
    parser = argparse.ArgumentParser()
    wandb_options.add_arguments(parser)
    wandb_options.publish(parser.parse_args([]), documents.regression())
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--wandb", "team/trial"])
    with pytest.raises(ivope.InputError, match=r"wandb\.init"):
        documents.evaluation().log_wandb("trial")
    assert "WANDB_ENTITY" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [] and server.received == []
