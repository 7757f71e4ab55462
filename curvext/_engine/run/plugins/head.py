"""The exact curvature of a linear layer whose output goes straight into a cross-entropy. It needs no column."""

from collections.abc import Callable

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.curvature.softmax import SoftmaxRoot
from curvext._engine.curvature.sources import ExactRoot, Sweeps
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.squares import squares
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.factors import Factors, factored_parts
from curvext._engine.forms.reductions.statistics import SampleSquares, Squares
from curvext._engine.graph.ops import Op
from curvext._engine.plan.collector import Collector
from curvext._engine.plan.plan import Plan
from curvext._engine.run.stages import SourcePass, Stages


def closed_form_head(stages: Stages, this: SourcePass) -> Stages:
    """It applies if nothing else is trainable. Otherwise the columns are sent in any case."""
    plan = this.plan
    if this.source != ExactRoot() or len(plan.uses) != 1 or this.graph.placement.is_sharded:
        return stages
    (layer,), roots = plan.uses, this.objective().roots
    if len(roots) != 1 or not isinstance(root := roots[0], SoftmaxRoot) or not _makes_logits(layer, root, plan):
        return stages
    if not all(type(each) in _SERVE for index in plan.used for each in this.accumulators[index].reductions.values()):
        return stages

    def finish(index: int, form: Form | None) -> None:
        for reduction in this.accumulators[index].reductions.values():
            _SERVE[type(reduction)](reduction, form, root)

    def columns() -> Sweeps:
        with KeepRecomputed():  # The form's cotangent is the diagonal of each row's Hessian.
            Collector(this.graph, plan, 1, finish).visit(layer, [root.diagonal().view(1, *layer.shape)])
        return iter(())

    return stages._replace(columns=columns)


def _makes_logits(layer: Op, root: SoftmaxRoot, plan: Plan) -> bool:
    op = root.edge.op
    while op.kind in kinds.RESHAPE or op.kind == kinds.CAST:
        op = op.sources[0]
    if op is not layer or op.kind not in (kinds.MM, kinds.ADDMM) or root.axis != len(root.edge.shape) - 1:
        return False
    is_plain = layer.shape[1] == root.classes and layer.options.get("alpha", 1) == layer.options.get("beta", 1) == 1
    slots = {len(layer.inputs) - 1} | {
        0 for use in plan.uses[layer] if use.edge.shape == (root.classes,) and not use.slot
    }
    return is_plain and all(
        use.rows and use.slot in slots and (layer, use.slot) in plan.shortcuts for use in plan.uses[layer]
    )


def _squares(reduction: Squares | SampleSquares, diagonal: Form, root: SoftmaxRoot) -> None:
    squared = diagonal.like(diagonal.outputs, squares(diagonal.inputs)) if isinstance(diagonal, Outer) else diagonal
    reduction.accumulate(reduction.evaluate(squared))


def _factors(reduction: Factors, diagonal: Form, root: SoftmaxRoot) -> None:
    if parts := factored_parts(diagonal):
        reduction.take_inputs(parts)
    b = reduction.start_outputs(root.classes)
    b.add(root.diagonal().sum(0) if b.diagonal else root.summed())


_SERVE: dict[type, Callable] = {Squares: _squares, SampleSquares: _squares, Factors: _factors}
