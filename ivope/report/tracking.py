"""Result documents as W&B runs."""

import io
import json
import math
import re
import uuid
import zlib
from functools import partial
from typing import Any

import pandas as pd

from ivope import progress
from ivope.errors import InputError
from ivope.report import connection
from ivope.report.contents import Contents
from ivope.report.documents import contents_of, kind_of
from ivope.report.regression import measurements

MOST_POINTS = 500
# Rows of outcomes, and of segments, that get keys of their own. Their tables hold them all.
MOST_PARTS = 500
_CONFIG = ["gamma", "horizon", "baseline", "margin", "estimator", "grid"]
_CHOICE = ["winner", "best_guess", "beats_log", "better"]
_SCORES = ["value", "raw_value", "low", "high", "truth", "error", "seconds", "status"]


def log_document(document: dict[str, Any], run: Any = None, project: str | None = None) -> None:
    """Logs a result's config, numbers, curves, tables and figures, and the document itself as an artifact.

    They go to `run`, which stays open, or else to a new run in `project`. With neither they go to the active run, if
    there is one. Where the runs are ours to make, each cell of a benchmark has one too, and all share a group.
    """
    import wandb

    if run is not None and project is not None:
        raise InputError("a run already has its project; give run or project, not both")
    if run is not None and not isinstance(run, wandb.Run):
        raise InputError(f"run is a {type(run).__name__}; give what wandb.init returned, or name a project=")
    contents = contents_of(document)
    if run is None and project is None:
        run = wandb.run
    if run is not None:
        _fill(document, contents, run, ours=False)
        return
    runs = connection.Runs(project)
    is_grid = kind_of(document) == "benchmark"
    group = connection.settings().run_group or (f"benchmark-{uuid.uuid4().hex[:8]}" if is_grid else None)
    whole = log_whole(document, contents, runs, group)
    if is_grid:
        _log_cells(document["rows"], runs, group)
    runs.tell(whole)


def log_whole(document: dict[str, Any], contents: Contents, runs: connection.Runs, group: str | None = None) -> Any:
    """One new run for the whole document, returned finished."""
    return runs.write(partial(_fill, document, contents, ours=True), job_type=kind_of(document), group=group)


def _log_cells(rows: list[dict[str, Any]], runs: connection.Runs, group: str | None) -> None:
    from ivope.report.benchmark import cells

    found = cells(rows)
    with progress.stage(f"logging {len(found):,} cells to W&B", len(found)) as advance:
        for config, own in found:
            name = "-".join(str(value) for value in config.values() if value is not None)
            runs.write(partial(_fill_cell, own), name=name, group=group, job_type="cell", config=config)
            advance(1)


def figure_key(name: str) -> str:
    return f"ivope/figures/{name}"


def table_key(name: str) -> str:
    return f"ivope/tables/{name}"


def _fill(document: dict[str, Any], contents: Contents, run: Any, ours: bool) -> None:
    """Everything is named under `ivope`. The steps of a caller's run are theirs, so there it takes only one."""
    import PIL.Image
    import wandb

    kind = kind_of(document)
    config = {key: document[key] for key in _CONFIG if document.get(key) is not None}
    run.config.update({"ivope": {"kind": kind} | config | document.get("settings", {})}, allow_val_change=True)
    artifact = wandb.Artifact(_artifact_name(kind, run.id), type="result")
    with artifact.new_file("result.json", "w", encoding="utf-8") as file:
        json.dump(document, file)
    run.log_artifact(artifact)

    scores, curves = _numbers(document)
    logged = scores | {table_key(table.name): _table(table.frame) for table in contents.tables}
    for chart in contents.charts:
        logged[figure_key(chart.name)] = wandb.Image(PIL.Image.open(io.BytesIO(chart.sheet.png)), caption=chart.title)
        if chart.name == "curves":
            logged[table_key(chart.name)] = _table(chart.frame)
    if ours:
        _log_curves(run, curves)
    run.log(logged)


def _artifact_name(kind: str, run_id: str) -> str:
    """A run's id may hold characters that an artifact's name may not. A checksum keeps such ids apart."""
    safe = re.sub(r"[^a-zA-Z0-9_.-]", "_", run_id)[:96]
    return f"ivope-{kind}-{safe}" + f"-{zlib.crc32(run_id.encode()):08x}" * (safe != run_id)


def _fill_cell(rows: list[dict[str, Any]], run: Any) -> None:
    named = {f"{row['policy']}/" if "policy" in row else "": row for row in rows}
    _log_curves(run, {f"{name}loss": row.get("curve", []) for name, row in named.items()})
    run.log({key: value for name, row in named.items() for key, value in _scores(name, row).items()})


def _numbers(document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """A document's scores and its curves, by key."""
    if kind_of(document) == "regression":
        diagnostics = {f"ivope/{name}": value for name, value in measurements(document).items()}
        return _scores("ivope/", document | (document.get("average_effect") or {})) | diagnostics, {
            "ivope/loss": document["curve"]
        }
    named = {f"ivope/{row['policy']}/{row['estimator']}/": row for row in document.get("estimates", [])}
    parts = {
        f"ivope/{row['policy']}/{row['estimator']}/{kind}s/{row[kind]}/": row
        for kind in ("outcome", "segment")
        for row in document.get(f"{kind}s", [])[:MOST_PARTS]
    }
    scores = {key: value for name, row in (named | parts).items() for key, value in _scores(name, row).items()}
    scores |= {f"ivope/{key}": document[key] for key in _CHOICE if document.get(key) is not None}
    for lead in document.get("leads", []):
        name = f"ivope/{lead['policy']}/lead/"
        scores |= {name + key: value for key, value in lead.items() if key != "policy" and value is not None}
    return scores, {f"{name}loss": row.get("curve", []) for name, row in named.items()}


def _scores(prefix: str, row: dict[str, Any]) -> dict[str, Any]:
    if row.get("raw_value") is not None and row.get("truth") is not None:
        row = row | {"error": abs(row["raw_value"] - row["truth"])}
    return {prefix + key: row[key] for key in _SCORES if row.get(key) is not None}


def _log_curves(run: Any, curves: dict[str, list[float]]) -> None:
    """A curve's points are the run's first steps. A long one is thinned."""
    steps: dict[int, dict[str, float]] = {}
    for key, curve in curves.items():
        for step in [*range(0, len(curve), math.ceil(len(curve) / MOST_POINTS)), len(curve) - 1] if curve else []:
            steps.setdefault(step, {})[key] = curve[step]
    for step in sorted(steps):
        run.log(steps[step], step=step, commit=True)


def _table(frame: pd.DataFrame) -> Any:
    import wandb

    frame = frame.head(wandb.Table.MAX_ARTIFACT_ROWS)
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return wandb.Table(columns=list(map(str, frame.columns)), data=rows, allow_mixed_types=True)
