"""Convolutions, plain and transposed. Torch pads other than with zeros in an operation of its own."""

from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.kernels.geometry import Geometry
from curvext._engine.graph.ops import LiveOp
from curvext._engine.plan.rules.rule import all_but_channels, first_axis, rule
from curvext._engine.samples.rows import Rows


@rule("convolution", [kinds.CONVOLUTION], (1,), row_axes=first_axis, factored=True, is_linear_layer=True)
def kernel(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    transposed, size = op.options["transposed"], op.input(1).shape[2:]
    maps, images = rows.cotangents(cotangent), rows.inputs(op.saved("input"))[None]
    if transposed:
        maps, images = images, maps
    # One number may stand for all axes.
    stride, padding, dilation = (
        (op.options[name] * len(size))[: len(size)] for name in ("stride", "padding", "dilation")
    )
    geometry = Geometry(size, stride, padding, dilation, op.options["groups"], tuple(maps.shape[4:]))
    return Convolution(maps, images, geometry, rows.counts * maps.shape[4:].numel(), transposed)


@rule("bias", [kinds.CONVOLUTION], (2,), row_axes=all_but_channels, is_linear_layer=True)
def bias(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    return Dense(rows.summed(cotangent))
