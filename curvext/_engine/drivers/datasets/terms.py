"""The last, linear steps of a loss, read from its autograd graph: which terms it adds, and what it divides them by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.base.torch.nodes import Node, output_shape, outputs_of, saved, walk

_MEAN = 1  # at::Reduction::Mean
_ADDITIONS = {"Add", "Sub"}
_TRANSPARENT = {"Alias", "Clone", "Neg", "Rsub", "Squeeze", "Sum", "ToCopy", "Unsqueeze", "View"}


@dataclass(frozen=True)
class Divisor:
    """A number that a term is divided by. A factor counts as its inverse."""

    value: float
    explicit: bool  # written as `/` or `*`, rather than part of a mean


@dataclass(frozen=True)
class Term:
    """One summand of a loss."""

    divisors: tuple[Divisor, ...]
    builtin: bool  # ends in the reduction of one of torch's loss kernels


def read_terms(loss: Tensor) -> list[Term]:
    """The summands of `loss`. They hold no reference to its graph."""
    return [term for term, _ in _split(loss)]


def term_sizes(loss: Tensor) -> list[int]:
    """How many numbers each summand is computed from. It ignores the batch size only if it ignores the batch."""
    sizes = []
    for _, edge in _split(loss):
        seen, pending = {edge}, [edge]
        while pending:
            found = set(_operands(pending.pop().node)) - seen
            seen |= found
            pending += found
        sizes.append(sum(map(_numel, seen)))
    return sizes


def graph_epsilon(loss: Tensor) -> float:
    """The epsilon of the coarsest dtype in the graph, which shows an autocast inside the model's `forward` too."""
    nodes, _ = walk([loss.grad_fn] if loss.grad_fn else [], {})
    dtypes = {loss.dtype, *(dtype for node in nodes for dtype in outputs_of(node)[1])}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _split(loss: Tensor) -> Iterator[tuple[Term, GradientEdge]]:
    pending: list[tuple[GradientEdge, tuple[Divisor, ...]]] = (
        [(GradientEdge(loss.grad_fn, loss.output_nr), ())] if loss.grad_fn else []
    )
    while pending:
        edge, divisors = pending.pop()
        node = edge.node
        operation, operands = node.name().partition("Backward")[0], _operands(node)
        if operation in _TRANSPARENT or (operation in _ADDITIONS and not _shape(edge)):
            pending += [(operand, divisors) for operand in operands]
        elif (divisor := _divisor(operation, edge)) is not None:
            pending.append((operands[0], (*divisors, divisor)))
        else:
            reduction = saved(node, "reduction", None)
            if reduction == _MEAN:
                count = saved(node, "total_weight") if operation.startswith("NllLoss") else saved(node, "self").numel()
                divisors = (*divisors, Divisor(float(count), explicit=False))
            yield Term(divisors, builtin=bool(reduction)), edge


def _divisor(operation: str, edge: GradientEdge) -> Divisor | None:
    """What this step divides its one differentiable operand by, if that is all that it does."""
    node = edge.node
    operands = _operands(node)
    if operation == "Mean":
        return Divisor(_numel(operands[0]) / max(_numel(edge), 1), explicit=False)
    constant_is_first = len(operands) == 1 and node.next_functions[0][0] is None
    if operation not in ("Mul", "Div") or len(operands) != 1 or (operation == "Div" and constant_is_first):
        return None
    constant = saved(node, "self") if constant_is_first else saved(node, "other")
    # In a batch of one sample, a factor for each sample has one entry too.
    if isinstance(constant, Tensor) and constant.ndim and (constant.numel() != 1 or _shape(operands[0])):
        return None
    value = float(constant)
    return Divisor(value if operation == "Div" else 1 / value if value else math.inf, explicit=True)


def _operands(node: Node) -> list[GradientEdge]:
    return [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]


def _shape(edge: GradientEdge) -> list[int]:
    return output_shape(edge.node, edge.output_nr)


def _numel(edge: GradientEdge) -> int:
    return math.prod(_shape(edge))
