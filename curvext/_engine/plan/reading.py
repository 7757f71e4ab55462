"""Reading the notes of the forward pass as evidence of where the samples lie."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.base.cache import Cache
from curvext._engine.base.errors import InputError
from curvext._engine.base.torch import kinds
from curvext._engine.graph.guards import GuardRecorder, still_hold
from curvext._engine.graph.ops import Edge, Op, below
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.samples.evidence import Assumption, Evidence
from curvext._engine.samples.functions import reshape, supplies_rows, takes_samples_for_features
from curvext._engine.samples.layout import Mixing, Search
from curvext._engine.samples.owners import Owners, shifted
from curvext._engine.samples.record.notes import Call, Entry, Returned, Role
from curvext._engine.samples.resizing import Misfit
from curvext._engine.samples.tape import Confidence, InputLayout, Result

STATE_THEM = "say what the samples are with curvext.samples(...)"
_detached = Cache(2**24)


class _EntryLayout(NamedTuple):
    """What the tape says of one entry."""

    layout: InputLayout | None
    samples: frozenset[int]  # Those that the call read from the input that defines them.
    lacks_batch_axis: bool


def _read_entry(graph: ModelGraph, place: int) -> _EntryLayout:
    trace = graph.notes[place][1].trace  # type: ignore[union-attr]
    layout = trace.read(_layout_in_graph)
    read = [each.layout for each in trace.parents or [trace]]
    samples = frozenset().union(
        *(each.owners.present for each in read if each and each.confidence == Confidence.DEFINING)
    )
    call = trace.parents[0] if isinstance(trace, Result) and trace.rule is reshape else trace  # As noted on a base.
    return _EntryLayout(layout, samples, isinstance(call, Result) and takes_samples_for_features(call))


def _layout_in_graph(edge: GradientEdge) -> Owners | None:
    """Return the layout of a tensor that was detached. No gradient crosses its graph, so samples may mix there."""

    graph = ModelGraph([edge])
    structure, sizes = graph.signature()
    if known := _detached.get(key := (structure, tuple(sizes))):
        graph.adopt(*known[2:])
        if still_hold(known[1], graph):
            return known[0]
    guards, owners = GuardRecorder(graph), None
    with suppress(Mixing, InputError):
        layout = Search(graph, graph.ops, read_evidence(graph, guards)).find(graph.roots, coupling=True)
        guards.checks += layout.checks
        owners = (
            None
            if any(assumption.is_about_order for assumption in layout.assumptions)
            else layout.owners.get(graph.roots[0])
        )
    _detached.put(key, (owners, guards.checks, graph.description, graph.marks), graph.nbytes)
    return owners


def read_evidence(graph: ModelGraph, guards: GuardRecorder) -> Evidence:
    entries, returned = _entries(graph), _returned(graph)
    leading = _leading_calls(graph, entries)
    sizes = list(dict.fromkeys(map(_size, leading)))
    offsets = {n: sum(sizes[:i]) for i, n in enumerate(sizes)}
    evidence = Evidence(offsets, leading[0].batch_dim, any(call.is_stated for call in leading))
    evidence.origins = {op: _size(call) for op, call in returned.items() if call in leading}
    confidences: dict[Op, Confidence] = {}  # The best among the anchors at or below each operation.
    coverage: dict[Op, frozenset[int]] = {}  # The samples that those hold.
    for op in reversed(graph.ops):
        confidence = min(
            (confidences[source] for source in op.sources if source in confidences), default=Confidence.OTHER
        )
        samples = _union([evidence.samples_below[s] for s in op.sources if s in evidence.samples_below])
        covered = _union([coverage[source] for source in op.sources if source in coverage])
        for place, entry in entries.get(op, ()):
            is_superseded = entry.role == Role.BEFORE and not op.reach and op not in returned
            if entry.call not in leading or is_superseded:
                continue
            # Past anchors for all samples the graph knows better than the notes.
            is_known = confidence < min(entry.trace.confidence + 1, Confidence.OTHER) and len(covered) >= _size(
                entry.call
            )
            if is_known and not supplies_rows(entry.trace):
                continue
            reading, offset = guards.ask(_read_entry, place), offsets[_size(entry.call)]
            evidence.entries[place] = op, _gist(reading, _size(entry.call))
            if reading.lacks_batch_axis and entry.role != Role.INSIDE:
                raise InputError(
                    f"{graph.locate(op)} takes the sample axis for its features, so the input seems to have no batch "
                    f"axis. Add one with unsqueeze(0), pass the right batch_dim to extend(), or {STATE_THEM}."
                )
            samples = _union([samples, frozenset(n + offset for n in reading.samples)])
            evidence.origins[op] = _size(entry.call)
            if reading.layout and entry.role != Role.INSIDE:
                anchor = InputLayout(shifted(reading.layout.owners, offset), reading.layout.confidence)
                evidence.anchors[Edge(op, entry.output)] = anchor
                covered = _union([covered, anchor.owners.present])
        confidence = min(
            [confidence, *(evidence.anchors[edge].confidence for edge in op.outputs if edge in evidence.anchors)]
        )
        if confidence < Confidence.OTHER:
            confidences[op], coverage[op] = confidence, covered
        elif op in entries or op in graph.marks.unnoted or op.kind == kinds.EMBEDDING:
            evidence.unexplained.add(op)
        if samples:
            evidence.samples_below[op] = samples
    evidence.anchored = set(confidences)
    evidence.assumptions = _assumed_of_input(graph, leading, entries, returned) + _assumed_of_positions(graph, guards)
    evidence.leading = [graph.calls.index(call) for call in leading]
    return evidence


def evidence_again(graph: ModelGraph, old: Evidence, guards: GuardRecorder) -> Evidence:
    """Return the evidence for other sizes, if each entry says what it said then. There is one batch size."""
    leading = [graph.calls[place] for place in old.leading]
    n, anchors = _size(leading[0]), {}
    for place, (op, gist) in old.entries.items():
        reading, entry = guards.ask(_read_entry, place), graph.notes[place][1]
        if _gist(reading, n) != gist or gist is None:
            raise Misfit
        if reading.layout and entry.role != Role.INSIDE:  # type: ignore[union-attr]
            anchors[Edge(op, entry.output)] = reading.layout  # type: ignore[union-attr]
    if _assumed_of_input(graph, leading, _entries(graph), _returned(graph)) or _assumed_of_positions(graph, guards):
        raise Misfit
    return replace(old, offsets={n: 0}, anchors=anchors)


def _gist(reading: _EntryLayout, n: int) -> Hashable:
    """Return what the evidence takes from an entry, apart from its layout. None if some samples are missing."""
    layout, present = reading.layout, reading.layout.owners.present if reading.layout else ()
    if {len(reading.samples), len(present)} - {0, n}:
        return None
    return layout and (layout.confidence, layout.owners.is_whole), bool(reading.samples), reading.lacks_batch_axis


def _entries(graph: ModelGraph) -> dict[Op, list[tuple[int, Entry]]]:
    entries: dict[Op, list[tuple[int, Entry]]] = {}
    for place, op in graph.noted(Entry):
        entries.setdefault(op, []).append((place, graph.notes[place][1]))  # type: ignore[arg-type]
    return entries


def _returned(graph: ModelGraph) -> dict[Op, Call]:
    return {op: graph.notes[place][1].call for place, op in graph.noted(Returned)}  # type: ignore[union-attr]


def _assumed_of_positions(graph: ModelGraph, guards: GuardRecorder) -> list[Assumption]:
    if guards.passes(_positions_run_on):
        return []
    guards.ask(_has_packed_rows)
    return [Assumption("position_ids start again within a row, as those of packed documents do")]


def _positions_run_on(graph: ModelGraph) -> Tensor | bool:
    """Tell whether no row has positions that rise, fall and rise again. Those of padding never do."""
    flags = []
    for call in (call for call in graph.calls if not call.is_stated and call.batch_dim < 2):
        for positions in call.arguments_named("position_ids"):
            steps = positions.diff(dim=1 - call.batch_dim).movedim(call.batch_dim, 0)
            rises = steps == 1
            for mask in (mask for mask in call.arguments_named("attention_mask") if mask.shape == positions.shape):
                kept = mask.movedim(call.batch_dim, 0) != 0
                rises &= kept[:, 1:] & kept[:, :-1]
            flags.append(~((steps[:, :-1] < 0) & rises[:, 1:] & (rises.cumsum(1)[:, 1:] > 1)).any())
    return reduce(torch.logical_and, flags) if flags else True


def _has_packed_rows(graph: ModelGraph) -> bool:
    return not _positions_run_on(graph)


def _union(sets: list[frozenset]) -> frozenset:
    """Most operations depend on all samples, so avoid building the same set again."""
    largest = max(sets, key=len, default=frozenset())
    return largest if all(each is largest or each <= largest for each in sets) else largest.union(*sets)


def _leading_calls(graph: ModelGraph, entries: dict[Op, list[tuple[int, Entry]]]) -> list[Call]:
    """A module that is fed another's output takes over its samples, and stated samples override those below."""
    if len(graph.calls) == 1:
        return graph.calls
    calls_below: dict[Op, frozenset[Call]] = {}
    for op in reversed(graph.ops):
        own = [entry.call for _, entry in entries.get(op, ())]
        calls_below[op] = _union([frozenset(own), *(calls_below[source] for source in op.sources)])
    overridden = set()
    for op, noted in entries.items():
        if any(entry.call.is_stated and entry.trace.confidence == Confidence.DEFINING for _, entry in noted):
            overridden |= {call for call in calls_below[op] if not call.is_stated}
    sources = {call: graph.source_of(call) for call in graph.calls}
    fed = {
        call for call, n in sources.items() if n is not None and calls_below[graph.description.by_number[n]] - {call}
    }
    return [call for call in graph.calls if call not in fed | overridden] or graph.calls[:1]


