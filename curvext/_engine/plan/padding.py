"""Which positions of each layer are padding, by the masks that the model was told.

A mask holds for a stream: all that is computed from the tensor that it describes, or added to that. Attention stays
in the stream of its queries, so an encoder's mask does not reach a decoder.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial, reduce
from math import prod
from operator import or_
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.factored import Factored
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Op
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.samples.flow import alignment, flow
from curvext._engine.samples.owners import Owners
from curvext._engine.samples.record.masks import Mask
from curvext._engine.samples.record.notes import Entry
from curvext._engine.samples.rows import rank_within_sample
from curvext._engine.samples.tape import Trace

_ATTENDS = kinds.ATTENTION | {kinds.BMM}
_ROUTES = kinds.SELECTS - kinds.SWITCHES - {kinds.EMBEDDING}
_KEPT = 1  # In a layout of two labels, in which padding is 0.


class Padding:
    """Called with a use of a weight, it returns flags `[N, T]` for the positions that count, or None if all do.

    Args:
        everywhere: A mask that no module was told. It holds in each layer that sees as many positions.
    """

    def __init__(self, graph: ModelGraph, plan: Plan, everywhere: Tensor | None = None) -> None:
        self._graph, self._plan = graph, plan
        masks = [mask for call in graph.calls for mask in call.masks]
        self._flags = [mask.kept for mask in masks]
        self._streams = _streams(graph, masks)
        if everywhere is not None and not any(everywhere is mask.values for mask in masks):
            self._streams = {op: bits << 1 | 1 for op, bits in self._streams.items()}
            self._flags.insert(0, everywhere != 0)
        with KeepRecomputed():
            self._labels = self._routed_labels()

    def __call__(self, part: Factored) -> Tensor | None:
        uses = part.segments or ((part.origin, part.positions),)
        found = [self._of_use(op, size, part) for op, size in uses]
        if all(flags is None for flags in found):  # A recurrent cell sees the positions call by call.
            return self._by_shape(uses[0][0], part.positions, part) if {size for _, size in uses} == {1} else None
        if any(flags is None for flags in found) and (part.counts != part.positions).any():
            return None
        everything = partial(torch.ones, dtype=torch.bool, device=part.device)
        return torch.cat([everything(part.n, size) if f is None else f for f, (_, size) in zip(found, uses)], 1)

    def _masks_of(self, op: Any) -> list[Tensor]:
        return [flags for place, flags in enumerate(self._flags) if self._streams.get(op, 0) >> place & 1]

    def _of_use(self, op: Any, size: int, part: Factored) -> Tensor | None:
        rows = next((use.rows for use in self._plan.uses.get(op, ()) if use.rule and use.rule.factored), None)
        if (labels := self._labels.get(op)) is None or rows is None:
            return self._by_shape(op, size, part)
        if not set(labels.axes) <= set(rows.axes) or rows.counts.max(initial=0) != size:
            return self._by_shape(op, size, part)
        shape = [length if axis in rows.axes else 1 for axis, length in enumerate(op.shape)]
        return rows.inputs((labels.tensor(part.device) != 0).expand(shape)).reshape(part.n, size)

    def _by_shape(self, op: Any, size: int, part: Factored) -> Tensor | None:
        if (part.counts != part.positions).any():
            return None
        for flags in self._masks_of(op):
            if flags.shape != (part.n, size) and flags.shape[1] == part.n and self._graph.calls[0].batch_dim == 1:
                flags = flags.T
            if isinstance(part, Convolution):
                flags = _with_overhang(flags, part)
            if flags.numel() == part.n * size and len(flags) % max(part.n, 1) == 0:
                return flags.reshape(part.n, size).to(part.device)
        return None

    def _routed_labels(self) -> dict[Op, Owners]:
        """Carry the flags down to rows that have left their places, as those that go to an expert have."""
        plan, guards = self._plan, GuardRecorder(self._graph)
        is_stated = any(call.is_stated and not call.counts_rows for call in self._graph.calls)
        if not is_stated and not any(op.kind in _ROUTES and op.has_data for op, _ in plan.steps):
            return {}
        on_host = cache(lambda flags: flags.cpu().numpy())
        labels: dict[Op, Owners] = {}
        for op, slots in plan.steps:
            if op not in labels or not labels[op].is_whole:
                seeds = (self._seed(op, on_host(flags), is_stated) for flags in self._masks_of(op))
                if seed := next(filter(None, seeds), None):
                    labels[op] = seed
            if op not in labels or len(op.shapes) > 1:
                continue
            slots = [s for s in slots if op.kind in _ROUTES | kinds.RESHAPE or alignment(op, s) is not None]
            for slot, found in flow(guards, op, [labels[op]], slots, 2, coupling=True).items():
                if found and found.present and len((source := op.input(slot).op).shapes) == 1:
                    labels.setdefault(source, found)
        return labels

    def _seed(self, op: Op, flags: np.ndarray, is_stated: bool) -> Owners | None:
        """Return the labels of a tensor that has a row for each of the mask's positions."""
        owners, n = self._plan.layout.owners.get(op.outputs[0]), self._plan.n
        count = next((k for k in (2, 1) if k < len(op.shape) and prod(op.shape[:k]) == flags.size), 0)
        if not count or owners is None or any(axis >= count for axis in owners.axes):
            return None
        ids = np.broadcast_to(owners.ids.reshape(owners.ids.shape[:count]), op.shape[:count]).ravel()
        if not is_stated:
            if not owners.is_whole or (np.bincount(ids, minlength=n) * n != flags.size).any():
                return None
            flags = flags.reshape(n, -1)[ids, rank_within_sample(ids)]
        return Owners(flags.reshape(*op.shape[:count], *[1] * (len(op.shape) - count)) * _KEPT)


