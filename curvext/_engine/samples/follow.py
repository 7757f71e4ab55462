"""Carrying layouts forward through the graph, for when no customary one holds, as after `logits[mask]`.

Where samples meet and the shape stays, each keeps its place. Whether a gradient crosses is for `flow` to find.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.graph.calls import call_node
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Edge, LiveOp, Op
from curvext._engine.graph.second_order import vector_jacobian_product
from curvext._engine.samples.codes import noise
from curvext._engine.samples.flow import alignment, flow, picked_part
from curvext._engine.samples.indexing import RowPick
from curvext._engine.samples.owners import (
    Owners,
    kept_in_place,
    leading,
    merged,
    moved,
    on_leading_axes,
    reshaped,
    tidy,
)
from curvext._engine.samples.sequences import across_sequences

Given = dict[int, Owners]  # The known layouts among an operation's inputs, by slot.
Plausible = Callable[[Edge], list[Owners]]


def follow(
    guards: GuardRecorder,
    ops: Sequence[Op],
    anchors: dict[Edge, Owners],
    plausible: Plausible,
    n: int,
    guesses: bool = False,
    unsettled: set[Op] | None = None,
) -> dict[Edge, Owners]:
    """Return the layouts of the operations, which are given outputs first. `guesses` allows one where data is lost.

    Rows that depend on no sample, such as padding, get theirs by their places, before a pick loses those. Where that
    fails, the pick is added to `unsettled`.
    """
    known = dict(anchors)
    for op in reversed(ops):
        if not op.has_data or all(edge in known and known[edge].is_whole for edge in op.outputs):
            continue
        if given := {slot: known[edge] for slot, edge in enumerate(op.inputs) if edge in known}:
            found = by_axes(op, given) or _by_leading_operand(op, given)
            if not found and op.kind in kinds.PICKS and 0 in given and op.input(0).shape != op.shape:
                given[0] = completed(op.input(0), given[0], anchors, plausible)
                if unsettled is not None and not given[0].is_whole:
                    unsettled.add(op)
            found = found or guards.ask(by_values, op, given, [plausible(edge) for edge in op.outputs], n)
        elif guesses and not any(source.has_data for source in op.sources) and op.outputs[0] not in known:
            found = [next(iter(plausible(edge)), None) for edge in op.outputs]
        else:
            continue
        for edge, owners in zip(op.outputs, found):
            if owners:  # An anchor may cover just the rows that did not come through the graph.
                known[edge] = leading([known[edge], owners]) if edge in known else owners
    return known


def completed(edge: Edge, owners: Owners, anchors: dict[Edge, Owners], plausible: Plausible) -> Owners:
    """Return a layout that agrees and leaves no row out, if an input's or a regular one does."""
    if owners.is_whole:
        return owners
    like_inputs = (on_leading_axes(each, anchor.shape, edge.shape) for anchor, each in anchors.items() if each.axes)
    candidates = (each for each in chain(like_inputs, plausible(edge)) if each and each.is_whole)
    return next((each for each in candidates if merged([each, owners])), owners)


def by_axes(op: Op, given: Given) -> Sequence[Owners | None] | None:
    """Return the outputs' layouts if the kind of operation shows that samples neither meet nor move by values."""
    if op.kind in kinds.RESHAPE:
        return [reshaped(given[0], op.input(0).shape, op.shape)]
    if op.kind == kinds.SLICE:
        return [picked_part(op, given[0])]
    if op.kind in kinds.PASS_THROUGH:
        return [given.get(output) for output in range(len(op.shapes))]
    if op.kind == kinds.RECURRENCE:
        count = len(op.shapes)
        return across_sequences(op, [given.get(slot) for slot in range(count, 2 * count)])
    aligned = [_along_aligned_axes(op, slot, owners) for slot, owners in given.items()]
    if all(aligned) and (whole := merged(filter(None, aligned))):
        return [whole if len(shape) == len(op.shape) else None for shape in op.shapes]
    return None


