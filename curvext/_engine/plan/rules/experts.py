"""Fused experts: `grouped_mm` multiplies each run of rows by its own slice of a weight `[experts, in, out]`."""

from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.state import refuse_tracing
from curvext._engine.forms.base import Form
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.sliced import Sliced
from curvext._engine.graph.ops import LiveOp
from curvext._engine.graph.vjps import groups_rows
from curvext._engine.plan.rules.rule import rule
from curvext._engine.samples.rows import OwnedRows


@rule("experts", [kinds.GROUPED_MM], (1,), row_axes=lambda op, slot: (0,) if groups_rows(op) else None)
def experts(op: LiveOp, slot: int, cotangent: Tensor, rows: OwnedRows) -> Form:
    refuse_tracing("the rows that each expert gets change from step to step")
    ends, inputs = op.saved("offs").tolist(), op.saved("self")
    parts = {}
    for expert, (start, end) in enumerate(zip([0, *ends], ends)):
        if end > start or not ends[-1]:
            own = rows.between(start, end)
            outputs = own.cotangents(cotangent[:, start:end])
            parts[expert] = Outer(outputs, own.inputs(inputs[start:end]), own.counts, inputs_first=True)
    return Sliced(parts, len(ends))
