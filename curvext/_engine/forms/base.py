"""What every form can do, and the forms that have no structure to exploit."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Self

import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.forms.kernels.memory import Scratch, chunk_size, even_spans, spans
from curvext._engine.forms.kernels.squares import squared_lengths


def masked(tensor: Tensor, kept: Tensor, axis: int) -> Tensor:
    """Return zeros where `kept`, which runs along an axis, is false."""
    return tensor.where(kept.view(*kept.shape, *[1] * (tensor.ndim - axis - kept.ndim)), 0)


class Form:
    """Stands for a tensor `[V, N, *shape]`: a gradient for each of V columns and N samples.

    A subclass need only produce blocks of it. A shortcut returns None where blocks are the best way.
    """

    origin: object = None  # The operation that it comes from, if it is a single use.
    calls_nodes = 0  # How many autograd nodes deep its blocks are computed. Those must not be freed meanwhile.
    pixels = 1  # The positions in each row that a layer saw.
    is_quick_to_multiply = False  # Whether tensor cores make its blocks, so that reading them is what takes time.

    def __init__(self, columns: int, n: int, shape: Sequence[int], device: torch.device) -> None:
        self.columns, self.n, self.shape, self.device = columns, n, tuple(shape), device
        self.size = self.footprint = prod(shape)  # The latter counts what is touched for one column of one sample.

    @property
    def held(self) -> int:
        """The bytes that it keeps alive, as far as is known."""
        return 0

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        """Return `[v, n, *shape]`, with any strides. It is valid until `scratch` is next used."""
        raise NotImplementedError

    def blocks(self, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        most = chunk_size(self.device) // max(self.footprint, 1)
        if self.columns * self.n <= most:
            columns, samples = slice(0, self.columns), slice(0, self.n)
            return iter([(columns, samples, self.block(columns, samples, scratch))])
        return self._several_blocks(most, scratch)

    def _several_blocks(self, most: int, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        for columns in spans(self.columns, most):
            for samples in even_spans(self.n, most // (columns.stop - columns.start)):
                yield columns, samples, self.block(columns, samples, scratch)

    def rows(self, span: slice) -> "Form | None":
        """For a matrix: return the form of some of its rows."""
        return None

    def is_whole(self, columns: slice, samples: slice) -> bool:
        return columns == slice(0, self.columns) and samples == slice(0, self.n)

    def dense(self) -> Tensor:
        return self.block(slice(0, self.columns), slice(0, self.n), Scratch())

    def settled(self) -> "Form":
        """Return an equal form that no longer needs the graph."""
        return Dense(self.dense()) if self.calls_nodes else self

    def mapped(self, shape: Sequence[int], function: Callable[[Tensor], Tensor]) -> "Form":
        """Return the form whose blocks are a function of this one's."""
        return Lazy(self, shape, lambda *span: function(self.block(*span)), self.calls_nodes)

    def scaled(self, factor: Tensor) -> "Form":
        """Return the form times a number."""
        return self.mapped(self.shape, lambda block: block * factor.to(block.device))

    def only(self, kept: Tensor) -> "Form":
        """Return the form with zeros for the samples that are not kept, whatever they hold."""

        def block(columns: slice, samples: slice, scratch: Scratch) -> Tensor:
            return masked(self.block(columns, samples, scratch), kept[samples], 1)

        return Lazy(self, self.shape, block, self.calls_nodes)

    def reshaped(self, shape: Sequence[int]) -> Self:
        return self if shape == self.shape else self._changed(shape=tuple(shape))

    def _changed(self, **fields: object) -> Self:
        form = object.__new__(type(self))  # `copy.copy` takes several times as long.
        vars(form).update(vars(self), **fields)
        return form

    def transposed(self) -> "Form":
        """For a matrix: swap its two axes."""
        if 1 in self.shape:
            return self.reshaped(self.shape[::-1])
        return self.mapped(self.shape[::-1], lambda block: block.mT)

    def picked(self, samples: Sequence[int]) -> "Form":
        """Return the form of some samples, in the given order."""

        def block(columns: slice, span: slice, scratch: Scratch) -> Tensor:
            return torch.cat([self.block(columns, slice(i, i + 1), Scratch()) for i in samples[span]], 1)

        form = Lazy(self, self.shape, block, self.calls_nodes)
        form.n = len(samples)
        return form

    def add_to(self, block: Tensor, columns: slice, samples: slice) -> Tensor:
        """Return a block plus this form's, writing over the former if that is quicker."""
        return block + self.block(columns, samples, Scratch())

    def write(self, out: Tensor) -> bool:
        """Fill `[V, N, *shape]`, whose last axes are contiguous, directly and return True, if there is a way."""
        return False

    def squared(self) -> "Form | None":
        """Return the one-column form of Σᵥ g²."""
        return None

    # The remaining shortcuts are for forms of one column.

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        """Return Σₙ wₙ gₙ."""
        return None

    def norms(self) -> Tensor | None:
        """Return ‖gₙ‖², `[N]`."""
        return None

    def norms_by_grams(self) -> tuple[Tensor, Tensor] | None:
        """Return ‖gₙ‖² from inner products of positions, which square any cancellation, and the same without."""
        return None

    def dots(self) -> tuple[Tensor, Tensor | None] | None:
        """Return gₙ·gₘ, `[N, N]`, and if positions may cancel, what ‖gₙ‖² is without their inner products."""
        return None


