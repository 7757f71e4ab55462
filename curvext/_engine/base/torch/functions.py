"""Nodes that are written in Python.

Autograd calls a `backward` once, so one may write over its cotangents and its saved tensors, as Triton kernels do, or
delete what its context holds. Any further call gets copies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from curvext._engine.base.torch.nodes import Node


def is_written_in_python(node_type: type) -> bool:
    return issubclass(node_type, BackwardCFunction)


def saved_tensors(node: Node) -> tuple[Tensor | None, ...]:
    """Read them without clearing them, which a function may ask for."""
    if not getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        return node.saved_tensors
    return tuple(map(_unpacked, node._raw_saved_tensors))


def _unpacked(raw: Any) -> Tensor | None:
    if hasattr(raw, "unpack"):  # From torch 2.12 on. The other way loses the tensor's graph.
        return raw.unpack()
    return raw.unpack_hook(raw.data) if raw.unpack_hook else raw.data


def held_tensors(node: Node) -> list[Tensor]:
    """Return what the node saved, properly or as attributes."""
    values: list[Any] = [*saved_tensors(node), *vars(node).values()]
    items = (item for value in values for item in (value if type(value) in (list, tuple) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    # Libraries hang their state on parameters and on tensors, and a copy would lack it.
    if type(value) is not Tensor or isinstance(value, nn.Parameter) or vars(value) or value.layout != torch.strided:
        return value
    if (copy := value.clone()).stride() == value.stride() or torch.is_grad_enabled():
        return copy
    if 0 in value.stride():
        return value
    return value.new_empty_strided(value.shape, value.stride()).copy_(value)  # A kernel may have noted the strides.


class _Context:
    """Stands in for a node as its `ctx`. With `rehearsal`, nothing that `backward` does to it lasts."""

    def __init__(self, node: Node, rehearsal: bool) -> None:
        vars(self).update(_copied(vars(node)) if rehearsal else {}, _node=node, _rehearsal=rehearsal)
        vars(self)["saved_tensors"] = _copied(saved_tensors(node))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._rehearsal:
            vars(self)[name] = value
        else:
            setattr(self._node, name, value)

    def __delattr__(self, name: str) -> None:
        vars(self if self._rehearsal else self._node).pop(name, None)

    def maybe_clear_saved_tensors(self) -> None:
        pass


def _apply(method: Callable, node: Node, rehearsal: bool, *cotangents: Any) -> Any:
    copies = [c.clone() if isinstance(c, Tensor) else _copied(c) for c in cotangents]
    return method(_Context(node, rehearsal), *copies)


def rehearse_backward(node: Node, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return a gradient per slot. `backward` returns one per argument of `forward`, but only tensors have slots."""
    returned = _apply(type(node).apply, node, True, *cotangents)
    per_argument = returned if isinstance(returned, tuple) else (returned,)
    needed = (gradient for gradient, wanted in zip(per_argument, node.needs_input_grad) if wanted)
    return [None if source is None else next(needed) for source, _ in node.next_functions]


@contextmanager
def shielded(nodes: Sequence[Node], rehearsal: bool) -> Iterator[None]:
    """Have autograd's own engine hand copies to these nodes."""
    methods = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]
    nodes = [node for node in nodes if "apply" not in vars(node)]
    for node in nodes:
        vars(node).update({name: partial(_apply, getattr(type(node), name), node, rehearsal) for name in methods})
    try:
        yield
    finally:
        for node in nodes:
            for name in methods:
                del vars(node)[name]
