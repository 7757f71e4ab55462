"""The reduction that an extension defines through the public protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.tensors import tree_leaves, tree_map, version_of
from curvext._engine.forms.base import Form, Lazy
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.joined import Joined
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction, stream


@dataclass(frozen=True)
class Block:
    """Some of the per-sample values of one parameter.

    Attributes:
        values: `[V, n, *p]`, for V of the source's columns and n of the samples. Read it only.
        parameter: The parameter itself.
        name: Its name in the model.
    """

    values: Tensor
    parameter: Tensor
    name: str


@dataclass(frozen=True)
class Outers:
    """Per-sample values that are sums of outer products over T positions, of a weight read as a matrix.

    Attributes:
        cotangents: `[V, n, T, out]`.
        inputs: `[n, T, in]`. For a lookup, the row numbers `[n, T]`, which stand for unit vectors.
        inputs_first: Whether the weight is stored `[in, out]`.
        parameter: The parameter itself. Its first axis gives the matrix's rows.
        name: Its name in the model.
    """

    cotangents: Tensor
    inputs: Tensor
    inputs_first: bool
    parameter: Tensor
    name: str


class Reducer(Protocol):
    """What the reduction calls. `curvext.Extension` explains each."""

    per_sample: bool
    is_linear: bool
    degree: float | None
    _takes_half: bool

    def reduce(self, block: Block) -> Any: ...
    def reduce_outers(self, outers: Outers) -> Any: ...
    def reduce_lookups(self, outers: Outers) -> Any: ...
    def merge(self, first: Any, second: Any) -> Any: ...
    def _overrides(self, method: str) -> bool: ...

    def _reduce_convolution(self, form: Convolution, parameter: Tensor, name: str) -> Any: ...


def called(extension: object, method: str, name: str, *arguments: Any) -> Any:
    """Call a method of an extension, and name it in any error."""
    try:
        value = getattr(extension, method)(*arguments)
    except (MemoryError, torch.OutOfMemoryError, UnsupportedError):
        raise
    except Exception as error:
        raise RuntimeError(f"{type(extension).__name__}.{method} failed for {name}: {error!r}") from error
    if value is None and method == "merge":
        raise TypeError(f"{type(extension).__name__}.merge returned None for {name}. Return the merged state.")
    return value


def joined(pieces: list) -> Any:
    """Join per-sample states along their samples."""
    return pieces[0] if len(pieces) == 1 else tree_map(lambda *parts: torch.cat(parts), *pieces)


class Custom(Reduction):
    """Its result is the extension's state. Values are multiplied by `factor` first, and 0 stands for zeros."""

    is_linear = True

    def __init__(self, accumulator: Accumulator, extension: Reducer, factor: float, is_merged: bool = False) -> None:
        super().__init__(accumulator)
        self.extension, self.factor, self.name = extension, factor, self.state.name_of(self.index)
        self.result_shape, self._is_merged, self._is_tried = (0,), is_merged, False
        self._states: list = []
        self._pieces: dict[int, list] = {}  # For per-sample states: by first column, those of this form so far.

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        if place.sign < 0:
            raise UnsupportedError(
                f"The Hessian of the loss is indefinite at these predictions, so it has no real root for "
                f"{type(self.extension).__name__}. Use a convex loss."
            )
        if not self.factor:
            return True
        scaled = form if self.factor == 1 else form.scaled(torch.tensor(self.factor, dtype=torch.float64, device="cpu"))
        if isinstance(scaled, Joined) and self.extension.is_linear:
            parts = [self._whole(part) or self._by_blocks(part) for part in scaled.parts]
            self._add(reduce(lambda a, b: tree_map(torch.add, a, b), (state for (state,) in parts)))
        elif found := self._whole(scaled) or (scaled is not form and self._by_blocks(scaled)):
            self._add(found[0])
        else:
            return False
        return True

    def _whole(self, form: Form) -> tuple[Any] | None:
        """Return the state from the factors, if the extension takes them."""
        if self.parameter.is_complex():
            return None
        if isinstance(form, Indexed) and form.matrix[0] == self.shape[0]:
            state = self._ask("reduce_lookups", Outers(form.outputs, form.ids, True, self.parameter, self.name), form.n)
        elif isinstance(form, Outer) and self.shape and form.matrix[0] == self.shape[0]:
            form = form if self.extension._takes_half else form.widened()
            outers = Outers(form.outputs, form.inputs, form.inputs_first, self.parameter, self.name)
            state = self._ask("reduce_outers", outers, form.n)
        elif isinstance(form, Convolution) and form.shape == form.kernel:
            state = self.extension._reduce_convolution(form, self.parameter, self.name)
        else:
            return None
        return None if state is None else (state,)

    def _by_blocks(self, form: Form) -> tuple[Any]:
        earlier, self._states = self._states, []
        stream(form, ColumnRange(), [self], self.scratch)
        self.after(form)
        (state,), self._states = self._states, earlier
        return (state,)

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        state = self._ask("reduce", Block(block, self.parameter, self.name), block.shape[1])
        if not self._is_tried and (self._is_merged or block.shape[1] < self.n):
            self._require_fixed_shapes(state, block)
        if self.extension.per_sample:
            self._pieces.setdefault(columns.start, []).append(state)
        else:
            self._add(state)

    def _require_fixed_shapes(self, state: Any, block: Tensor) -> None:
        """A state with an axis of samples that is not declared would be added up, or joined, in silence."""

        def shapes(state: Any) -> list:
            return [getattr(part, "shape", ())[self.extension.per_sample :] for part in tree_leaves(state)]

        n, self._is_tried = block.shape[1], True
        joins_by_itself = self.extension._overrides("merge") and not self.extension.per_sample
        if joins_by_itself or not any(n in shape for shape in shapes(state)):
            return
        other = block[:, [0, 0]] if n == 1 else block[:, :1]
        if shapes(self._ask("reduce", Block(other, self.parameter, self.name), other.shape[1])) != shapes(state):
            raise ValueError(
                f"{type(self.extension).__name__}.reduce gives a state for {self.name} whose shape depends on how many "
                "samples a block has, and the batch comes in several. For a row for each sample, set "
                "per_sample = True. For pairs of samples, write reduce_pair(first, second) in its place."
            )

    def after(self, form: Form) -> None:
        while self._pieces:
            self._add(joined(self._pieces.pop(next(iter(self._pieces)))))

    def _add(self, state: Any) -> None:
        self._states = [called(self.extension, "merge", self.name, *self._states, state) if self._states else state]

    def _ask(self, method: str, given: Block | Outers, n: int) -> Any:
        tensors = [given.values] if isinstance(given, Block) else [given.cotangents, given.inputs]
        versions, label = list(map(version_of, tensors)), f"{type(self.extension).__name__}.{method}"
        state = called(self.extension, method, self.name, given)
        if state is None and method != "reduce":
            return None
        if versions != list(map(version_of, tensors)):
            raise RuntimeError(f"{label} changed its argument in place, which others still need. Work on a copy.")
        parts = tree_leaves(state)
        if not parts or not all(isinstance(part, Tensor | int | float) for part in parts):
            raise TypeError(f"{label} must return a tensor or a tuple of them, but gave {state!r} for {self.name}.")
        if self.extension.per_sample and not all(isinstance(p, Tensor) and p.shape[:1] == (n,) for p in parts):
            shapes = [list(getattr(part, "shape", ())) for part in parts]
            raise ValueError(
                f"{label} gave {shapes} for {n} samples of {self.name}. With per_sample, return [{n}, ...]."
            )
        shares = _shares_memory_with(tensors)
        return tree_map(lambda part: part.clone() if shares(part) else part, state)

    def result(self) -> Any:
        if self._states:
            return self._states[0]
        if self.n and self.extension.degree is None:  # Zeros may count, as in a histogram.
            like = Form(1, self.n, self.shape, self.device)
            return self._by_blocks(
                Lazy(like, self.shape, lambda _, i, __: self.zeros(1, i.stop - i.start, *self.shape))
            )[0]
        state = self._ask(
            "reduce", Block(self.zeros(1, min(self.n, 1), *self.shape), self.parameter, self.name), min(self.n, 1)
        )
        return tree_map(lambda part: part.repeat_interleave(self.n, 0), state) if self.extension.per_sample else state


def _shares_memory_with(tensors: list[Tensor]) -> Callable[[Any], bool]:
    storages = [tensor.untyped_storage() for tensor in tensors]
    return lambda part: isinstance(part, Tensor) and any(part.untyped_storage() is storage for storage in storages)
