"""A model is extended, and kept from the compiler, only for the steps that are watched."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from curvext._engine import MARK, extend, is_inside_compiled_call, uncompiled, without_compiler

# The compiler's stance belongs to the process, and the steps of two models may overlap in any order.
_holders: set[object] = set()
_stance = ExitStack()


def _hold_compiler(holder: object) -> None:
    if not _holders:
        _stance.enter_context(without_compiler())
    _holders.add(holder)


def _release_compiler(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        _stance.close()


@contextmanager
def eagerly() -> Iterator[None]:
    _hold_compiler(holder := object())
    try:
        yield
    finally:
        _release_compiler(holder)


def wrapped_by(model: nn.Module) -> list[nn.Module]:
    """Return the model and each one inside its wrappers, the plain one last."""
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else uncompiled(model)
    return [model] if inner is model else [model, *wrapped_by(inner)]


class _Hook:
    """Calls a function. A copy does nothing, so the model can be saved at any time."""

    def __init__(self, function: Callable[[], None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._function:
            self._function()

    def __reduce__(self) -> tuple:
        return _Hook, ()


class _Loan:
    """Extends a plain model again and again, unless the user does so for good.

    In between its marks and hooks are set aside. In a deep model, making them anew costs more than a step.
    """

    def __init__(self, model: nn.Module, batch_dim: int | None) -> None:
        self._model, self._batch_dim = model, batch_dim
        self._parts: list[nn.Module] = []
        self._marks: list = []
        self._entries: list[tuple[dict, Any, Any]] = []  # Each table, key and value that `extend` has written.
        self._first: list[tuple[OrderedDict, int]] = []  # The hooks that run before the user's.

    def __enter__(self) -> None:
        parts = list(self._model.modules())
        if any(MARK in vars(part) for part in parts):
            extend(self._model, batch_dim=self._batch_dim)
            self._parts, self._entries = [], []
        elif parts != self._parts:
            self._extend(parts)
        else:
            for table, key, value in self._entries:
                table[key] = value
            for table, key in self._first:
                table.move_to_end(key, last=False)

    def _extend(self, parts: list[nn.Module]) -> None:
        extend(self._model, batch_dim=self._batch_dim)
        self._parts, self._marks = parts, [vars(part).get(MARK) for part in parts]
        self._entries = [(vars(part), MARK, mark) for part, mark in zip(parts, self._marks) if mark]
        for handle in (handle for mark in self._marks if mark for handle in mark.handles):
            tables = (reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref))
            self._entries += [(table, handle.id, table[handle.id]) for table in tables]
        self._first = [(mark.handles[0].hooks_dict_ref(), mark.handles[0].id) for mark in self._marks if mark]

    def __exit__(self, *error: object) -> None:
        if all(vars(part).get(MARK) is mark for part, mark in zip(self._parts, self._marks)):
            for table, key, _ in self._entries:
                table.pop(key, None)
        else:
            self._parts = []


class Recording:
    """Between `start` and `stop`, the model's forward passes can be followed.

    The compiler is off only while the model runs. But if compiled code calls the model, that is too late, and it is
    off throughout. The first call tells which.
    """

    def __init__(self, model: nn.Module, batch_dim: int | None) -> None:
        self._model, self._loan = model, _Loan(wrapped_by(model)[-1], batch_dim)
        self._undo = ExitStack()
        self._has_compiled_caller: bool | None = None

    def start(self) -> None:
        self._undo.enter_context(self._loan)
        self._undo.enter_context(self._model.register_forward_pre_hook(_Hook(self._enter), prepend=True))
        self._undo.enter_context(self._model.register_forward_hook(_Hook(self._leave), always_call=True))
        if self._has_compiled_caller is not False:
            _hold_compiler(self)

    def stop(self) -> None:
        self._undo.close()
        self._has_compiled_caller = bool(self._has_compiled_caller)
        _release_compiler(self)

    def _enter(self) -> None:
        if torch.is_grad_enabled():
            self._has_compiled_caller = self._has_compiled_caller or is_inside_compiled_call()
            _hold_compiler(self)

    def _leave(self) -> None:
        if self._has_compiled_caller is False:
            _release_compiler(self)
