"""The state in Python that a trace has baked in: modes, hooks, a temperature in a closure, which tensors are used."""

import random
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from operator import attrgetter, getitem, is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from curvext._engine.base.torch.modules import IDLE_TABLES

_DEEPEST = 4  # Steps from a module or a function to a value that it may read.
_LONGEST = 1000  # Items of a container. A longer one is data.
_LIBRARIES = "torch", "curvext", "logging", "builtins"
_facts = attrgetter("requires_grad", "dtype", "shape", "device")


class Snapshot:
    """All that can be reached from some modules, functions and other objects in a few steps, as it is now."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._containers: list[Any] = []
        self._places: list[tuple[Any, Any]] = []  # Of tensors and of globals, which must stay the same objects.
        self._cells: list[CellType] = []
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        for holder in holders:
            self._visit(holder, 0)
        del self._seen
        self._copies = [container.copy() for container in self._containers]
        self._tables, self._keys = [table for table, _ in self._places], [key for _, key in self._places]
        self._objects, self._facts = self._current(), list(map(_facts, self.tensors))

    def _current(self) -> list:
        return [*map(getitem, self._tables, self._keys), *(cell.cell_contents for cell in self._cells)]

    def holds(self) -> bool:
        with suppress(LookupError, ValueError, RuntimeError):  # Something is gone, or an array has been replaced.
            same = all(map(is_, self._current(), self._objects)) and self._containers == self._copies
            return same and list(map(_facts, self.tensors)) == self._facts
        return False

    def restore(self) -> None:
        for container, copy in zip(self._containers, self._copies):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)
        for table, key, value in zip(self._tables, self._keys, self._objects):
            table[key] = value
        for cell, value in zip(self._cells, self._objects[len(self._tables) :]):
            cell.cell_contents = value

    def _visit(self, value: Any, depth: int) -> None:
        if (
            id(value) in self._seen
            or depth > _DEEPEST
            or isinstance(value, str | int | float | type | ModuleType | None)
        ):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self._seen.update(
                (id(table), table) for name in IDLE_TABLES if (table := vars(value).get(name)) is not None
            )
            self._visit(vars(value), 0)
            self._visit_function(getattr(type(value), "forward", None), 1)
        elif isinstance(value, dict | list | set | tuple):
            self._visit_container(value, depth)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), depth)
        elif isinstance(value, MethodType):
            self._visit((value.__self__, value.__func__), depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif hasattr(value, "__dict__") and not _is_of_a_library(type(value)):
            self._visit(vars(value), depth)

    def _visit_container(self, container: Any, depth: int) -> None:
        if len(container) > _LONGEST and depth > 1:
            return
        if not isinstance(container, tuple):
            self._containers.append(container)
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(item, Tensor) and isinstance(container, dict | list):
                self._places.append((container, key))
            self._visit(item, depth + 1)

    def _visit_function(self, function: Any, depth: int) -> None:
        if not isinstance(function, FunctionType) or _is_of_a_library(function):
            return
        if self._seen.setdefault(id(function.__code__), function) is function and id(function.__dict__) in self._seen:
            return
        self._seen[id(function.__dict__)] = function
        names = [name for name in function.__code__.co_names if name in function.__globals__]
        cells = [cell for cell in function.__closure__ or () if cell != CellType()]
        self._places += [(function.__globals__, name) for name in names]
        self._cells += cells
        for value in (*map(function.__globals__.get, names), *(cell.cell_contents for cell in cells)):
            self._visit(value, depth + 1)


def _is_of_a_library(kind: Any) -> bool:
    return (kind.__module__ or "").partition(".")[0] in _LIBRARIES


def python_generators() -> tuple:
    """Return a value that changes with each draw from Python's or NumPy's global generator."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest
