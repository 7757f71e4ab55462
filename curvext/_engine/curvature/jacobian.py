"""Products with the Jacobian of some tensors of a graph, by autograd's own engine."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from curvext._engine.curvature.sqrt import Columns
from curvext._engine.graph.ops import Edge
from curvext._engine.graph.second_order import (
    Target,
    differentiable_gradients,
    vector_jacobian_product,
)
from curvext._engine.plan.model_graph import ModelGraph


class JacobianProducts:
    """Of some tensors of the graph, with respect to parameters. `which` selects among the parameters."""

    def __init__(self, graph: ModelGraph, edges: Sequence[Edge], parameters: Sequence[Tensor]) -> None:
        self.graph, self.edges, self.parameters = graph, edges, parameters

    @cached_property
    def _transposed(self) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """Jᵀu as a function of u. Its derivative is J, which spares a second forward pass."""
        dummies = [torch.zeros(e.shape, dtype=e.dtype, device=e.op.device, requires_grad=True) for e in self.edges]
        outputs = [self.graph.for_autograd(edge) for edge in self.edges]
        return dummies, differentiable_gradients(self.graph, outputs, self.parameters, dummies)

    def times(self, vectors: Sequence[Tensor], which: slice = slice(None)) -> Columns:
        if not self.edges:
            return {}
        dummies, transposed = self._transposed
        with self.graph.shielded():
            tangents = vector_jacobian_product(transposed[which], dummies, vectors)
        return {edge: tangent[None] for edge, tangent in zip(self.edges, tangents) if tangent is not None}

    def transposed_times(self, columns: Columns, which: slice = slice(None)) -> list[Tensor]:
        outputs, cotangents = (
            [self.graph.for_autograd(edge) for edge in columns],
            [column[0] for column in columns.values()],
        )
        return pull_back(self.graph, outputs, self.parameters[which], cotangents)


def pull_back(
    graph: ModelGraph, outputs: Sequence[Target | None], parameters: Sequence[Tensor], vectors: Sequence[Tensor]
) -> list[Tensor]:
    """Return a dense gradient for each parameter, and keep the graph."""
    with graph.shielded():
        found = vector_jacobian_product(outputs, [*parameters, *graph.indispensable], vectors)
    return [torch.zeros_like(p) if value is None else value.to_dense() for value, p in zip(found, parameters)]
