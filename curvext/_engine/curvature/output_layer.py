"""The exact curvature of a linear layer whose output goes straight into a cross-entropy. It needs no column."""

from curvext._engine.base.torch import kinds
from curvext._engine.curvature.objective import Objective
from curvext._engine.curvature.softmax import SoftmaxRoot
from curvext._engine.graph.ops import Op


def output_layer(objective: Objective) -> tuple[SoftmaxRoot, Op, list[int]] | None:
    """Return the root, the layer, and those of its parameters that have no other use."""
    plan, roots = objective.plan, objective.roots
    if len(roots) != 1 or not isinstance(root := roots[0], SoftmaxRoot) or root.axis != len(root.edge.shape) - 1:
        return None
    way = [root.edge.op]
    while way[-1].kind in kinds.RESHAPE or way[-1].kind == kinds.CAST:
        way.append(way[-1].sources[0])
    layer = way[-1]
    if (
        layer.kind not in (kinds.MM, kinds.ADDMM)
        or layer.shape[1] != root.classes
        or layer.options.get("alpha", 1) != 1
    ):
        return None
    uses = [(index, use) for index, use in plan.sole_uses.items() if use.op is layer and use.rows]
    is_bias = layer.kind == kinds.ADDMM and layer.options["beta"] == 1
    return (
        root,
        layer,
        [
            index
            for index, use in uses
            if use.slot == len(layer.inputs) - 1 or (is_bias and use.slot == 0 and use.edge.shape == (root.classes,))
        ],
    )