class Dense(Form):
    """The gradients themselves: those of biases and scales are no larger than any factors."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(values.shape[0], values.shape[1], values.shape[2:], values.device)
        self.values = at_least_float32(values)

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        block = self.values if self.is_whole(columns, samples) else self.values[columns, samples]
        return block if block.shape[2:] == self.shape else block.reshape(*block.shape[:2], *self.shape)

    def scaled(self, factor: Tensor) -> Form:
        return self._changed(values=self.values * factor.to(self.device))

    def only(self, kept: Tensor) -> Form:
        return self._changed(values=masked(self.values, kept, 1))

    def picked(self, samples: Sequence[int]) -> Form:
        return Dense(self.dense()[:, on_device(samples, self.device)])

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        if weights is None:
            return self.values.sum((0, 1)).view(self.shape)
        weights = weights if weights.dtype == self.values.dtype else weights.to(self.values.dtype)
        return (weights @ self.values.reshape(self.n, self.size)).view(self.shape)

    def norms(self) -> Tensor:
        return squared_lengths(self.values.reshape(self.n, self.size))


class Lazy(Form):
    """Blocks that a function computes on demand, for as many columns and samples as `like` has."""

    def __init__(
        self, like: Form, shape: Sequence[int], compute: Callable[[slice, slice, Scratch], Tensor], calls_nodes: int = 0
    ) -> None:
        super().__init__(like.columns, like.n, shape, like.device)
        self.footprint = max(self.footprint, like.footprint)
        self._compute, self.calls_nodes = compute, calls_nodes

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        block = at_least_float32(self._compute(columns, samples, scratch))
        return block.reshape(*block.shape[:2], *self.shape)


class Rearranged(Form):
    """Another form's entries at other places. `move` does that to a tensor with two leading axes."""

    def __init__(self, form: Form, shape: Sequence[int], move: Callable[[Tensor], Tensor]) -> None:
        super().__init__(form.columns, form.n, shape, form.device)
        self.form, self.move, self.calls_nodes = form, move, form.calls_nodes
        self.footprint = max(self.footprint, form.footprint)

    @property
    def held(self) -> int:
        return self.form.held

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        block = self.move(self.form.block(columns, samples, scratch))
        return block.reshape(*block.shape[:2], *self.shape)

    def scaled(self, factor: Tensor) -> Form:
        return self._changed(form=self.form.scaled(factor))

    def only(self, kept: Tensor) -> Form:
        return self._changed(form=self.form.only(kept))

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        total = self.form.total(weights)
        return None if total is None else self.move(total[None, None]).reshape(self.shape)

    def norms(self) -> Tensor | None:
        return self.form.norms()

    def norms_by_grams(self) -> tuple[Tensor, Tensor] | None:
        return self.form.norms_by_grams()
