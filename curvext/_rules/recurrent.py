"""The weights of a fused recurrent layer. Its steps are their positions."""

from curvext._forms.base import Dense, Form
from curvext._forms.outer import Outer
from curvext._rules.rule import all_but_last, rule
from curvext._samples.rows import Rows
from curvext._sweep.calls import Cotangents
from curvext._sweep.ops import LiveOp, Shape
from curvext._sweep.recurrence import unrolled
from curvext._torch import kinds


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
