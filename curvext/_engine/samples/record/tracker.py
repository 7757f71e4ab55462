"""Putting each call that reads data on the tape, up to where a parameter joins in and the graph takes over."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from curvext._engine.base.torch.modes import operators_are_watched
from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.base.torch.state import is_inside_function
from curvext._engine.base.torch.tensors import base_of, version_of
from curvext._engine.graph.ops import Shape
from curvext._engine.samples import rearranging
from curvext._engine.samples.disturb import by_experiment
from curvext._engine.samples.functions import Rule, depends_on_values, in_place, pointwise, reshape, rule_for
from curvext._engine.samples.rearranging import overwritten
from curvext._engine.samples.record.notes import Call, Entry, Role, has_data_below, note
from curvext._engine.samples.tape import Confidence, Detached, Operand, Result, Trace, substituted


class _Traced(NamedTuple):
    """A tensor as it was when it got its trace."""

    tensor: weakref.ref[Tensor]
    trace: Trace
    shape: Shape
    version: int
    had_graph: bool


def same_elements(tensor: Tensor) -> list[Tensor]:
    """Return the tensor, and its base if that holds just the same: a change in place drops a view's own node."""
    base = base_of(tensor)
    same = base is not None and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    return [tensor, base] if same else [tensor]  # type: ignore[list-item]


