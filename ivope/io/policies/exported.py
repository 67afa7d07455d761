"""A `torch.export` file as a policy.

`torch.export.load` unpickles and evaluates parts of the file. Here its graph is read as JSON and its weights as bytes,
and only listed tensor operations are run.
"""

import json
import operator
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ivope.errors import InputError
from ivope.io.logs.limits import check_model_size
from ivope.io.policies.graphs import Graph, Input

_RESHAPES = "view reshape flatten unflatten squeeze unsqueeze expand clone contiguous alias detach to _to_copy"
_OPERATIONS = f"""{_RESHAPES} permute transpose t select slice narrow split split_with_sizes chunk unbind cat concat
    stack repeat broadcast_tensors lift_fresh_copy sym_size type_as gather index_select embedding one_hot
    linear addmm mm bmm matmul conv1d conv2d convolution max_pool1d max_pool2d avg_pool2d adaptive_avg_pool2d
    layer_norm group_norm rms_norm batch_norm dropout scaled_dot_product_attention
    relu relu6 leaky_relu elu selu celu gelu silu mish tanh sigmoid hardtanh softplus softsign softmax log_softmax
    add sub rsub mul div neg abs pow square sqrt rsqrt reciprocal exp log log1p sin cos sign round floor
    clamp clip clamp_min clamp_max minimum maximum where masked_fill eq ne lt le gt ge logical_not bitwise_not
    sum mean var std min max amin amax argmin argmax logsumexp linalg_vector_norm
    zeros ones full zeros_like ones_like full_like arange""".split()
_ON_SIZES = {
    f"_operator.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "eq", "ge", "le")
}
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64"}
_DTYPES |= {12: "bool", 13: "bfloat16"}
_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")  # everything runs on the CPU


class ExportedGraph(Graph):
    def __init__(self, path: str) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                check_model_size(sum(member.file_size for member in archive.infolist()), "it unpacks to")
                program, stored = _contents(archive)
            graph, specs = program["graph"], program["signature"]
            self._nodes = [node for node in graph["nodes"] if node["outputs"]]  # the rest only assert
            for node in self._nodes:
                _check(node)
            self._output = next(each["user_output"]["arg"] for each in specs["output_specs"] if "user_output" in each)
            self._weights, given = {}, []
            for kind, spec in map(_only, specs["input_specs"]):
                if kind == "user_input":
                    given.append(spec["arg"]["as_tensor"]["name"])
                else:
                    self._weights[spec["arg"]["name"]] = stored[spec[f"{kind}_name"]]
            # A dict of observations is flattened in the order of its keys.
            keys = _dict_keys(json.loads(program["module_call_graph"][0]["signature"]["in_spec"])[1]) or given
            self._names = dict(zip(keys, given, strict=True))
            inputs = [_input(key, graph["tensor_values"][name]) for key, name in self._names.items()]
            last = self._last_operation()
        except InputError as error:
            raise InputError(f"cannot load {path}: {error}") from None
        except Exception as error:  # a damaged graph can raise nearly anything
            raise InputError(
                f"cannot load {path}: it is cut off, damaged or not from torch.export.save in torch 2.9 or later "
                f"({error!r:.200})"
            ) from None
        super().__init__(path, inputs, last, stored)

    def run(self, feed: dict[str, np.ndarray]) -> np.ndarray:
        values = self._weights | {self._names[key]: torch.from_numpy(part) for key, part in feed.items()}
        with torch.no_grad():
            for node in self._nodes:
                given = [each for each in node["inputs"] if each["name"] not in _PLACEMENT or each["kind"] == 1]
                arguments = [_value(each["arg"], values) for each in given if each["kind"] == 1]
                keywords = {each["name"]: _value(each["arg"], values) for each in given if each["kind"] != 1}
                result, names = _operation(node["target"])(*arguments, **keywords), _output_names(node)
                values |= zip(names, result if isinstance(result, tuple | list) else [result], strict=True)
        output = _value(self._output, values)
        return (output.float() if output.dtype == torch.bfloat16 else output).numpy()

    def _last_operation(self) -> str:
        """The operation that gives the first output its values."""
        name = self._output["as_tensor"]["name"]
        for node in reversed(self._nodes):
            if name in _output_names(node):
                if (operation := node["target"].split(".")[3].rstrip("_")) == "broadcast_tensors":
                    name = node["inputs"][0]["arg"]["as_tensors"][_output_names(node).index(name)]["name"]
                elif operation in _RESHAPES.split():
                    name = node["inputs"][0]["arg"]["as_tensor"]["name"]
                else:
                    return operation
        return ""


