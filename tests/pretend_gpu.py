"""A GPU that is really the CPU, with a GPU's rules: its tensors do not mix with the host's, nor turn into arrays.

Unlike fake or meta tensors these hold numbers, so a whole fit runs, through the torch versions of the sparse products.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
INDEXING = {"__getitem__", "__setitem__", "index_put_"}


def on_gpu(tensor):
    return vars(tensor).get("pretend", False)


def is_gpu(value):
    return isinstance(value, torch.device) and value.type == "cuda"


class Generator(torch._C.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.place = device

    @property
    def device(self):
        return self.place


class PretendGpu(TorchFunctionMode):
    """`operations` counts those that ran on it."""

    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        there = any(map(on_gpu, tensors))
        if there and name in ("device", "is_cpu"):
            return GPU if name == "device" else False
        if there and name in ("numpy", "__array__"):
            raise TypeError("a GPU tensor cannot be an array")
        if name in ("_parse_to", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        places = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if name == "data" and len(args) == 2:
            args[0].pretend = on_gpu(args[1])
        elif there and name not in ("to", "copy_") and not (name in INDEXING and self._indexed(name, args)):
            mixed = any(tensor.ndim and not on_gpu(tensor) for tensor in tensors)
            assert not mixed or name.startswith("_foreach"), f"{name} mixes GPU and CPU tensors"
        there = name != "cpu" and (is_gpu(places[0]) if places else there)
        if generator := kwargs.get("generator"):
            assert is_gpu(generator.device) == there, f"{name} has a generator on another device"
        args, kwargs = tree_map(lambda leaf: CPU if is_gpu(leaf) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and result is args[0] and there != on_gpu(result):
            result = result.clone()
        self.operations += there
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and there:
                leaf.pretend = True
        return result

    @staticmethod
    def _indexed(name, args):
        """A GPU tensor may be indexed by the host's."""
        value = args[2] if name != "__getitem__" and len(args) > 2 else None
        return on_gpu(args[0]) and not (isinstance(value, torch.Tensor) and value.ndim and not on_gpu(value))
