"""Whether a scalar loss is a sum of terms that each read one sample."""

from enum import Enum, auto
from math import prod

from curvext._engine.base.torch import kinds
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Op
from curvext._engine.plan.cut import Cut, constant_factor
from curvext._engine.samples.follow import by_axes, by_values
from curvext._engine.samples.layout import Layout
from curvext._engine.samples.owners import Owners, merged


class Verdict(Enum):
    """What the graph of a loss shows."""

    SEPARATE = auto()
    SMOOTH = auto()  # Samples may meet where the loss bends. Its Hessian tells.
    MIXES = auto()  # They meet in a hinge or a maximum, which no Hessian shows.
    BALANCES = auto()  # A term is linear in each sample's shares, with weights that the whole batch may have set.


def judge_loss(cut: Cut, layout: Layout, n: int, guards: GuardRecorder) -> Verdict:
    """Follow the samples from the predictions up to the loss."""
    if n < 2:
        return Verdict.SEPARATE
    known = {edge: layout.owners[edge] for edge in cut.predictions if edge in layout.owners}
    pooled: set[Op] = set()  # Several samples have made one element of these.
    shares = {edge.op for edge in known}  # Made of the predictions by affine operations and gates alone.
    bends, found = {*cut.softmaxes, *cut.curved}, set()
    has_kinks = any(map(_has_kink, bends))
    for op, slots in reversed(cut.steps):
        sources = {op.input(slot).op for slot in slots}
        given = {slot: known[op.input(slot)] for slot in slots if op.input(slot) in known}
        is_known = bool(given) and len(given) == len(slots)
        layouts = by_axes(op, given) if is_known else None
        if is_known and not layouts and has_kinks and op.kind == kinds.INDEX:
            layouts = guards.ask(by_values, op, given, [[]], n)
        if layouts:
            known.update((edge, owners) for edge, owners in zip(op.outputs, layouts) if owners)
        if not sources.isdisjoint(pooled) or (is_known and not layouts and _pools(op, given)):
            pooled.add(op)
        if op in bends and _has_kink(op):
            found |= {Verdict.MIXES} if op in pooled else set()
        elif op in bends and not layouts and not (is_known and _adds_own_terms(op, given)):
            found.add(Verdict.SMOOTH)
        if sources <= shares and (op.is_affine or op.kind in kinds.GATES):
            shares.add(op)
            if op not in cut.bent and _weighs_all_alike(op, given, not sources.isdisjoint(pooled), guards):
                found.add(Verdict.BALANCES)
    return next((each for each in (Verdict.MIXES, Verdict.BALANCES, Verdict.SMOOTH) if each in found), Verdict.SEPARATE)


def _has_kink(op: Op) -> bool:
    return op.kind in kinds.PIECEWISE_AFFINE or op.kind in kinds.EXTREMES


def _pools(op: Op, given: dict[int, Owners]) -> bool:
    """For an operation whose axes do not keep the samples apart: tell whether they are sure to meet."""
    if all(len(owners.present) < 2 for owners in given.values()):
        return False
    reduces = op.kind in kinds.MIXES_ALONG_DIM or op.kind in kinds.EXTREMES or prod(op.shape) == 1
    return op.kind not in kinds.PICKS - kinds.EXTREMES and (reduces or op.kind in kinds.POINTWISE | {kinds.MM})


def _adds_own_terms(op: Op, given: dict[int, Owners]) -> bool:
    if op.kind in kinds.LOSSES_BY_ELEMENT:
        return merged(given.values()) is not None
    sample_axis = 1 if op.kind in kinds.CTC else 0 if op.kind in kinds.LOSSES_BY_ROW else None
    return all(owners.axes == (sample_axis,) for owners in given.values())


def _weighs_all_alike(op: Op, given: dict[int, Owners], is_pooled: bool, guards: GuardRecorder) -> bool:
    """Tell whether gated shares meet a vector of constants that is the same for all samples."""
    if op.kind not in (kinds.MUL, kinds.MV, kinds.DOT) or len(op.sources) > 1:
        return False
    (edge,) = filter(None, op.inputs)
    if prod(edge.shape) < 2 or not _is_gated(edge.op) or prod(shape := guards.ask(constant_factor, op)) < 2:
        return False
    aligned = (1,) * (len(edge.shape) - len(shape)) + shape
    return is_pooled or any(all(aligned[axis] == 1 for axis in owners.axes) for owners in given.values())


def _is_gated(op: Op) -> bool:
    while op.kind not in kinds.GATES - {kinds.DIV} and op.sources and (op.is_affine or op.kind == kinds.DIV):
        op = op.sources[0]
    return op.kind in kinds.GATES