def _contents(archive: zipfile.ZipFile) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The program, and its weights and constants by name."""
    root = archive.namelist()[0].split("/")[0]
    stored = {}
    for kind in ("weights", "constants"):
        folder = f"{root}/data/{kind}"
        for name, entry in json.loads(archive.read(f"{folder}/model_{kind}_config.json"))["config"].items():
            if entry["use_pickle"]:
                raise InputError(f"{name} is pickled, so nothing was run; export a module with plain tensors")
            meta, content = entry["tensor_meta"], bytearray(archive.read(f"{folder}/{entry['path_name']}"))
            dtype = getattr(torch, _DTYPES[meta["dtype"]])
            flat = torch.frombuffer(content, dtype=dtype).clone() if content else torch.empty(0, dtype=dtype)
            sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            stored[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return json.loads(archive.read(f"{root}/models/model.json"))["graph_module"], stored


def _check(node: dict[str, Any]) -> None:
    _operation(node["target"])
    settings = {each["name"]: _only(each["arg"])[1] for each in node["inputs"]}
    if settings.get("train") or settings.get("training") or settings.get("dropout_p"):
        raise InputError("it was exported in training mode, with dropout or batch statistics on; call eval() first")


def _operation(target: str) -> Callable[..., Any]:
    if target in _ON_SIZES:
        return _ON_SIZES[target]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    if name.rstrip("_") not in _OPERATIONS or overload not in getattr(torch.ops.aten, name).overloads():
        raise InputError(
            f"it uses {target!r:.80}, which is outside the allow-list, so nothing was run; export it to ONNX, or if "
            "you trust the file, pass torch.export.load(path).module()"
        )
    return getattr(getattr(torch.ops.aten, name), overload)


def _value(argument: dict[str, Any], values: dict[str, Any]) -> Any:
    kind, content = _only(argument)
    match kind.removeprefix("as_"):
        case "tensor":
            return values[content["name"]]
        case "tensors":
            return [values[each["name"]] for each in content]
        case "name":
            return values[content]
        case "sym_int" | "sym_bool":
            return _value(content, values)
        case "sym_ints":
            return [_value(each, values) for each in content]
        case "float":
            return float(content)  # infinities are written as words
        case "int" | "ints" | "floats" | "bool" | "string":
            return content
        case "scalar_type":
            return getattr(torch, _DTYPES[content])
        case "device":
            return torch.device("cpu")
        case "none":
            return None
    raise InputError(f"it has an argument of the kind {kind!r:.40}, which is not read; export it to ONNX")


def _output_names(node: dict[str, Any]) -> list[str]:
    outputs = (_only(each)[1] for each in node["outputs"])
    flat = [each for output in outputs for each in (output if isinstance(output, list) else [output])]
    return [each.get("name") or each["as_name"] for each in flat]


def _dict_keys(structure: dict[str, Any]) -> list[str]:
    """The keys of the first dict in a call's nested arguments."""
    if structure["type"] in ("builtins.dict", "collections.OrderedDict"):
        return json.loads(structure["context"])
    return next(filter(None, map(_dict_keys, structure["children_spec"])), [])


def _input(name: str, meta: dict[str, Any]) -> Input:
    return Input(name, [size.get("as_int") for size in meta["sizes"]], _DTYPES[meta["dtype"]])


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    (item,) = union.items()
    return item
