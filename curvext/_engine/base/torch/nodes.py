"""Autograd's nodes: how to walk them, what they tell of themselves, and how to call one."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curvext._engine.base.torch import kinds

Node = Any  # Each kind of node is a class of its own, made at run time.
_SIZES_SHOW_IN_SHAPES = kinds.RESHAPE | {kinds.MM, kinds.ADDMM}  # Reading them again would slow each walk.

_SIZE = re.compile("sym_|size|^(start|end|index|other|pad|repeats|N|HxW|max_q|max_k)$")  # Names of such options.
Leaf: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # Of this thread's next node.


def start_of(root: Tensor | GradientEdge) -> GradientEdge:
    return get_gradient_edge(root) if isinstance(root, Tensor) else root


def walk(starts: Iterable[Node], numbers: dict[Node, int]) -> tuple[list[Node], list, list]:
    """Number the nodes below the starts that have no number yet.

    Return them, and all that `links_of`, `options_of` and `outputs_of` would say, in two flat lists: the structure,
    and what changes with the size of a batch. That has numbers for shapes, and a tuple for a node's options.
    """
    nodes: list[Node] = []
    structure: list = []
    sizes: list = []
    for node in starts:
        if node not in numbers:
            numbers[node] = len(numbers)
            nodes.append(node)
    add, add_size = structure.append, sizes.append
    for node in nodes:  # This loop is a fifth of a step on a deep model, so it calls nothing of ours.
        kind = node.__class__
        read_options, read_sizes, hides, is_like_input = _readers[kind]
        for source, output in node.next_functions[node.hidden_slots :] if hides else node.next_functions:
            if source is not None and source not in numbers:
                numbers[source] = len(numbers)
                nodes.append(source)
            add(numbers.get(source))
            add(output)
        add(kind)
        if read_options:
            add(read_options(node))
        if read_sizes:
            add_size((read_sizes(node),))
        if is_like_input:
            continue
        for metadata in node._input_metadata:
            sizes += metadata.shape
            add_size(metadata.dtype)
        add(metadata.device)
    return nodes, structure, sizes


def has_sizes_among_options(node: Node) -> bool:
    return _readers[node.__class__][1] is not None


def links_of(node: Node) -> list[tuple[Node | None, int]]:
    """Return the node and its output for each slot. A constant has None."""
    hidden = node.hidden_slots if _readers[node.__class__][2] else 0
    return [(None, 0)] * hidden + list(node.next_functions[hidden:])


def options_of(node: Node) -> dict[str, Any]:
    """Return the arguments that the node saved and that are no tensors."""
    return {name: saved(node, name) for name in _option_names(node.__class__)}


def outputs_of(node: Node) -> tuple[list[tuple[int, ...]], list[torch.dtype]]:
    outputs = node._input_metadata
    return [tuple(output.shape) for output in outputs], [output.dtype for output in outputs]


@cache
def tensor_names(node_type: type) -> tuple[str, ...]:
    """Return the names under which a class of nodes saves tensors."""
    return tuple(name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_"))


@cache
def _option_names(node_type: type) -> tuple[str, ...]:
    if own := _own_options(node_type):
        return own
    names = (name.removeprefix("_saved_") for name in dir(node_type) if name.startswith("_saved_"))
    left_out = "_sym_" if node_type.__name__ in _SIZES_SHOW_IN_SHAPES else " "
    return tuple(name for name in names if name not in tensor_names(node_type) and left_out not in name)


def _own_options(node_type: type) -> tuple[str, ...]:
    """A function of ours names its options, and the number of its `hidden_slots`, which a walk does not follow."""
    return getattr(getattr(node_type, "_forward_cls", None), "saved_options", ())


class _Readers(dict[type, tuple[Callable | None, Callable | None, bool, bool]]):
    """For each class of nodes: what reads its options and its sizes, whether it hides slots or is like its input."""

    def __missing__(self, node_type: type) -> tuple[Callable | None, Callable | None, bool, bool]:
        def reader(are_sizes: bool) -> Callable | None:
            names = [name for name in _option_names(node_type) if bool(_SIZE.search(name)) == are_sizes]
            return attrgetter(*(f"_saved_{name}" for name in names)) if names else None

        is_like_input = node_type.__name__ in kinds.LIKE_INPUT and is_built_in(node_type)
        return self.setdefault(node_type, (reader(False), reader(True), bool(_own_options(node_type)), is_like_input))


_readers = _Readers()


def signed(value: int) -> int:
    """Undo torch's habit of reporting saved negative integers modulo 2⁶⁴."""
    return (value + 2**63) % 2**64 - 2**63


def saved(node: Node, name: str, *default: Any) -> Any:
    return getattr(node, f"_saved_{name}", *default)


def output_shape(node: Node, output: int) -> list[int]:
    return node._input_metadata[output].shape


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def output_device(node: Node) -> torch.device:
    return node._input_metadata[0].device


def is_built_in(node_type: type) -> bool:
    """Tell torch's own nodes from those of scripted code, of extensions in C++ and of Python functions."""
    return getattr(torch._C._functions, node_type.__name__, None) is node_type  # type: ignore[attr-defined]


def default_cotangents(roots: Sequence[Tensor | GradientEdge], given: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Fill in the ones that `backward` supplies for scalars, with its own errors."""
    return torch.autograd._make_grads(roots, given, is_grads_batched=False)  # type: ignore[return-value,arg-type]


def will_run(node: Node) -> bool:
    """Tell whether the backward pass that is running needs a gradient for this node."""
    with suppress(RuntimeError):  # Outside a pass, or for a leaf that `autograd.grad` asks for.
        return torch._C._will_engine_execute_node(node)
    return True
