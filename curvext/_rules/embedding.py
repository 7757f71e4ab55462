"""Lookups: `nn.Embedding`, and `table[ids]`."""

import torch
from torch import Tensor

from curvext._forms.base import Form
from curvext._forms.indexed import Indexed
from curvext._rules.rule import rule
from curvext._samples.rows import Rows
from curvext._sweep.ops import LiveOp, Op, Shape
from curvext._torch import kinds
from curvext._torch.nodes import signed


def _all_but_last(op: Op, slot: int) -> Shape:
    return tuple(range(len(op.shape) - 1))


@rule("embedding", [kinds.EMBEDDING], row_axes=_all_but_last, factored=True)
def embedding(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    ids, height, padding = op.saved("indices").long(), op.input(0).shape[0], signed(op.options["padding_idx"])
    counted = ids != padding
    if padding >= 0:
        cotangent = cotangent * counted[..., None]
    if op.options["scale_grad_by_freq"]:
        cotangent = cotangent / torch.bincount(ids.flatten(), minlength=height)[ids, None]
    return Indexed(rows.cotangents(cotangent), rows.inputs(ids), rows.inputs(counted), height, rows.counts)


def _axes_of_row_numbers(op: LiveOp, slot: int) -> Shape | None:
    ids, *others = op.saved("indices")
    reads_whole_rows = not others and ids is not None and ids.dtype in (torch.int32, torch.int64)
    return tuple(range(ids.ndim)) if reads_whole_rows else None


@rule("embedding", [kinds.INDEX], (0,), row_axes=_axes_of_row_numbers, factored=True)
def indexing(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    shape = op.input(0).shape
    ids = op.saved("indices")[0].to(cotangent.device, torch.int64) % shape[0]
    counted = rows.inputs(torch.ones_like(ids, dtype=torch.bool))
    outputs = rows.cotangents(cotangent[..., None]).flatten(3)
    return Indexed(outputs, rows.inputs(ids), counted, shape[0], rows.counts).reshaped(shape)
