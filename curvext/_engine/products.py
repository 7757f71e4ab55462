"""Products of one batch's curvature matrices with vectors. Each graph is built once and used for every product."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext._engine.graph import Graph
from curvext._engine.hooks import extended
from curvext._engine.objective import Objective, require_predictions, seed_columns
from curvext._engine.plan import Plan
from curvext._graph.ops import Edge
from curvext._graph.second_order import (
    Target,
    differentiable_gradients,
    require_twice_differentiable,
    vector_jacobian_product,
)
from curvext._losses.curvature import Curvature
from curvext._losses.cut import Cut
from curvext._losses.root import Columns

Product = Callable[[Sequence[Tensor]], list[Tensor]]


class Jacobian:
    """Of some tensors of the graph, with respect to parameters. `which` selects among the parameters."""

    def __init__(self, graph: Graph, edges: Sequence[Edge], parameters: Sequence[Tensor]) -> None:
        self.graph, self.edges, self.parameters = graph, edges, parameters

    @cached_property
    def _transposed(self) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """Jᵀu as a function of u. Its derivative is J, which spares a second forward pass."""
        dummies = [torch.zeros(e.shape, dtype=e.dtype, device=e.op.device, requires_grad=True) for e in self.edges]
        outputs = [edge.for_autograd() for edge in self.edges]
        return dummies, differentiable_gradients(self.graph.ops, outputs, self.parameters, dummies)

    def times(self, vectors: Sequence[Tensor], which: slice = slice(None)) -> Columns:
        if not self.edges:
            return {}
        dummies, transposed = self._transposed
        tangents = vector_jacobian_product(transposed[which], dummies, vectors)
        return {edge: tangent[None] for edge, tangent in zip(self.edges, tangents) if tangent is not None}

    def transposed_times(self, columns: Columns, which: slice = slice(None)) -> list[Tensor]:
        outputs, cotangents = [edge.for_autograd() for edge in columns], [column[0] for column in columns.values()]
        return pull_back(self.graph, outputs, self.parameters[which], cotangents)


def pull_back(
    graph: Graph, outputs: Sequence[Target | None], parameters: Sequence[Tensor], vectors: Sequence[Tensor]
) -> list[Tensor]:
    """Return a dense gradient for each parameter, and keep the graph."""
    found = vector_jacobian_product(outputs, [*parameters, *graph.indispensable], vectors)
    return [torch.zeros_like(p) if value is None else value.to_dense() for value, p in zip(found, parameters)]


def _zero(vectors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(vector) for vector in vectors]


def _evaluate(forward: Callable[[], Tensor], model: nn.Module) -> Tensor:
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), extended(model):
        return forward()


def _graph_of(loss: Tensor, params: Sequence[Tensor]) -> Graph:
    graph = Graph([loss], params)
    graph.audit()
    with graph.locating():
        require_twice_differentiable(op for op in graph.ops if op.reach)
    return graph


def hessian_product(forward: Callable[[], Tensor], model: nn.Module, params: Sequence[Tensor]) -> Product:
    """Return v ↦ Hv for the Hessian of the loss that `forward` computes, penalties included."""
    if not (loss := _evaluate(forward, model)).requires_grad:
        return _zero
    graph = _graph_of(loss, params)
    slopes = differentiable_gradients(graph.ops, [loss], params, [torch.ones_like(loss)])
    return partial(pull_back, graph, slopes, params)


def ggn_product(forward: Callable[[], Tensor], model: nn.Module, params: Sequence[Tensor]) -> Product:
    """Return v ↦ JᵀHJv. Samples may mix, in the model and in the loss."""
    if not (loss := _evaluate(forward, model)).requires_grad:
        return _zero
    graph = _graph_of(loss, params)
    cut = Cut(graph.roots, graph.ops, graph.outputs, graph.scored)
    require_predictions(graph, cut)
    jacobian = Jacobian(graph, cut.predictions, params)
    hessian = Curvature(cut.steps, seed_columns(graph.roots, [torch.ones_like(loss)]), cut.predictions, graph.known)
    return lambda vectors: jacobian.transposed_times(hessian @ jacobian.times(vectors))


def fisher_product(forward: Callable[[], Tensor], model: nn.Module, params: Sequence[Tensor]) -> Product:
    """Return v ↦ Σₙ gₙ (gₙ·v)."""
    if not (loss := _evaluate(forward, model)).requires_grad:
        return _zero
    plan = Plan(_graph_of(loss, params))
    plan.require_common_samples("EmpiricalFisher")
    with torch.no_grad():
        gradient = Objective(plan, [torch.ones_like(loss)]).gradient() if plan.n else {}
    jacobian = Jacobian(plan.graph, list(gradient), params)
    ids = {edge: plan.layout.owners[edge].tensor(g.device) + 1 for edge, g in gradient.items()}  # Nobody is 0.

    def multiply(vectors: Sequence[Tensor]) -> list[Tensor]:
        tangents, dots = jacobian.times(vectors), loss.new_zeros(plan.n + 1, dtype=params[0].dtype)
        for edge, tangent in tangents.items():
            products = (gradient[edge] * tangent)[0].to(dots).sum_to_size(ids[edge].shape)
            dots.index_add_(0, ids[edge].flatten(), products.flatten())
        return jacobian.transposed_times({edge: gradient[edge] * dots[ids[edge]] for edge in tangents})

    return multiply
