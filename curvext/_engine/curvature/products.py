"""Products with the curvature matrices of one graph, which serves any number of them.

Whoever calls these has checked with `require_second_derivatives` that autograd can be trusted to differentiate twice.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.nodes import start_of
from curvext._engine.curvature.hessian import LocalHessian
from curvext._engine.curvature.jacobian import JacobianProducts, pull_back
from curvext._engine.curvature.objective import Objective
from curvext._engine.curvature.sqrt import Columns
from curvext._engine.forms.kernels.memory import chunk_size, spans
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import Edge
from curvext._engine.graph.second_order import Target, differentiable_gradients, require_twice_differentiable
from curvext._engine.graph.sweep import Step, add_into, map_columns
from curvext._engine.plan.model_graph import ModelGraph

_ALL = slice(None)
_CHUNKS_IN_MEMORY = 64  # A Hessian product holds a cotangent for most tensors of the graph at once.


class Product(Protocol):
    """v ↦ Av for one tensor per parameter. With `which`, A is the diagonal block of those parameters."""

    def __call__(self, vectors: Sequence[Tensor], which: slice = _ALL) -> list[Tensor]: ...


def edges_of(graph: Graph, tensors: Iterable[Tensor]) -> list[Edge]:
    """Return the edges of those tensors that are in the graph."""
    starts = [start_of(tensor) for tensor in tensors if tensor.requires_grad]
    ops = graph.description.by_number
    edges = (ops[graph.numbers[start.node]].outputs[start.output_nr] for start in starts if start.node in graph.numbers)
    return list(dict.fromkeys(edges))


def steps_to(graph: Graph, edges: Iterable[Edge]) -> list[Step]:
    """Return every way from the roots to the edges."""
    targets, steps = set(edges), {}
    for op in reversed(graph.ops):
        if slots := [slot for slot, edge in enumerate(op.inputs) if edge and (edge in targets or edge.op in steps)]:
            steps[op] = slots
    return list(reversed(steps.items()))


def require_second_derivatives(graph: ModelGraph, parameters: Sequence[Tensor]) -> None:
    """Refuse an operation above the parameters whose second derivative is missing, or would pass for zero."""
    with graph.locating():
        require_twice_differentiable(graph, (op for op, _ in steps_to(graph, edges_of(graph, parameters))))


def hessian_product(
    graph: ModelGraph, outputs: Sequence[Target], cotangents: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Product:
    """Return the product with the derivative of Σ (d output / dθ)ᵀ cotangent."""
    gradients = differentiable_gradients(graph, outputs, parameters, cotangents)

    def multiply(vectors: Sequence[Tensor], which: slice = _ALL) -> list[Tensor]:
        return pull_back(graph, gradients[which], parameters[which], vectors)

    return multiply


def ggn_product(
    graph: ModelGraph,
    hessian: LocalHessian,
    parameters: Sequence[Tensor],
    diagonals: Mapping[Edge, Tensor] | None = None,
) -> Product:
    """Return the product with JᵀHJ, plus JₖᵀDₖJₖ for diagonals Dₖ at other tensors. Samples may mix."""
    diagonals = diagonals or {}

    def in_the_middle(tangents: Columns) -> Columns:
        columns = hessian @ tangents
        for edge in diagonals.keys() & tangents.keys():
            add_into(columns, edge, diagonals[edge] * tangents[edge])
        return columns

    return _sandwich(
        JacobianProducts(graph, list(dict.fromkeys([*hessian.edges, *diagonals])), parameters), in_the_middle
    )


def fisher_product(objective: Objective, parameters: Sequence[Tensor]) -> Product:
    """Return v ↦ Σₙ gₙ (gₙ·v)."""
    plan = objective.plan
    with torch.no_grad():
        gradient = objective.gradient() if plan.n else {}
    ids = {edge: plan.layout.owners[edge].tensor(g.device) + 1 for edge, g in gradient.items()}  # Nobody is 0.
    dtype = torch.promote_types(parameters[0].dtype.to_real(), torch.float32)

    def in_the_middle(tangents: Columns) -> Columns:
        dots = torch.zeros(plan.n + 1, dtype=dtype, device=objective.graph.roots[0].op.device)
        for edge, tangent in tangents.items():
            # A complex prediction counts as two real ones.
            products = (gradient[edge].conj() * tangent)[0].real.to(dots).sum_to_size(ids[edge].shape)
            dots = dots.index_add(0, ids[edge].flatten(), products.flatten())
        return {edge: gradient[edge] * dots[ids[edge]] for edge in tangents}

    return _sandwich(JacobianProducts(objective.graph, list(gradient), parameters), in_the_middle)


def _sandwich(jacobian: JacobianProducts, in_the_middle: Callable[[Columns], Columns]) -> Product:
    def multiply(vectors: Sequence[Tensor], which: slice = _ALL) -> list[Tensor]:
        return jacobian.transposed_times(in_the_middle(jacobian.times(vectors, which)), which)

    return multiply


def batched(graph: Graph, product: Product, name: str) -> Product:
    """Return the product for stacks `[V, *p]`, which takes as many columns at once as its tensors leave room for.

    Whether vmap gets it right is tried once for each `name`, block and structure of the graph.
    """
    # Under vmap a checkpoint cannot recompute, and foreign code may do anything.
    vectorize = not any(op.is_foreign or graph[op].checkpointed for op in graph.ops)
    sizes = [prod(op.shape) for op in graph.ops if op.kind != kinds.LEAF and op.kind not in kinds.REORDER]
    most = chunk_size(graph.roots[0].op.device) // max(*sizes, sum(sizes) // _CHUNKS_IN_MEMORY, 1)
    structure = hash(tuple((op.kind, op.device, op.dtypes[0], *op.live_slots) for op in graph.ops))

    def multiply(vectors: Sequence[Tensor], which: slice = _ALL) -> list[Tensor]:
        def one(column: dict[int, Tensor]) -> dict[int, Tensor]:
            return dict(enumerate(product(list(column.values()), which)))

        key = name, which.start, structure
        pieces = [
            map_columns(one, {index: stack[span] for index, stack in enumerate(vectors)}, vectorize, key).values()
            for span in spans(len(vectors[0]), most)
        ]
        return [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*pieces)]

    return multiply
