"""The layout of the whole graph: guessed at the predictions, checked on the way down, and proved by the input.

A tensor is *owned* if each element serves one sample, and else *shared*. Weights and position tables are shared. A
shared tensor that was computed from the samples mixes them. Several layouts can be free of mixing, as a classifier's
classes can pass for samples, so one is true only if it leads down to an *anchor* and agrees with it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import NamedTuple

from curvext._engine.base.torch import kinds
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.guards import Guard, GuardRecorder
from curvext._engine.graph.ops import Edge, Op, Shape
from curvext._engine.samples.evidence import Assumption, Evidence
from curvext._engine.samples.flow import flow, only_picked
from curvext._engine.samples.follow import completed, follow
from curvext._engine.samples.owners import Owners, all_owned, merged, moved
from curvext._engine.samples.proof import assumptions_of
from curvext._engine.samples.sequences import across_sequences
from curvext._engine.samples.tape import Confidence, InputLayout

Guess = dict[Edge, Owners]
_NORMALIZERS = kinds.BATCH_NORM | kinds.ATTENTION | kinds.MIXES_ALONG_DIM


@dataclass
class Layout:
    """The owners of each tensor, and which operations are owned and which shared.

    Attributes:
        assumptions: What had to be assumed.
        checks: What was read off this pass's values.
        by_values: Whether only the values of masks keep the samples apart.
        is_followed: Whether it is simply what the input leads to, so that it can be found again for other sizes.
    """

    owners: dict[Edge, Owners] = field(default_factory=dict)
    owned: set[Op] = field(default_factory=set)  # With coupling allowed, some of these have no owners.
    shared: set[Op] = field(default_factory=set)
    assumptions: list[Assumption] = field(default_factory=list)
    checks: list[Guard] = field(default_factory=list)
    by_values: bool = False
    is_followed: bool = False


class Mixing(Exception):
    """Samples meet in an operation. None stands for predictions that have no sample axis at all."""

    def __init__(self, op: Op | None) -> None:
        self.op = op


class _Claim(NamedTuple):
    """What one consumer of a tensor says of its layout."""

    consumer: Op
    output: int
    owners: Owners | None


@dataclass
class Search:
    """Finds the layout.

    Attributes:
        ops: The model's operations, each before its inputs.
        penalized: Operations that feed a term of the loss that belongs to no sample.
        rowwise: Operations of a layer whose rule promises that its rows do not meet.
        by_values: Whether the present attempt looks at the values of masks.
    """

    graph: Graph
    ops: Sequence[Op]
    evidence: Evidence
    penalized: set[Op] = field(default_factory=set)
    rowwise: set[Op] = field(default_factory=set)
    by_values: bool = False

    def __post_init__(self) -> None:
        self._forward = GuardRecorder(self.graph)
        self._followed: Guess = {}
        self._unsettled: set[Op] = set()
        self._coupling = self._by_entries = False

    def find(self, predictions: Sequence[Edge], coupling: bool) -> Layout:
        """Return a proven layout, or else the first that fits, with its assumptions. `coupling` lets samples mix."""
        customary = next(self._regular(predictions), None)
        attempts = [self._attempt(customary)] if customary else []
        if customary and isinstance(attempts[0], Mixing) and any(op.kind == kinds.SELECT for op in self.ops):
            self._by_entries = True  # One sample may read the class token of a row that is otherwise another's.
            attempts, self._by_entries = [self._attempt(customary)], False
        proven = attempts[0] if attempts and isinstance(attempts[0], Layout) and _is_proven(attempts[0]) else None
        if proven and self._is_regular(proven, predictions):
            return proven
        anchors = {edge: anchor.owners for edge, anchor in self.evidence.anchors.items()}
        self._followed = follow(
            self._forward, self.ops, anchors, self.evidence.plausible, self.evidence.n, unsettled=self._unsettled
        )
        # A row that is pieced together from several samples' rows is its own sample's, by convention.
        if proven and all(edge in self._followed and len(self._followed[edge].axes) > 1 for edge in predictions):
            return replace(proven, is_followed=False)
        guesses = list(self._guesses(predictions, anchors))
        attempts = []
        for mode in self._modes(coupling):
            self.by_values, self._coupling = mode
            for guess in guesses:
                attempts.append(self._attempt(guess))
                if _is_proven(attempts[-1]):
                    return attempts[-1]  # type: ignore[return-value]
        first = attempts[0] if attempts else Mixing(None)
        is_batch_norm = isinstance(first, Mixing) and first.op is not None and first.op.kind in kinds.BATCH_NORM
        fitting = [attempt for attempt in attempts if isinstance(attempt, Layout)]
        if coupling and isinstance(coupled := attempts[-len(guesses)] if guesses else None, Layout):
            return coupled
        if coupling and self.evidence.is_stated and not fitting:  # As when tokens are samples, and are pooled.
            layout = self._check(dict.fromkeys(predictions), self._forward)
            return replace(layout, checks=self._forward.checks)
        if fitting and not is_batch_norm:
            return fitting[0]
        raise first  # type: ignore[misc]

    def _is_regular(self, layout: Layout, predictions: Sequence[Edge]) -> bool:
        """Tell whether regular layouts lead from an input to each prediction. If not, a guess by shape may fit the
        rows that reach the input by chance, and be wrong for the others."""

        @cache
        def fits(owners: Owners, shape: Shape) -> bool:
            return any(merged([owners, each]) for each in self.evidence.plausible(edges[owners, shape]))

        edges = {(owners, edge.shape): edge for edge, owners in layout.owners.items() if edge.op.has_data}
        if all(fits(*key) for key in edges) or len(self.evidence.offsets) > 1:
            return True
        reached = {edge.op for edge in self.evidence.anchors}
        for op in reversed(self.ops):
            if not all(fits(layout.owners[e], e.shape) for e in op.outputs if op.has_data and e in layout.owners):
                reached.discard(op)
            elif not reached.isdisjoint(op.sources):
                reached.add(op)
        return all(edge.op in reached for edge in predictions)

    def _modes(self, coupling: bool) -> list[tuple[bool, bool]]:
        """Samples that share a row may be kept apart by a mask alone, which only its values show."""
        share_rows = any(len(anchor.owners.axes) > 1 for anchor in self.evidence.anchors.values())
        by_values = not coupling and (share_rows or self.evidence.is_stated)
        return [(False, False), *[(True, False)] * by_values, *[(False, True)] * coupling]

    def _regular(self, predictions: Sequence[Edge]) -> Iterator[Guess]:
        options = {edge: self.evidence.plausible(edge) for edge in predictions}
        if all(options.values()):
            for i in range(max(map(len, options.values()))):
                yield {edge: found[min(i, len(found) - 1)] for edge, found in options.items()}

    def _guesses(self, predictions: Sequence[Edge], anchors: Guess) -> Iterator[Guess]:
        """Yield what the input leads to, then the regular layouts, then what a guess at lost data leads to."""
        regular = list(self._regular(predictions))
        known, evidence = self._followed, self.evidence
        is_whole = all(edge in known and known[edge].is_whole for edge in predictions)
        if not is_whole:
            yield from regular
        if not all(edge in known for edge in predictions):
            known = follow(GuardRecorder(self.graph), self.ops, anchors, evidence.plausible, evidence.n, guesses=True)
        guess = {edge: self._completed(edge, known.get(edge), anchors) for edge in predictions}
        if not any(prod(edge.shape) for edge in predictions):  # The layers below an empty selection still ran.
            picks = (op for op in self.ops if op.has_data and not prod(op.shape))
            guess |= {edge: known[edge] for op in picks for edge in op.inputs if edge in known and edge.op.reach}
        if all(guess.values()):
            yield guess  # type: ignore[misc]
        if is_whole:
            yield from (each for each in regular if each != guess)

    def _completed(self, edge: Edge, owners: Owners | None, anchors: Guess) -> Owners | None:
        if owners is None:
            return next(iter(self.evidence.plausible(edge)), None)
        return all_owned(completed(edge, owners, anchors, self.evidence.plausible))

    def _attempt(self, guess: Guess) -> Layout | Mixing:
        guards, anchors = GuardRecorder(self.graph), self.evidence.anchors
        try:
            layout = self._check(guess, guards)
            # Where no gradient need flow, or samples may mix, the forward direction is the evidence.
            forward = {e: o for e, o in self._followed.items() if (self._coupling and e in guess) or not e.op.reach}
            anchors = {edge: InputLayout(owners, Confidence.DEFINING) for edge, owners in forward.items()} | anchors
            assumptions = assumptions_of(
                self.ops, layout.owners, layout.shared, guess, anchors, self.evidence, self._coupling
            )
        except Mixing as mixing:
            return mixing
        if isinstance(assumptions, Op):
            return Mixing(assumptions)
        if any(self._is_guessed(edge, owners) for edge, owners in guess.items()):
            assumptions.append(
                Assumption("some rows of the predictions depend on no sample, so their owners are a guess")
            )
        layout.assumptions, layout.checks, layout.by_values = assumptions, guards.checks, self.by_values
        layout.is_followed = not (assumptions or self._coupling or self._by_entries)
        if forward or self._coupling:
            layout.checks += self._forward.checks
        return layout

    def _is_guessed(self, edge: Edge, owners: Owners) -> bool:
        followed = self._followed.get(edge)
        if followed is None or followed.is_whole or 0 in edge.shape:
            return False
        anchors = {anchor: each.owners for anchor, each in self.evidence.anchors.items()}
        is_placed = owners in self.evidence.plausible(edge)
        is_placed |= owners == completed(edge, followed, anchors, self.evidence.plausible)
        return bool(self._unsettled) or not is_placed

    def _check(self, guess: Mapping[Edge, Owners | None], guards: GuardRecorder) -> Layout:
        layout, claims = Layout(), defaultdict(list)
        for edge, owners in guess.items():
            claims[edge.op].append(_Claim(edge.op, edge.output, owners))
        for op in self.ops:
            if op not in claims:
                continue
            outputs = self._decide(op, claims.pop(op), layout.owned)
            if outputs is None and op.reach:
                layout.shared.add(op)
                for edge in filter(None, op.inputs):
                    claims[edge.op].append(_Claim(op, edge.output, None))
            if outputs is None:
                continue
            if not self._coupling and steps_through_samples(op, outputs):
                raise Mixing(op)
            layout.owned.add(op)
            layout.owners.update((edge, found) for edge, found in zip(op.outputs, outputs) if found)
            for slot, claimed in self.flow(op, outputs, guards).items():
                if claimed is None or claimed.present:
                    claims[op.input(slot).op].append(_Claim(op, op.input(slot).output, claimed))
        if stranded := [edge.op for edge in guess if edge.op not in layout.owned]:
            raise Mixing(stranded[0])
        return layout

    def flow(self, op: Op, outputs: list[Owners | None], guards: GuardRecorder) -> dict[int, Owners | None]:
        # Below the last parameter the layout matters only on the way to an anchor.
        leads_on = (s for s, e in enumerate(op.inputs) if e and (e.op.reach or e.op in self.evidence.anchored))
        slots = [slot for slot in leads_on if prod(op.input(slot).shape)]  # An expert may get no rows.
        if not any(outputs):
            return dict.fromkeys(slots)
        first = outputs[0]
        if op in self.rowwise and op.is_foreign and first and first.axes == (0,):
            fits = {slot: op.input(slot) for slot in slots if op.input(slot).op.has_data}
            if all(edge.shape[:1] == op.shape[:1] for edge in fits.values()):
                rows = {slot: moved(first, (0, *[None] * (len(edge.shape) - 1))) for slot, edge in fits.items()}
                return dict.fromkeys(slots) | rows
        if self._by_entries and first and slots and op.kind in (kinds.SELECT, kinds.SLICE):
            return {0: only_picked(op, first)}
        found = flow(guards, op, outputs, slots, self.evidence.n, self.by_values, self._coupling)
        if op.kind in (kinds.MM, kinds.ADDMM):  # An expert's weight is shared, even if one sample alone uses it.
            picked = (slot for slot in slots if is_slice_of_weight(op.input(slot).op))
            found |= {slot: None for slot in picked if op.input(slot).op not in self.evidence.anchored}
        if self._coupling:
            for slot in (slot for slot, owners in found.items() if owners is None):
                edge = op.input(slot)
                found[slot] = (
                    first if edge.op.has_data and edge.shape == op.shape and edge not in self._followed else None
                )
        return found

    def _decide(self, op: Op, claims: list[_Claim], owned: set[Op]) -> list[Owners | None] | None:
        """Return the layouts of an operation's outputs, or None if it is shared."""
        if op.kind == kinds.LEAF:
            return None
        outputs: list[Owners | None] = [None] * len(op.shapes)
        objections = [claim for claim in claims if claim.owners is None]
        for output in {claim.output for claim in claims if claim.owners}:
            said = [claim for claim in claims if claim.output == output and claim.owners]
            outputs[output] = merged(claim.owners for claim in said if claim.owners)
            objections += [] if outputs[output] else said[-1:]
        if not op.has_data:
            return outputs if not objections and op not in self.penalized and _is_dealt(op, outputs, claims) else None
        if not objections:
            return outputs
        if not op.reach or not self._mixes(op, [claim for claim in claims if claim.owners or claim.consumer in owned]):
            return None
        if not self._coupling:
            raise Mixing(objections[0].consumer)
        if op in self.evidence.anchored:
            return [self._followed.get(edge) for edge in op.outputs]
        return [o or next(iter(self.evidence.plausible(edge)), None) for o, edge in zip(outputs, op.outputs)]

    def _mixes(self, op: Op, claims: list[_Claim]) -> bool:
        """Tell data that is mixed from data that all samples are meant to share, such as a list of class prompts."""
        return len(self.evidence.samples_below.get(op, ())) > 1 or any(
            claim.owners is not None
            or (claim.consumer.kind in _NORMALIZERS and claim.consumer.shape == op.shapes[claim.output])
            for claim in claims
        )


