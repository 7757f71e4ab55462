"""Whether each of N losses reads one sample."""

from weakref import WeakKeyDictionary

import numpy as np

from curvext._engine.graph.guards import Guard, GuardRecorder, still_hold
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.samples.flow import flow
from curvext._engine.samples.owners import NOBODY, Owners, along, merged

_separate: WeakKeyDictionary[Cut, list[Guard]] = WeakKeyDictionary()  # Losses that passed, and what that rested on.


def each_loss_reads_one_sample(graph: ModelGraph, plan: Plan) -> bool:
    """For a pass that starts from losses `[N]`."""
    checks = _separate.get(plan.cut)
    if checks is None or not still_hold(checks, graph):
        guards = GuardRecorder(graph)
        if not _each_reads_one_sample(plan, guards):
            return False
        _separate[plan.cut] = guards.checks
    return True


def _each_reads_one_sample(plan: Plan, guards: GuardRecorder) -> bool:
    """Follow each loss down to the predictions.

    The Hessian would not do: a balancing loss is linear in the predictions, with weights that all samples set.
    """
    readers = {guards.graph.roots[0]: along(1, 0, plan.n)}
    for op, slots in plan.cut.steps:
        outputs = [readers.get(edge) for edge in op.outputs]
        slots = [slot for slot in slots if op.input(slot).op.has_data and 0 not in op.input(slot).shape]
        for slot, found in (flow(guards, op, outputs, slots, plan.n) if any(outputs) else {}).items():
            edge = op.input(slot)
            if found is None or (joint := merged([found, readers.get(edge, found)])) is None:
                return False
            if joint.present:
                readers[edge] = joint
    read = (edge for edge in plan.cut.predictions if edge in readers and edge in plan.layout.owners)
    pairs = set().union(*(_pairs(readers[edge], plan.layout.owners[edge], plan.n) for edge in read))
    return len(pairs) == len({loss for loss, _ in pairs})


def _pairs(losses: Owners, samples: Owners, n: int) -> set[tuple[int, int]]:
    """Return which loss reads which sample. The losses may come in any order."""
    codes = (losses.ids.astype(np.int64) * n + samples.ids)[(losses.ids != NOBODY) & (samples.ids != NOBODY)]
    return {divmod(code, n) for code in np.unique(codes).tolist()}
