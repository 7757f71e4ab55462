"""The loss of one backward pass, seen from the predictions: its gradient, its Hessian and that Hessian's roots."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.errors import AssumptionWarning, UnsupportedError, warn
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.curvature.blocks import BlockRoot, Blocks, Inseparable
from curvext._engine.curvature.hessian import LocalHessian
from curvext._engine.curvature.softmax import HeadRoot, SoftmaxRoot, softmax_in
from curvext._engine.curvature.sqrt import Columns, HessianSqrt, widths_of
from curvext._engine.forms.kernels.memory import chunk_size
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.head import saved_by
from curvext._engine.graph.ops import Edge, Op
from curvext._engine.graph.second_order import NoSecondDerivative
from curvext._engine.graph.sweep import Step, add_into, sweep
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.samples.owners import Owners, moved

_MANY_CLASSES = 32


def seed_columns(roots: Sequence[Edge], cotangents: Sequence[Tensor]) -> Columns:
    columns: Columns = {}
    for edge, cotangent in zip(roots, cotangents):
        add_into(columns, edge, cotangent.detach()[None])
    return columns


def acts_elementwise(op: Op, edges: Sequence[Edge]) -> bool:
    """Tell whether an operation's Hessian in the given tensors is diagonal by its kind."""
    inputs = {op.input(slot) for slot in op.live_slots} & set(edges)
    return (
        (op.kind in kinds.POINTWISE or op.kind in kinds.ELEMENTWISE_LOSS) and len(inputs) == 1 and not op.reads_complex
    )


def _class_axis(softmax: Op) -> int:
    return 1 if softmax.kind == kinds.HEAD_LOSS else softmax.axes("dim", len(softmax.shape))[0]


def require_predictions(graph: ModelGraph, cut: Cut, bends: bool = True) -> None:
    """Refuse if the model has no end before the loss. With `bends`, warn if the loss has no curvature."""
    if (op := cut.late) is not None:
        raise UnsupportedError(
            f"The operation {op} in {graph.locate(op)} uses a parameter after the model's output, so the "
            "Gauss-Newton matrix is not defined. Have the model return each sample's predictions, that "
            "parameter's value among them, or use a first-order extension or DiagHessian."
        )
    if bends and cut.predictions and not cut.softmaxes and all(op.kind in kinds.PIECEWISE_AFFINE for op in cut.curved):
        warn(
            "The loss is linear in the predictions, at least piecewise, so its Gauss-Newton matrix is zero. If the "
            "model computes its own loss, have it return the predictions, or use one of torch's losses inside it. "
            "For a fused head, use curvext.linear_cross_entropy."
        )


