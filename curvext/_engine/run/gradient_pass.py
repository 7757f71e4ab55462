"""Autograd's own pass, with hooks that take each layer's cotangent on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.modes import operators_are_watched, pop_operator_mode, push_operator_mode
from curvext._engine.base.torch.state import without_autocast
from curvext._engine.forms.base import Form
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, add_bundle
from curvext._engine.forms.reductions.statistics import add_with_total
from curvext._engine.graph.calls import Cotangents, with_all_gradients
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.graph.recurrence import unrolled
from curvext._engine.plan.collector import Collector
from curvext._engine.plan.groups import bundlers
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.run.publisher import Publisher
from curvext._engine.run.supply import ReuseGradient, can_supply

Target = Tensor | GradientEdge
_WORTH_SUPPLYING = 2**23  # Multiplications of a weight gradient that outweigh watching its node.
_FIRST = ColumnRange()


def tensor_of(target: Target) -> Tensor | None:
    return target if isinstance(target, Tensor) else getattr(target.node, "variable", None)


@dataclass
class BackwardCall:
    """The user's call of `backward` or `autograd.grad`.

    Attributes:
        options: Those of `autograd.grad`. None stands for `backward`.
        wants_gradients: False if the pass is for the results alone, and is to leave `.grad` as it is.
        scale: The factor that a `GradScaler` has put on the loss.
    """

    roots: Sequence[Target]
    cotangents: Sequence[Tensor]
    inputs: Sequence[Target] | None = None
    retain_graph: bool = False
    create_graph: bool = False
    options: dict[str, Any] | None = None
    wants_gradients: bool = True
    scale: Tensor | None = None

    def __call__(self, inputs: Sequence[Target] | None) -> Any:
        flags: dict[str, Any] = {"retain_graph": self.retain_graph, "create_graph": self.create_graph}
        if self.options is None:
            return torch.autograd.backward(self.roots, self.cotangents, inputs=inputs, **flags)  # type: ignore[arg-type]
        return torch.autograd.grad(self.roots, inputs, self.cotangents, **flags, **self.options)  # type: ignore[arg-type]


class GradientPass:
    """Feeds the tallies of the gradient. Where they form per-sample gradients, autograd is given their sum."""

    def __init__(
        self,
        graph: ModelGraph,
        plan: Plan,
        call: BackwardCall,
        accumulators: dict[int, Accumulator],
        publisher: Publisher,
    ) -> None:
        self.graph, self.plan, self.call, self.accumulators, self.publisher = graph, plan, call, accumulators, publisher
        self._supplies = call.wants_gradients and not call.create_graph and not operators_are_watched()
        self._unscale = None if call.scale is None else call.scale.reciprocal()
        self._supply: ReuseGradient | None = None
        self._totals: dict[int, Tensor] = {}  # For the slots of a recurrent layer.
        self._handles: list = []

    def execute(self, may_hold: bool) -> Any:
        graph, call = self.graph, self.call
        if not self.accumulators or not self.plan.uses:
            with graph.shielded(rehearsal=False):
                return call(call.inputs) if call.wants_gradients else None
        collector, reading = Collector(graph, self.plan, 1, self._finish), KeepRecomputed()
        bundled = (
            bundlers(graph, self.plan, self.accumulators, self._finish_bundle)
            if may_hold and not call.create_graph
            else {}
        )
        try:
            for op in self.plan.uses:
                hook = partial(bundled[op].arrive, op) if op in bundled else partial(self._before, op, collector)
                self._handles.append(
                    (graph.nodes[op.number] if op in bundled else graph[op].node).register_prehook(hook)
                )
            for live in graph.checkpointed():
                self._handles.append(live.node.register_hook(partial(_release, reading, live.checkpointed)))
            # A form may wait for others while a later node writes over the tensors that it holds.
            with reading, graph.shielded(rehearsal=False):
                # Asking for the layers themselves runs them, but none of their weight gradients.
                return call(
                    call.inputs
                    if call.wants_gradients
                    else [graph.for_autograd(op.outputs[0]) for op in self.plan.uses]
                )
        finally:
            for handle in self._handles:
                handle.remove()

    def _before(self, op: Op, collector: Collector, cotangents: Cotangents) -> None:
        with without_autocast():
            self.publisher.flush()  # One layer late, so that `extension_hook` finds `.grad` in place.
            columns = [None if cotangent is None else cotangent[None] for cotangent in cotangents]
            if self.call.wants_gradients or op not in self.plan.calling_nodes:
                collector.visit(op, columns)
            else:
                with_all_gradients(partial(collector.visit, op, columns))
            if op.kind == kinds.RECURRENCE and any(column is not None for column in columns):
                self._answer_for(self.graph[op], columns)
        if (supply := self._supply) is not None:
            self._supply = None
            self._handles.append(self.graph[op].node.register_hook(lambda *_: pop_operator_mode()))
            push_operator_mode(supply)

    def _answer_for(self, op: LiveOp, columns: Cotangents) -> None:
        """The layer has been unrolled, so spare its fused kernel the backward pass."""
        layer, totals = unrolled(op, columns), self._totals
        slots = [
            s
            for s, edge in enumerate(op.inputs)
            if edge and (self.call.wants_gradients or s < layer.stack.first_weight)
        ]
        op.node.answer = {slot: totals.pop(slot) if slot in totals else layer.pulled(slot)[0] for slot in slots}
        del op.unrolled  # type: ignore[attr-defined]

    def _finish_bundle(self, indices: list[int], form: Form) -> None:
        form = form if self._unscale is None else form.scaled(self._unscale)
        add_bundle([self.accumulators[index] for index in indices], form, _FIRST)
        self.publisher.ready += indices

    def _finish(self, index: int, form: Form | None) -> None:
        if form is not None:
            accumulator, use = self.accumulators[index], self.plan.sole_uses.get(index)
            if self._unscale is not None:
                form = form.scaled(self._unscale)
            work = use.rows.size * form.size if self._supplies and use and use.rows and can_supply(use) else 0
            if use is None or work * form.pixels < _WORTH_SUPPLYING or self._supply is not None:
                accumulator.add(form, _FIRST)
            elif (total := add_with_total(accumulator, form)) is not None:
                total = total if self.call.scale is None else total * self.call.scale.to(total.device)
                total = total.T if use.is_transposed else total
                if use.op.kind == kinds.RECURRENCE:
                    self._totals[use.slot] = total
                else:
                    self._supply = ReuseGradient(self.graph[use.op], use.slot, total)
        self.publisher.ready.append(index)


def _release(reading: KeepRecomputed, slots: list[dict], *_: object) -> None:
    reading.release(slots)
