"""Watching each forward pass of a private model: it draws from the secret stream, and anything new in it is tried."""

import weakref
from collections import deque
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from curvext._engine import (
    MARK,
    OURS,
    Call,
    Confidence,
    Input,
    Node,
    Recorder,
    Trace,
    along,
    everything,
    is_sharded,
    is_tracing,
    is_written_in_python,
    placement_of,
    sequence_number,
    tensors_in,
    watch_always,
)
from curvext.privacy._changes import Holder
from curvext.privacy._experiment import Experiment, WritesData, without_zero_layers
from curvext.privacy._loss_experiment import LossExperiments
from curvext.privacy._loss_tape import Provenance, begin_tape, take_origin
from curvext.privacy._randomness import drawing_from
from curvext.privacy._rerun import Rerun
from curvext.privacy._snapshot import Snapshot, Table, stamps, tables_of

_PASSES_TO_LOOK_AGAIN = {16**power for power in range(1, 10)}  # Weights change, and with them what can be seen.
_SHAPE_GRADIENTS = {Tensor.detach, torch.detach, Tensor.data.__get__, Tensor.register_hook}  # type: ignore[attr-defined]
_MOST_ATTEMPTS = 2  # At an experiment that shows nothing.


@dataclass
class _Tried:
    """What the experiments on one module have covered.

    Attributes:
        work: The pairs of consecutive functions that made a value without a gradient, what ran inside autograd
            functions, and the places that were written.
        size: The most entries of the inputs.
    """

    work: set = field(default_factory=set)
    size: int = 0
    attempts: int = 0


@dataclass(eq=False)
class _WatchedCall:
    """A call of a module that no other encloses.

    Attributes:
        before: The model as it was, if an experiment was known to be due.
        fed: How its first input came about, if from the model's own outputs, with the axis of the samples.
        outputs: For each, the sequence number of its node, or None if it has no graph and a row for each sample.
    """

    rerun: Rerun
    call: weakref.ref[Call]
    traces: list[tuple[Tensor, Trace | None]]
    first_function: int
    tables: list[Table]
    stamps: list[tuple[int, int]]
    before: Snapshot | None
    fed: tuple[Provenance, int] | None
    exits: ExitStack = field(default_factory=ExitStack)
    n: int = 0
    work: set = field(default_factory=set)
    has_written: bool = False
    outputs: dict[int, int | None] = field(default_factory=dict)

    @property
    def key(self) -> tuple:
        return id(self.rerun.module), self.rerun.module.training, self.n > 1

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor, _ in self.traces)


