"""Whether the shapes alone show that a loss keeps the samples apart."""

from curvext._engine.base.torch import kinds
from curvext._engine.graph.ops import Edge, Op
from curvext._engine.plan.cut import Cut
from curvext._engine.samples.follow import by_axes
from curvext._engine.samples.owners import Owners, merged


def may_mix(cut: Cut, owners: dict[Edge, Owners]) -> bool:
    """Tell whether several samples may meet in an operation in which the loss bends."""
    bends = {op for op in (*cut.softmaxes, *cut.curved) if op.kind not in kinds.PIECEWISE_AFFINE}
    known = {edge: owners[edge] for edge in cut.predictions if edge in owners}
    for op, slots in reversed(cut.steps):
        given = {slot: known[op.input(slot)] for slot in slots if op.input(slot) in known}
        is_whole = given and len(given) == len(slots)
        if is_whole and (found := by_axes(op, given)):
            known.update((edge, layout) for edge, layout in zip(op.outputs, found) if layout)
        elif op in bends and not (is_whole and _adds_own_terms(op, given)):
            return True
    return False


def _adds_own_terms(op: Op, given: dict[int, Owners]) -> bool:
    if op.kind in kinds.LOSSES_BY_ELEMENT:
        return merged(given.values()) is not None
    sample_axis = 1 if op.kind in kinds.CTC else 0 if op.kind in kinds.LOSSES_BY_ROW else None
    return all(owners.axes == (sample_axis,) for owners in given.values())
