"""Lookups: `nn.Embedding`, `nn.EmbeddingBag` and `table[ids]`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.nodes import signed
from curvext._engine.base.torch.state import refuse_tracing
from curvext._engine.forms.base import Form
from curvext._engine.forms.indexed import Indexed
from curvext._engine.graph.ops import LiveOp, Shape
from curvext._engine.plan.rules.rule import all_but_last, rule
from curvext._engine.samples.rows import OwnedRows, Rows


@rule("embedding", [kinds.EMBEDDING], row_axes=all_but_last, factored=True)
def embedding(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    ids, height, padding = op.saved("indices").long(), op.input(0).shape[0], signed(op.options["padding_idx"])
    counted = ids != padding
    if padding >= 0:
        cotangent = cotangent.where(counted[..., None], 0)  # It may be NaN there, which torch skips too.
    if op.options["scale_grad_by_freq"]:
        cotangent = (
            cotangent / ids.new_zeros(height).index_add_(0, ids.flatten(), torch.ones_like(ids).flatten())[ids, None]
        )
    return Indexed(rows.cotangents(cotangent), rows.inputs(ids), rows.inputs(counted), height, rows.counts)


def _axes_of_row_numbers(op: LiveOp, slot: int) -> Shape | None:
    ids, *others = op.saved("indices")
    reads_whole_rows = not others and ids is not None and ids.dtype in (torch.int32, torch.int64)
    return tuple(range(ids.ndim)) if reads_whole_rows else None


@rule("embedding", [kinds.INDEX], (0,), row_axes=_axes_of_row_numbers, factored=True, reads_node=True)
def indexing(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    shape = op.input(0).shape
    ids = op.saved("indices")[0].to(cotangent.device, torch.int64) % shape[0]
    counted = rows.inputs(torch.ones_like(ids, dtype=torch.bool))
    outputs = rows.cotangents(cotangent[..., None]).flatten(3)
    return Indexed(outputs, rows.inputs(ids), counted, shape[0], rows.counts).reshaped(shape)


_SUM, _MEAN, _MAX = range(3)


@rule("bag", [kinds.EMBEDDING_BAG], (0,), row_axes=lambda op, slot: None if op.options["scale_grad_by_freq"] else (0,))
def bag(op: LiveOp, slot: int, cotangent: Tensor, rows: OwnedRows) -> Form:
    """Each id of a bag is a position. Bags are padded to the longest."""
    refuse_tracing("the lengths of the bags may change from step to step")
    flat, offsets, mode = op.saved("indices").long(), op.saved("offsets").long(), op.options["mode"]
    ends = F.pad(offsets, (0, 1), value=len(flat))[1 : op.shape[0] + 1]
    lengths = ends - offsets[: op.shape[0]]
    known_lengths = lengths.cpu().numpy()
    steps = torch.arange(int(known_lengths.max(initial=0)), device=flat.device)
    places = (offsets[: op.shape[0], None] + steps).clamp(max=max(len(flat) - 1, 0))
    ids = flat[places]
    counted = (steps < lengths[:, None]) & (ids != signed(op.options["padding_idx"]))
    if mode == _MAX:  # An id that stands twice in a bag wins once.
        wins = (ids[..., None] == op.saved("result3")[:, None]) & counted[..., None]
        shares = wins & (wins.cumsum(1) == 1)
    elif mode == _MEAN:
        shares = (counted.to(cotangent.dtype) / counted.sum(1, keepdim=True).clamp(min=1))[..., None]
    else:
        weights = op.saved("per_sample_weights")
        shares = (counted if weights is None else weights[places] * counted)[..., None]
    outputs = rows.cotangents((cotangent[:, :, None] * shares).where(counted[..., None], 0)).flatten(2, 3)
    sides = rows.inputs(ids).flatten(1), rows.inputs(counted).flatten(1)
    return Indexed(outputs, *sides, op.input(0).shape[0], rows.totals(known_lengths)).unpaired()