class Watcher:
    """The model's marks refer to it weakly, so it ends with its engine.

    Attributes:
        has_secret: False leaves the random numbers to the user's seed. A step without noise has nothing to hide.
    """

    def __init__(self, model: nn.Module, source: np.random.Generator, has_secret: bool) -> None:
        self._model, self._source, self.has_secret = model, source, has_secret
        self._tried: dict[tuple, _Tried] = {}
        self._running: dict[Recorder, _WatchedCall] = {}
        self._waiting: deque[_WatchedCall] = deque(maxlen=8)
        self._passes, self._is_trying = 0, False
        self.after_model = LossExperiments()
        self._is_sharded: bool | None = None
        if MARK in vars(model):  # While a copy is being made, the model may still be empty.
            watch_always(model, self)

    def __reduce__(self) -> tuple:
        return Watcher, (self._model, self._source, self.has_secret)

    def begin(self, recorder: Recorder, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if is_tracing() or self._is_trying or not torch.is_grad_enabled():
            return
        if self._is_sharded is None:
            self._is_sharded = is_sharded(self._model)
        call, given = recorder.call, tensors_in((args, kwargs))
        fed = _fed(given, call)
        traces = [(t, found.trace if (found := recorder.tracker.traced.get(id(t))) else None) for t in given]
        tables = tables_of(self._model, not self._is_sharded)
        devices = {t.device for t in given} | {t.device for table in tables for t in table.values() if t is not None}
        casts = {d.type: torch.get_autocast_dtype(d.type) for d in devices if _is_casting(d)}
        tried = self._tried.get((id(module), module.training, (call.n or 0) > 1))
        is_due = tried is None or sum(tensor.numel() for tensor in given) > 2 * tried.size
        watched = self._running[recorder] = _WatchedCall(
            Rerun(module, args, kwargs, devices, casts, torch.get_default_device()),
            weakref.ref(call),
            traces,
            len(call.off_graph),
            tables,
            stamps(tables),
            self._snapshot() if is_due and not any(map(is_lazy, self._model.parameters())) else None,
            fed,
        )
        watched.exits.enter_context(self.secretly(devices))

    def secretly(self, devices: Collection[torch.device]) -> AbstractContextManager:
        return drawing_from(self._source, devices) if self.has_secret else nullcontext()

    def end(self, recorder: Recorder, output: Any) -> None:
        if (watched := self._running.pop(recorder, None)) is None:
            return
        watched.exits.close()
        call, after = recorder.call, stamps(watched.tables)
        watched.n, watched.has_written = call.n or 0, after != watched.stamps
        watched.work = set(pairwise([None, *call.off_graph[watched.first_function :]])) | call.in_functions
        if watched.has_written:
            watched.work |= {place for place, (old, new) in enumerate(zip(watched.stamps, after)) if old != new}
        outputs = tensors_in(output)
        if output is not None and watched.n and not self._is_covered(watched):
            self._put_off(watched, recorder, outputs)
        if watched.n > 1:
            begin_tape([(t, sequence_number(t.grad_fn)) for t in outputs if t.grad_fn is not None], watched.fed)

    def _put_off(self, watched: _WatchedCall, recorder: Recorder, outputs: list[Tensor]) -> None:
        """Keep what an experiment needs until a backward pass shows which outputs are read."""
        given = {id(tensor) for tensor, _ in watched.traces}
        stated = [(entry.tensor(), entry.trace) for entry in recorder.tracker.traced.values()]
        watched.traces += [(t, s) for t, s in stated if t is not None and id(t) not in given and isinstance(s, Input)]
        for place, tensor in enumerate(outputs):
            if tensor.grad_fn is not None:
                watched.outputs[place] = sequence_number(tensor.grad_fn)
            elif tensor.is_floating_point() and not tensor.is_nested and tensor.shape[:1] == (watched.n,):
                watched.outputs[place] = None
        self._waiting.append(watched)

    def settle(self, calls: Collection[Call] | None, nodes: Collection[Node] = ()) -> None:
        """Make the experiments that are due after a backward pass through these calls. None stands for one sample's."""
        if is_tracing():
            return
        with placement_of([self._model]).together() if self._is_sharded else nullcontext():
            for watched in list(self._waiting):
                call = watched.call()
                if calls is None or call is None or call in calls:
                    self._waiting.remove(watched)
                    if (call is not None or watched.has_written) and not self._is_covered(watched):
                        self._try(watched, call, nodes if calls else None)
        self._passes += 1
        if self._passes in _PASSES_TO_LOOK_AGAIN:
            self._tried.clear()
            self.after_model.tried.clear()
        if not self._tried:  # The model may be a copy, or have new layers.
            watch_always(self._model, self)

    def _is_covered(self, watched: _WatchedCall) -> bool:
        tried = self._tried.get(watched.key)
        return tried is not None and watched.work <= tried.work and watched.size <= 2 * tried.size

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._model, not self._is_sharded)

    def _try(self, watched: _WatchedCall, call: Call | None, nodes: Collection[Node] | None) -> None:
        """Without `nodes`, the call's rows are not known to be samples, and only what it leaves behind counts."""
        numbers = {None, *map(sequence_number, nodes or ())}
        read = [place for place, number in watched.outputs.items() if nodes is None or number in numbers]
        n, holders = (
            (1, _one_sample(watched)) if call is None or nodes is None else (watched.n, _holders(watched, call))
        )
        # Under sharding a backward pass is the ranks' common business.
        by_hand = not self._is_sharded and _has_own_derivative(watched, nodes or ())
        last, has_written, self._is_trying = self._snapshot(), False, True
        try:
            (watched.before or last).restore()
            with without_zero_layers([] if self._is_sharded else list(self._model.parameters())):
                has_shown = Experiment(watched.rerun, holders, n, self._snapshot(), read).run(by_hand)
        except WritesData:
            has_written = True
            raise
        finally:
            self._is_trying = False
            last.restore()
            if has_written and watched.before:
                watched.before.undo_writes(to_parameters=call is not None)
        tried = self._tried.setdefault((*watched.key[:2], n > 1), _Tried())
        tried.attempts += not has_shown
        if has_shown or tried.attempts >= _MOST_ATTEMPTS:
            tried.work |= watched.work
            tried.size = max(tried.size, watched.size)


def _has_own_derivative(watched: _WatchedCall, nodes: Collection[Node]) -> bool:
    functions = {pair[1] for pair in watched.work if isinstance(pair, tuple)}
    kinds = {type(node) for node in nodes}
    return bool(functions & _SHAPE_GRADIENTS) or any(is_written_in_python(k) and k.__name__ not in OURS for k in kinds)


def _is_casting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _fed(given: list[Tensor], call: Call) -> tuple[Provenance, int] | None:
    """The tape ends where a call begins."""
    origin, *_ = [*map(take_origin, given), None]
    has_rows = origin and call.counts_rows and given[0].shape[call.batch_dim :][:1] == (call.n,)
    return (origin, call.batch_dim) if origin and has_rows else None


def _one_sample(watched: _WatchedCall) -> list[Holder]:
    tensors = [tensor for tensor, _ in watched.traces]
    return [Holder(t, everything(t.ndim), True) for t in tensors if t is tensors[0] or t.is_floating_point()]


def _holders(watched: _WatchedCall, call: Call) -> list[Holder]:
    found = []
    for tensor, trace in watched.traces:
        if trace is not None and not trace.is_detached:
            if layout := trace.read(lambda edge: None):
                found.append(Holder(tensor, layout.owners, layout.confidence == Confidence.DEFINING))
        elif call.counts_rows and tensor.shape[:1] == (watched.n,) and not isinstance(tensor, nn.Parameter):
            found.append(Holder(tensor, along(tensor.ndim, 0, watched.n), not found))  # An earlier part made it.
    return found
