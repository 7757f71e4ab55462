"""What the Hessian adds to the Gauss-Newton matrix: the curvature of the model's own operations.

Operation k adds Jₖᵀ Rₖ Jₖ, with Jₖ the Jacobian of its inputs and Rₖ the Hessian of its output times its cotangent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod

import torch
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.parameter_set import NONE, ParameterSet
from curvext._engine.base.torch import kinds
from curvext._engine.curvature.blocks import BlockRoot, Inseparable
from curvext._engine.curvature.hessian import LocalHessian
from curvext._engine.curvature.jacobian import pull_back
from curvext._engine.curvature.objective import Objective, acts_elementwise
from curvext._engine.curvature.sources import Source, Sweeps, exact_sweeps
from curvext._engine.curvature.sqrt import widths_of
from curvext._engine.forms.kernels.memory import spans
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.ops import Op, reach_of
from curvext._engine.graph.second_order import differentiable_gradients, require_twice_differentiable
from curvext._engine.graph.sweep import Step, Tensors, map_columns, sweep
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan

_LARGEST_BLOCK = 2048  # Entries per sample in an operation that is neither elementwise nor works along one axis.


class NonlinearOps:
    """The operations that add to the Hessian's diagonal blocks.

    Attributes:
        steps: Those whose curvature can be sent through sweeps.
        general: The parameters for which that is not enough, by the operation at fault.
    """

    def __init__(self, plan: Plan) -> None:
        self.steps: list[Step] = []
        self.general: dict[Op, ParameterSet] = {}
        owned = dict(plan.steps)
        for op in [*owned, *plan.onward]:
            if op.kind not in kinds.PIECEWISE_AFFINE or op.reads_complex:
                self._consider(op, owned.get(op, ()), plan)
        self.general_reach = ParameterSet.union(self.general.values())
        self.steps = [(op, slots) for op, slots in self.steps if reach_of(map(op.input, slots)) - self.general_reach]

    def _consider(self, op: Op, owned: Sequence[int], plan: Plan) -> None:
        curved, factors = op.nonlinearity()
        # Two factors bend a parameter's block only if both depend on that parameter.
        pairs = [(slot, slot) for slot in curved] + list(combinations(factors, 2))
        swept: set[int] = set()
        for pair in pairs:
            if not (both := op.input(pair[0]).op.reach & op.input(pair[1]).op.reach):
                continue
            if set(pair) <= set(owned) and not op.reads_complex and self._is_small(op, pair, plan.n):
                swept.update(pair)
                both &= plan.tapped.get(op, NONE)  # Columns that start inside a layer miss its registered rule.
            if both:
                self.general[op] = self.general.get(op, NONE) | both
        if swept:
            self.steps.append((op, sorted(swept)))

    @staticmethod
    def _is_small(op: Op, pair: tuple[int, int], n: int) -> bool:
        edges = list({op.input(slot) for slot in pair})
        by_lines = op.kind in (kinds.LAYER_NORM, *kinds.MIXES_ALONG_DIM) and edges[0].shape[-1] <= _LARGEST_BLOCK
        size = sum(prod(edge.shape) for edge in edges) // n
        return acts_elementwise(op, edges) or size <= _LARGEST_BLOCK or (by_lines and size <= 8 * _LARGEST_BLOCK)

    def roots(self, objective: Objective) -> Iterator[tuple[Op, BlockRoot]]:
        """Yield the signed root of each Rₖ."""
        plan, bends = objective.plan, dict(self.steps)
        seeds = {}

        def keep(op: Op, cotangents: Cotangents) -> None:
            if op in bends:
                seeds[op] = {edge: c for edge, c in zip(op.outputs, cotangents) if c is not None}

        if bends:
            sweep(objective.graph, plan.steps, objective.gradient(), keep)
        for op, slots in self.steps:
            edges = [edge for edge in dict.fromkeys(map(op.input, slots)) if edge in plan.layout.owners]
            if len(edges) < len(set(map(op.input, slots))) and op.outputs[0] not in plan.layout.owners:
                raise _coupled(objective, op)
            if edges:
                curvature = LocalHessian(objective.graph, [(op, slots)], seeds.pop(op), edges)
                try:
                    yield op, BlockRoot(curvature, plan.layout.owners, acts_elementwise(op, edges))
                except Inseparable:
                    raise _coupled(objective, op) from None


def _coupled(objective: Objective, op: Op) -> UnsupportedError:
    return UnsupportedError(
        f"The curvature of {op} in {objective.graph.locate(op)} couples the samples, so the Hessian does not split by "
        "sample, even with allow_coupling. Use HMP or curvext.operators.Hessian, or a model that keeps samples apart."
    )


@dataclass(frozen=True)
class ResidualRoots(Source):
    """Columns s with Σ ±ssᵀ = Rₖ, which start at the inputs of operation k."""

    def sweeps(self, objective: Objective) -> Sweeps:
        for _, root in NonlinearOps(objective.plan).roots(objective):
            yield from exact_sweeps(widths_of([root], exactly=True), objective)


def residual_diagonal(objective: Objective, parameter: Tensor, per_sample: bool) -> Tensor:
    """The slow path: the diagonal of Σ g d²f/dθ² for one parameter, by a pass for each entry."""
    graph, plan = objective.graph, objective.plan
    require_twice_differentiable(graph, (op for op, _ in plan.steps))
    gradient = {edge: column[0] for edge, column in objective.gradient().items()}
    predictions = [graph.for_autograd(edge) for edge in gradient]

    def diagonal(cotangents: list[Tensor]) -> Tensor:
        (slope,) = differentiable_gradients(graph, predictions, [parameter], cotangents)
        return _jacobian_diagonal(graph, slope, parameter, objective.columns_per_sweep)

    if not per_sample:
        return diagonal(list(gradient.values()))
    ids = [plan.layout.owners[edge].tensor(g.device) for edge, g in gradient.items()]
    return torch.stack([diagonal([g * (i == n) for g, i in zip(gradient.values(), ids)]) for n in range(plan.n)])


def _jacobian_diagonal(graph: ModelGraph, output: Tensor | None, parameter: Tensor, at_once: int) -> Tensor:
    def row(unit: Tensors) -> Tensors:
        return {0: pull_back(graph, [output], [parameter], [unit[0]])[0]}

    diagonal = parameter.new_zeros(parameter.numel())
    if output is None or not output.requires_grad:
        return diagonal.view(parameter.shape)
    for span in spans(len(diagonal), min(at_once, 256)):
        units = parameter.new_zeros(span.stop - span.start, len(diagonal))
        units[:, span].fill_diagonal_(1)
        rows = map_columns(row, {0: units.view(-1, *parameter.shape)})[0]
        diagonal[span] = rows.reshape(len(units), -1)[:, span].diagonal()
    return diagonal.view(parameter.shape)
