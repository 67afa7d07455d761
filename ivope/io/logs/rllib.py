"""RLlib's offline data, read without Ray: JSON or Parquet whose records are batches, single steps or episodes."""

import base64
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ivope.errors import InputError
from ivope.io import pickles
from ivope.io.logs import layouts
from ivope.io.logs.columns import from_columns
from ivope.io.logs.episodes import flat_keys
from ivope.io.logs.limits import Budget
from ivope.io.logs.names import choose, members
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.tables.arrow import is_text, open_parquet, parquet_bytes, to_numpy
from ivope.io.tables.names import listed
from ivope.ope.data.observations import apply, take
from ivope.ope.data.runs import group

Batch = dict[str, Any]  # columns by name, with one entry a step: lists, Arrow arrays, or one packed string

_AGENTS = ("agent_index", "agent_id", "module_id")
_TIMED_OUT = "TimeLimit.truncated"
_OWN: tuple[str, ...] = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "dones", "eps_id", "t")
_OWN += ("action_prob", "action_logp", _TIMED_OUT, *_AGENTS)
_PACKED = "BCJNG"  # LZ4's first bytes, in base64
_ROWS = 1 << 14


def read(paths: list[Path], options: Options) -> Steps:
    named = [name for choice in options.named_columns.values() for name in members(choice)]
    wanted, budget = {*_OWN, *named, *options.info_names, *(["infos"] if options.extras else [])}, Budget(options)
    pieces: dict[str, list[Any]] = {}
    for batch in chain.from_iterable(_batches(path, budget) for path in paths):
        for name, column in (batch | _infos(batch)).items():
            if name in wanted and len(column) > 0:
                pieces.setdefault(name, []).append(_array(column, name, budget))
    columns: dict[str, Any] = {name: apply(lambda *parts: np.concatenate(parts), *pieces[name]) for name in pieces}
    del pieces
    for name in _AGENTS:
        if len(agents := np.unique(columns.pop(name, []))) > 1:
            raise InputError(f"it holds several agents ({listed(agents.tolist())}); write one agent's rows alone")
    if (timed_out := columns.pop(_TIMED_OUT, np.zeros(1))).any():
        columns.setdefault("truncateds", timed_out)
    if "terminateds" in columns and not options.done:
        columns.pop("dones", None)
    if "action_logp" in columns:
        columns.setdefault("action_prob", np.exp(columns.pop("action_logp").astype(np.float64)))
    notes = []
    if "action_prob" in columns and options.propensity is None and (columns["action_prob"] == 1).all():
        del columns["action_prob"]
        notes.append("'action_prob' is 1 on every row, as RLlib writes it even when exploring, so it was not used.")
    mid_episode = _put_in_time_order(columns) if options.step is None else np.zeros(0, int)

    options = layouts.with_columns(options, columns, propensity="action_prob")
    steps = from_columns(list(columns), choose(list(columns), options), columns.__getitem__, options)
    steps.mid_episode, steps.notes = mid_episode, steps.notes + notes
    layouts.believe_done(steps, options, "RLlib")
    layouts.note_unscaled_actions(steps, options, "RLlib")
    return steps


def _put_in_time_order(columns: dict[str, Any]) -> np.ndarray:
    """Gathers each episode's fragments, and returns the first rows of episodes whose start is in no file."""
    times = columns.pop("t", None)
    if times is None or "eps_id" not in columns or times.min() < 0:
        return np.zeros(0, int)
    order, first = group(columns["eps_id"])
    order = np.arange(len(times)) if order is None else order
    ordered = order[np.lexsort((times[order], np.cumsum(first)))]
    if (np.diff(times[ordered])[~first[1:]] == 0).any():  # some versions count from 0 in each fragment
        return np.zeros(0, int)
    columns |= {name: take(column, ordered) for name, column in columns.items()}
    return np.flatnonzero(first & (times[ordered] > times.min()))


