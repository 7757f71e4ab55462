"""A guess at the predictions' layout for when no customary one holds, as after `logits[mask]`.

It may be wrong, since every guess is checked.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from curvext._samples.flow import alignment
from curvext._samples.indexing import RowPick
from curvext._samples.owners import Owners, kept_in_place, merged, moved, reshaped, tidy
from curvext._sweep.graph import Graph
from curvext._sweep.ops import Edge, LiveOp, Op
from curvext._sweep.second_order import vector_jacobian_product
from curvext._sweep.sweep import call_node
from curvext._torch import kinds
from curvext._torch.checkpoints import Reading


def follow(
    graph: Graph, ops: Sequence[Op], anchors: dict[Edge, Owners], plausible: Callable[[Edge], list[Owners]]
) -> dict[Edge, Owners]:
    """Carry layouts forward through the operations, which are given outputs first."""
    known = dict(anchors)
    for op in reversed(ops):
        if not op.has_data or any(edge in known for edge in op.outputs):
            continue
        given = {slot: known[edge] for slot, edge in enumerate(op.inputs) if edge in known}
        if given:
            found = _forward(graph[op], given)
        elif not any(source.has_data for source in op.sources):
            found = [next(iter(plausible(edge)), None) for edge in op.outputs]
        else:
            continue
        known.update({edge: owners for edge, owners in zip(op.outputs, found) if owners})
    return known


def _forward(op: LiveOp, given: dict[int, Owners]) -> Sequence[Owners | None]:
    slot, owners = next(iter(given.items()))
    shape = op.input(slot).shape
    if op.kind in kinds.RESHAPE:
        return [reshaped(owners, shape, op.shape)]
    if op.kind in kinds.PASS_THROUGH:
        return [given.get(output) for output in range(len(op.shapes))]
    if (pick := RowPick.of(op)) and pick.covers(owners, pick.rows):
        return [pick.forward(owners)]
    aligned = [_along_aligned_axes(op, slot, owners) for slot, owners in given.items()]
    if all(aligned) and op.kind != kinds.STACK and (whole := merged(filter(None, aligned))):
        return [whole if len(shape) == len(op.shape) else None for shape in op.shapes]
    if op.kind in kinds.POINTWISE:
        return [next(filter(None, aligned), None)]
    if op.kind in kinds.SELECTS or op.ignores_values:
        return _by_tangents(op, given)
    return [next(filter(None, aligned), None) or kept_in_place(owners, shape, op.shape)]


def _along_aligned_axes(op: Op, slot: int, owners: Owners) -> Owners | None:
    sources = alignment(op, slot)
    if sources is None or any(sources[axis] is None for axis in owners.axes):
        return None
    if not owners.axes and op.kind in kinds.PICKS_ALONG_DIM and len(op.inputs) > 1:
        return None
    return moved(owners, tuple(sources.index(axis) if axis in sources else None for axis in range(len(op.shape))))


def _by_tangents(op: LiveOp, given: dict[int, Owners]) -> list[Owners | None]:
    """Send the samples' numbers through a linear operation, bit by bit, by transposing its derivative."""
    with torch.enable_grad(), Reading():
        dummies = [torch.zeros(s, dtype=t, device=op.device, requires_grad=True) for s, t in zip(op.shapes, op.dtypes)]
        gradients = call_node(op, dummies)
    pairs = [(g, owners.tensor(op.device) + 1) for slot, owners in given.items() if (g := gradients[slot]) is not None]

    def tangents(mask: int) -> Sequence[Tensor | None]:
        flags = [((ids & mask) > 0).to(g).expand_as(g) for g, ids in pairs]
        return vector_jacobian_product([g for g, _ in pairs], dummies, flags)

    bits = max(int(owners.ids.max()) + 1 for owners in given.values()).bit_length()
    weights, mixed = tangents(-1), set()
    numbers = [torch.zeros(shape, dtype=torch.int32, device=op.device) for shape in op.shapes]
    for bit in range(bits):
        for output, (weight, part) in enumerate(zip(weights, tangents(1 << bit))):
            # Where one sample arrives, each of its bits brings the whole weight or nothing.
            if weight is None or part is None or ((part != 0) & (part != weight)).any():
                mixed.add(output)
            else:
                numbers[output].add_(part != 0, alpha=1 << bit)
    everyone = max(len(owners.present) for owners in given.values())
    return [None if i in mixed else tidy(Owners((ids - 1).cpu().numpy()), everyone) for i, ids in enumerate(numbers)]
