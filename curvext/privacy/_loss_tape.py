"""Taping the code between a private model's outputs and its losses, which no hook encloses.

The graph forgets where a detached value came from. So the outputs, and all that is made of them, have a class that
hears of each call, until the backward pass. The tape holds none of their values.
"""

import re
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from curvext._engine import (
    is_inside_function,
    is_transforming,
    never_compiled,
    next_sequence_number,
    running_function,
    substituted,
    tree_leaves,
    version_of,
)
from curvext.privacy._readings import READS, Readings, Suspect

_MOST_PASSES = 64  # An output that no backward pass has asked for by then is let go.
_READS_NO_VALUE = re.compile(r"new_(zeros|ones|full|empty)|\w+_like|__get__")
_WRITES = re.compile(r"__(setitem|i[a-z]+)__|\w*[^_]_")
_VIEWS = "data", "T", "mT"  # The properties that hold a tensor's values.


@dataclass(eq=False)
class TapedPass:
    """A forward pass whose outputs are followed."""

    number: int = field(default_factory=count().__next__)
    readings: Readings = field(default_factory=Readings)


@dataclass(eq=False)
class Provenance:
    """How a tensor came about.

    Attributes:
        first_pass: The earliest forward pass that it comes from.
        has_left: Whether it depends on a value that was taken off the graph.
        hooks: The user's hooks on its gradient.
    """

    first_pass: TapedPass
    has_left: bool
    parents: list["Provenance"]
    number: int = field(default_factory=count().__next__, kw_only=True)
    hooks: list[tuple[Callable, RemovableHandle]] = field(default_factory=list, kw_only=True)

    @property
    def active_hooks(self) -> list[Callable]:
        return [hook for hook, handle in self.hooks if handle.id in (handle.hooks_dict_ref() or ())]


@dataclass(eq=False)
class Given(Provenance):
    """An output of the model, or of an autograd function, for which a value can be made up.

    Attributes:
        node: The sequence number of its node, if known.
        fed: What the model was given for its samples, if that was taped too, with their axis.
        applied: The autograd function with its arguments, if it may be applied again. Without it, a function has
            passed on its one parent as it was.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    node: int | None = None
    fed: tuple[Provenance, int] | None = None
    applied: tuple[Callable, tuple] | None = None


@dataclass(eq=False)
class Made(Provenance):
    """A result of a call. Its arguments hold a `Provenance` in place of each taped tensor."""

    func: Callable
    arguments: tuple[tuple, dict]
    position: int
    has_graph: bool
    is_written: bool
    suspects: list[Suspect]


_origins: dict[int, tuple[weakref.ref[Tensor], Provenance]] = {}


class TapedTensor(Tensor):
    """A plain tensor for as long as a function runs on it, so that all functions treat it as one."""

    @classmethod
    @never_compiled  # Compiled code would escape the tape.
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        taped = list(_taped_in((args, kwargs)))
        for tensor in taped:
            tensor.__class__ = Tensor
        try:
            return _run(func, args, kwargs, taped)
        finally:
            for tensor in (tensor for tensor in taped if id(tensor) in _origins):
                tensor.__class__ = TapedTensor


def _taped_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) is TapedTensor:
            yield item
        elif isinstance(item, list | tuple | dict | slice):
            yield from _taped_in(item)


def _run(func: Callable, args: tuple, kwargs: dict, taped: list[Tensor]) -> Any:
    parents = {id(tensor): origin for tensor in taped if (origin := origin_of(tensor))}
    if not parents or not _reads_values(func):
        return func(*args, **kwargs)
    target = args[0] if args and isinstance(args[0], Tensor) and not args[0].is_inference() else None
    version = None if target is None else version_of(target)
    stand_ins: dict[int, Provenance | Tensor] = {**parents}
    if target is not None and id(target) not in parents and _WRITES.fullmatch(getattr(func, "__name__", "")):
        stand_ins[id(target)] = target.detach().clone()
    returned = func(*args, **kwargs)
    first_pass = min((origin.first_pass for origin in parents.values()), key=attrgetter("number"))
    if func is Tensor.register_hook and _package_of(hook := [*args, *kwargs.values()][1]) != "torch":
        parents[id(args[0])].hooks.append((hook, returned))
    if func in READS and not is_inside_function():
        first_pass.readings.note(args[0], getattr(parents[id(args[0])], "func", None))
    is_written = target is not None and version_of(target) != version
    results = [target] if is_written else returned if isinstance(returned, list | tuple) else [returned]
    arguments = None
    for position, result in enumerate(results):
        if not _can_be_taped(result) or (result is target and not is_written) or is_transforming():
            continue
        if is_inside_function():
            _tape(result, _of_function(result, [*parents.values()], first_pass) if result.is_floating_point() else None)
            continue
        if arguments is None:
            arguments = substituted((args, kwargs), lambda t: stand_ins.get(id(t), t.detach()), Tensor)
            suspects = first_pass.readings.suspects(func, args, kwargs, origin_of)
        has_graph = result.requires_grad
        has_left = not has_graph or any(origin.has_left for origin in parents.values())
        call = func, arguments, position, has_graph, is_written, suspects
        _tape(result, Made(first_pass, has_left, [*parents.values()], *call))
    return returned


def _package_of(code: Callable) -> str:
    """Torch's own hooks and functions serve its wrappers, which must not hear of an experiment."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]


