"""Autograd's nodes: how to walk them, what they tell of themselves, and how to call one."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

Node = Any  # Each kind of node is a class of its own, made at run time.
# What a node is, without its values: its class, its options, the number and output of the node in each slot
# (-1 for a constant), and the shape and type of each output. The last two are flat.
Outline = tuple[type, Any, tuple, tuple]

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
        links: tuple = ()
        for source, output in node.next_functions:
            if (number := -1 if source is None else numbers.get(source)) is None:
                number = numbers[source] = len(numbers)
                nodes.append(source)
            links += number, output
        outputs: tuple = ()
        for metadata in node._input_metadata:
            outputs += *metadata.shape, metadata.dtype
        read_options = _option_reader(node.__class__)
        outlines.append((node.__class__, read_options and read_options(node), links, outputs))
    return nodes, outlines


@cache
def tensor_names(node_type: type) -> tuple[str, ...]:
    """Return the names under which a class of nodes saves tensors."""
    return tuple(name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_"))


@cache
def _option_names(node_type: type) -> tuple[str, ...]:
    names = (name.removeprefix("_saved_") for name in dir(node_type) if name.startswith("_saved_"))
    return tuple(name for name in names if name not in tensor_names(node_type))


@cache
def _option_reader(node_type: type) -> Callable | None:
    names = _option_names(node_type)
    return attrgetter(*(f"_saved_{name}" for name in names)) if names else None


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


def is_written_in_python(node_type: type) -> bool:
    return issubclass(node_type, BackwardCFunction)


def call_python_node(node: Node, cotangents: Sequence[Tensor]) -> list[Tensor | None]:
    """Run a hand-written `backward`. It returns one value per argument of `forward`, but has slots for tensors only."""
    returned = node.apply(*cotangents)
    per_argument = returned if isinstance(returned, tuple) else (returned,)
    needed = (gradient for gradient, wanted in zip(per_argument, node.needs_input_grad) if wanted)
    return [None if source is None else next(needed) for source, _ in node.next_functions]


def default_cotangents(roots: Sequence[Tensor | GradientEdge], given: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Fill in the ones that `backward` supplies for scalars, with its own errors."""
    return torch.autograd._make_grads(roots, given, is_grads_batched=False)  # type: ignore[return-value,arg-type]
