"""Values that are broadcast into the batch: biases, gains, position tables, class tokens."""

from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.forms.base import Dense, Form
from curvext._engine.graph.ops import LiveOp, Op, Shape
from curvext._engine.graph.sweep import vjp_unsummed
from curvext._engine.plan.rules.rule import rule
from curvext._engine.samples.rows import Rows


def _padded(op: Op, slot: int) -> Shape:
    shape = op.input(slot).shape
    return (1,) * (len(op.shape) - len(shape)) + shape


def _broadcast_axes(op: Op, slot: int) -> Shape:
    return tuple(axis for axis, size in enumerate(_padded(op, slot)) if size == 1)


def _other_factor(op: Op, slot: int) -> tuple[str, ...] | None:
    if op.kind == kinds.MUL and (other := op.inputs[1 - slot]) and other.shape == op.shape:
        return ("self" if slot else "other",)
    return () if op.kind in (kinds.ADD, kinds.ADDMM) else None


@rule("broadcast", kinds.POINTWISE, row_axes=_broadcast_axes, reads_by_row=_other_factor)
@rule("bias", [kinds.BADDBMM], (0,), row_axes=_broadcast_axes)
@rule("bias", [kinds.ADDMM], (0,), row_axes=_broadcast_axes, reads_by_row=_other_factor, is_linear_layer=True)
def pointwise(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    (unsummed,) = vjp_unsummed(op, [cotangent], [slot])
    assert unsummed is not None and unsummed.shape == cotangent.shape
    return copies(op, slot, unsummed, rows)


def _tiles(op: Op) -> Shape:
    """Split each axis of a repeated tensor into the copy and the place within it."""
    return tuple(size for pair in zip(op.options["repeats"], _padded(op, 0)) for size in pair)


@rule("broadcast", [kinds.EXPAND], row_axes=_broadcast_axes)
@rule("broadcast", [kinds.REPEAT], view=_tiles, row_axes=lambda op, slot: tuple(range(0, 2 * len(op.shape), 2)))
def copies(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    cotangent = cotangent if op.input(slot).dtype.is_complex else cotangent.real
    return Dense(rows.summed(cotangent)).reshaped(op.input(slot).shape)
