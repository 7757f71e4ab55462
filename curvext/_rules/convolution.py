"""Convolutions, plain and transposed. Torch pads other than with zeros in an operation of its own."""

from torch import Tensor

from curvext._forms.base import Dense, Form
from curvext._forms.convolution import Convolution
from curvext._kernels.geometry import Geometry
from curvext._rules.rule import all_but_channels, first_axis, rule
from curvext._samples.rows import Rows
from curvext._sweep.ops import LiveOp
from curvext._torch import kinds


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
