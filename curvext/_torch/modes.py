"""Taking torch function modes off the stack out of turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode


class Interceptor(TorchFunctionMode):
    """A mode that takes over the user's backward passes. It must not see curvext's own."""


def _replace_stack(change: Callable[[list], list]) -> list:
    before = _get_current_function_mode_stack()
    for _ in before:
        _pop_mode()
    for mode in change(before):
        _push_mode(mode)
    return before


def leave_mode(mode: TorchFunctionMode) -> None:
    """Remove a mode, even if an interrupted forward pass has left another on top of it."""
    _replace_stack(lambda stack: [other for other in stack if other is not mode])


@contextmanager
def unintercepted() -> Iterator[list]:
    """Suspend the interceptors, and yield them, outermost first."""
    before = _replace_stack(lambda stack: [mode for mode in stack if not isinstance(mode, Interceptor)])
    try:
        yield [mode for mode in before if isinstance(mode, Interceptor)]
    finally:
        _replace_stack(lambda stack: before)