class Tracker:
    """The traces of the tensors of one call. It keeps none of them alive."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.traced: dict[int, _Traced] = {}

    def __setitem__(self, tensor: Tensor, trace: Trace) -> None:
        key, traced = id(tensor), self.traced
        reference = weakref.ref(tensor, lambda _: traced.pop(key, None))
        traced[key] = _Traced(reference, trace, tuple(tensor.shape), version_of(tensor), tensor.grad_fn is not None)

    def close(self) -> None:
        self.traced.clear()

    def trace_of(self, tensor: Tensor) -> Trace | None:
        return found.trace if (found := self.traced.get(id(tensor))) else None

    def find(self, tensor: Tensor) -> Trace | None:
        """Return the trace of a tensor, after catching up with what happened to it unseen."""
        if (found := self.traced.get(id(tensor))) is None:
            return None
        if not found.had_graph and tensor.grad_fn is not None:  # An autograd function returned it, or wrote to it.
            self._place(tensor, found.trace, joins_graph=True, start=None)
            return None
        if found.version != version_of(tensor):
            self[tensor] = Trace()
        return self.traced[id(tensor)].trace

    def follow(self, func: Callable, args: tuple, kwargs: dict, result: Any, start: int) -> bool:
        """Trace the results of a call, made since the sequence number `start`. Tell whether any depends on data."""
        if not args and "input" in kwargs:  # Rules find it first.
            args, kwargs = (kwargs["input"],), {name: value for name, value in kwargs.items() if name != "input"}
        tensors = _tensors_among(args) + _tensors_among(kwargs.values()) if kwargs else _tensors_among(args)
        outputs = [result] if isinstance(result, Tensor) else [r if isinstance(r, Tensor) else None for r in result]
        leaves_graph = False
        for output in outputs:
            leaves_graph |= output is not None and not output.requires_grad
        if self.traced.keys().isdisjoint(map(id, tensors)):
            leaves_graph = leaves_graph and any(tensor.grad_fn is not None for tensor in tensors)
            if not leaves_graph or is_inside_function():
                return False
        if any(tensor is not None and tensor.is_nested for tensor in (*tensors, *outputs)):
            return True
        rule, reads_values, first_only = rule_for(func)
        target = tensors[0] if tensors and result is tensors[0] else None
        if rule is None:
            self.traced.pop(id(target), None)
            return True
        read = tensors[:1] if first_only else tensors
        traces = {id(tensor): self._trace_of(tensor, tensor is target, leaves_graph) for tensor in read}
        if not any(traces.values()):
            return False
        if depends_on_values(func, args, lambda tensor: traces.get(id(tensor))):
            rule, reads_values = by_experiment, True
        joins_graph = any(t.requires_grad and not (traces[id(t)] and id(t) in self.traced) for t in read)
        operands, arguments = self._frozen(args, kwargs, traces, rule if reads_values else None)
        for position, output in enumerate(outputs):
            if output is not None:
                trace = Result(
                    rule, func, arguments, operands[: 1 if first_only else None], tuple(output.shape), position
                )
                if output is target:
                    self._write(tensors[0], trace, joins_graph, start)
                self._place(output, trace, joins_graph, start)
        return True

    def _trace_of(self, tensor: Tensor, is_written: bool, leaves_graph: bool) -> Trace | None:
        if is_written and id(tensor) in self.traced:
            return self.traced[id(tensor)].trace
        trace = self.find(tensor)
        if trace is None and leaves_graph and tensor.grad_fn is not None and has_data_below(tensor.grad_fn):
            return Detached(get_gradient_edge(tensor))
        return trace

    def _frozen(self, args: tuple, kwargs: dict, traces: dict, reader: Rule | None) -> tuple[list[Operand], tuple]:
        """Return the arguments with an operand for each tensor. `reader` is the rule, if it may read their values."""
        operands: list[Operand] = []

        def freeze(given: Tensor | np.ndarray) -> Operand:
            tensor = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
            trace, value = traces.get(id(tensor)), None
            shape = self.traced[id(tensor)].shape if id(tensor) in self.traced else tuple(tensor.shape)
            if reader in rearranging.ALL and not operands:
                pass
            elif reader and not (tensor.is_floating_point() or tensor.is_complex()):
                # The caller may change an index before the backward pass. A selective checkpoint would count a copy.
                value = tensor if operators_are_watched() else tensor.clone()
            elif (
                reader
                and reader not in rearranging.ALL
                and not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
            ):
                may_permute = trace and trace.confidence > Confidence.DEFINING and shape == (self.call.n,) * 2
                value = tensor if not trace or may_permute else None
            operands.append(Operand(tensor, shape, trace, value))
            return operands[-1]

        return operands, substituted((args, kwargs), freeze, (Tensor, np.ndarray))

    def _write(self, target: Tensor, trace: Result, joins_graph: bool, start: int) -> None:
        """Pass a change in place on to the other views of the same memory."""
        before = self.traced.get(id(target))
        if before and before.version == version_of(target):
            return
        base = target if (base := base_of(target)) is None else base
        alive = (tensor for entry in list(self.traced.values()) if (tensor := entry.tensor()) is not None)
        viewers = {id(tensor): tensor for tensor in alive if base_of(tensor) is base} | {id(base): base}
        keeps_layout = before and list(trace.parents) == [before.trace] and trace.rule in (pointwise, in_place)
        for viewer in (viewer for viewer in viewers.values() if viewer is not target):
            old = entry.trace if (entry := self.traced.get(id(viewer))) else None
            if keeps_layout or viewer.dtype != target.dtype:
                new = old if keeps_layout else Trace()
            else:
                pair = [Operand(t, tuple(t.shape), own, None) for t, own in ((viewer, old), (target, trace))]
                places = [(tuple(t.shape), t.stride(), t.storage_offset()) for t in (viewer, target)]
                new = Result(overwritten, overwritten, ((*pair, places), {}), pair, pair[0].shape)
            if new:
                self._place(viewer, new, joins_graph, start)

    def _place(self, tensor: Tensor, trace: Trace, joins_graph: bool, start: int | None) -> None:
        """Keep a result's trace, or leave it on its node. `start` is None if the call was not seen."""
        node = tensor.grad_fn
        if node is None or not joins_graph:
            self[tensor] = trace
            if node is not None:
                note(node, Entry(self.call, tensor.output_nr, trace, Role.BEFORE))
            return
        self.traced.pop(id(tensor), None)
        if trace.is_detached and has_data_below(node):  # The graph says enough, and the other one need not be kept.
            return
        note(node, Entry(self.call, tensor.output_nr, trace, Role.RESULT))
        if start is None:
            return
        for base in same_elements(tensor)[1:]:
            if base.grad_fn is not None and sequence_number(base.grad_fn) >= start:
                operand = Operand(tensor, tuple(tensor.shape), trace, None)
                viewed = Result(reshape, Tensor.view, ((operand,), {}), [operand], tuple(base.shape))
                note(base.grad_fn, Entry(self.call, base.output_nr, viewed, Role.RESULT))
        self._mark_inside(node, trace, start)

    def _mark_inside(self, last: Any, trace: Trace, start: int) -> None:
        """A call such as attention makes many nodes. Those that read a constant may have read the data."""
        stack, seen = [last], {last}
        while stack:
            links = (node := stack.pop()).next_functions
            if node is not last and any(source is None for source, _ in links):
                note(node, Entry(self.call, 0, trace, Role.INSIDE))
            for source, _ in links:
                if (
                    source is not None
                    and source not in seen
                    and source.next_functions
                    and sequence_number(source) >= start
                ):
                    seen.add(source)
                    stack.append(source)


def _tensors_among(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += [item for item in value if isinstance(item, Tensor)]
    return found
