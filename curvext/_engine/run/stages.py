"""A pass as three functions, which each special case wraps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from curvext._engine.base.placement import Scattered
from curvext._engine.curvature.objective import Objective
from curvext._engine.curvature.sources import Source, Sweeps
from curvext._engine.forms.base import Form
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.ops import Op
from curvext._engine.graph.sweep import sweep
from curvext._engine.plan.collector import Collector
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.run.call import BackwardCall


class Finished(NamedTuple):
    """A form that is complete, with its parameter. For several, it has the samples of each in turn. None is zero."""

    indices: Sequence[int]
    form: Form | None
    place: ColumnRange


Deliver = Callable[[Finished], None]
Visit = Callable[[Op, Cotangents], None]
Visits = dict[Op, Visit]


class Stages(NamedTuple):
    """From a source to its reductions. A sweep carries the columns, or else autograd's own pass does.

    Attributes:
        columns: Yields what is sent down the graph, for each sweep.
        visits: Given the number of columns, their place and where forms go: what takes the cotangents at each use.
        deliver: Hands a form to its reductions.
    """

    columns: Callable[[], Sweeps]
    visits: Callable[[int, ColumnRange, Deliver], Visits]
    deliver: Deliver


@dataclass(frozen=True)
class SourcePass:
    """What a plug-in may know of the pass of one source.

    Attributes:
        is_swept: False if autograd carries it.
        may_hold: Whether tensors may be kept to the end. That would undo what a hook, a checkpoint or sharding saves.
        scattered: The sums that go to the ranks of a sharded model.
        cleanup: Closes when the run does.
    """

    graph: ModelGraph
    plan: Plan
    call: BackwardCall
    source: Source
    accumulators: dict[int, Accumulator]
    objective: Callable[[], Objective]
    is_swept: bool
    has_hook: bool
    may_hold: bool
    scattered: Sequence[Scattered]
    cleanup: ExitStack


def plain_stages(this: SourcePass) -> Stages:
    def visits(columns: int, place: ColumnRange, deliver: Deliver) -> Visits:
        collector = Collector(
            this.graph, this.plan, columns, lambda index, form: deliver(Finished((index,), form, place))
        )
        return dict.fromkeys(this.plan.uses, collector.visit)

    def deliver(finished: Finished) -> None:
        if finished.form is not None:
            this.accumulators[finished.indices[0]].add(finished.form, finished.place)

    return Stages(lambda: this.source.sweeps(this.objective()), visits, deliver)


def sweep_through(stages: Stages, graph: ModelGraph, plan: Plan) -> None:
    for columns, place in stages.columns():
        visits = stages.visits(len(next(iter(columns.values()))), place, stages.deliver)
        sweep(graph, plan.steps, columns, partial(_visit, visits), overwrites=True)


def _visit(visits: Visits, op: Op, cotangents: Cotangents) -> None:
    if visit := visits.get(op):
        visit(op, cotangents)
