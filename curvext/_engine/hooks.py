"""`extend`, and the two hooks that it adds to every module.

Pickled models name `Extended`, `before_forward` and `after_forward` by this module's path, so they must stay here.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from curvext._engine.results import remove_all_results
from curvext._record.marks import MARK, Extended
from curvext._record.recorder import Recorder, Scored, note, tensors_in
from curvext._rules.user import tap
from curvext._torch.modes import leave_mode
from curvext._torch.modules import Loss
from curvext._torch.nodes import next_sequence_number
from curvext._torch.state import is_transforming

M = TypeVar("M", bound=nn.Module)


class _State(threading.local):
    """What this thread is recording."""

    recorder: Recorder | None = None
    disabled = False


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
    if not isinstance(batch_dim, int | None):
        raise TypeError(f"batch_dim must be an integer, not {batch_dim!r}.")
    for name, part in module.named_modules():
        if part is not module and isinstance(part, torch.jit.ScriptModule):  # It takes no hooks, and needs none.
            continue
        mark = vars(part).get(MARK)
        handles = mark.handles if mark else _add_hooks(part)
        is_model = part is module and (mark is None or mark.model is not None)
        axis = (mark.batch_dim if mark else 0) if batch_dim is None else batch_dim
        vars(part)[MARK] = Extended(part if is_model else None, axis, handles)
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


@contextmanager
def disable() -> Iterator[None]:
    """Keep extended modules from recording anything, in this thread. They run exactly as plain ones do."""
    with _recording(False):
        yield


@contextmanager
def _recording(enabled: bool) -> Iterator[None]:
    before, _state.disabled = _state.disabled, not enabled
    try:
        yield
    finally:
        _state.disabled = before


@contextmanager
def extended(model: nn.Module) -> Iterator[None]:
    """Record the model's forward passes for a while, whether or not it is extended."""
    plain = [] if MARK in vars(model) else [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    plain = [part for part in plain if MARK not in vars(part)]
    for part in plain:
        vars(part)[MARK] = Extended(part if part is model else None, 0, _add_hooks(part))
    try:
        with _recording(True):
            yield
    finally:
        for part in plain:
            _remove_hooks(part)


def _steps_aside() -> bool:
    if torch.compiler.is_compiling():
        return True
    return _state.disabled or is_transforming() or torch.jit.is_tracing()


def before_forward(module: nn.Module, args: tuple, kwargs: dict) -> None:
    if _steps_aside():
        return
    recorder = _state.recorder
    if recorder and not recorder.is_running():
        leave_mode(recorder)
        recorder = _state.recorder = None
    if recorder is None:
        if not torch.is_grad_enabled() or (isinstance(module, Loss) and not _has_parameters(module)):
            return
        recorder = _state.recorder = Recorder(module, vars(module)[MARK].batch_dim, (args, kwargs), sys._getframe(1))
        recorder.__enter__()
    recorder.open.append((module, next_sequence_number()))


def after_forward(module: nn.Module, args: tuple, kwargs: Any, output: Any = None) -> Any:
    if _steps_aside():
        return None
    recorder = _state.recorder
    if isinstance(module, Loss):
        _note_loss((args, kwargs), output)
    if not recorder or not recorder.open or recorder.open[-1][0] is not module:
        return None
    start = recorder.open.pop()[1]
    if is_root := not recorder.open:
        leave_mode(recorder)
        _state.recorder = None
    output = tap(module, args, output, start)
    recorder.call.spans.append((range(start, next_sequence_number()), weakref.ref(module)))
    if is_root and _is_custom_loss(module, output):
        _note_loss((args, kwargs), output)
    elif is_root:
        recorder.note_outputs(output, start)
    return output


def _is_custom_loss(module: nn.Module, output: Any) -> bool:
    return isinstance(output, Tensor) and output.ndim == 0 and not _has_parameters(module)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _note_loss(arguments: tuple, output: Any) -> None:
    if isinstance(output, Tensor) and output.grad_fn is not None:
        note(output.grad_fn, Scored([tensor.grad_fn for tensor in tensors_in(arguments) if tensor.grad_fn is not None]))
