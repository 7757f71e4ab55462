"""`extend`, and the two hooks that it adds to every module.

Pickled models name `Extended`, `before_forward` and `after_forward` by this module's path, so they must stay here.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.checkpoints import is_recomputing
from curvext._engine.base.torch.modes import leave_mode, push_mode, unintercepted
from curvext._engine.base.torch.modules import Loss, modules_of, parameters_in
from curvext._engine.base.torch.nodes import next_sequence_number
from curvext._engine.base.torch.state import is_transforming, without_compiler
from curvext._engine.plan.rules.user import tap
from curvext._engine.run.results import remove_all_results
from curvext._engine.samples.record.inputs import state, stated_layouts, tensors_in
from curvext._engine.samples.record.marks import MARK, CallWatcher, Extended
from curvext._engine.samples.record.notes import Scored, note
from curvext._engine.samples.record.recorder import Recorder

M = TypeVar("M", bound=nn.Module)


class _State(threading.local):
    """What this thread is recording."""

    recorder: Recorder | None = None

    def __init__(self) -> None:
        self.switches = [False]  # The last one says whether recording is disabled.


_state = _State()


def extend(module: M, debug: bool = False, use_converter: bool = False, *, batch_dim: int | None = None) -> M:
    """Prepare a model or a loss for `extract`, in place, and return it. Doing so twice changes nothing.

    Args:
        module: Any module. Extending the loss is optional.
        debug: Print the name of each module that is extended.
        use_converter: Has no effect, since no model needs converting. It lets BackPACK scripts run.
        batch_dim: The axis of the model's first tensor argument that counts the samples. By default 0, or
            what an earlier call set.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"extend takes an nn.Module, not {type(module).__name__}. A loss function needs no extending.")
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "A scripted module takes no hooks and hides its forward pass. Extend the module that it was scripted from."
        )
    if not isinstance(batch_dim, int | None):
        raise TypeError(f"batch_dim must be an integer, not {batch_dim!r}.")
    for name, part in module.named_modules():
        if part is not module and isinstance(part, torch.jit.ScriptModule):  # It takes no hooks, and needs none.
            continue
        mark = vars(part).get(MARK)
        handles = mark.handles if mark else _add_hooks(part)
        is_model = part is module and (mark is None or mark.model is not None)
        axis = (mark.batch_dim if mark else 0) if batch_dim is None else batch_dim
        renewed = vars(part)[MARK] = Extended(part if is_model else None, axis, handles)
        if mark and mark.watcher:
            renewed.watcher, renewed.is_quiet = mark.watcher, mark.is_quiet
        if debug:
            print(f"Extended {name or 'the root'}: {type(part).__name__}")
    return module


def _add_hooks(module: nn.Module) -> list[RemovableHandle]:
    return [
        module.register_forward_pre_hook(before_forward, with_kwargs=True, prepend=True),
        module.register_forward_hook(after_forward, with_kwargs=True, always_call=True),
    ]


def unextend(module: M) -> M:
    """Remove the hooks and every result from a module, in place, and return it."""
    for part in module.modules():
        _remove_hooks(part)
    for parameter in module.parameters():
        remove_all_results(parameter)
    return module


def _remove_hooks(module: nn.Module) -> None:
    if mark := vars(module).pop(MARK, None):
        for handle in mark.handles:
            handle.remove()


class _Switch(ContextDecorator):
    """Turns recording on or off in this thread. It may be entered any number of times."""

    def __init__(self, disabled: bool) -> None:
        self._disabled = disabled

    def __enter__(self) -> None:
        _state.switches.append(self._disabled)

    def __exit__(self, *error: object) -> None:
        _state.switches.pop()


def disable() -> _Switch:
    """Keep extended modules from recording anything, in this thread. They run exactly as plain ones do."""
    return _Switch(disabled=True)


@contextmanager
def samples(inputs: Any, owners: Tensor | None = None, *, count: int | None = None) -> Iterator[None]:
    """A context around a forward pass, or inside a `forward`, that says what the samples are.

    `inputs` are followed through all code in the block. Row n of each result then belongs to sample n.

    Args:
        inputs: A tensor, whose rows are the samples, or a list with one tensor for each sample.
        owners: Integers whose shape begins that of `inputs`. They name the sample of each entry, so that a sample
            can be a graph's nodes, a pair of rows, or one of the documents in a row.
        count: The number of samples N. By default the largest owner plus one. A sample that owns nothing gets zeros.
    """
    if _steps_aside() or _state.switches[-1]:
        _ = isinstance(owners, Tensor), bool(count)  # A compiled step is guarded only on what is read.
        yield
        return
    with unintercepted():
        stated = stated_layouts(inputs, owners, count)
    if recorder := _running():
        recorder.wake()
        recorder.stir()
        with unintercepted():
            state(recorder.tracker, *stated)
        yield
        return
    recorder = _state.recorder = Recorder(_state.recorder, is_recomputing(), is_block=True)
    try:
        state(recorder.tracker, *stated)
        push_mode(recorder)
        yield
    finally:
        _close(recorder)


