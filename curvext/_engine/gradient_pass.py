"""Autograd's own pass, with hooks that take each layer's cotangent on the way."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.publisher import Publisher
from curvext._forms.base import Form
from curvext._kernels.matmul import outruns_autograd
from curvext._plan.collector import Collector
from curvext._plan.model_graph import ModelGraph
from curvext._plan.plan import Plan
from curvext._reductions.statistics import Total
from curvext._reductions.tally import Place, Tally
from curvext._sweep.ops import Op
from curvext._sweep.sweep import Cotangents
from curvext._torch import kinds
from curvext._torch.checkpoints import Reading
from curvext._torch.state import without_autocast
from curvext._torch.tensors import has_hooks

Target = Tensor | GradientEdge


def tensor_of(target: Target) -> Tensor | None:
    return target if isinstance(target, Tensor) else getattr(target.node, "variable", None)


@dataclass
class BackwardCall:
    """The user's call of `backward` or `autograd.grad`. `options` is None for the former."""

    roots: Sequence[Target]
    cotangents: Sequence[Tensor]
    inputs: Sequence[Target] | None
    retain_graph: bool
    create_graph: bool
    options: dict[str, Any] | None = None

    def __call__(self, inputs: Sequence[Target] | None) -> Any:
        flags: dict[str, Any] = {"retain_graph": self.retain_graph, "create_graph": self.create_graph}
        if self.options is None:
            return torch.autograd.backward(self.roots, self.cotangents, inputs=inputs, **flags)  # type: ignore[arg-type]
        return torch.autograd.grad(self.roots, inputs, self.cotangents, **flags, **self.options)  # type: ignore[arg-type]


class GradientPass:
    """Where per-sample gradients are formed anyway, their sum becomes `.grad`, and autograd skips that product."""

    def __init__(
        self, graph: ModelGraph, plan: Plan, call: BackwardCall, tallies: dict[int, Tally] | None, publisher: Publisher
    ) -> None:
        self.plan, self.call, self.tallies, self.publisher = plan, call, tallies or {}, publisher
        self.graph = graph
        self.adopted = self._adopt() if tallies and call.options is None and not call.create_graph else set()
        self._totals = {index: self.tallies[index].need(Total) for index in self.adopted}
        self._gradients: dict[Tensor, Tensor] = {}

    def _adopt(self) -> set[int]:
        plan, worthwhile, excluded = self.plan, set(), self.plan.penalized
        for op, uses in plan.uses.items():
            has_positions = op.kind == kinds.CONVOLUTION or any(u.rows and u.rows.size > plan.n for u in uses)
            for use in uses:
                index = plan.parameter_behind(use) if use.rule and use.rule.is_linear_layer else None
                if index is None:
                    excluded |= use.edge.op.reach
                elif (
                    has_positions
                    or (Total, ()) in self.tallies[index].reductions
                    or outruns_autograd(self.graph.parameters[index], plan.n)
                ):
                    worthwhile.add(index)
        # A hook on several tensors at once expects them all in one pass.
        return {i for i in worthwhile if i not in excluded and not has_hooks(self.graph.parameters[i])}

    def execute(self) -> Any:
        if not self.tallies:
            return self.call(self.call.inputs)
        collector = Collector(self.graph, self.plan, 1, self._finish)
        with ExitStack() as hooks, Reading() as reading:
            for op in self.graph.ops:
                if op in self.plan.uses or self.graph[op].checkpointed:
                    hooks.enter_context(self.graph[op].node.register_hook(partial(self._after, op, collector, reading)))
            return self.call(self._inputs() if self.adopted else self.call.inputs)

    def _inputs(self) -> list[Target]:
        """Ask for all but the adopted parameters, and for the layers themselves, so that those still run."""
        inputs = self.call.inputs
        if inputs is None:
            leaves = (self.graph[op].node.variable for op in self.graph.ops if op.kind == kinds.LEAF)
            inputs = [leaf for leaf in leaves if leaf.requires_grad]
        adopted = {id(self.graph.parameters[index]) for index in self.adopted}
        layers = [GradientEdge(self.graph[op].node, 0) for op in self.plan.uses]
        return [*(target for target in inputs if id(tensor_of(target)) not in adopted), *layers]

    def _after(
        self, op: Op, collector: Collector, reading: Reading, gradients: Cotangents, cotangents: Cotangents
    ) -> None:
        if op in self.plan.uses:
            with without_autocast():
                self.publisher.flush()  # One layer late, so that `extension_hook` finds `.grad` in place.
                collector.visit(op, [None if cotangent is None else cotangent[None] for cotangent in cotangents])
            if self._gradients:
                # Through autograd, so that the parameters' hooks and DistributedDataParallel see them.
                torch.autograd.backward(list(self._gradients), list(self._gradients.values()))
                self._gradients.clear()
        reading.release(self.graph[op].checkpointed)

    def _finish(self, index: int, form: Form | None) -> None:
        if form:
            self.tallies[index].add(form, Place())
            if index in self.adopted:
                parameter = self.graph.parameters[index]
                with torch.enable_grad():  # Behind a view, autograd keeps the tensor instead of copying it.
                    view = parameter.view_as(parameter)
                self._gradients[view] = self._totals.pop(index).result().to(parameter.dtype)
        self.publisher.ready.append(index)
