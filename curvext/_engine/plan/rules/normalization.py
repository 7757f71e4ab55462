"""The scale and shift of normalisation layers. Torch writes instance norm as a batch norm over N·C channels."""

from collections.abc import Callable
from math import prod

import torch
from einops import rearrange
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.tensors import at_least_float32, wide
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.kernels.matmul import on_tensor_cores
from curvext._engine.graph.ops import LiveOp, Op, Shape
from curvext._engine.graph.vjps import epsilon_of
from curvext._engine.plan.rules.rule import all_but_channels, rule
from curvext._engine.samples.rows import OwnedRows, Rows

aten = torch.ops.aten


def _before_normalized(op: Op, slot: int) -> Shape:
    return tuple(range(len(op.shape) - len(op.options["normalized_shape"])))


def _reading(*names: str) -> Callable[[Op, int], tuple[str, ...]]:
    return lambda op, slot: names


def _standardized(x: Tensor, mean: Tensor | None, inverse_deviation: Tensor) -> Tensor:
    """Return (x − mean) / deviation from the statistics that the node saved, which broadcast to x."""
    if x.itemsize < inverse_deviation.itemsize and mean is not None and not torch.is_grad_enabled():
        return torch.addcmul(-mean * inverse_deviation, x, inverse_deviation)  # One pass, and x has few digits to lose.
    x = at_least_float32(x)
    if not torch.is_grad_enabled():
        return x * inverse_deviation if mean is None else (x - mean).mul_(inverse_deviation)
    # The saved statistics carry no graph, and not every node saves its epsilon.
    axes = [axis for axis, size in enumerate(inverse_deviation.shape) if size == 1]
    centred = x if mean is None else x - x.mean(axes, keepdim=True)
    variance = centred.square().mean(axes, keepdim=True)
    return centred * (variance + (inverse_deviation**-2 - variance).detach()).rsqrt()


@rule("bias", [kinds.LAYER_NORM], (2,), row_axes=_before_normalized, reads_by_row=_reading())
@rule("bias", [kinds.GROUP_NORM, *kinds.BATCH_NORM], (2,), row_axes=all_but_channels)
def shift(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    return Dense(rows.summed(cotangent))


@rule(
    "layer norm",
    [kinds.LAYER_NORM],
    (1,),
    row_axes=_before_normalized,
    reads_by_row=_reading("input", "result1", "result2"),
)
def layer_norm(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    return Dense(rows.summed(cotangent * _standardized(op.saved("input"), op.saved("result1"), op.saved("result2"))))


@rule("RMS norm", [kinds.RMS_NORM], (1,), row_axes=_before_normalized, reads_by_row=_reading("input", "result1"))
def fused_rms_norm(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    scale = op.saved("result1").reshape([size if axis in rows.axes else 1 for axis, size in enumerate(op.shape)])
    return Dense(rows.summed(cotangent * _standardized(op.saved("input"), None, scale)))


def _suits_fused_kernel(op: LiveOp, cotangent: Tensor, rows: OwnedRows) -> bool:
    """Torch's kernels read both tensors once. They give each row's gradient if the rows pose as more channels."""
    is_by_rows = set(rows.owners.axes) <= {0} and len(op.shape) > 2 and prod(op.shape) > 0
    return is_by_rows and cotangent.dtype == op.dtypes[0] and not torch.is_grad_enabled()


def _by_rows(op: LiveOp, cotangent: Tensor, rows: Rows, kernel: Callable[[Tensor, Tensor], Tensor]) -> Form:
    shape = 1, op.shape[0] * op.shape[1], prod(op.shape[2:])
    x = op.saved("input").contiguous().view(shape)
    found = torch.stack([kernel(column.contiguous().view(shape), x) for column in cotangent])
    return Dense(rows.summed(found.view(-1, *op.shape[:2], *[1] * (len(op.shape) - 2))))


@rule("group norm", [kinds.GROUP_NORM], (1,), row_axes=all_but_channels)
def group_norm(op: LiveOp, slot: int, cotangent: Tensor, rows: OwnedRows) -> Form:
    def kernel(column: Tensor, x: Tensor) -> Tensor:
        statistics, sizes = (op.saved(name).view(1, -1) for name in ("result1", "result2")), x.shape
        options = *sizes, op.shape[0] * op.options["group"], (False, True, False)
        return aten.native_group_norm_backward(column, x, *statistics, x.new_ones(sizes[1]), *options)[1]

    if cotangent.itemsize >= 4 and _suits_fused_kernel(op, cotangent, rows):
        return _by_rows(op, cotangent, rows, kernel)
    grouped = rearrange(op.saved("input"), "n (g c) ... -> n g (c ...)", g=op.options["group"])
    standardized = _standardized(grouped, op.saved("result1")[..., None], op.saved("result2")[..., None])
    return Dense(rows.summed(cotangent * standardized.reshape(op.shape)))


@rule("batch norm", kinds.BATCH_NORM, (1,), row_axes=all_but_channels)
def batch_norm(op: LiveOp, slot: int, cotangent: Tensor, rows: OwnedRows) -> Form:
    def per_channel(name: str) -> Tensor:
        return op.saved(name).view(1, -1, *[1] * (len(op.shape) - 2))

    def kernel(column: Tensor, x: Tensor) -> Tensor:
        mean, variance = (op.saved(n).to(wide(x.dtype)).repeat(op.shape[0]) for n in ("running_mean", "running_var"))
        options = mean[:0], mean[:0], False, epsilon_of(op), (False, True, False)
        return aten.native_batch_norm_backward(column, x, variance, mean, variance, *options)[1]

    pays = on_tensor_cores(cotangent) or (cotangent.is_cpu and cotangent.itemsize >= 4)
    if pays and not op.options["training"] and _suits_fused_kernel(op, cotangent, rows):
        return _by_rows(op, cotangent, rows, kernel)
    if op.options["training"]:
        standardized = _standardized(op.saved("input"), per_channel("result1"), per_channel("result2"))
    else:
        variance = at_least_float32(per_channel("running_var")) + epsilon_of(op)
        standardized = (op.saved("input") - at_least_float32(per_channel("running_mean"))) * variance.rsqrt()
    return Dense(rows.summed(cotangent * standardized))
