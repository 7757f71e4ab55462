"""Products with the Hessian of a small part of the graph, with respect to that part's inputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import Edge, Op
from curvext._engine.graph.second_order import NoSecondDerivative, is_cut_off, require_twice_differentiable
from curvext._engine.graph.sweep import Step, add_into, sweep


class LocalHessian:
    """Multiplies by `@`. The inputs count as independent, even if the model computed one from another."""

    def __init__(
        self, graph: Graph, steps: Sequence[Step], seeds: Mapping[Edge, Tensor], edges: Sequence[Edge]
    ) -> None:
        self.edges, self._ops = edges, [op for op, _ in steps]
        require_twice_differentiable(graph, (op for op, slots in steps if slots))
        with torch.enable_grad():
            gradients = sweep(graph, steps, dict(seeds))
        gradients = {edge: g for edge in edges if (g := gradients.get(edge)) is not None and g.requires_grad}
        self._graph = Graph(gradients.values(), graph)
        roots, added = self._graph.roots, list(self._graph.ops)
        if any(op.kind in kinds.NO_DERIVATIVE for op in added):
            raise NoSecondDerivative(op for op in self._ops if not op.is_affine and is_cut_off(graph[op]))
        ops, self._gradients = added + self._views_between(added) + self._ops, dict(zip(gradients, roots))
        self._steps: list[Step] = []
        leads_to_edges, targets = set(), set(edges)
        for op in reversed(ops):
            if slots := [
                s for s, edge in enumerate(op.inputs) if edge and (edge in targets or edge.op in leads_to_edges)
            ]:
                leads_to_edges.add(op)
                self._steps.append((op, slots))
        self._steps.reverse()
        self.dtypes = {torch.float64, *(dtype for op, _ in self._steps for dtype in op.dtypes)}

    def _views_between(self, added: Sequence[Op]) -> list[Op]:
        """An operation in place on a view saves that view, whereas its node reads and writes the base."""
        if all(op.kind != kinds.IN_PLACE_ON_VIEW for op in self._ops):
            return []
        ends = {*added, *self._ops, *(source for op in self._ops for source in op.sources)}
        views, stack = set(), [source for op in added for source in op.sources]
        while stack:
            if (op := stack.pop()) not in ends and op not in views and len(op.inputs) == 1 and op.ignores_values:
                views.add(op)
                stack += op.sources
        return sorted(views, key=lambda op: -sequence_number(self._graph[op].node))

    def _refusal(self, message: str) -> NoSecondDerivative:
        """Torch's message has the name of the function that lacks a derivative, such as `_ctc_loss_backward`."""
        curved = [op for op in self._ops if not op.is_affine]
        named = [op for op in curved if f"{op}backward".lower() in message.replace("_", "").lower()]
        return NoSecondDerivative(named or curved)

    @torch.no_grad()
    def __matmul__(self, vectors: Mapping[Edge, Tensor]) -> dict[Edge, Tensor]:
        """Multiply columns `[V, *shape]`, given for each input. A missing entry is zero."""
        cotangents: dict[Edge, Tensor] = {}
        for edge, gradient in self._gradients.items():
            if edge in vectors:
                add_into(cotangents, gradient, vectors[edge].unsqueeze(1))
        try:
            products = sweep(self._graph, self._steps, cotangents)
        except NotImplementedError as error:  # Some operations admit it only when they are run.
            raise self._refusal(str(error)) from error
        return {edge: products[edge] for edge in self.edges if edge in products}
