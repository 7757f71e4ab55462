"""Recognising batches and models by their values."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from curvext._engine import is_distributed, tree_leaves, whole


def leaves_of(item: Any) -> Iterator[Any]:
    """Yield all that a batch holds, its keys included."""
    for leaf in tree_leaves(item, is_leaf=lambda node: isinstance(node, Mapping)):
        if isinstance(leaf, Mapping):  # A tokenizer's is no dict, and the order of keys means nothing.
            yield from leaves_of(sorted(leaf.items(), key=lambda pair: str(pair[0])))
        else:
            yield leaf


def checksum(tensors: Iterable[Tensor], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for tensor in tensors:
        digest.update(str(list(tensor.shape)).encode())
        content = tensor.detach().to_dense().flatten().to("cpu", memory_format=torch.contiguous_format, copy=True)
        digest.update(content.view(torch.uint8).numpy())  # type: ignore[arg-type]
    return digest.hexdigest()[:32]


def batch_checksum(item: Any) -> str | None:
    """Return None for a batch that holds objects whose values are not known."""
    leaves = list(leaves_of(item))
    others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    if not all(isinstance(leaf, str | Number | None) for leaf in others):
        return None
    return checksum((leaf for leaf in leaves if isinstance(leaf, Tensor)), repr(others))


def state_of(model: nn.Module) -> list[Tensor]:
    """Return the parameters and stored buffers in the order of their names, which no wrapper's prefix changes."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(value): name for name, value in reversed(state.items()) if isinstance(value, Tensor)}
    return [state[name] for name in sorted(first_names.values())]


def state_checksum(state: list[Tensor]) -> str:
    """It is the same on any device, and in any dtype that holds the values. Sharded ranks must all call this."""
    tensors = (whole(tensor.detach()) for tensor in state)
    return checksum(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors)


def state_stamp(state: list[Tensor]) -> str:
    """A summary of this rank's values that is quick to take, and changes when they do."""
    parts = (tensor.to_local() if is_distributed(tensor) else tensor for tensor in state)  # type: ignore[attr-defined]
    return str([part.detach().sum(dtype=torch.promote_types(part.dtype, torch.float32)).item() for part in parts])
