"""The weight and the bias of `linear_cross_entropy`."""

from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.head import HeadForm
from curvext._engine.forms.outer import Outer
from curvext._engine.graph.head import LogitColumns, saved_by
from curvext._engine.graph.ops import LiveOp
from curvext._engine.plan.rules.rule import first_axis, rule
from curvext._engine.samples.rows import Rows


@rule("head", [kinds.HEAD], (1,), row_axes=first_axis, factored=True)
def weight(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    if isinstance(cotangent, LogitColumns):
        return HeadForm(cotangent.residuals.changed(rows.inputs, rows.cotangents), rows.counts)
    return Outer(rows.cotangents(cotangent), rows.inputs(saved_by(op).inputs), rows.counts)


@rule("bias", [kinds.HEAD], (2,), row_axes=first_axis)
def bias(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    if isinstance(cotangent, LogitColumns):
        return Dense(weight(op, 1, cotangent, rows).sides()[0].sums().squeeze(2))  # type: ignore[attr-defined]
    return Dense(rows.summed(cotangent))
