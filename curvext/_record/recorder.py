"""What a forward pass leaves on the graph: where the data enters, and which tensors the model returned.

The notes live in the nodes' metadata, so they die with the graph.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from curvext._record.in_place import exposed
from curvext._record.recurrent import unfused
from curvext._record.tracker import LOST, Trace, Tracker
from curvext._samples.owners import along
from curvext._torch.nodes import Node, next_sequence_number, sequence_number
from curvext._torch.tensors import base_of

NOTES = "curvext"


@dataclass(eq=False)
class Call:
    """One call of an extended module that no other encloses.

    It refers to modules weakly: one that keeps an activation would else close a cycle that Python cannot see.
    """

    root: weakref.ref[nn.Module]
    batch_dim: int
    n: int | None = None  # None if the input has no such axis.
    # The sequence numbers of the nodes that each module made, innermost module first.
    spans: list[tuple[range, weakref.ref[nn.Module]]] = field(default_factory=list)


class Entry(NamedTuple):
    """The first node computed from something that the model's input led to."""

    call: Call
    output: int
    trace: Trace


class Returned(NamedTuple):
    """A node whose output the model returned."""

    call: Call
    output: int


class Scored(NamedTuple):
    """The node returned by an extended loss, and the nodes of its arguments."""

    arguments: list[Node]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, Distribution):
        yield from tensors_in(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, entry.name, None) for entry in dataclasses.fields(value)])


def note(node: Node, content: Entry | Returned | Scored) -> None:
    node.metadata.setdefault(NOTES, []).append(content)


def _made_since(tensor: Tensor, start: int) -> Iterator[Tensor]:
    """Yield the tensor if a new node made it, and its base too: an in-place change drops a view's own node."""
    base = base_of(tensor)
    same = base is not None and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    for candidate in (tensor, base) if same else (tensor,):
        if candidate is not None and candidate.grad_fn is not None and sequence_number(candidate.grad_fn) >= start:
            yield candidate


class Recorder(TorchFunctionMode):
    """Watches one `Call`."""

    def __init__(self, root: nn.Module, batch_dim: int, arguments: tuple, frame: FrameType) -> None:
        super().__init__()
        self.call, self.frame, self.tracker = Call(weakref.ref(root), batch_dim), frame, Tracker()
        self.open: list[tuple[nn.Module, int]] = []
        inputs = list(tensors_in(arguments))
        for tensor in inputs:
            if not isinstance(tensor, nn.Parameter):
                self.tracker[tensor] = LOST
        if isinstance(packed := next(iter(arguments[0]), None), PackedSequence):
            self.call.n = int(packed.batch_sizes[0])
        elif inputs and not inputs[0].is_nested and -inputs[0].ndim <= batch_dim < inputs[0].ndim:
            shape = tuple(inputs[0].shape)
            self.call.n, self.call.batch_dim = shape[batch_dim], batch_dim % len(shape)
            layout = along(len(shape), self.call.batch_dim, self.call.n)
            self.tracker[inputs[0]] = Trace(shape, lambda: layout, axis=self.call.batch_dim)

    def is_running(self) -> bool:
        """Hooks do not hear of a KeyboardInterrupt, so ask the stack."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self.frame:
            frame = frame.f_back
        return frame is not None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        run = exposed(unfused(func, args), args)
        if not self.tracker.traces_among(args, kwargs):
            return run(*args, **kwargs)
        start = next_sequence_number()
        result = run(*args, **kwargs)
        for tensor, trace in list(self.tracker.results(func, args, kwargs, result)):
            if not (entries := list(_made_since(tensor, start))):
                self.tracker[tensor] = trace
            for entry in entries:
                viewed = trace if entry is tensor else trace.viewed(tuple(entry.shape))
                note(entry.grad_fn, Entry(self.call, entry.output_nr, viewed))
        return result

    def note_outputs(self, output: Any, start: int) -> None:
        for tensor in tensors_in(output):
            for returned in _made_since(tensor, start):
                note(returned.grad_fn, Returned(self.call, returned.output_nr))