def _with_overhang(flags: Tensor, convolution: Convolution) -> Tensor:
    """A causal convolution pads so that it has an output for each window that meets the sequence."""
    kernel, stride, padding, dilation, _, output = convolution.geometry
    reach = dilation[0] * (kernel[0] - 1)
    if convolution.inputs_first or (stride, padding, output) != ((1,), (reach,), (flags.shape[1] + reach,)):
        return flags
    return F.pad(flags, (reach, reach)).unfold(1, reach + 1, 1).any(2)


def _streams(graph: ModelGraph, masks: Sequence[Mask]) -> dict[Op, int]:
    """Return the masks that hold for each operation, as bits."""
    of_trace: dict[Trace | None, int] = defaultdict(int)
    of_node: dict[int | None, int] = defaultdict(int)
    for place, mask in enumerate(masks):
        of_trace[mask.trace and _origin(mask.trace)] |= 1 << place
        of_node[mask.node] |= 1 << place
    entered = {op: of_trace[_origin(graph.notes[place][1].trace)] for place, op in graph.noted(Entry)}  # type: ignore[union-attr]
    streams: dict[Op, int] = {}
    for op in reversed(graph.ops):
        sources = [
            edge.op for edge in (op.inputs[:1] if op.kind in _ATTENDS else op.inputs) if edge and edge.op.has_data
        ]
        inherited = reduce(or_, (streams[source] for source in sources)) if sources else entered.get(op, 0)
        streams[op] = inherited | of_node.get(sequence_number(graph.nodes[op.number]), 0)
    joining = {op for op in graph.ops if sequence_number(graph.nodes[op.number]) in of_node}
    for op in graph.ops:  # What leads into a stream belongs to it, as a table of positions does.
        if streams[op] and (op in joining or (op.kind in kinds.POINTWISE and len(op.shape) > 2)):
            for edge in op.inputs[:1] if op.kind in _ATTENDS else op.inputs:
                if edge and not streams[edge.op]:
                    streams[edge.op] = streams[op]
                    joining.add(edge.op)
    return streams


def _origin(trace: Trace) -> Trace:
    """Return the input that a traced tensor comes from, by the first operand of each call."""
    while trace.parents:
        trace = trace.parents[0]
    return trace
