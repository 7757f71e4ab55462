"""Carrying a layout over to a graph that differs only in its sizes and in who owns what.

Sizes that were equal are equal again, and no others. So operations that were alike are alike again, and what is shown
for one holds for all. A deep model has thousands of operations, but only some dozens of kinds. Nothing is taken on
trust: each kind is checked as in a search, and at any surprise a search takes over.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from curvext._engine.base.torch import kinds
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Edge, Op, Shape
from curvext._engine.samples.evidence import Evidence
from curvext._engine.samples.follow import by_axes, follow
from curvext._engine.samples.layout import Layout, Search, is_slice_of_weight, steps_through_samples
from curvext._engine.samples.owners import Owners, everything, merged
from curvext._engine.samples.tape import Confidence

_Kind = int  # Of the tensors that had one layout and one shape.
Layouts = list[Owners | None]


class Misfit(Exception):
    """The new graph is not laid out like the old one."""


class _LikeOps(NamedTuple):
    """Operations that are alike, with the kinds of their outputs and inputs. One that is not owned has None."""

    ops: list[Op]
    outputs: tuple[_Kind | None, ...]
    inputs: tuple[_Kind | None, ...]


class Template:
    """What a layout is made of."""

    def __init__(self, search: Search, layout: Layout, predictions: Sequence[Edge]) -> None:
        numbers: dict[tuple[Owners, Shape], _Kind] = {}
        self._kind = kind = {e: numbers.setdefault((o, e.shape), len(numbers)) for e, o in layout.owners.items()}
        steps: dict[Hashable, _LikeOps] = {}

        def traits(op: Op) -> tuple[bool, ...]:
            """Return all that a search asks of an input."""
            is_weight = op.kind == kinds.LEAF, op.has_data and is_slice_of_weight(op), op in layout.shared
            return *is_weight, op.has_data, bool(op.reach), op in layout.owned, op in search.evidence.anchored

        for op in filter(layout.owned.__contains__, search.ops):
            ends = tuple(map(kind.get, op.outputs)), tuple(map(kind.get, op.inputs))  # type: ignore[arg-type]
            inputs = [edge and (edge.shape, *traits(edge.op)) for edge in op.inputs]
            key = op.kind, *op.options.values(), *op.shapes, ends, *inputs, op in search.rowwise, op.is_foreign and op
            steps.setdefault(key, _LikeOps([], *ends)).ops.append(op)
        self._steps, self._predictions = list(steps.values()), predictions
        self._search = search
        anchors = {edge.op for edge, each in search.evidence.anchors.items() if each.confidence == Confidence.DEFINING}

        def is_aligned(op: Op, slot: int) -> bool:
            owners = layout.owners.get(op.input(slot))
            return bool(owners and (op.kind in kinds.SELECTS or by_axes(op, {slot: owners})))

        def is_owned(op: Op, slot: int) -> bool:
            return op.input(slot) in layout.owners

        on_paths = {
            op for e in predictions for op in _path(e.op, anchors, is_aligned) or _path(e.op, anchors, is_owned)
        }
        self._path = [op for op in search.ops if op in on_paths]

    def resized(self, layout: Layout, evidence: Evidence, guards: GuardRecorder) -> dict[Edge, Owners]:
        """Return the owners of each tensor. The operations have their new sizes."""
        search = replace(self._search, graph=guards.graph, evidence=evidence, by_values=layout.by_values)
        anchors = {edge: each.owners for edge, each in evidence.anchors.items()}
        followed = follow(guards, self._path, anchors, evidence.plausible, evidence.n)
        found: dict[_Kind, Owners] = {}
        for edge in self._predictions:
            owners = everything(len(edge.shape)) if evidence.n == 1 else followed.get(edge)
            _require(owners and owners.is_whole and found.setdefault(self._kind[edge], owners) == owners)
        guess = dict(found)
        checked: list[Layouts | None] = [None] * len(self._steps)

        def outputs_of(step: _LikeOps) -> Layouts:
            return [None if kind is None else found.get(kind) for kind in step.outputs]

        # A later reader may claim more of a tensor, and then what lies below is checked again.
        while stale := [i for i, step in enumerate(self._steps) if checked[i] != outputs_of(step)]:
            for i in stale:
                checked[i] = outputs = outputs_of(self._steps[i])
                self._check(self._steps[i], outputs, found, search, layout, guards)
        _require(guess.items() <= found.items() and found.keys() == set(self._kind.values()))
        owners_of = dict(zip(self._kind, map(found.__getitem__, self._kind.values())))
        for edge, anchor in anchors.items():
            if own := owners_of.get(edge):
                _require(merged([own, anchor]) and own.present & anchor.present)
        return owners_of

    @staticmethod
    def _check(
        step: _LikeOps,
        outputs: Layouts,
        found: dict[_Kind, Owners],
        search: Search,
        layout: Layout,
        guards: GuardRecorder,
    ) -> None:
        _require(not steps_through_samples(step.ops[0], outputs))
        for op in step.ops:
            before = len(guards.checks)
            for slot, claim in search.flow(op, outputs, guards).items():
                source = op.input(slot).op
                if (kind := step.inputs[slot]) is not None:
                    _require(claim and (joint := merged([claim, found.get(kind, claim)])))
                    found[kind] = joint  # type: ignore[assignment]
                elif source in layout.owned:
                    _require(claim and not claim.present)
                else:
                    _require(not source.has_data or (claim is None and source in layout.shared))
            if len(guards.checks) == before:  # It read no values, so it stands for the others.
                return


def _path(top: Op, anchors: set[Op], may_pass: Callable[[Op, int], bool]) -> list[Op]:
    """Return a shortest way down to an anchor."""
    came_from: dict[Op, Op | None] = {top: None}
    for op in (queue := [top]):
        if op in anchors:
            path = [op]
            while above := came_from[path[-1]]:
                path.append(above)
            return path
        for slot, edge in enumerate(op.inputs):
            if edge and edge.op not in came_from and edge.op.has_data and may_pass(op, slot):
                came_from[edge.op] = op
                queue.append(edge.op)
    return []


def _require(condition: object) -> None:
    if not condition:
        raise Misfit
