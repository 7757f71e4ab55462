"""Whether each of N losses reads one sample."""

import numpy as np
import torch

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.nodes import signed
from curvext._engine.graph.guards import Guard, GuardRecorder, still_hold
from curvext._engine.graph.head import saved_by
from curvext._engine.graph.ops import Op
from curvext._engine.graph.sweep import vjp
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.samples.flow import flow
from curvext._engine.samples.owners import NOBODY, Owners, along, merged


def each_loss_reads_one_sample(graph: ModelGraph, plan: Plan) -> bool:
    """For a pass that starts from losses `[N]`."""
    passed = plan.derived(_passed)
    if not passed or not still_hold(passed[0], graph):
        for by_values in False, True:
            if _each_reads_one_sample(plan, guards := GuardRecorder(graph), by_values):
                passed[:] = [guards.checks]
                return True
        return False
    return True


def _passed(plan: Plan) -> list[list[Guard]]:
    """Return a place for what a verdict in favour rests on."""
    return []


def _each_reads_one_sample(plan: Plan, guards: GuardRecorder, by_values: bool) -> bool:
    """Follow each loss down to the predictions.

    The Hessian would not do: a balancing loss is linear in the predictions, with weights that all samples set.
    With `by_values`, a term that is switched off reads nothing, as at the boundary of two packed documents.
    """
    readers = {guards.graph.roots[0]: along(1, 0, plan.n)}
    for op, slots in plan.cut.steps:
        outputs = [readers.get(edge) for edge in op.outputs]
        if by_values and outputs[0] and len(slots) == 1 and (kept := guards.ask(_kept_terms, op, slots[0])):
            outputs = [Owners(np.where(kept.ids != NOBODY, outputs[0].ids, NOBODY))]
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


def _kept_terms(graph: ModelGraph, op: Op, slot: int) -> Owners | None:
    """Return a layout in which the terms that a mask or an ignored label switches off are nobody's."""
    with KeepRecomputed(), torch.no_grad():
        if op.kind in kinds.NEGATIVE_LOG_LIKELIHOOD and op.shape:
            kept = graph[op].saved("target") != signed(op.options["ignore_index"])
        elif op.kind == kinds.HEAD_LOSS:
            kept = saved_by(graph[op]).counts
        elif op.kind in kinds.SWITCHES and op.input(slot).shape == op.shape and len(op.sources) == 1:
            (slopes,) = vjp(graph[op], [torch.ones(1, *op.shape, dtype=op.dtypes[0], device=op.device)], [slot])
            kept = None if slopes is None else slopes[0] != 0
        else:
            return None
    return None if kept is None else Owners(np.where(kept.cpu().numpy(), 0, NOBODY))
