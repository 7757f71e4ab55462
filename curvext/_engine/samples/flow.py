"""The layouts of one operation's inputs, from those of its outputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.nodes import signed
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Op, Shape
from curvext._engine.graph.vjps import groups_rows, is_bilinear, matrix_operands
from curvext._engine.samples.indexing import RowPick, picks_own_rows
from curvext._engine.samples.owners import NOBODY, Owners, everything, merged, moved, reshaped, tidy
from curvext._engine.samples.probe import probe
from curvext._engine.samples.sequences import across_sequences

# For each axis of an input: the output axis that runs in step with it, or None.
Alignment = tuple[int | None, ...]


def flow(
    guards: GuardRecorder,
    op: Op,
    outputs: Sequence[Owners | None],
    slots: Sequence[int],
    n: int,
    by_values: bool = False,
    coupling: bool = False,
) -> dict[int, Owners | None]:
    """Return the layout of each slot. None means that several samples depend on one of its elements.

    Args:
        by_values: Whether elements that a mask leaves out are to be nobody's.
        coupling: Whether mixing is allowed, so that it is not worth an experiment to rule it out.
    """
    if n == 1:
        return {slot: everything(len(op.input(slot).shape)) for slot in slots}
    if op.kind in kinds.PASS_THROUGH:
        return {slot: outputs[slot] for slot in slots if slot < len(outputs) and outputs[slot]}
    if op.kind == kinds.RECURRENCE:
        layouts = across_sequences(op, outputs) or []
        return dict.fromkeys(slots) | {s: each for s, each in enumerate(layouts, len(op.shapes)) if s in slots}
    masks = by_values and op.kind in kinds.MASKS and len(op.shape) > 2
    whole = _common_layout(op, outputs, n)
    found: dict[int, Owners | None] = {}
    for slot in slots:
        edge = op.input(slot)
        if edge.op.kind == kinds.LEAF and edge.op.reach:
            found[slot] = None
        elif op.kind == kinds.SLICE and not whole and outputs[0]:
            found[slot] = tidy(only_picked(op, outputs[0]), n)
        elif not whole or masks:
            continue
        elif op.kind in kinds.RESHAPE:
            found[slot] = reshaped(whole, op.shape, edge.shape)
        elif (pick := RowPick.of(guards.graph[op])) and pick.covers(whole, pick.sources.shape):
            found[slot] = picked = (picked := pick.backward(whole)) and tidy(picked, n)
            if picked:
                guards.rely_on(picks_own_rows, op, whole, picked)
        elif (sources := alignment(op, slot)) is not None:
            layout = moved(whole, sources)
            # Values can keep samples apart where shapes do not, as in a block-diagonal product.
            if layout or not edge.op.has_data or op.kind in _ALWAYS_MIXES or (coupling and op.kind in _CONTRACTS):
                found[slot] = layout
    unknown = [slot for slot in slots if slot not in found]
    if unknown and whole and _may_be_masked_apart(op, whole, unknown) and guards.passes(_attends_to_own, op, whole):
        return found | dict.fromkeys(unknown, whole)
    if unknown:
        found |= zip(unknown, probe(guards, op, outputs, unknown, n, untidy=masks))
    return found


def _may_be_masked_apart(op: Op, queries: Owners, slots: Sequence[int]) -> bool:
    if op.kind not in kinds.ATTENTION or len(op.shape) != 4 or not set(queries.axes) <= {0, 2}:
        return False
    return all(slot in (1, 2) and op.input(slot).shape[::2] == op.shape[::2] for slot in slots)


def _attends_to_own(graph: Graph, op: Op, owners: Owners) -> Tensor | bool:
    """Tell whether attention's mask leaves each query some key, and only keys at its own sample's positions."""
    with KeepRecomputed():
        mask = graph[op].saved("attn_mask" if op.device.type == "cpu" else "attn_bias", None)
    if mask is None or not mask.is_floating_point():
        return False
    is_open, ids = mask > torch.finfo(mask.dtype).min / 2, owners.tensor(mask.device)
    return (is_open.any(-1, keepdim=True) & ~(is_open & (ids != ids.mT)) | (ids == NOBODY)).all()


def picked_part(op: Op, source: Owners) -> Owners:
    """Return the layout of the output of a `slice`."""
    (axis,) = op.axes("dim", len(op.shape))
    span = slice(*(None if op.options[name] is None else signed(op.options[name]) for name in ("start", "end", "step")))
    return Owners(source.ids[(slice(None),) * axis + (span,)]) if axis in source.axes else source


def only_picked(op: Op, output: Owners) -> Owners:
    """Return the layout of the input of a `select` or a `slice`, in which what it leaves out is nobody's."""
    shape = op.input(0).shape
    (axis,) = op.axes("dim", len(shape))
    bounds = (op.options.get(name) for name in ("index", "start", "end", "step"))
    index, *span = (None if bound is None else signed(bound) for bound in bounds)
    picked = output.ids if index is None else np.expand_dims(output.ids, axis)
    ids = np.full((*picked.shape[:axis], shape[axis], *picked.shape[axis + 1 :]), NOBODY)
    ids.swapaxes(0, axis)[slice(*span) if index is None else [index]] = picked.swapaxes(0, axis)
    return Owners(ids)


