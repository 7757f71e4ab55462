"""Reading the saved tensors of a checkpointed region more than once, for one recomputation.

Torch drops each recomputed tensor at its first use. Here a node and its rule both need it.
"""

from collections.abc import Callable, Iterable
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch.utils.checkpoint import _CachedTorchDispatchMode, _Holder

from curvext._engine.base.torch.nodes import Node, tensor_names


class KeepRecomputed:
    """A context in which each region is recomputed once, and its tensors stay until they are released."""

    def __init__(self) -> None:
        self.filled: list[dict] = []

    def __enter__(self) -> "KeepRecomputed":
        self._outer = torch._C._get_graph_exec_group()
        torch._C._set_graph_exec_group(self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._set_graph_exec_group(self._outer)
        self.release(self.filled)
        self.filled.clear()

    def release(self, slots: Iterable[dict]) -> None:
        for handles in slots:
            handles.pop(self, None)


class _LastingHandles(dict):
    """Maps each backward pass to its copy of a saved tensor. Torch stores None to drop the copy."""

    def __setitem__(self, key: Any, handle: Any) -> None:
        if isinstance(key, KeepRecomputed):
            if handle is None:
                return
            key.filled.append(self)
        super().__setitem__(key, handle)


def is_recomputing() -> bool:
    """Tell whether a forward pass that starts now is part of a backward pass."""
    return torch._C._current_graph_task_id() != -1 or isinstance(torch._C._get_graph_exec_group(), KeepRecomputed)


def is_checkpointing() -> bool:
    """Tell whether a hook takes the tensors that operations save, as in a checkpointed region."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]


@cache
def _raw_names(node_type: type) -> tuple[str, ...]:
    return tuple(f"_raw_saved_{name}" for name in tensor_names(node_type))


def make_rereadable(node: Node) -> list[dict]:
    """Return the slots of the node's checkpointed tensors, for `KeepRecomputed.release`."""
    slots: list[dict] = []
    for name in _raw_names(node.__class__):
        raw = getattr(node, name)
        for saved in raw if type(raw) is tuple else (raw,):
            if saved is not None and saved.unpack_hook is not None and isinstance(holder := saved.data, _Holder):
                if not isinstance(holder.handles, _LastingHandles):
                    holder.handles = _LastingHandles(holder.handles)
                    _make_repeatable(_captured(saved.unpack_hook, "frame"))
                slots.append(holder.handles)
    return slots


def _captured(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def _make_repeatable(frame: Any) -> None:
    """A selective checkpoint uses up the outputs that it kept. Put them back after each recomputation."""
    if frame is None or isinstance(recompute := frame.recompute_fn, partial):
        return
    if isinstance(context := _captured(recompute, "recompute_context"), _CachedTorchDispatchMode):
        frame.recompute_fn = partial(_recompute_and_restore, recompute, context.storage)


def _recompute_and_restore(recompute: Callable, storage: dict, *args: Any) -> None:
    kept = {key: copy(entries) for key, entries in storage.items()}
    try:
        recompute(*args)
    finally:
        storage.update(kept)
