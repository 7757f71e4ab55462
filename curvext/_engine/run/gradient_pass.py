"""Autograd's own pass, with hooks that take each layer's cotangent on the way."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.state import without_autocast
from curvext._engine.forms.reductions.accumulator import ColumnRange
from curvext._engine.graph.calls import Cotangents, with_all_gradients
from curvext._engine.graph.ops import Op
from curvext._engine.run.publisher import Publisher
from curvext._engine.run.stages import Finished, SourcePass, Stages, Visit


def carry_by_autograd(stages: Stages, this: SourcePass, publisher: Publisher, is_checkpointed: bool) -> Any:
    """Make the user's call, and return what it does."""
    graph, plan, call = this.graph, this.plan, this.call

    def deliver(finished: Finished) -> None:
        stages.deliver(finished)
        publisher.ready += finished.indices

    def before(visit: Visit, op: Op, cotangents: Cotangents) -> None:
        with without_autocast():
            if publisher.ready:  # One layer late, so that `extension_hook` finds `.grad` in place.
                publisher.flush()
            visit(op, [None if cotangent is None else cotangent[None] for cotangent in cotangents])

    handles, reading = [], KeepRecomputed()
    try:
        for op, visit in stages.visits(1, ColumnRange(), deliver).items() if this.accumulators else ():
            if not call.wants_gradients and op in plan.calling_nodes:
                visit = partial(_with_all_gradients, visit)
            node = graph[op].node if is_checkpointed else graph.nodes[op.number]
            handles.append(node.register_prehook(partial(before, visit, op)))
        for live in graph.checkpointed() if handles else ():
            handles.append(live.node.register_hook(partial(_release, reading, live.checkpointed)))
        # A form may wait for others while a later node writes over the tensors that it holds.
        with reading if handles else nullcontext(), graph.shielded(rehearsal=False):
            if call.wants_gradients:
                return call(call.inputs)
            # Asking for the layers themselves runs them, but none of their weight gradients.
            return call([graph.for_autograd(op.outputs[0]) for op in plan.uses]) if handles else None
    finally:
        for handle in handles:
            handle.remove()


def _with_all_gradients(visit: Visit, op: Op, cotangents: Cotangents) -> None:
    with_all_gradients(partial(visit, op, cotangents))


def _release(reading: KeepRecomputed, slots: list[dict], *_: object) -> None:
    reading.release(slots)
