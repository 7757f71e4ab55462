"""The weights of a fused recurrent layer. Its steps are their positions."""

from curvext._engine.base.torch import kinds
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.outer import Outer
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.ops import LiveOp, Shape
from curvext._engine.graph.recurrence import unrolled
from curvext._engine.plan.rules.rule import all_but_last, rule
from curvext._engine.samples.rows import Rows


def _steps(op: LiveOp, slot: int) -> Shape | None:
    return all_but_last(op, slot) if slot >= op.options["stack"].first_weight else None


@rule("recurrent", [kinds.RECURRENCE], row_axes=_steps, factored=True, reads_all_outputs=True)
def weight(op: LiveOp, slot: int, cotangents: Cotangents, rows: Rows) -> Form:
    stack, sequences = op.options["stack"], op.shapes[1][1]
    outputs, inputs = unrolled(op, cotangents).sides(slot)
    if inputs is None:
        return Dense(rows.summed(stack.from_rows(outputs, sequences)))
    return Outer(
        rows.cotangents(stack.from_rows(outputs, sequences)),
        rows.inputs(stack.from_rows(inputs, sequences)),
        rows.counts,
    )