def _batches(path: Path, budget: Budget) -> Iterator[Batch]:
    with path.open("rb") as file:
        if file.read(4) != b"PAR1":
            budget.spend(path.stat().st_size)
            yield from _of_records(layouts.json_lines(path))
            return
    with open_parquet(path) as table:
        names = table.schema_arrow.names
        budget.spend(parquet_bytes(table, names))
        for rows in table.iter_batches(_ROWS, use_threads=False):
            if names == ["item"]:
                yield from map(_episode, rows["item"].to_pylist())
            elif "type" in names:
                yield from _of_records(iter(rows.to_pylist()))
            else:
                yield {name: rows[name] for name in names}


def _of_records(records: Iterator[dict[str, Any]]) -> Iterator[Batch]:
    for record in records:
        if "policy_batches" in record:
            for policy, batch in record["policy_batches"].items():
                yield batch | {"module_id": [policy]}
        elif isinstance(record["rewards"], list | str):
            yield record
        else:
            rows = [record, *islice(records, _ROWS)]
            yield {name: [row[name] for row in rows] for name in record}


def _episode(content: bytes) -> Batch:
    """A `SingleAgentEpisode`'s state. Each of its buffers begins with `lookback` steps of the fragment before."""
    import msgpack

    state = msgpack.unpackb(content, object_hook=_unpacked_array, strict_map_key=False)

    def own(buffer: dict[str, Any]) -> Any:
        data, steps = buffer["data"], slice(buffer["lookback"], None)
        return take(flat_keys(data), steps) if isinstance(data, dict) else data[steps]

    obs, rewards = own(state["observations"]), own(state["rewards"])
    obs = _stacked(obs) if isinstance(obs, list) else obs
    if not len(rewards):
        return {}
    last = np.arange(len(rewards)) == len(rewards) - 1
    return {name: own(buffer) for name, buffer in (state["extra_model_outputs"] or {}).items()} | {
        "obs": take(obs, np.s_[:-1]),
        "new_obs": take(obs, np.s_[1:]),
        "actions": own(state["actions"]),
        "rewards": rewards,
        "terminateds": last & state["is_terminated"],
        "truncateds": last & state["is_truncated"],
        "eps_id": [state["id_"]] * len(rewards),
        "t": state["t_started"] + np.arange(len(rewards)),
        "infos": own(state["infos"])[1:],
    }


def _unpacked_array(entry: dict[Any, Any]) -> Any:
    """msgpack-numpy's form of an array or a number. Arrays of objects are pickles there, and are left out."""
    if b"nd" not in entry:
        return entry
    if entry.get(b"kind") or np.dtype(entry[b"type"]).hasobject:
        return []
    array = np.frombuffer(entry[b"data"], entry[b"type"])
    return array.reshape(entry[b"shape"]) if entry[b"nd"] else array[0]


def _infos(batch: Batch) -> Batch:
    """Each step's `info`, and from it the old Gym's mark of a time-out."""
    infos = batch.get("infos")
    infos = infos.to_pylist() if isinstance(infos, pa.Array) else infos
    if not isinstance(infos, list):
        return {"infos": []}
    infos = [info if isinstance(info, dict) else {} for info in infos]
    return {"infos": np.array(infos), _TIMED_OUT: [bool(info.get(_TIMED_OUT)) for info in infos]}


def _array(column: Any, name: str, budget: Budget) -> Any:
    if isinstance(column, pa.Array):
        column = getattr(column, "storage", column)
        if not is_text(column.type) and name not in _AGENTS:
            return to_numpy(column, name)
        column = column.to_pylist()
    if name in _AGENTS:
        return np.array(list(map(str, column)))
    if isinstance(column, str):
        column = _unpack(column, name, budget)
    elif isinstance(column, list) and isinstance(column[0], str) and column[0].startswith(_PACKED):
        column = [_unpack(cell, name, budget) for cell in column]
    return _stacked(column) if isinstance(column, list) else flat_keys(column)


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict | tuple):
        return apply(lambda *parts: np.array(parts), *map(flat_keys, rows))
    return np.array(rows)


def _unpack(text: str, name: str, budget: Budget) -> Any:
    """A compressed column is a pickle, under LZ4 and base64."""
    blocks = []
    with pa.CompressedInputStream(pa.BufferReader(base64.b64decode(text)), "lz4") as stream:
        while block := stream.read(1 << 16):
            budget.spend(len(block))
            blocks.append(block)
    return pickles.loads(b"".join(blocks), f"the compressed column {name!r}")
