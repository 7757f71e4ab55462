"""A tape of the calls that lead from the model's input to the autograd graph.

`ids.flatten()` and `ids.T.flatten()` lead to the same graph, so only the forward pass can tell them apart. It notes
shapes and arguments, and no activations. Layouts are worked out from the tape when a pass extracts.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.base.torch.tensors import version_of
from curvext._engine.graph.ops import Shape
from curvext._engine.samples.owners import Owners


class Confidence(IntEnum):
    """How sure it is that an input holds the samples. The lower one wins."""

    DEFINING = 0  # The first input, or a stated one.
    SAME_LENGTH = 1
    OTHER = 2


class InputLayout(NamedTuple):
    """The layout that a tensor has from an input."""

    owners: Owners
    confidence: Confidence


class Trace:
    """Stands for a tensor that was computed from an input. By itself, it is one whose layout is lost.

    Attributes:
        confidence: The best among the inputs that it comes from.
        is_detached: Whether it comes from a graph, which it keeps alive.
    """

    parents: Sequence["Trace"] = ()
    confidence, is_detached = Confidence.OTHER, False
    layout: InputLayout | None = None
    is_read = False

    def derive(self, layout_in_graph: Callable[[GradientEdge], Owners | None]) -> InputLayout | None:
        """Return the layout. Those of the parents have been read."""
        return None

    def read(self, layout_in_graph: Callable[[GradientEdge], Owners | None]) -> InputLayout | None:
        stack: list[Trace] = [self]  # A frozen encoder's tape is longer than Python's stack is deep.
        while stack:
            if unread := [parent for parent in stack[-1].parents if not parent.is_read]:
                stack += unread
            elif not (trace := stack.pop()).is_read:
                trace.layout, trace.is_read = trace.derive(layout_in_graph), True
        return self.layout


class Input(Trace):
    """An argument of the model, or a tensor that `samples` was given."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.holds(Confidence.OTHER)

    def holds(
        self, confidence: Confidence, layout: Callable[[], Owners] | None = None, axis: int | None = None
    ) -> None:
        """`axis` is that of the samples, which the layout of a single sample does not show."""
        self.confidence, self._layout, self.axis = confidence, layout, axis

    def demote(self, confidence: Confidence) -> None:
        self.holds(confidence, *((self._layout, self.axis) if confidence < Confidence.OTHER else ()))

    def derive(self, layout_in_graph: Callable) -> InputLayout | None:
        return self._layout and InputLayout(self._layout(), self.confidence)  # type: ignore[return-value]


class Detached(Trace):
    """A tensor that left the graph: by `detach`, by a comparison, or under `no_grad`."""

    confidence, is_detached = Confidence.DEFINING, True

    def __init__(self, edge: GradientEdge) -> None:
        self._edge = edge

    def derive(self, layout_in_graph: Callable[[GradientEdge], Owners | None]) -> InputLayout | None:
        return (owners := layout_in_graph(self._edge)) and InputLayout(owners, self.confidence)  # type: ignore[return-value]


class Operand:
    """A tensor among the arguments of a call. `value` is kept only where it may decide the layout."""

    __slots__ = ("device", "dtype", "in_graph", "shape", "trace", "value", "version")

    def __init__(self, tensor: Tensor, shape: Shape, trace: Trace | None, value: Tensor | None) -> None:
        self.shape, self.dtype, self.device, self.trace, self.value = shape, tensor.dtype, tensor.device, trace, value
        self.in_graph, self.version = tensor.grad_fn is not None, 0 if value is None else version_of(value)

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"

    @property
    def layout(self) -> InputLayout | None:
        return self.trace.layout if self.trace else None

    @property
    def is_exact(self) -> bool:
        """Whether it holds integers or flags, as an index does."""
        return not (self.dtype.is_floating_point or self.dtype.is_complex)


class Result(Trace):
    """One result of a call, whose arguments hold an `Operand` for each tensor. `rule` derives its layout."""

    def __init__(
        self,
        rule: Callable[["Result"], InputLayout | None],
        func: Callable,
        arguments: tuple[tuple, dict[str, Any]],
        operands: Sequence[Operand],
        shape: Shape,
        position: int = 0,
    ) -> None:
        self.rule, self.func, (self.args, self.kwargs) = rule, func, arguments
        self.operands, self.shape, self.position = operands, shape, position
        self.parents = [operand.trace for operand in operands if operand.trace]
        self.confidence = min(parent.confidence for parent in self.parents)
        self.is_detached = any(parent.is_detached for parent in self.parents)

    def derive(self, layout_in_graph: Callable) -> InputLayout | None:
        if 0 in self.shape or not any(parent.layout for parent in self.parents):
            return None
        with torch.no_grad():
            layout = self.rule(self)
        return layout if layout and layout.owners.present else None

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        given = (self.kwargs[name] for name in names if name in self.kwargs)
        return self.args[position] if position < len(self.args) else next(given, default)

    def replay(self, stand_in: Callable[[Operand], Tensor]) -> Tensor:
        """Make the call again, on other tensors, and return this result."""
        args, kwargs = substituted(self.args, stand_in), substituted(self.kwargs, stand_in)
        returned = self.func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
        return args[0] if returned is None else returned if isinstance(returned, Tensor) else returned[self.position]

    def key(self) -> tuple:
        """Return all that a replay depends on, apart from the operands' values."""
        layouts = tuple(operand.layout for operand in self.operands)
        return self.func, repr((self.args, self.kwargs)), layouts, self.position


def substituted(value: Any, change: Callable[[Any], Any], kind: type | tuple[type, ...] = Operand) -> Any:
    """Change the items of one kind in nested arguments."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([substituted(item, change, kind) for item in value])
    return {name: substituted(item, change, kind) for name, item in value.items()} if type(value) is dict else value