def _along_aligned_axes(op: Op, slot: int, owners: Owners) -> Owners | None:
    sources = alignment(op, slot)
    if (
        sources is None
        or any(sources[axis] is None for axis in owners.axes)
        or (op.kind in kinds.JOINS and not owners.axes)
    ):
        return None
    return moved(owners, tuple(sources.index(axis) if axis in sources else None for axis in range(len(op.shape))))


def _by_leading_operand(op: Op, given: Given) -> Sequence[Owners | None] | None:
    """Samples meet here, as a query meets its keys. The result follows the operand that passes through."""
    aligned = [found for slot, owners in given.items() if (found := _along_aligned_axes(op, slot, owners))]
    return [leading(aligned)] if aligned and op.kind not in kinds.JOINS else None


def by_values(graph: Graph, op: Op, given: Given, options: list[list[Owners]], n: int) -> Sequence[Owners | None]:
    slot, owners = next(iter(given.items()))
    if (pick := RowPick.of(graph[op])) and pick.covers(owners, pick.rows):
        return [pick.forward(owners)]
    in_place = [kept_in_place(owners, op.input(slot).shape, shape) for shape in op.shapes]
    found = None
    if not op.is_foreign and not op.in_python:
        with suppress(RuntimeError):  # The derivative may have none of its own.
            found = _by_tangents(graph[op], given)
    if found is None:
        by_rows = [on_leading_axes(owners, op.input(slot).shape, shape) for shape in op.shapes]
        candidates = [in_place, by_rows, *_regular(options)]
        found = next((each for each in candidates if _leads_back(graph, op, each, given, n)), None)
    return [each or fallback for each, fallback in zip(found or in_place, in_place)]


def _regular(options: list[list[Owners]]) -> Iterator[list[Owners | None]]:
    for i in range(max(map(len, options))):
        yield [each[min(i, len(each) - 1)] if each else None for each in options]


def _leads_back(graph: Graph, op: Op, outputs: list[Owners | None], given: Given, n: int) -> bool:
    found = flow(GuardRecorder(graph), op, outputs, list(given), n) if any(outputs[i] for i in op.read) else {}
    return bool(found) and all(owners and merged([owners, given[slot]]) for slot, owners in found.items())


def _by_tangents(op: LiveOp, given: Given) -> list[Owners | None]:
    """Send the samples' numbers through an operation, bit by bit, by transposing its derivative."""
    with torch.enable_grad(), KeepRecomputed():
        # Not zeros, at which a derivative that takes logarithms has none of its own.
        dummies = [noise(s, t, op.device).requires_grad_() for s, t in zip(op.shapes, op.dtypes)]
        gradients = call_node(op, dummies)
        pairs = [
            (g, owners.tensor(g.device) + 1) for slot, owners in given.items() if (g := gradients[slot]) is not None
        ]

        def tangents(mask: int) -> Sequence[Tensor | None]:
            flags = [noise(g.shape, g.dtype, g.device) * ((ids & mask) > 0) for g, ids in pairs]
            return vector_jacobian_product([g for g, _ in pairs], dummies, flags)

        bits = max(int(owners.ids.max()) + 1 for owners in given.values()).bit_length()
        wholes, mixed = tangents(-1), set()
        numbers = [torch.zeros(shape, dtype=torch.int32, device=op.device) for shape in op.shapes]
        for bit in range(bits):
            for output, (whole, part) in enumerate(zip(wholes, tangents(1 << bit))):
                # Where one sample arrives, each of its bits brings the whole tangent or nothing.
                if whole is None or part is None or ((part != 0) & ~part.isclose(whole, atol=0, equal_nan=True)).any():
                    mixed.add(output)
                else:
                    numbers[output].add_(part.abs() > 0, alpha=1 << bit)
    everyone = len(frozenset().union(*(owners.present for owners in given.values())))
    return [None if i in mixed else tidy(Owners((ids - 1).cpu().numpy()), everyone) for i, ids in enumerate(numbers)]
