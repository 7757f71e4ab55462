"""The loss of one backward pass, seen from the predictions: its gradient, its Hessian and that Hessian's roots."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from curvext._curvature.blocks import BlockRoot, Inseparable
from curvext._curvature.hessian import Curvature
from curvext._curvature.root import Columns, Root
from curvext._curvature.softmax import SoftmaxRoot
from curvext._errors import UnsupportedError
from curvext._kernels.memory import chunk_size
from curvext._plan.cut import Cut
from curvext._plan.model_graph import ModelGraph
from curvext._plan.plan import Plan
from curvext._samples.owners import moved
from curvext._sweep.ops import Edge, Op
from curvext._sweep.sweep import Cotangents, Step, add_into, sweep
from curvext._torch import kinds


def seed_columns(roots: Sequence[Edge], cotangents: Sequence[Tensor]) -> Columns:
    columns: Columns = {}
    for edge, cotangent in zip(roots, cotangents):
        add_into(columns, edge, cotangent.detach()[None])
    return columns


def acts_elementwise(op: Op, edges: Sequence[Edge]) -> bool:
    """Tell whether an operation's Hessian in the given tensors is diagonal by its kind."""
    inputs = {op.input(slot) for slot in op.live_slots} & set(edges)
    return (op.kind in kinds.POINTWISE or op.kind in kinds.ELEMENTWISE_LOSS) and len(inputs) == 1


def require_predictions(graph: ModelGraph, cut: Cut) -> None:
    """Refuse a quantity that depends on where the model ends, if that had to be after the loss."""
    if (op := cut.late) is not None:
        raise UnsupportedError(
            f"The operation {op} in {graph.locate(op)} uses a parameter after the model's output, so the "
            "Gauss-Newton matrix is not defined. Have the model return each sample's predictions, that "
            "parameter's value among them, or use a first-order extension or DiagHessian."
        )


class Objective:
    """A plan on the graph of one pass, with the cotangents of its roots."""

    def __init__(self, graph: ModelGraph, plan: Plan, cotangents: Sequence[Tensor]) -> None:
        self.graph, self.plan, self.cut = graph, plan, plan.cut
        self.seeds = seed_columns(graph.roots, cotangents)

    def gradient(self) -> Columns:
        """Return g = dL/df as one column, with a graph if gradients are enabled."""
        found = sweep(self.graph, self.cut.steps, dict(self.seeds))
        return {edge: found[edge] for edge in self.cut.predictions if edge in found}

    @cached_property
    def columns_per_sweep(self) -> int:
        """As many as stay in the cache; else a few, which share their patches, as long as the workspace allows."""
        sizes = [prod(op.shape) for op, _ in self.plan.steps]
        fitting = chunk_size(self.graph.roots[0].op.device) / max(sizes, default=1) if all(sizes) else 0
        return int(max(1, fitting / 2, min(3, 5 * fitting)))

    @cached_property
    def roots(self) -> list[Root]:
        """The roots of the terms of H."""
        if not self.plan.layout.owned:
            return []
        steps = [(op, [] if op in self.cut.softmaxes else slots) for op, slots in self.cut.steps]
        # Cross-entropies of the same logits, as in mixup, share one root.
        softmaxes: dict[tuple, Op] = {}
        coefficients: dict[Op, Tensor] = {}

        def add_softmax(op: Op, cotangents: Cotangents) -> None:
            if op in self.cut.softmaxes and cotangents[0] is not None:
                first = softmaxes.setdefault((op.input(0), op.axes("dim", len(op.shape))), op)
                add_into(coefficients, first, cotangents[0][0])

        with torch.no_grad():
            sweep(self.graph, steps, dict(self.seeds), add_softmax)
        roots = [self._softmax_root(op, cotangent) for op, cotangent in coefficients.items()]
        return roots + [self._block_root(steps)] if self.cut.curved else roots

    def _softmax_root(self, op: Op, cotangent: Tensor) -> Root:
        classes = op.axes("dim", len(op.shape))
        others = tuple(axis for axis in range(len(op.shape)) if axis not in classes)
        if (row_owners := moved(self.plan.layout.owners[op.input(0)], others)) is None:
            raise self._inseparable()
        return SoftmaxRoot(self.graph[op], cotangent, row_owners)

    def _block_root(self, steps: list[Step]) -> Root:
        bent, direct = set(self.cut.curved), self.cut.curved
        read: set[Edge] = set()
        for op, slots in steps:
            if op in bent:
                read.update(map(op.input, slots))
                bent.update(op.sources)
        edges = [edge for edge in self.cut.predictions if edge in read]
        if any(edge.dtype.is_complex for edge in edges):
            raise UnsupportedError(
                "The loss bends complex predictions, for which it has no real Hessian. Return "
                "torch.view_as_real(output) from the model, and convert it back in the loss."
            )
        is_diagonal = all(acts_elementwise(op, edges) and len(set(map(op.input, op.live_slots))) == 1 for op in direct)
        try:
            return BlockRoot(Curvature(self.graph, steps, self.seeds, edges), self.plan.layout.owners, is_diagonal)
        except Inseparable:
            raise self._inseparable() from None

    @staticmethod
    def _inseparable() -> UnsupportedError:
        return UnsupportedError(
            "The loss mixes the samples, as a contrastive loss or the root of a mean does, so its curvature does not "
            "split by sample. Use a loss that adds up one term per sample, a first-order extension, or "
            "curvext.operators.GGN."
        )
