"""Carrying the averaged curvature down a chain, and reading the factors off it."""

from collections.abc import Mapping
from math import prod

import torch
import torch.nn.functional as F
from opt_einsum import contract
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.curvature.chain import Link
from curvext._engine.curvature.objective import Objective
from curvext._engine.curvature.sources import Source
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.memory import chunk_size, clone, spans
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, PassState
from curvext._engine.forms.reductions.factors import Factors, FactorSetting, factored_parts
from curvext._engine.forms.reductions.input_factor import FactorOptions, SharedMoments
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import Edge, Op
from curvext._engine.graph.sweep import sweep
from curvext._engine.graph.vjps import matrix_operands
from curvext._engine.plan.collector import Collector

_SAME_FOR_ALL_SAMPLES = kinds.LINEAR_PER_ITEM | {kinds.MM, kinds.ADDMM, kinds.CONVOLUTION}


class Descent:
    """The factors of all parameters. `descend` computes them."""

    def __init__(self, objective: Objective, links: list[Link], moments: SharedMoments, state: PassState) -> None:
        self.objective, self.links, self.moments, self.scratch = objective, links, moments, state.scratch
        self.graph, self.plan, self.n = objective.graph, objective.plan, objective.plan.n
        self.accumulators = [Accumulator(parameter, state, i) for i, parameter in enumerate(self.graph.parameters)]
        self.factors = [
            accumulator.need((Factors, (FactorSetting(FactorOptions(), moments, self.plan.indirect),)))
            for accumulator in self.accumulators
        ]
        self.direct: dict[int, list[Tensor]] = {}

    def result(self, index: int) -> list[Tensor]:
        return self.direct.pop(index, None) or self.factors[index].result()

    def descend(self, source: Source, residuals: Mapping[Edge, Tensor]) -> None:
        """Start from Σ ±ssᵀ over the source's columns, and add a diagonal at each tensor that has a residual."""
        curvature = None
        for columns, place in source.sweeps(self.objective):
            (root,) = columns.values()
            rows = root.reshape(len(root) * self.n, -1)
            term = Moment(rows.shape[1]).add_rows(rows, place.sign).result()
            curvature = term if curvature is None else curvature + term
        for link in self.links:
            if curvature is None:  # The loss is flat.
                curvature = at_least_float32(link.output.zeros(1)).new_zeros([prod(link.output.shape) // self.n] * 2)
            with KeepRecomputed():
                users = [op for op, _ in link.steps if op in self.plan.uses]
                if users and not (len(link.steps) == 1 and self._by_partial_sums(users[0], curvature)):
                    self._by_columns(link, curvature)
                if link.input:
                    curvature = _average_through(self.graph, link, link.input, curvature, self.n)
            if link.input and link.input in residuals:
                curvature = curvature + residuals[link.input].diag()

    def _by_partial_sums(self, op: Op, curvature: Tensor) -> bool:
        """For an ordinary linear or convolution layer, read B and the bias's block off G."""
        uses, is_convolution = self.plan.uses[op], op.kind == kinds.CONVOLUTION
        ordinary = all(u.rule and u.rule.is_linear_layer and self.plan.parameter_behind(u) is not None for u in uses)
        biases = [use for use in uses if use.rule and not use.rule.factored]
        if (
            not ordinary
            or (is_convolution and op.options["transposed"])
            or any(u.edge.shape != op.shape[1:2] for u in biases)
        ):
            return False
        width = op.shape[1]
        inner = prod(op.shape[2:])
        blocks = curvature.view([len(curvature) // (width * inner), width, inner] * 2)

        def over_positions(equation: str) -> Tensor:
            return clone(curvature) if len(curvature) == width else contract(equation, blocks)

        def finish(index: int, form: Form | None) -> None:
            assert form is not None
            if (parts := factored_parts(form)) is None:
                self.direct[index] = [over_positions("aibcjd->ij")]
                return
            a = self.moments.factor(index, parts, FactorOptions(), self.scratch).matrix
            b = over_positions("aibajb->ij")
            self.direct[index] = [a, b] if parts[0].inputs_first else [b, a]

        Collector(self.graph, self.plan, 1, finish).visit(op, [Edge(op, 0).zeros(1)])
        return True

    def _by_columns(self, link: Link, curvature: Tensor) -> None:
        """For any other layer, give every sample the same root of G / N."""
        values, vectors = torch.linalg.eigh(curvature / self.n)
        for sign in (1, -1):
            root = (vectors * values.abs().sqrt()).T[sign * values > 0]

            def finish(index: int, form: Form | None, sign: int = sign) -> None:
                if form:
                    self.accumulators[index].add(form, ColumnRange(0, sign))

            for span in spans(len(root), self.objective.columns_per_sweep):
                columns = _for_all_samples(root[span], link.output, self.n)
                sweep(
                    self.graph,
                    link.steps,
                    {link.output: columns},
                    Collector(self.graph, self.plan, len(columns), finish).visit,
                )


def _for_all_samples(rows: Tensor, edge: Edge, n: int) -> Tensor:
    return rows[:, None].expand(-1, n, -1).reshape(len(rows), *edge.shape)


def _is_left_operand_alone(op: Op, source: Edge) -> bool:
    operands, _ = matrix_operands(op)
    return [slot for slot, edge in enumerate(op.inputs) if edge == source] == [min(operands)]


def _average_through(graph: Graph, link: Link, source: Edge, curvature: Tensor, n: int) -> Tensor:
    """Return Σₙ JₙᵀGJₙ / N."""
    op, shape, size = graph[link.output.op], link.output.shape, prod(source.shape) // n
    kind = op.kind if len(link.steps) == 1 else None

    def pulled(columns: Tensor) -> Tensor:
        result = sweep(graph, link.steps, {link.output: columns}).get(source, source.zeros(len(columns)))
        return at_least_float32(result).reshape(-1, size)

    def one_row_per_sample(matrix: Tensor) -> Tensor:
        padded = F.pad(matrix, (0, 0, 0, -len(matrix) % n)) if len(matrix) % n else matrix
        return pulled(padded.reshape(-1, *shape))[: len(matrix)]

    if kind in kinds.RESHAPE:
        return curvature
    if kind in kinds.POINTWISE and source.shape == shape:
        slopes = pulled(curvature.new_ones(1, *shape))
        return Moment(size).add_rows(slopes, 1 / n).result().mul_(curvature)
    if kind in (kinds.MM, kinds.ADDMM) and _is_left_operand_alone(op, source) and shape[0] == n:
        jacobian = at_least_float32(op.saved("mat2").to_dense()).T
        return Moment(size).add_pairs(jacobian, one_row_per_sample(curvature), matrix_operands(op)[1]).result()
    if kind in _SAME_FOR_ALL_SAMPLES:
        return one_row_per_sample(one_row_per_sample(curvature).T)
    average = curvature.new_zeros(size, size)
    if kind in kinds.MAX_POOL:
        chosen = op.saved("result1").flatten(2)
        channels = torch.arange(op.shape[0] * op.shape[1] // n, device=chosen.device)[:, None]
        for places in (chosen.view(n, len(channels), -1) + channels * (size // len(channels))).flatten(1):
            average.index_put_((places[:, None], places), curvature, accumulate=True)
        return average / n
    identity = torch.eye(len(curvature), dtype=curvature.dtype, device=curvature.device)
    for span in spans(len(curvature), chunk_size(curvature.device) // (n * max(size, len(curvature)))):
        left, right = (pulled(_for_all_samples(matrix[span], link.output, n)) for matrix in (identity, curvature))
        average.addmm_(left.T, right)
    return average / n