def is_slice_of_weight(op: Op) -> bool:
    while op.kind in kinds.REORDER or op.kind == kinds.CAST:
        op = op.sources[0]
    return op.kind == kinds.SELECT and len(op.shape) == 2 and not op.sources[0].has_data


def _is_dealt(op: Op, outputs: list[Owners | None], claims: list[_Claim]) -> bool:
    """For a tensor without data: tell whether it has a part for each sample, as an expanded class token does."""
    layouts = list(filter(None, outputs))
    if op.kind in (kinds.EXPAND, kinds.REPEAT) and all(claim.consumer.kind in kinds.JOINS for claim in claims):
        return bool(layouts)
    broadcasts = (c.consumer for c in claims if c.consumer.kind in kinds.POINTWISE or c.consumer.kind == kinds.EXPAND)
    if any(prod(consumer.shape) > prod(op.shape) for consumer in broadcasts):
        layouts = [owners for owners in layouts if owners.is_whole]  # Else the samples miss each other by chance.
    return any(len(owners.present) > 1 for owners in layouts)


def steps_through_samples(op: Op, outputs: list[Owners | None]) -> bool:
    """A fused recurrence mixes within its node, so no input need object."""
    return op.kind == kinds.RECURRENCE and op.has_data and across_sequences(op, outputs) is None


def _is_proven(attempt: Layout | Mixing) -> bool:
    return isinstance(attempt, Layout) and not any(assumption.is_about_order for assumption in attempt.assumptions)
