"""A model of an H100, which prices the kernels that run on the tests' stand-in device.

Large floating-point kernels are not run. Their large results are untouched memory, and their small ones are ones, so a
model of any size takes seconds and no value means anything.
"""

import weakref
from collections import Counter
from math import prod

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

DEVICE = "sim"
FLOPS = {2: 700e12, 4: 50e12, 8: 50e12}  # In a second, by the bytes of an operand's entry.
BANDWIDTH = 3e12  # Bytes in a second.
LAUNCH = 8e-6  # Seconds that the host needs to queue a kernel.
LARGE = 2**18  # Entries.

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"}
VIEWS = {"_unsafe_view", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "is_same_size", "is_set_to"}
GATHERS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
SCATTERS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}
OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "exponential_", "bernoulli_", "new_zeros", "new_ones"}
OVERWRITES |= {"new_full", "zeros_like", "ones_like", "full_like", "randn_like", "rand_like"}
WAITS = {"_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select"}


class Roofline(TorchDispatchMode):
    """A kernel takes the longer of its arithmetic and its traffic. The host runs ahead until it reads a value."""

    def __init__(self):
        super().__init__()
        self._storages, self._bytes = weakref.WeakSet(), 0
        self.restart()

    def restart(self) -> None:
        self._host = self._device = 0.0
        self.peak_bytes, self.kernels = self._bytes, Counter()

    @property
    def seconds(self) -> float:
        return max(self._host, self._device)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        is_free = op.is_view or name in ALLOCATIONS or name in VIEWS
        result = NotImplemented if is_free or name in WAITS else _without_values(op, args, kwargs)
        if result is NotImplemented:
            result = op(*args, **kwargs)
        read, written = _tensors((args, {k: v for k, v in kwargs.items() if k != "out"})), _tensors(result)
        if not is_free and _on_device(read + written):
            self._launch(*_price(op, args, result, read, written or _tensors(args[:1]) * name.endswith("_")))
            if name in WAITS or len(_on_device(written)) < len(written):
                self._host = self.seconds
        for tensor in _on_device(written):
            self._track(tensor.untyped_storage())
        return result

    def _launch(self, label: str, seconds: float) -> None:
        self._host += LAUNCH
        self._device = self.seconds + seconds
        self.kernels[label] += seconds

    def _track(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())

    def _count(self, change: int) -> None:
        self._bytes += change
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _on_device(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.device.type == DEVICE]


def _is_large(tensor: Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.dtype == torch.bool) and tensor.numel() > LARGE  # Indices stay real.


def _like(tensor: Tensor, device: str | torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _without_values(op, args: tuple, kwargs: dict):
    """Return results of the right shapes, or NotImplemented if the kernel is to be run."""
    given, target = _tensors((args, kwargs)), kwargs.get("device")
    if not (_on_device(given) or (target and torch.device(target).type == DEVICE)):
        return NotImplemented
    twins = {tensor: _like(tensor, "meta") for tensor in given}
    meta_args, meta_kwargs = tree_map_only(Tensor, twins.get, (args, kwargs))
    try:
        shapes = op(*meta_args, **meta_kwargs | ({"device": "meta"} if target else {}))
    except (NotImplementedError, RuntimeError):  # The shapes depend on values.
        return NotImplemented
    if not any(map(_is_large, given + _tensors(shapes))):
        return NotImplemented
    originals = {twin: tensor for tensor, twin in twins.items()}

    def result(twin: Tensor) -> Tensor:
        tensor = originals[twin] if twin in originals else _like(twin, target or DEVICE)
        if tensor.shape != twin.shape:
            tensor.resize_(twin.shape)
        is_one = tensor.is_floating_point() or op.overloadpacket is torch.ops.aten.all  # So that checks pass.
        return tensor if _is_large(tensor) else tensor.fill_(is_one)

    return tree_map_only(Tensor, result, shapes)


def _price(op, args: tuple, result: object, read: list[Tensor], written: list[Tensor]) -> tuple[str, float]:
    """Return a kernel's label and its seconds."""
    name = op.overloadpacket.__name__
    if name in GATHERS:
        read = written
    elif name in SCATTERS:
        read, written = read[1:], read[-1:]
    elif name in OVERWRITES:
        read = read[1:]
    traffic = sum(map(_stored_bytes, read + written)) / BANDWIDTH
    count = flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None))
    if count is None:
        return name, traffic
    flops = count(*(argument for argument in args if not isinstance(argument, torch.dtype)), out_val=result)
    width = min(tensor.itemsize for tensor in read if tensor.is_floating_point())
    if name == "convolution_backward":  # torch counts the weight's gradient as if there were no groups.
        cotangent, image, weight, is_transposed, wanted = *args[:3], args[7], args[10]
        flops = 2 * (image if is_transposed else cotangent).numel() * prod(weight.shape[1:]) * sum(wanted[:2])
    return f"{name}, {8 * width} bits", max(traffic, flops / FLOPS[width])


def _stored_bytes(tensor: Tensor) -> int:
    """A broadcast axis is read once."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.itemsize * prod(sizes)