def _size(call: Call) -> int:
    if call.n is None:
        raise InputError(
            f"The first tensor given to {type(call.roots[0]()).__name__} has no axis {call.batch_dim}, or there is "
            f"none, so the input has no batch axis. Pass a batch first, or the right batch_dim to extend(), or "
            f"{STATE_THEM}."
        )
    return call.n


def _assumed_of_input(
    graph: ModelGraph, leading: list[Call], entries: dict[Op, list[tuple[int, Entry]]], returned: dict[Op, Call]
) -> list[Assumption]:
    """The first tensor counts the samples by convention. Say so where that convention is likely to mislead."""
    guessed, assumptions = [call for call in leading if not call.is_stated], []
    if guessed and not any(call.is_stated or graph.is_whole(call) for call in graph.calls):
        assumptions.append("the model itself was never called, so they are the rows of what one of its parts was given")
    for call in guessed:
        shapes = [op.shape for op, own in returned.items() if own is call and len(op.shape) > call.batch_dim]
        rows = {shape[call.batch_dim] for shape in shapes}
        if call.container == "list" or (call.container == "tuple" and call.n not in rows):
            assumptions.append(f"the input is a {call.container} of tensors, and they are the rows of its first")
        elif call.n == 1 and rows and 1 not in rows and _follow_another_input(call, rows, entries):
            assumptions.append("the first input has one row, but the predictions have as many as another input")
        elif call.n and call.n > 1 and _lead_with_another_input(call, returned):
            assumptions.append(
                "they are the rows of the first input, but the predictions have as many as another input"
            )
    return list(map(Assumption, dict.fromkeys(assumptions)))


