"""An ONNX file as a policy, run by ONNX Runtime on the CPU."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.policies.normalisation import REMEDY, files_named_after
from ivope.ope.data.observations import Observations, count
from ivope.ope.data.policies import observation_shape

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def from_file(path: str, vecnormalize: Any) -> "OnnxGraph":
    if vecnormalize is None and (beside := files_named_after(Path(path))):
        raise InputError(f"{beside[0]} lies beside {path}, and the graph may or may not apply it already; {REMEDY}")
    return OnnxGraph(path)


class OnnxGraph:
    """Feeds the graph's input, or one input for each key of a dict, and returns its first output."""

    def __init__(self, path: str) -> None:
        runtime = _import_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # its idle threads spin, which starves torch's
        options.log_severity_level = 4
        try:
            self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the runtime's errors have no common class
            raise InputError(f"cannot read {path}: it is cut off, damaged or not an ONNX model ({error})") from None
        self._inputs, self._path = self._session.get_inputs(), path
        if not self._inputs or not all(node.shape for node in self._inputs):
            raise InputError(f"{path} has no input with a batch axis; export it on a batch of observations")
        self._output = self._session.get_outputs()[0].name
        batch = self._inputs[0].shape[0]
        self._fixed_batch = batch if isinstance(batch, int) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxGraph, (self._path,)

    def __call__(self, obs: Observations) -> np.ndarray:
        feed, total = self._feed(obs), count(obs)
        if self._fixed_batch is None:
            return self._run(feed)
        batches = (np.arange(start, start + self._fixed_batch) % total for start in range(0, total, self._fixed_batch))
        return np.concatenate([self._run({key: part[rows] for key, part in feed.items()}) for rows in batches])[:total]

    def _run(self, feed: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run([self._output], feed)[0]

    def _feed(self, obs: Observations) -> dict[str, np.ndarray]:
        named = obs if isinstance(obs, dict) else {self._inputs[0].name: np.asarray(obs)}
        feed = {}
        for node in self._inputs:
            part, shape = named.get(node.name), node.shape[1:]
            if part is not None and part.ndim == 1 and shape == [1]:
                part = part[:, None]
            if part is None or not _fits(part.shape[1:], shape):
                wanted = {node.name: tuple(node.shape[1:]) for node in self._inputs}
                raise InputError(f"it takes inputs of shape {wanted}, but the log's are {observation_shape(obs)}")
            kind = node.type.removeprefix("tensor(").removesuffix(")")
            feed[node.name] = part.astype(_NUMPY_NAMES.get(kind, kind))
        return feed


def _fits(shape: tuple[int, ...], wanted: list[int | str | None]) -> bool:
    return len(shape) == len(wanted) and all(
        size == want or not isinstance(want, int) for size, want in zip(shape, wanted, strict=True)
    )


def _import_runtime() -> Any:
    # The official builds report usage over the network, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise InputError("ONNX policies need ONNX Runtime: pip install 'ivope[onnx]'") from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime
