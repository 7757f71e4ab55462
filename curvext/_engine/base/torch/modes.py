"""Torch's modes, and taking them off the stack out of turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode

push_mode = _push_mode
push_operator_mode = torch._C._push_on_torch_dispatch_stack


class Interceptor(TorchFunctionMode):
    """A mode that watches the user's code. It must not see curvext's own."""


class OperatorMode(TorchDispatchMode):
    """Sees each call of an ATen operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first call would import the whole compiler.


class TracingMode(OperatorMode):
    """Writes the operators down, to be run again on other values."""


def pop_operator_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def operators_are_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def pop_if_on_top(mode: TorchFunctionMode) -> bool:
    depth = torch._C._len_torch_function_stack()
    if is_on_top := depth > 0 and torch._C._get_function_stack_at(depth - 1) is mode:
        _pop_mode()
    return is_on_top


def _replace_stack(change: Callable[[list], list]) -> list:
    before = _get_current_function_mode_stack()
    for _ in before:
        _pop_mode()
    for mode in change(before):
        _push_mode(mode)
    return before


def leave_mode(mode: TorchFunctionMode) -> None:
    """Remove a mode, even if an interrupted forward pass has left another on top of it."""
    if not pop_if_on_top(mode):
        _replace_stack(lambda stack: [other for other in stack if other is not mode])


@contextmanager
def unintercepted() -> Iterator[list]:
    """Suspend the interceptors, and yield them, outermost first."""
    before = _replace_stack(lambda stack: [mode for mode in stack if not isinstance(mode, Interceptor)])
    try:
        yield [mode for mode in before if isinstance(mode, Interceptor)]
    finally:
        _replace_stack(lambda stack: before)
