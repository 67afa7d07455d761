"""An ONNX file as a policy, run by ONNX Runtime on the CPU."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.limits import check_model_size
from ivope.io.policies.graphs import Graph, Input

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast", "Expand")


class OnnxGraph(Graph):
    """Holds the model's bytes, external weights included, so that a worker needs no file."""

    def __init__(self, path: str) -> None:
        onnx, _ = _libraries()
        check_model_size(os.path.getsize(path), f"{path} holds")
        try:
            model = onnx.load(path, format="protobuf")
            self._content = model.SerializeToString()
            inputs = list(map(_input, self._session.get_inputs()))
        except Exception as error:  # the libraries' errors have no common class
            raise InputError(f"cannot read {path}: it is cut off, damaged or not an ONNX model ({error})") from None
        super().__init__(path, inputs, _last_operation(model.graph), (each.name for each in model.graph.initializer))

    @cached_property
    def _session(self) -> Any:
        _, runtime = _libraries()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # its idle threads spin, which starves torch's
        options.log_severity_level = 4
        return runtime.InferenceSession(self._content, options, providers=["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def run(self, feed: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run([self._session.get_outputs()[0].name], feed)[0]


def _input(node: Any) -> Input:
    kind = node.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) else None for size in node.shape]
    return Input(node.name, shape, _NUMPY_NAMES.get(kind, kind))


def _last_operation(graph: Any) -> str:
    """The operation that gives the first output its values."""
    name = graph.output[0].name
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in _RESHAPES:
                return node.op_type.lower()
            name = node.input[0]
    return ""


def _libraries() -> tuple[Any, Any]:
    # The official builds report usage over the network, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnx
        import onnxruntime
    except ImportError:
        raise InputError("ONNX policies need onnx and ONNX Runtime: pip install 'ivope[onnx]'") from None
    onnxruntime.disable_telemetry_events()
    return onnx, onnxruntime