def _lead_with_another_input(call: Call, returned: dict[Op, Call]) -> bool:
    """Tell whether the samples lie elsewhere in the last output, as when prompts come first and images second."""
    axis, outputs = call.batch_dim, [op for op, own in returned.items() if own is call]
    others = {t.shape[axis] for t in call.inputs if len(t.shape) > axis + 1 and len(set(t.shape)) > 1}
    if not (odd := [op for op in outputs if op.shape[axis:] and op.shape[axis] in others and op.shape[axis] % call.n]):  # type: ignore[operator]
        return False
    last = set(outputs) - below(source for op in outputs for source in op.sources)
    return last <= set(odd) and all(call.n in op.shape for op in last)


def _follow_another_input(call: Call, rows: set[int], entries: dict[Op, list[tuple[int, Entry]]]) -> bool:
    """With one sample any layout fits, so look whether the rows could be that sample's positions."""
    others = {
        t.shape[call.batch_dim]
        for t in call.inputs
        if t.confidence == Confidence.OTHER and len(t.shape) > call.batch_dim
    }
    given = [trace.shape for trace in call.inputs if trace.confidence < Confidence.OTHER]
    read = [
        op.shape
        for op, noted in entries.items()
        if any(entry.trace.confidence < Confidence.OTHER for _, entry in noted)
    ]

    def spans(shapes: list[tuple[int, ...]], size: int) -> bool:
        return any(prod(shape[i:j]) == size for shape in shapes for j in range(len(shape) + 1) for i in range(j))

    return any(not (spans(given, size) and spans(read, size)) for size in rows & others)