def _of_function(result: Tensor, parents: list[Provenance], first_pass: TapedPass) -> Given:
    given = Given(first_pass, False, parents, result.shape, result.dtype, result.device, next_sequence_number() - 1)
    # Only a function's first call finds its arguments as they came.
    if earlier := [each for each in parents if type(each) is Given and each.node == given.node and each.applied]:
        given.parents, given.applied = earlier[0].parents, earlier[0].applied
    elif (running := running_function()) and _package_of(running[0]) != "torch":
        args = substituted(running[1], lambda tensor: origin_of(tensor) or tensor.detach(), Tensor)
        given.parents = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Provenance)]
        given.applied = running[0].apply, args
    given.has_left = any(parent.has_left for parent in given.parents)
    return given


def _reads_values(func: Any) -> bool:
    is_view = getattr(getattr(func, "__self__", None), "__name__", "") in _VIEWS
    return is_view or not _READS_NO_VALUE.fullmatch(getattr(func, "__name__", ""))


def _can_be_taped(value: Any) -> TypeGuard[Tensor]:
    return type(value) in (Tensor, TapedTensor) and value.layout == torch.strided and not value.is_nested


def _tape(tensor: Tensor, origin: Provenance | None) -> None:
    key = id(tensor)
    if origin is None:
        _origins.pop(key, None)
    else:
        _origins[key] = weakref.ref(tensor, lambda _: _origins.pop(key, None)), origin
    tensor.__class__ = Tensor if origin is None else TapedTensor


def origin_of(tensor: Tensor) -> Provenance | None:
    return found[1] if (found := _origins.get(id(tensor))) else None


def begin_tape(outputs: Collection[tuple[Tensor, int]], fed: tuple[Provenance, int] | None) -> None:
    """Tape from these outputs on. Each comes with the sequence number of its node."""
    this = TapedPass()
    if this.number % _MOST_PASSES == 0:
        _let_go(lambda other: other.number < this.number - _MOST_PASSES)
    for tensor, node in outputs:
        if _can_be_taped(tensor) and tensor.is_floating_point():
            _tape(tensor, Given(this, False, [], tensor.shape, tensor.dtype, tensor.device, node, fed))


def take_origin(tensor: Tensor) -> Provenance | None:
    """Make one tensor plain again."""
    if origin := origin_of(tensor):
        _tape(tensor, None)
    return origin


def end_tape(last: Provenance) -> None:
    """Make all tensors plain again that come from the same forward passes."""
    passes = {origin.first_pass for origin in history(last)}
    _let_go(passes.__contains__)


def _let_go(is_over: Callable[[TapedPass], bool]) -> None:
    for reference, origin in list(_origins.values()):
        if is_over(origin.first_pass) and (tensor := reference()) is not None:
            _tape(tensor, None)


def history(last: Provenance, enters_functions: bool = True) -> list[Provenance]:
    """Return all that led to a tensor, in order."""
    found, stack = {last}, [last]
    while stack:
        origin = stack.pop()
        new = [
            parent for parent in origin.parents if parent not in found and (enters_functions or type(origin) is Made)
        ]
        found.update(new)
        stack += new
    return sorted(found, key=lambda origin: origin.number)
