"""The torch function mode that watches a forward pass."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from curvext._engine.base.torch.checkpoints import is_checkpointing, is_recomputing
from curvext._engine.base.torch.modes import Interceptor, leave_mode, pop_if_on_top, push_mode
from curvext._engine.base.torch.nodes import next_sequence_number
from curvext._engine.base.torch.state import is_inside_function
from curvext._engine.samples.record.head import chunked_head, is_chunked_head
from curvext._engine.samples.record.in_place import EXPOSED
from curvext._engine.samples.record.inputs import seed_arguments, tensors_in
from curvext._engine.samples.record.marks import Extended
from curvext._engine.samples.record.masks import masks_among
from curvext._engine.samples.record.notes import Call, Returned, note
from curvext._engine.samples.record.recurrent import UNFUSED
from curvext._engine.samples.record.tracker import Tracker, same_elements

# Each takes a call, and returns what to run in its place or else None.
_REWRITES: dict[Callable, Callable[[Callable, tuple], Callable | None]] = {**EXPOSED, **UNFUSED}
_SETITEM = Tensor.__setitem__
_UNUSUAL = {*_REWRITES, _SETITEM, Tensor.register_hook}
_SEQUENCES, _PROPERTIES = {list, tuple}, {torch.dtype, torch.device, torch.Size, int, bool}


class Recorder(Interceptor):
    """Watches one `Call`.

    A mode adds a tenth to a step on a deep model. So it rests inside a module that gets no traced argument and
    gave it nothing to do before.

    Attributes:
        open: The modules that are running: each with its frame, its first sequence number and the count of events.
        outer: The recorder to go back to.
    """

    def __init__(self, outer: "Recorder | None", is_recomputation: bool, is_block: bool = False) -> None:
        super().__init__()
        self.outer, self.is_recomputation, self.is_block = outer, is_recomputation, is_block
        self.call = Call()
        self.tracker = Tracker(self.call)
        self.open: list[tuple[nn.Module, FrameType | None, int, int]] = []
        self._events = self._rests_at = 0  # The depth of the module in which it rests, from 1.
        self._given: list = []

    def is_running(self) -> bool:
        """Hooks do not hear of a KeyboardInterrupt, so ask the stack."""
        while self.open:
            frame: FrameType | None = sys._getframe(2)
            wanted = self.open[-1][1] or next(entry[1] for entry in reversed(self.open) if entry[1])
            while frame is not None and frame is not wanted:
                frame = frame.f_back
            if frame is not None:
                return True
            if self._rests_at == len(self.open):
                self.wake()
            self.open.pop()
        return self.is_block

    def enter(self, module: nn.Module, mark: Extended, args: tuple, kwargs: dict, frame: FrameType) -> None:
        mark.caller = id(self.open[-1][0]) if self.open else 0
        if not self.open:
            self.call.roots.append(weakref.ref(module))
            was_on = pop_if_on_top(self)
            seed_arguments(self.tracker, module, args, kwargs, mark.batch_dim)
            self._given = [tensor.grad_fn for tensor in tensors_in((args, kwargs))]
            if was_on or not self.is_block:
                push_mode(self)
        self._descend(module, mark, args, kwargs, frame)

    def passes(self, module: nn.Module, mark: Extended, args: tuple, kwargs: dict) -> bool:
        """Enter a module without asking the stack, if the open one has called it before. Most go this way."""
        if not self.open or mark.caller != id(self.open[-1][0]):
            return False
        if self._rests_at:
            self.open.append((module, None, next_sequence_number(), -1))
        elif self.is_recomputation == is_recomputing():
            self._descend(module, mark, args, kwargs, None)
        else:
            return False
        return True

    def _descend(self, module: nn.Module, mark: Extended, args: tuple, kwargs: dict, frame: FrameType | None) -> None:
        if self.open and not self._rests_at and mark.is_quiet.get(module.training):
            traced, given = self.tracker.traced, tensors_in((args, kwargs) if kwargs else args)
            if traced.keys().isdisjoint(map(id, given)) and pop_if_on_top(self):
                self._rests_at = len(self.open) + 1
        if not self._rests_at and (kwargs or len(args) > 1 or not self.open):
            self.call.masks += list(masks_among(module, args, kwargs, self.tracker.trace_of, self.call.masks))
        self.open.append((module, frame, next_sequence_number(), -1 if self._rests_at else self._events))

    def leave(self, mark: Extended) -> int:
        """Return the first sequence number of the module that has ended."""
        module, _, start, events = self.open.pop()
        if self._rests_at > len(self.open):
            self.wake()
        if events >= 0:
            mark.is_quiet[module.training] = events == self._events and mark.is_quiet.get(module.training, True)
        return start

    def wake(self) -> None:
        if self._rests_at:
            self._rests_at = 0
            push_mode(self)

    def stir(self) -> None:
        """Count something that the running modules did and that had to be seen."""
        self._events += 1

    def close(self) -> None:
        leave_mode(self)
        self.tracker.close()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if kwargs or func in _UNUSUAL:
            return self._record(func, args, kwargs or {})
        traced = self.tracker.traced
        for argument in args:
            if id(argument) in traced or (argument.__class__ in _SEQUENCES and traced.keys() & map(id, argument)):
                return self._record(func, args, {})
        result = func(*args)  # Most calls only take activations to an activation, or read a property.
        if not (result.requires_grad if result.__class__ is Tensor else result.__class__ in _PROPERTIES):
            self._follow(func, args, {}, result, next_sequence_number())
        return result

    def _record(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if is_chunked_head(func, args, kwargs):
            self.stir()
            with self:
                return chunked_head(*args, **kwargs)
        start, run = next_sequence_number(), func
        if func in _REWRITES and self._is_seen_again(func) and (rewritten := _REWRITES[func](func, args)):
            run, self._events = rewritten, self._events + 1
        returned = run(*args, **kwargs)
        self._follow(func, args, kwargs, args[0] if func is _SETITEM else returned, start)
        return returned

    def _follow(self, func: Callable, args: tuple, kwargs: dict, result: Any, start: int) -> None:
        if func is Tensor.register_hook:
            self.call.off_graph.append(func)
        if not isinstance(result, (Tensor, tuple, list)) or type(result) is torch.Size or torch.compiler.is_compiling():
            return
        is_followed = self.tracker.follow(func, args, kwargs, result, start)
        self._events += is_followed
        if is_inside_function():
            self.call.in_functions.add(func)
        elif is_followed:
            self.call.off_graph.append(func)

    def _is_seen_again(self, func: Callable) -> bool:
        """A checkpoint must find the same operations when it runs again, and then only modules are watched."""
        is_own_call = bool(self.open) and isinstance(self.open[-1][0], nn.RNNBase | nn.RNNCellBase)
        return is_own_call or func not in UNFUSED or not is_checkpointing()

    def note_outputs(self, output: Any) -> None:
        tensors = tensors_in(output)
        if devices := {tensor.device for tensor in tensors if not tensor.is_cpu}:
            accelerator = torch.accelerator.current_accelerator()
            self.call.streams += [
                torch.accelerator.current_stream(d) for d in devices if accelerator and d.type == accelerator.type
            ]
        for tensor in tensors:
            self.tracker.find(tensor)
            if not tensor.is_nested:
                for returned in same_elements(tensor):
                    if returned.grad_fn is not None and not any(returned.grad_fn is node for node in self._given):
                        note(returned.grad_fn, Returned(self.call, returned.output_nr))
        self._given = []
