"""Autograd's nodes: how to walk them, what they tell of themselves, and how to call one."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

Node = Any  # Each kind of node is a class of its own, made at run time.
# What a node is, without its values: its class, its options, the number and output of the node in each slot
# (-1 for a constant), and the shape and type of each output. The last two are flat.
Outline = tuple[type, Any, tuple, tuple]

Leaf: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr  # Of this thread's next node.


def start_of(root: Tensor | GradientEdge) -> GradientEdge:
    return get_gradient_edge(root) if isinstance(root, Tensor) else root


def walk(starts: Iterable[Node], numbers: dict[Node, int]) -> tuple[list[Node], list[Outline]]:
    """Number the nodes below the starts that have no number yet, and return them with their outlines."""
    nodes, outlines = [], []
    for node in starts:
        if node not in numbers:
            numbers[node] = len(numbers)
            nodes.append(node)
    for node in nodes:  # This loop is a tenth of a step on a deep model, so it calls nothing of ours.
        kind = node.__class__
        read_options, hides = _readers.get(kind) or _add_reader(kind)
        links: tuple = (-1, 0) * node.hidden_slots if hides else ()
        for source, output in node.next_functions[node.hidden_slots :] if hides else node.next_functions:
            if (number := -1 if source is None else numbers.get(source)) is None:
                number = numbers[source] = len(numbers)
                nodes.append(source)
            links += number, output
        outputs: tuple = ()
        for metadata in node._input_metadata:
            outputs += *metadata.shape, metadata.dtype
        outlines.append((kind, read_options and read_options(node), links, outputs))
    return nodes, outlines


@cache
def tensor_names(node_type: type) -> tuple[str, ...]:
    """Return the names under which a class of nodes saves tensors."""
    return tuple(name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_"))


@cache
def _option_names(node_type: type) -> tuple[str, ...]:
    if own := _own_options(node_type):
        return own
    names = (name.removeprefix("_saved_") for name in dir(node_type) if name.startswith("_saved_"))
    return tuple(name for name in names if name not in tensor_names(node_type))


def _own_options(node_type: type) -> tuple[str, ...]:
    """A function of ours names its options, and the number of its `hidden_slots`, which a walk does not follow."""
    return getattr(getattr(node_type, "_forward_cls", None), "saved_options", ())


_readers: dict[type, tuple[Callable | None, bool]] = {}


def _add_reader(node_type: type) -> tuple[Callable | None, bool]:
    names = _option_names(node_type)
    reader = attrgetter(*(f"_saved_{name}" for name in names)) if names else None
    return _readers.setdefault(node_type, (reader, bool(_own_options(node_type))))


def options_in(outline: Outline) -> dict[str, Any]:
    """Return the arguments that the node saved and that are no tensors."""
    names, values = _option_names(outline[0]), outline[1]
    return dict(zip(names, [values] if len(names) == 1 else values or ()))


def outputs_in(outline: Outline) -> tuple[list[tuple[int, ...]], list[torch.dtype]]:
    flat = outline[3]
    ends = [i for i, entry in enumerate(flat) if isinstance(entry, torch.dtype)]
    return [flat[start + 1 : end] for start, end in zip([-1, *ends], ends)], [flat[end] for end in ends]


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
