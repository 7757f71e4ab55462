"""The last, linear steps of a loss, read from its autograd graph: which terms it adds, and what it divides them by."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.base.torch import kinds, losses
from curvext._engine.base.torch.losses import kind_of
from curvext._engine.base.torch.nodes import Node, output_shape, outputs_of, saved, start_of, walk
from curvext._engine.graph.head import HeadTensors

_TRANSPARENT = kinds.RESHAPE | losses.SUMS | losses.NEGATIONS | {kinds.CAST}
# How predictions are prepared for a loss kernel.
_PREPARING = kinds.RESHAPE | kinds.REORDER | {kinds.CAST, kinds.SLICE, kinds.SELECT, kinds.INDEX, kinds.LOG_SOFTMAX}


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


def count_of(terms: Sequence[Term]) -> float | Literal["sum"] | None:
    """What the terms are a mean over, or "sum". A factor that was written out may be a count or a constant."""
    if not any(term.divisors for term in terms):
        return "sum"
    means = ([divisor.value for divisor in term.divisors if not divisor.explicit] for term in terms)
    counts = {math.prod(mean) for mean in means if mean}
    return counts.pop() if len(counts) == 1 else None


def is_one_kernel(loss: Tensor) -> bool:
    """Tell whether the loss is the sum or the mean of the terms of one of torch's loss kernels, with no factor."""
    if len(found := list(_split(loss))) != 1:
        return False
    term, edge = found[0]
    if term.builtin:
        return not any(divisor.explicit for divisor in term.divisors)
    if kind_of(edge.node) == kinds.HEAD_LOSS:
        return len(term.divisors) < 2 and not any(divisor.explicit for divisor in term.divisors)
    return kind_of(edge.node) in losses.KERNELS and term.divisors in ((), (Divisor(_numel(edge), explicit=False),))


def scores_samples_apart(loss: Tensor, outputs: Iterable[Tensor], given: Iterable[Tensor], samples: int) -> bool:
    """For a loss that is one kernel, tell whether the graph shows that no term depends on the rest of the batch.

    It does if the kernel is the model's own, or else compares the model's `outputs` with tensors that were `given`.
    """
    ((_, kernel),) = _split(loss)
    if any(_pairs_samples(operand, samples) for operand in _operands(kernel.node)):
        return False
    returned = {_unprepared(start_of(output)) for output in outputs if output.requires_grad}
    if not returned.isdisjoint([kernel, _unprepared(start_of(loss))]):
        return True
    # Labels are often shifted or masked. Real numbers that the loss computed might be normalized over the batch.
    storages = {_storage(tensor) for tensor in given if tensor.layout == torch.strided}
    numbers = [tensor for tensor in losses.targets_and_weights(kernel.node) if tensor.is_floating_point()]
    predictions = _operands(kernel.node)
    if kind_of(kernel.node) == kinds.HEAD_LOSS:
        predictions = _operands(predictions[0].node)[:1]  # The head's input.
    return set(map(_unprepared, predictions)) <= returned and set(map(_storage, numbers)) <= storages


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
    nodes, *_ = walk([loss.grad_fn] if loss.grad_fn else [], {})
    dtypes = {loss.dtype, *(dtype for node in nodes for dtype in outputs_of(node)[1])}
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _split(loss: Tensor) -> Iterator[tuple[Term, GradientEdge]]:
    pending: list[tuple[GradientEdge, tuple[Divisor, ...]]] = (
        [(GradientEdge(loss.grad_fn, loss.output_nr), ())] if loss.grad_fn else []
    )
    while pending:
        edge, divisors = pending.pop()
        kind, operands = kind_of(edge.node), _operands(edge.node)
        if kind in _TRANSPARENT or (kind in losses.ADDITIONS and not _shape(edge)):
            pending += [(operand, divisors) for operand in operands]
        elif (divisor := _divisor(edge)) is not None:
            pending.append((operands[0], (*divisors, divisor)))
        elif kind == kinds.HEAD_LOSS:
            yield _head_term(edge.node, divisors), edge
        else:
            if (count := losses.mean_count(edge.node)) is not None:
                divisors = (*divisors, Divisor(count, explicit=False))
            yield Term(divisors, builtin=losses.reduces(edge.node)), edge


def _head_term(node: Node, divisors: tuple[Divisor, ...]) -> Term:
    """`linear_cross_entropy` writes its mean as a division by the rows that count."""
    count = float(HeadTensors(*node.saved_tensors[:7]).counts.sum())
    if divisors[-1:] == (Divisor(count, explicit=True),):
        divisors = (*divisors[:-1], Divisor(count, explicit=False))
    return Term(divisors, builtin=False)


def _divisor(edge: GradientEdge) -> Divisor | None:
    """What this step divides its one differentiable operand by, if that is all that it does."""
    node = edge.node
    kind, operands = kind_of(node), _operands(node)
    if kind in losses.MEANS:
        return Divisor(_numel(operands[0]) / max(_numel(edge), 1), explicit=False)
    if kind not in losses.PRODUCTS | losses.QUOTIENTS or len(operands) != 1:
        return None
    constant_is_first, divides = node.next_functions[0][0] is None, kind in losses.QUOTIENTS
    if divides and constant_is_first:
        return None
    constant = saved(node, "self") if constant_is_first else saved(node, "other")
    # In a batch of one sample, a factor for each sample has one entry too.
    if isinstance(constant, Tensor) and constant.ndim and (constant.numel() != 1 or _shape(operands[0])):
        return None
    value = float(constant)
    return Divisor(value if divides else 1 / value if value else math.inf, explicit=True)


def _unprepared(edge: GradientEdge) -> GradientEdge:
    while kind_of(edge.node) in _PREPARING:
        edge = _operands(edge.node)[0]
    return GradientEdge(edge.node, edge.output_nr)


def _pairs_samples(logits: GradientEdge, samples: int) -> bool:
    """Tell whether logits may be the products of each sample with the others, as those of a contrastive loss are."""
    edge = _unprepared(logits)
    while kind_of(edge.node) in kinds.POINTWISE:
        edge = _unprepared(max(_operands(edge.node), key=_numel))
    if kind_of(edge.node) != kinds.MM or samples < 2:
        return False
    (rows, columns), operands = _shape(edge), _operands(edge.node)
    if any(kind_of(_unprepared(operand).node) == kinds.LEAF for operand in operands):
        return False
    # A constant operand is either a frozen head or the embeddings of a frozen model.
    return (len(operands) == 2 and rows == columns) or (rows == samples and columns % samples == 0)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _operands(node: Node) -> list[GradientEdge]:
    return [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]


def _shape(edge: GradientEdge) -> list[int]:
    return output_shape(edge.node, edge.output_nr)


def _numel(edge: GradientEdge) -> int:
    return math.prod(_shape(edge))
