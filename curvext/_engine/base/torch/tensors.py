"""What tensors know of themselves, and a kernel that has no public name."""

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