class Objective:
    """A plan on the graph of one pass, with the cotangents of its roots."""

    def __init__(self, graph: ModelGraph, plan: Plan, cotangents: Sequence[Tensor], may_overflow: bool = False) -> None:
        self._may_overflow = may_overflow  # As a step under a GradScaler may. NaN then goes on to the results.
        self._widths: dict[bool, dict[tuple[HessianSqrt, int], int]] = {}
        self.graph, self.plan, self.cut = graph, plan, plan.cut
        self.seeds = seed_columns(graph.roots, cotangents)

    @property
    def owners(self) -> dict[Edge, Owners]:
        layout = self.plan.layout
        if layout.owned and not all(edge in layout.owners for edge in self.cut.predictions):
            raise UnsupportedError(
                "The model pools its samples into fewer predictions, so only the gradient can be shared out among "
                "them. Use a gradient statistic, or state samples that each have predictions of their own."
            )
        return layout.owners

    def gradient(self) -> Columns:
        """Return g = dL/df as one column, with a graph if gradients are enabled."""
        found = sweep(self.graph, self.cut.steps, dict(self.seeds))
        return {edge: found[edge] for edge in self.cut.predictions if edge in found}

    @cached_property
    def predictions_per_sample(self) -> int:
        owned = np.zeros(self.plan.n + 1, int)
        for edge in self.cut.predictions:
            parts = 2 if edge.dtype.is_complex else 1
            if not self.plan.n:
                return parts * prod(edge.shape[1:])
            ids = self.owners[edge].ids
            owned += np.bincount(ids.ravel() + 1, minlength=len(owned)) * (parts * prod(edge.shape) // ids.size)
        return int(owned[1:].max(initial=0))

    def loss_mixes(self) -> bool:
        """Tell whether dL/df of one sample depends, with a gradient, on another's predictions."""
        edges = [edge for edge in self.cut.predictions if prod(edge.shape)]
        try:
            with warnings.catch_warnings(action="ignore", category=AssumptionWarning):
                curvature = LocalHessian(self.graph, self.cut.steps, self.seeds, edges)
            return bool(edges) and not Blocks(curvature, self.owners).separates_samples()
        except NoSecondDerivative as lack:  # Through a function that hides its inside, no gradient leads.
            return not any(op.is_foreign for op in lack.culprits)

    @cached_property
    def columns_per_sweep(self) -> int:
        """As many as stay in the cache; else a few, which share their patches, as long as the workspace allows."""
        sizes = [prod(op.shape) for op, _ in self.plan.steps]
        fitting = chunk_size(self.graph.roots[0].op.device) / max(sizes, default=1) if all(sizes) else 0
        return int(max(1, fitting / 2, min(3, 5 * fitting)))

    @cached_property
    def roots(self) -> list[HessianSqrt]:
        """The roots of the terms of H."""
        if not self.plan.layout.owned:
            return []
        steps = [(op, [] if op in self.cut.softmaxes else slots) for op, slots in self.cut.steps]
        # Cross-entropies of the same logits, as in mixup, share one root.
        softmaxes: dict[tuple, Op] = {}
        coefficients: dict[Op, Tensor] = {}

        def add_softmax(op: Op, cotangents: Cotangents) -> None:
            if op in self.cut.softmaxes and cotangents[0] is not None:
                first = softmaxes.setdefault((op.input(0), _class_axis(op)), op)
                add_into(coefficients, first, cotangents[0][0])

        with torch.no_grad():
            sweep(self.graph, steps, dict(self.seeds), add_softmax)
        roots = [self._softmax_root(op, cotangent) for op, cotangent in coefficients.items()]
        return roots + [self._block_root(steps)] if self.cut.curved else roots

    def widths(self, exactly: bool) -> dict[tuple[HessianSqrt, int], int]:
        """Return the number of exact columns for each root and sign, or else just whether it has any."""
        if exactly not in self._widths:
            self._widths[exactly] = widths_of(self.roots, exactly, checked=not self._may_overflow)
        return self._widths[exactly]

    def _softmax_root(self, op: Op, cotangent: Tensor) -> HessianSqrt:
        axis = _class_axis(op)
        if (row_owners := self._row_owners(op.input(0), axis)) is None:
            raise self._inseparable()
        with KeepRecomputed():
            if op.kind == kinds.HEAD_LOSS:
                return HeadRoot(op.input(0), saved_by(self.graph[op]), cotangent, row_owners)
            log_p = self.graph[op].saved("result").detach().movedim(axis, -1)
        return SoftmaxRoot(op.input(0), axis, log_p, -at_least_float32(cotangent).sum(axis), row_owners)

    def _row_owners(self, edge: Edge, axis: int) -> Owners | None:
        return moved(self.owners[edge], tuple(i for i in range(len(edge.shape)) if i != axis))

    def _written_by_hand(self, curvature: LocalHessian, edge: Edge) -> HessianSqrt | None:
        """Look for a cross-entropy, since factoring a block takes a time that is cubic in the classes."""
        like = at_least_float32(edge.zeros(0))
        for axis in dict.fromkeys((len(edge.shape) - 1, 1)):

            def multiply(vector: Tensor, axis: int = axis) -> Tensor:
                product = (curvature @ {edge: vector.movedim(-1, axis)[None]}).get(edge, edge.zeros(1))
                return product[0].movedim(axis, -1).to(like.dtype).clone()

            shape = (*edge.shape[:axis], *edge.shape[axis + 1 :], edge.shape[axis])
            row_owners = self._row_owners(edge, axis) if shape[-1] >= _MANY_CLASSES else None
            if row_owners and (found := softmax_in(multiply, shape, like)):
                return SoftmaxRoot(edge, axis, *found, row_owners)
        return None

    def _block_root(self, steps: list[Step]) -> HessianSqrt:
        bent, direct = set(self.cut.curved), self.cut.curved
        read: set[Edge] = set()
        for op, slots in steps:
            if op in bent:
                read.update(map(op.input, slots))
                bent.update(op.sources)
        edges = [edge for edge in self.cut.predictions if edge in read]
        is_diagonal = all(acts_elementwise(op, edges) and len(set(map(op.input, op.live_slots))) == 1 for op in direct)
        curvature = LocalHessian(self.graph, steps, self.seeds, edges)
        may_be_softmax = not is_diagonal and len(edges) == 1 and len(edges[0].shape) > 1
        may_be_softmax &= not edges[0].dtype.is_complex
        if may_be_softmax and (root := self._written_by_hand(curvature, edges[0])):
            return root
        try:
            return BlockRoot(curvature, self.owners, is_diagonal)
        except Inseparable:
            raise self._inseparable() from None

    @staticmethod
    def _inseparable() -> UnsupportedError:
        return UnsupportedError(
            "The loss mixes the samples, as a contrastive loss or the root of a mean does, so its curvature does not "
            "split by sample. Use a loss that adds up one term per sample, a first-order extension, or "
            "curvext.operators.GGN."
        )
