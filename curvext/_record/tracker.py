"""Following the model's input through the operations that come before the autograd graph begins.

`ids.flatten()` and `ids.T.flatten()` lead to the same graph. Only the forward pass tells them apart.
Layouts are worked out lazily, so a forward pass that gets no extraction pays only for the notes.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvext._samples.owners import NOBODY, Owners, kept_in_place, moved, reshaped
from curvext._sweep.ops import Shape

_DEEPEST = 150  # A longer chain of layouts is given up, well inside Python's recursion limit.
_RESHAPES = set("view reshape flatten unflatten squeeze unsqueeze squeeze_ unsqueeze_ ravel view_as reshape_as".split())  # noqa: SIM905
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
_REARRANGES = _JOINS | set(
    """T mT H mH t t_ transpose transpose_ permute movedim moveaxis swapaxes swapdims __getitem__ flip flipud roll rot90
    expand broadcast_to repeat repeat_interleave tile index_select gather take take_along_dim narrow select
    chunk split tensor_split unbind masked_select""".split()  # noqa: SIM905
)
_MAY_REORDER = {"einsum", "tensordot", "as_strided"}
_BROADCASTS = {"add", "sub", "mul", "div", "matmul", "__rsub__", "__rdiv__", "__rmatmul__"}
_COPIES_METADATA = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # Of their second argument.


class Trace:
    """What is known of a tensor that was computed from the model's input."""

    def __init__(
        self, shape: Shape, derive: Callable[[], Owners | None], depth: int = 0, axis: int | None = None
    ) -> None:
        self.shape, self._derive, self.depth = shape, derive, depth
        self.axis = axis  # Known for the input itself, even with one sample.
        self.fed_as_features: Callable[[], bool] = bool  # Whether a layer took the sample axis for its features.

    @cached_property
    def owners(self) -> Owners | None:
        return self._derive()

    def then(self, shape: Shape, step: Callable[[Owners], Owners | None]) -> "Trace":
        if self.depth >= _DEEPEST:
            return LOST
        return Trace(shape, lambda: self.owners and step(self.owners), self.depth + 1)

    def viewed(self, shape: Shape) -> "Trace":
        view = self.then(shape, partial(reshaped, old=self.shape, new=shape))
        if view is not LOST:
            view.fed_as_features = self.fed_as_features
        return view


LOST = Trace((), lambda: None, _DEEPEST)  # Data, in an unknown layout.


class Tracker:
    """The traces of the tensors of one forward pass. It keeps none of the tensors alive."""

    def __init__(self) -> None:
        self._traces: dict[int, tuple[weakref.ref, Trace]] = {}

    def __getitem__(self, value: object) -> Trace | None:
        found = self._traces.get(id(value))
        return found[1] if found and found[0]() is value else None

    def __setitem__(self, tensor: Tensor, trace: Trace) -> None:
        self._traces[id(tensor)] = weakref.ref(tensor), trace

    def traces_among(self, args: tuple, kwargs: dict) -> list[Trace]:
        found = []
        for arg in (*args, *kwargs.values()):
            for item in arg if type(arg) in (list, tuple) else (arg,):
                if id(item) in self._traces and (trace := self[item]):
                    found.append(trace)
        return found

    def results(self, func: Callable, args: tuple, kwargs: dict, result: Any) -> Iterator[tuple[Tensor, Trace]]:
        """Yield each tensor that a call on traced arguments returned, with its trace."""
        name = getattr(func, "__name__", "")
        if name == "__get__":  # A property, such as `T`.
            name = func.__self__.__name__  # type: ignore[attr-defined]
        elif name == "__setitem__":
            result = args[0]
        first = self[args[0]] if args else None
        if name.startswith("new_") or name.endswith("_like") or (name in _COPIES_METADATA and not first):
            return
        for position, tensor in enumerate(result if isinstance(result, tuple | list) else (result,)):
            if not isinstance(tensor, Tensor) or tensor.is_nested:
                continue
            shape = tuple(tensor.shape)
            if name in _RESHAPES and first:
                yield tensor, first.viewed(shape) if tensor.numel() == torch.Size(first.shape).numel() else LOST
            elif name in _REARRANGES and args and (first or name in _JOINS):
                yield tensor, self._replayed(func, args, kwargs, position, shape, join=name in _JOINS)
            else:
                yield tensor, LOST if position else _carried(name, self.traces_among(args, kwargs), shape, args)

    def _replayed(self, func: Callable, args: tuple, kwargs: dict, position: int, shape: Shape, join: bool) -> Trace:
        """Trace a rearrangement exactly, by doing to the owners what was done to the tensor."""
        sources = [(self[tensor], tensor.shape) for tensor in (args[0] if join else args[:1])]
        depth = 1 + min(trace.depth if trace else _DEEPEST for trace, _ in sources)
        if depth > _DEEPEST or "out" in kwargs:
            return LOST
        device = (args[0][0] if join else args[0]).device
        options, kwargs = _frozen(args[1:]), dict(zip(kwargs, _frozen(tuple(kwargs.values()))))

        def replay() -> Owners | None:
            layouts = [trace.owners if trace else None for trace, _ in sources]
            if not any(layouts):
                return None
            stand_ins = [
                (torch.from_numpy(layout.ids) if layout else torch.tensor(NOBODY).int()).to(device).expand(size)
                for layout, (_, size) in zip(layouts, sources)
            ]
            result = func(stand_ins if join else stand_ins[0], *options, **kwargs)
            return Owners((result if isinstance(result, Tensor) else result[position]).cpu().numpy())

        return Trace(shape, replay, depth)


def _frozen(value: Any) -> Any:
    """Copy indices, which the caller may change before the backward pass."""
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    return value.clone() if isinstance(value, Tensor) else value.copy() if isinstance(value, np.ndarray) else value


def _carried(name: str, traces: list[Trace], shape: Shape, args: tuple) -> Trace:
    """Trace an operation that computes, on the assumption that it leaves the sample axis where it is."""
    is_layer = name in ("linear", "layer_norm", "rms_norm") or name.startswith("conv")
    source = min(traces, key=lambda trace: (trace is LOST, trace.shape != shape, trace.depth), default=LOST)
    if source is LOST or (source.shape == shape and not is_layer and name not in _MAY_REORDER):
        return source
    if name in _BROADCASTS and (added := len(shape) - len(source.shape)) > 0:
        return source.then(shape, partial(moved, sources=(None,) * added + tuple(range(len(source.shape)))))
    unsure = name in _MAY_REORDER or len(shape) < len(source.shape)
    trace = source.then(shape, partial(kept_in_place, old=source.shape, new=shape, unsure=unsure))
    if is_layer and trace is not LOST and len(args) > 1:
        width = args[1].ndim - 1 if name.startswith("conv") else 1 if name == "linear" else len(args[1])
        features = len(source.shape) - width
        trace.fed_as_features = lambda: (
            features == source.axis or bool(source.owners and features in source.owners.axes)
        )
    return trace
