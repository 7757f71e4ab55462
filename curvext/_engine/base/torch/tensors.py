"""What tensors know of themselves, and a kernel that has no public name."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import (
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "keystr",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_flatten",
    "tree_unflatten",
]


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which such numbers are added up."""
    return dtype if dtype.itemsize >= 4 else torch.float32


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex tensor with a last axis for its two parts, and a real one as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def has_tensor_cores(tensor: Tensor) -> bool:
    """Tell whether the device multiplies such half-precision matrices into float32 sums, by `out_dtype`."""
    if tensor.is_cpu or (tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) < (8, 0)):
        return False
    key = torch._C._dispatch_key_for_device(tensor.device.type)  # type: ignore[attr-defined]
    return tensor.itemsize == 2 and torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", key)


class Deferred(Tensor):
    """A tensor that is computed when an operator needs its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of_shape(cls, shape: Sequence[int], like: Tensor) -> Self:
        return Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=like.dtype, device=like.device)  # type: ignore[return-value]

    def evaluate(self) -> Tensor:
        raise NotImplementedError

    def without_values(self, operator: Any, *others: Any) -> Tensor | None:
        """Return the result of an operator that has this as its first argument, if that can stay deferred."""
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], cls) and (result := args[0].without_values(func, *args[1:])) is not None:
            return result
        args, kwargs = tree_map_only(cls, cls.evaluate, (args, kwargs or {}))
        return func(*args, **kwargs)


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """Return a number that each change in place raises, through any view."""
    return 0 if tensor.is_inference() else tensor._version


def holds_memory_alone(tensor: Tensor) -> bool:
    """Tell whether no other view, apart from its base, shares the tensor's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2 + (tensor._base is not None)


def onednn_is_enabled() -> bool:
    return torch._C._get_mkldnn_enabled()


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
