"""Sources of the columns that sweeps carry from the predictions to the parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.curvature.blocks import Identity
from curvext._engine.curvature.objective import Objective
from curvext._engine.curvature.sqrt import SIGNS, Columns, HessianSqrt
from curvext._engine.forms.kernels.memory import spans
from curvext._engine.forms.reductions.accumulator import ColumnRange
from curvext._engine.graph.sweep import add_into

Sweeps = Iterator[tuple[Columns, ColumnRange]]
_MOST_WORK = 10**15  # Columns times activations: weeks on a CPU, hours on an accelerator.


@dataclass(frozen=True)
class Source:
    """Extensions whose sources are equal share their sweeps."""

    has_one_column: ClassVar[bool] = False

    def sweeps(self, objective: Objective) -> Sweeps:
        raise NotImplementedError


@dataclass(frozen=True)
class Gradient(Source):
    """The gradient. Autograd's own pass carries it, so it is swept only if the model is sharded."""

    has_one_column = True

    def sweeps(self, objective: Objective) -> Sweeps:
        if columns := objective.gradient():
            yield columns, ColumnRange()


GRADIENT = Gradient()


@dataclass(frozen=True)
class SweptGradient(Gradient):
    """The gradient, for what must be known before autograd's pass."""


@dataclass(frozen=True)
class ExactRoot(Source):
    """Columns s with Σ ±ssᵀ = H."""

    def sweeps(self, objective: Objective) -> Sweeps:
        return exact_sweeps(objective.widths(exactly=True), objective)


@dataclass(frozen=True)
class SampledRoot(Source):
    """Random columns s with E[Σ ±ssᵀ] = H."""

    count: int

    def sweeps(self, objective: Objective) -> Sweeps:
        for sign in SIGNS:
            roots = [root for root in objective.roots if objective.widths(exactly=False)[root, sign]]
            for span in spans(self.count if roots else 0, objective.columns_per_sweep):
                columns: Columns = {}
                for root in roots:
                    for edge, value in root.sampled(sign, span.stop - span.start, self.count**-0.5).items():
                        add_into(columns, edge, value)
                del value  # The sweep frees the columns as it goes.
                yield columns, ColumnRange(span.start, sign)


@dataclass(frozen=True)
class OneHotColumns(Source):
    """Column v is one at prediction v of each sample, so it gives the rows of the Jacobians."""

    def sweeps(self, objective: Objective) -> Sweeps:
        graph, layout = objective.graph, objective.plan.layout
        edges = sorted(objective.cut.predictions, key=lambda edge: (sequence_number(graph[edge.op].node), edge.output))
        if edges and layout.owned:
            yield from exact_sweeps(
                {(Identity(edges, objective.owners), 1): objective.predictions_per_sample}, objective
            )


def exact_sweeps(widths: dict[tuple[HessianSqrt, int], int], objective: Objective) -> Sweeps:
    parts = [(root, sign, width) for (root, sign), width in widths.items()]
    count = sum(width for *_, width in parts)
    if count * sum(prod(op.shape) for op, _ in objective.plan.steps) > _MOST_WORK:
        raise UnsupportedError(
            f"The exact curvature of this batch takes {count:,} backward passes, one for each prediction of a sample. "
            "Use the sampled extension: DiagGGNMC, KFAC or SqrtGGNMC."
        )
    offset = 0
    for root, sign, width in parts:
        for span in spans(width, objective.columns_per_sweep):
            yield root.exact(sign, span), ColumnRange(offset + span.start, sign)
        offset += width