@contextmanager
def extended(model: nn.Module) -> Iterator[None]:
    """Record the model's forward passes for a while, whether or not it is extended."""
    plain = [] if MARK in vars(model) else [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    plain = [part for part in plain if MARK not in vars(part)]
    for part in plain:
        vars(part)[MARK] = Extended(part if part is model else None, 0, _add_hooks(part))
    try:
        with _Switch(disabled=False), without_compiler():
            yield
    finally:
        for part in plain:
            _remove_hooks(part)


@contextmanager
def afresh() -> Iterator[None]:
    """Record forward passes on their own, though the caller may be inside a `samples` block."""
    outer, _state.recorder = _state.recorder, None
    try:
        with unintercepted(), _Switch(disabled=False):
            yield
    finally:
        _state.recorder = outer


def _steps_aside() -> bool:
    return torch.compiler.is_compiling() or is_transforming() or torch.jit.is_tracing()


def _running() -> Recorder | None:
    """Return the recorder of the forward pass that the caller is part of."""
    while (recorder := _state.recorder) is not None and not recorder.is_running():
        _close(recorder)
    return recorder if recorder is not None and recorder.is_recomputation == is_recomputing() else None


def _close(recorder: Recorder) -> None:
    recorder.close()
    _state.recorder = recorder.outer


def _is_disabled(mark: Extended) -> bool:
    if (disabled := _state.switches[-1]) == mark.was_disabled:
        return disabled
    if torch.is_grad_enabled() and not is_recomputing():
        mark.was_disabled = disabled
    return mark.was_disabled if torch.is_grad_enabled() else disabled


def before_forward(module: nn.Module, args: tuple, kwargs: dict) -> None:
    if is_dynamo_compiling() or is_transforming():
        return
    mark, recorder = module.__dict__[MARK], _state.recorder
    if recorder and not (_state.switches[-1] or mark.was_disabled) and recorder.passes(module, mark, args, kwargs):
        return
    if _steps_aside() or _is_disabled(mark):
        return
    recorder = _running()
    if recorder is None or not recorder.open:
        if isinstance(module, Loss) and not _has_parameters(module):
            return
        if recorder is None:
            if not torch.is_grad_enabled():
                return
            recorder = _state.recorder = Recorder(_state.recorder, is_recomputing())
    recorder.enter(module, mark, args, kwargs, sys._getframe(1))
    if len(recorder.open) == 1 and (watcher := _watcher_of(module, recorder)):
        with unintercepted():
            watcher.begin(recorder, module, args, kwargs)


def _watcher_of(module: nn.Module, recorder: Recorder) -> CallWatcher | None:
    reference = module.__dict__[MARK].watcher
    return None if reference is None or recorder.is_recomputation else reference()


def after_forward(module: nn.Module, args: tuple, kwargs: Any, output: Any = None) -> Any:
    if is_dynamo_compiling() or is_transforming():
        return None
    recorder = _state.recorder
    if isinstance(module, Loss) and not _state.switches[-1] and not _steps_aside():
        _note_loss((args, kwargs), output)
    if recorder is None or not recorder.open or recorder.open[-1][0] is not module:
        return None
    start = recorder.leave(module.__dict__[MARK])
    output = tap(module, args, output, start)
    recorder.call.spans.append((start, next_sequence_number(), weakref.ref(module)))
    if not recorder.open and (watcher := _watcher_of(module, recorder)):
        with unintercepted():
            watcher.end(recorder, output)
    if not recorder.open and recorder.is_block:
        with unintercepted():
            _note_result(recorder, module, (args, kwargs), output)
    elif not recorder.open:
        leave_mode(recorder)
        try:
            _note_result(recorder, module, (args, kwargs), output)
        finally:
            recorder.tracker.close()
            _state.recorder = recorder.outer
    return output


def _note_result(recorder: Recorder, root: nn.Module, arguments: tuple, output: Any) -> None:
    if _is_custom_loss(root, output):
        _note_loss(arguments, output)
    else:
        recorder.note_outputs(output)


def _is_custom_loss(module: nn.Module, output: Any) -> bool:
    return isinstance(output, Tensor) and output.ndim == 0 and not _has_parameters(module)


def _has_parameters(module: nn.Module) -> bool:
    return bool(parameters_in(modules_of([module])))


def _note_loss(arguments: tuple, output: Any) -> None:
    if isinstance(output, Tensor) and output.grad_fn is not None:
        note(output.grad_fn, Scored([tensor.grad_fn for tensor in tensors_in(arguments) if tensor.grad_fn is not None]))
