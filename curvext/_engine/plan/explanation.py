"""`explain`: a plan, in words."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from curvext._engine.base.errors import AssumptionWarning, UnsupportedError, warn
from curvext._engine.base.table import table
from curvext._engine.graph.ops import Edge
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan, Use
from curvext._engine.plan.reading import STATE_THEM
from curvext._engine.plan.reuse import make_plan
from curvext._engine.samples.owners import NOBODY, along


class Explanation:
    """Printable. It holds text only, so it keeps no graph alive."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def explain(loss: Tensor, *, allow_coupling: bool = False) -> Explanation:
    """Return a printable table of how a backward pass from `loss` would be handled. It runs none.

    Each trainable parameter has a row: its rule or the slow path, its number of uses, where the samples
    lie in the layer's output, and why. If the pass would be refused, the text gives the refusal.

    Args:
        loss: Computed by an extended model, and not yet differentiated.
        allow_coupling: As for `extract`.
    """
    if not isinstance(loss, Tensor) or loss.grad_fn is None:
        raise ValueError("explain needs a loss with a graph. Compute it with an extended model, outside no_grad().")
    try:
        graph = ModelGraph([loss])
        with graph.sweeping(backward_follows=True):
            return Explanation(describe(graph, make_plan(graph, allow_coupling)))
    except UnsupportedError as refusal:
        return Explanation(f"Refused. {refusal}")


def describe(graph: ModelGraph, plan: Plan) -> str:
    predictions = _listed(_layout(plan, edge) for edge in plan.cut.predictions) or "none"
    checked = "assumed" if plan.assumptions else "followed from the input"
    heading = f"{' + '.join(map(str, plan.sizes))} samples. Predictions: {predictions}; {checked}."
    heading += "".join(f"\n{line}" for line in assumption_lines(graph, plan))
    rows = [_row(plan, index, name) for index, name in enumerate(graph.names)]
    return f"{heading}\n\n{table(['parameter', 'rule', 'uses', 'sample axis', 'why'], rows)}"


def assumption_lines(graph: ModelGraph, plan: Plan) -> list[str]:
    """Return a sentence or two on each thing that the plan could not establish."""
    causes = (
        assumption.text.format(where=assumption.op and graph.locate(assumption.op)) for assumption in plan.assumptions
    )
    return [
        f"Assumed that there are N = {plan.n} samples: {cause}. To be sure, {STATE_THEM}."
        for cause in dict.fromkeys(causes)
    ]


def warn_of_assumptions(graph: ModelGraph, plan: Plan) -> None:
    if plan.assumptions:
        warn("\n".join(assumption_lines(graph, plan)), AssumptionWarning)


def _row(plan: Plan, index: int, name: str) -> list[str]:
    uses = [use for use in plan.all_uses() if index in use.edge.op.reach]
    rules = _listed(use.rule.name if use.rule else "slow path" for use in uses)
    layouts = _listed(_layout(plan, edge) for use in uses for edge in use.op.outputs[:1])
    reasons = [_reason(plan, use, index) for use in uses] or ["the loss does not reach it: zeros"]
    reasons += ["a penalty on it is left out"] if index in plan.penalized else []
    return [name, rules or "-", str(len(uses)), layouts or "-", _listed(reasons)]


def _reason(plan: Plan, use: Use, index: int) -> str:
    if use.rule is None:
        return use.why_slow
    if plan.parameter_behind(use) == index:
        return f"input of {use.op}"
    return f"reaches {use.op} through {use.edge.op}, which all samples share"


def _layout(plan: Plan, edge: Edge) -> str:
    owners, shape, n = plan.layout.owners.get(edge), list(edge.shape), plan.n
    if owners is None or not owners.axes:
        return f"all of {shape}"
    axis, each = owners.axes[0], shape[owners.axes[0]] // n
    if len(owners.axes) == 1 and shape[axis] == each * n:
        for outer, inner, order in ((1, each, f"{each} in a row for each sample"), (each, 1, "samples take turns")):
            if np.all((along(len(shape), axis, n, outer, inner).ids == owners.ids) | (owners.ids == NOBODY)):
                return f"axis {axis} of {shape}" + (f" ({order})" if each > 1 else "")
    return f"axis {' and '.join(map(str, owners.axes))} of {shape} (in no regular order)"


def _listed(items: Iterable[str], most: int = 2) -> str:
    distinct = list(dict.fromkeys(items))
    return ", ".join(distinct[:most] + ["..."] * (len(distinct) > most))