_ALWAYS_MIXES = kinds.POINTWISE | kinds.BATCH_NORM | {kinds.EXPAND}
_CONTRACTS = kinds.ATTENTION | kinds.MIXES_ALONG_DIM | {kinds.BMM, kinds.BADDBMM}


def _common_layout(op: Op, outputs: Sequence[Owners | None], n: int) -> Owners | None:
    """Return the one layout that describes all outputs, if reasoning by axes is safe for it."""
    if op.kind not in kinds.PICKS_ALONG_DIM and op.kind != kinds.STACK:
        return None if any(outputs[1:]) else outputs[0]
    given = [layout for layout in outputs if layout]
    if len({layout.ids.shape for layout in given}) > 1 or not (whole := merged(given)):
        return None
    # What a pick leaves out may belong to a sample that is absent here, or lie at another offset.
    ndim = len(op.shape)
    keeps_axis = op.kind == kinds.STACK or all(len(edge.shape) == ndim for edge in op.inputs if edge)
    crosses_samples = keeps_axis and set(op.axes("dim", ndim)) & set(whole.axes)
    return whole if len(whole.present) == n and not crosses_samples else None


def alignment(op: Op, slot: int) -> Alignment | None:
    """Return which axes of an input pass through the operation untouched, if that is known."""
    kind, shape, output = op.kind, op.input(slot).shape, op.shape
    ndim = len(shape)
    is_pointwise = kind in kinds.POINTWISE or (kind in kinds.LOSSES_BY_ELEMENT and shape == output)
    if is_pointwise or kind == kinds.EXPAND or (kind in (kinds.ADDMM, kinds.BADDBMM) and slot == 0):
        return _same_sizes(range(len(output) - ndim, len(output)), shape, output)
    if kind in kinds.REORDER:
        order = op.permutation()
        return tuple(order.index(axis) for axis in range(ndim))
    if kind in (kinds.MM, kinds.ADDMM):
        return (0, None) if slot == min(matrix_operands(op)[0]) else (None, 1)
    if kind in (kinds.BMM, kinds.BADDBMM):
        return (0, None, 2) if slot == len(op.inputs) - 1 else (0, 1, None)
    if kind in (kinds.LINEAR, kinds.HEAD) or (kind == kinds.GROUPED_MM and groups_rows(op)):
        return _leading(0 if slot else ndim - 1, ndim)
    if kind == kinds.TRILINEAR and is_bilinear(op):
        return _leading(slot != 1, ndim)
    if kind == kinds.EMBEDDING_BAG and slot == 0:
        return None, 1
    if kind == kinds.MV:
        return (None,) if slot else (0, None)
    if kind in kinds.PER_ITEM:
        return _leading(0 if slot else 1, ndim)
    if kind in (kinds.LAYER_NORM, kinds.RMS_NORM):
        return _leading(0 if slot else ndim - len(op.options["normalized_shape"]), ndim)
    if kind in kinds.BATCH_NORM:
        if slot:
            return (1,)
        return (None, 1, *[None] * (ndim - 2)) if op.options["training"] else _leading(ndim, ndim)
    if kind in kinds.ATTENTION and ndim == len(output):  # Queries and biases go row by row, keys and values do not.
        return _same_sizes(_leading(1 if slot in (1, 2) else ndim - 1, ndim), shape, output)
    if (kind in kinds.NEGATIVE_LOG_LIKELIHOOD or kind == kinds.HEAD_LOSS) and len(output) == ndim - 1 > 0:
        return (0, None, *range(1, ndim - 1))
    if kind == kinds.STACK:
        (new,) = op.axes("dim", len(output))
        return tuple(axis + (axis >= new) for axis in range(ndim))
    if kind in kinds.PICKS_ALONG_DIM or kind in kinds.MIXES_ALONG_DIM:
        return _apart_from_dim(op, shape, output)
    return None


def _leading(count: int, ndim: int) -> Alignment:
    return tuple(axis if axis < count else None for axis in range(ndim))


def _same_sizes(sources: Sequence[int | None], shape: Shape, output: Shape) -> Alignment:
    return tuple(axis if axis is not None and output[axis] == size else None for axis, size in zip(sources, shape))


def _apart_from_dim(op: Op, shape: Shape, output: Shape) -> Alignment | None:
    touched = op.axes("dim", len(shape))
    others = [axis for axis in range(len(shape)) if axis not in touched]
    if len(output) not in (len(shape), len(others)):
        return None
    position = dict(zip(others, others if len(output) == len(shape) else range(len(others))))
    return _same_sizes([position.get(axis) for axis in range(len(shape))], shape, output)
