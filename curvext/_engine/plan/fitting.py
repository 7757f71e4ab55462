"""Fitting a plan to a graph with the same structure, but other sizes or other owners."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from curvext._engine.base.torch.nodes import has_sizes_among_options, options_of
from curvext._engine.graph.guards import Guard, GuardRecorder, still_hold
from curvext._engine.plan.mixing import judge_loss
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Use
from curvext._engine.plan.planner import Planner, rows_of
from curvext._engine.plan.reading import evidence_again
from curvext._engine.samples.resizing import Misfit, Template

T = TypeVar("T")


class Fitter:
    """Changes a plan in place. It sorts the plan's parts by kind when it is first needed."""

    def __init__(self, planner: Planner) -> None:
        self._plan, self._evidence = planner.plan, planner.evidence
        self._search = replace(planner.search, graph=None)  # type: ignore[arg-type]
        self._template: Template | None = None

    def _sort(self, graph: ModelGraph) -> Template:
        plan = self._plan
        self._by_shapes = alike(graph.ops, lambda op: tuple(op.shapes))
        sized = (op for op in graph.ops if has_sizes_among_options(graph.nodes[op.number]))
        self._by_options = alike(sized, lambda op: (op.kind, *op.options.values()))

        def kind_of(use: Use) -> Hashable:
            layouts = map(plan.layout.owners.get, use.op.outputs)
            return use.rule, use.rows and use.rows.axes, *use.op.shapes, *use.op.options.values(), *layouts

        self._uses = alike((use for use in plan.all_uses() if use.rows), kind_of)
        return Template(self._search, plan.layout, plan.cut.predictions)

    def fit(self, graph: ModelGraph, sizes: Mapping[Any, Any]) -> list[Guard]:
        """`sizes` has the new one for each old one. Return what the plan now rests on, or raise `Misfit`."""
        template = self._template = self._template or self._sort(graph)
        plan, guards = self._plan, GuardRecorder(graph, trusts=True)
        self._resize_operations(graph, sizes)
        if any(graph.may_read_samples(op) != (op in graph.marks.unnoted) for op in graph.marks.on_constants):
            raise Misfit
        evidence = evidence_again(graph, self._evidence, guards)
        plan.cut.check_broadcasts(graph, guards)
        plan.layout.owners = template.resized(plan.layout, evidence, guards)
        for uses in self._uses:
            op, _, rule, old = uses[0]
            assert rule is not None and old is not None
            if (rows := rows_of(op, rule, old.axes, plan.layout, evidence.n)) is None:
                raise Misfit
            for use in uses:
                use.rows.__dict__ = rows.__dict__
        if not still_hold(guards.trusted, graph):
            raise Misfit
        plan.resize(evidence.n, judge_loss(plan.cut, plan.layout, evidence.n, guards))
        return guards.checks

    def _resize_operations(self, graph: ModelGraph, sizes: Mapping[Any, Any]) -> None:
        graph.forget(keeps_description=True)
        for ops in self._by_shapes:
            shapes = [tuple(map(sizes.__getitem__, shape)) for shape in ops[0].shapes]
            for op in ops if shapes != ops[0].shapes else ():
                op.shapes, op.shape = shapes, shapes[0]
        for ops in self._by_options:
            options = options_of(graph.nodes[ops[0].number])
            for op in ops:
                op.options = options


def alike(items: Iterable[T], kind_of: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[kind_of(item)].append(item)
    return list(groups.values())
