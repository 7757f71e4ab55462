"""Matrix products: `nn.Linear`, `F.linear`, `x @ W` and whatever else is built on them."""

from math import prod

from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.ragged import Ragged, wastes_much
from curvext._engine.forms.stacked import Stacked
from curvext._engine.graph.ops import LiveOp, Op, Shape
from curvext._engine.graph.vjps import is_bilinear, matrix_operands, scaled
from curvext._engine.plan.rules.rule import all_but_last, first_axis, rule
from curvext._engine.samples.rows import OwnedRows, Rows


def _is_on_the_right(op: Op, slot: int) -> bool:
    return slot == len(op.inputs) - 1


def _row_axis(op: Op, slot: int) -> Shape:
    """A weight on the right is reused for each row of the product, one on the left for each column."""
    return (len(op.shape) - (2 if _is_on_the_right(op, slot) else 1),)


def _operands(op: LiveOp, slot: int, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    names, coefficient = matrix_operands(op)
    (other,) = (name for operand, name in names.items() if operand != slot)
    return scaled(cotangent, coefficient), op.saved(other).to_dense().conj()


def _left_operand(op: Op, slot: int) -> tuple[str] | None:
    return (matrix_operands(op)[0][slot - 1],) if _is_on_the_right(op, slot) else None


_LAYER = {"row_axes": _row_axis, "reads_by_row": _left_operand, "factored": True, "is_linear_layer": True}


@rule("linear", [kinds.MM], (0, 1), **_LAYER)
@rule("linear", [kinds.ADDMM], (1, 2), **_LAYER)
def weight(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    (outputs, inputs), on_the_right = _operands(op, slot, cotangent), _is_on_the_right(op, slot)

    def padded() -> Outer:
        return Outer(rows.cotangents(outputs), rows.inputs(inputs), rows.counts, on_the_right)

    if (
        not isinstance(rows, OwnedRows)
        or rows.is_regular
        or not wastes_much(rows.counts, prod(op.input(slot).shape), op.device)
    ):
        return padded()
    flat = rows.in_turn(outputs, 1)[:, None], rows.in_turn(inputs, 0)[None]
    return Ragged(Outer(*flat, rows.counts.sum(keepdims=True), on_the_right), rows.counts, padded)


@rule("linear", [kinds.BMM], row_axes=_row_axis, factored=True)
@rule("linear", [kinds.BADDBMM], (1, 2), row_axes=_row_axis, factored=True)
def stacked_weights(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    (outputs, inputs), on_the_right = _operands(op, slot, cotangent), _is_on_the_right(op, slot)
    outputs, inputs = rows.cotangents(outputs), rows.inputs(inputs)
    if op.shape[0] == 1:  # As einsum writes a plain product.
        return Outer(outputs[..., 0, :], inputs[..., 0, :], rows.counts, on_the_right).reshaped(op.input(slot).shape)
    return Stacked(inputs[None], outputs) if on_the_right else Stacked(outputs, inputs[None])


@rule("linear", [kinds.MV], (1,), row_axes=first_axis)
def vector(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    return Dense(rows.summed(cotangent[..., None] * op.saved("self").conj()))


@rule("linear", [kinds.LINEAR], (1,), row_axes=all_but_last, factored=True)
def fused_weight(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    return Outer(rows.cotangents(cotangent), rows.inputs(op.saved("input")), rows.counts)


@rule("bias", [kinds.LINEAR], (2,), row_axes=all_but_last)
def fused_bias(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    return Dense(rows.summed(cotangent))


@rule("bilinear", [kinds.TRILINEAR], (1,), row_axes=lambda op, slot: (0,) if is_bilinear(op) else None)
def bilinear(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    """A linear layer on the outer product of its two inputs."""
    products = (at_least_float32(op.saved("i1"))[:, :, None] * op.saved("i3")[:, None]).flatten(1)
    return Outer(rows.cotangents(cotangent), rows.inputs(products), rows.counts).unpaired().reshaped(op.input(1).shape)
