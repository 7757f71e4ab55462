"""The layout of the whole graph: guessed at the predictions, then checked on the way down to the input.

A tensor is *owned* if each element serves one sample, and else *shared*. Weights and position tables
are shared. A shared tensor that was computed from the samples mixes them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import NamedTuple

from curvext._samples.flow import flow
from curvext._samples.follow import follow
from curvext._samples.owners import Owners, all_owned, merged, moved, plausible, shifted
from curvext._sweep.graph import Graph
from curvext._sweep.ops import Edge, Op, below
from curvext._torch import kinds


@dataclass
class Evidence:
    """What the forward pass knows of the samples.

    Attributes:
    offsets: For each batch size among the calls, the number of its first sample.
    batch_dim: The sample axis of the model's input.
    anchors: Layouts that the forward pass followed from the input.
    origins: The batch size at operations where data enters or leaves a model.
    """

    offsets: dict[int, int]
    batch_dim: int
    anchors: dict[Edge, Owners]
    origins: dict[Op, int]

    @property
    def n(self) -> int:
        return sum(self.offsets)

    def plausible(self, edge: Edge) -> list[Owners]:
        """Return the regular layouts that fit a tensor, the customary one first."""
        sizes = set(self.offsets)
        if len(sizes) > 1:
            sizes = {self.origins[op] for op in below([edge.op]) if op in self.origins}
        if len(sizes) != 1:
            return []
        (n,) = sizes
        return [shifted(owners, self.offsets[n]) for owners in plausible(edge.shape, n, self.batch_dim)]


@dataclass
class Layout:
    """The owners of each tensor, and which operations are owned and which shared."""

    owners: dict[Edge, Owners] = field(default_factory=dict)
    owned: set[Op] = field(default_factory=set)  # With coupling allowed, some of these have no owners.
    shared: set[Op] = field(default_factory=set)


class Mixing(Exception):
    """Samples meet in an operation. None stands for predictions that have no sample axis at all."""

    def __init__(self, op: Op | None) -> None:
        self.op = op


class _Claim(NamedTuple):
    """What one consumer of a tensor says of its layout."""

    consumer: Op
    output: int
    owners: Owners | None


class Search:
    """Finds the layout.

    Attributes:
    ops: The model's operations, each before its inputs.
    penalized: Operations that feed a term of the loss that belongs to no sample.
    rowwise: Operations of a layer whose rule promises that its rows do not meet.
    coupling: Whether to let samples mix, each keeping its place.
    """

    def __init__(
        self, graph: Graph, ops: Sequence[Op], evidence: Evidence, penalized: set[Op], rowwise: set[Op], coupling: bool
    ) -> None:
        self.ops, self.evidence, self.penalized, self.rowwise, self.coupling = (
            ops,
            evidence,
            penalized,
            rowwise,
            coupling,
        )
        self.graph = graph
        self.above_anchor: set[Op] = set()
        self.from_samples: set[Op] = set()  # A gradient flows from here to where several samples entered.
        anchored = {edge.op: len(owners.present) for edge, owners in evidence.anchors.items()}
        for op in reversed(ops):
            sources = op.sources
            if op in anchored or not self.above_anchor.isdisjoint(sources):
                self.above_anchor.add(op)
            enters = anchored.get(op, 0) > 1 or any(s in self.above_anchor and not s.reach for s in sources)
            if op.reach and (enters or not self.from_samples.isdisjoint(sources)):
                self.from_samples.add(op)

    def find(self, predictions: Sequence[Edge]) -> Layout:
        failures = []
        for guess in self._guesses(predictions):
            try:
                return self._check(guess)
            except Mixing as mixing:
                failures.append(mixing.op)
        raise Mixing(failures[0] if failures else None)

    def _guesses(self, predictions: Sequence[Edge]) -> Iterator[dict[Edge, Owners]]:
        options = {edge: self.evidence.plausible(edge) for edge in predictions}
        for i in count():
            if regular := all(options.values()) and (i == 0 or any(i < len(found) for found in options.values())):
                yield {edge: found[min(i, len(found) - 1)] for edge, found in options.items()}
            if i == 0:
                known = follow(self.graph, self.ops, self.evidence.anchors, self.evidence.plausible)
                followed = {edge: all_owned(known[edge]) for edge in predictions if edge in known}
                guess = {edge: followed.get(edge) or next(iter(options[edge]), None) for edge in predictions}
                if not any(prod(edge.shape) for edge in predictions):  # The layers below an empty selection still ran.
                    picks = (op for op in self.ops if op.has_data and not prod(op.shape))
                    guess |= {
                        edge: known[edge] for op in picks for edge in op.inputs if edge in known and edge.op.reach
                    }
                if all(guess.values()):
                    yield guess  # type: ignore[misc]
            if not regular:
                return

    def _check(self, guess: dict[Edge, Owners]) -> Layout:
        layout, claims = Layout(), defaultdict(list)
        for edge, owners in guess.items():
            claims[edge.op].append(_Claim(edge.op, edge.output, owners))
        for op in self.ops:
            if op not in claims:
                continue
            outputs = self._decide(op, claims.pop(op))
            if outputs is None and op.reach:
                layout.shared.add(op)
                for edge in filter(None, op.inputs):
                    claims[edge.op].append(_Claim(op, edge.output, None))
            if outputs is None or (op.in_python and not op.reach):
                continue
            layout.owned.add(op)
            for edge, found in zip(op.outputs, outputs):
                if found:
                    layout.owners[edge] = found
                    if edge in self.evidence.anchors and not merged([found, self.evidence.anchors[edge]]):
                        raise Mixing(op)
            for slot, claimed in self._flow(op, outputs).items():
                if claimed is None or len(claimed.present):
                    claims[op.input(slot).op].append(_Claim(op, op.input(slot).output, claimed))
        if stranded := [edge.op for edge in guess if edge.op not in layout.owned]:
            raise Mixing(stranded[0])
        return layout

    def _flow(self, op: Op, outputs: list[Owners | None]) -> dict[int, Owners | None]:
        # Below the last parameter the layout matters only as a check against the input.
        slots = [slot for slot, e in enumerate(op.inputs) if e and (e.op.reach or e.op in self.above_anchor)]
        slots = [slot for slot in slots if prod(op.input(slot).shape)]  # An expert may get no rows.
        if not any(outputs):
            return dict.fromkeys(slots)
        first = outputs[0]
        if op in self.rowwise and op.in_python and first and first.axes == (0,):
            fits = {slot: op.input(slot) for slot in slots if op.input(slot).op.has_data}
            if all(edge.shape[:1] == op.shape[:1] for edge in fits.values()):
                rows = {slot: moved(first, (0, *[None] * (len(edge.shape) - 1))) for slot, edge in fits.items()}
                return dict.fromkeys(slots) | rows
        found = flow(self.graph[op], outputs, slots, self.evidence.n)
        for slot, owners in found.items():
            if self.coupling and owners is None and op.input(slot).op.has_data and op.input(slot).shape == op.shape:
                found[slot] = first
        return found

    def _decide(self, op: Op, claims: list[_Claim]) -> list[Owners | None] | None:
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
            spans_samples = any(owners and len(owners.present) > 1 for owners in outputs)
            return outputs if spans_samples and not objections and op not in self.penalized else None
        if not objections:
            return outputs
        if not op.reach or not self._mixes(op, claims):
            return None
        if not self.coupling:
            raise Mixing(objections[0].consumer)
        return [o or next(iter(self.evidence.plausible(edge)), None) for o, edge in zip(outputs, op.outputs)]

    def _mixes(self, op: Op, claims: list[_Claim]) -> bool:
        """Tell data that is mixed from data that all samples are meant to share, such as a list of class prompts."""
        return op in self.from_samples or any(
            claim.owners is not None
            or (claim.consumer.kind in _NORMALIZERS and claim.consumer.shape == op.shapes[claim.output])
            for claim in claims
        )


_NORMALIZERS = kinds.BATCH_NORM | kinds.ATTENTION | kinds.MIXES_ALONG_DIM
