"""Gradients that are sums of outer products over positions: gₙ = Σₜ sₙₜ aₙₜᵀ."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.tensors import at_least_float32, wide
from curvext._engine.forms.base import Form, masked
from curvext._engine.forms.factored import MatrixProduct
from curvext._engine.forms.kernels.matmul import matmul, on_tensor_cores, product
from curvext._engine.forms.kernels.memory import Scratch, chunk_size, spans
from curvext._engine.forms.kernels.squares import squared_lengths
from curvext._engine.forms.sides import Side, Vectors

LONG_ROWS = 512  # Positions from which tensor cores take longer to make a gradient than memory takes to give it.


class Outer(MatrixProduct):
    """From cotangents `[V, N, T, out]` and inputs `[N, T, in]`."""

    def __init__(self, outputs: Tensor, inputs: Tensor, counts: np.ndarray, inputs_first: bool = False) -> None:
        # Half precision stays only where it feeds products.
        dtype = outputs.dtype
        if dtype != inputs.dtype or (dtype.itemsize < 4 and inputs.shape[1] == 1):
            dtype = wide(torch.promote_types(dtype, inputs.dtype))
        self.outputs = outputs if outputs.dtype == dtype else outputs.to(dtype)
        self.inputs = inputs if inputs.dtype == dtype else inputs.to(dtype)
        self.is_quick_to_multiply = on_tensor_cores(self.outputs)
        self.counts, self.inputs_first, self.positions = counts, inputs_first, inputs.shape[1]
        (columns, n, _, width), features = outputs.shape, inputs.shape[2]
        self.matrix = (features, width) if inputs_first else (width, features)
        super().__init__(columns, n, self.matrix, outputs.device)

    def ordered(self, outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return (inputs, outputs) if self.inputs_first else (outputs, inputs)

    def like(self, outputs: Tensor, inputs: Tensor) -> "Outer":
        return Outer(outputs, inputs, self.counts, self.inputs_first).reshaped(self.shape)

    @property
    def held(self) -> int:
        return self.outputs.nbytes + self.inputs.nbytes

    def scaled(self, factor: Tensor) -> Form:
        form = self.widened()
        return form._changed(outputs=form.outputs * factor.to(self.device))

    def widened(self) -> "Outer":
        """Return it with operands of at least float32, for arithmetic other than products."""
        sides = {"outputs": at_least_float32(self.outputs), "inputs": at_least_float32(self.inputs)}
        return self._changed(**sides, is_quick_to_multiply=False)

    def rows(self, span: slice) -> Form | None:
        if self.shape != self.matrix:
            return None
        if self.inputs_first:
            return Outer(self.outputs, self.inputs[..., span], self.counts, True)
        return Outer(self.outputs[..., span], self.inputs, self.counts)

    def only(self, kept: Tensor) -> Form:
        return self._changed(outputs=masked(self.outputs, kept, 1), inputs=masked(self.inputs, kept, 0))

    def sides(self) -> tuple[Side, Side]:
        return Vectors(self.outputs), Vectors(self.inputs)

    def masked_inputs(self, kept: Tensor) -> Side:
        return Vectors(masked(self.inputs, kept, 0))

    def transposed(self) -> Form:
        if self.shape != self.matrix:
            return super().transposed()
        return self._changed(inputs_first=not self.inputs_first, matrix=self.matrix[::-1], shape=self.matrix[::-1])

    def picked(self, samples: Sequence[int]) -> Form:
        chosen = on_device(samples, self.device)
        return self.like(self.outputs[:, chosen], self.inputs[chosen])

    def operands(self, columns: slice, samples: slice, scratch: Scratch) -> tuple[Tensor, Tensor]:
        if self.is_whole(columns, samples):
            left, right = self.ordered(self.outputs, self.inputs[None])
        else:
            left, right = self.ordered(self.outputs[columns, samples], self.inputs[None, samples])
        return left.mT, right

    def write(self, out: Tensor) -> bool:
        if self.positions != 1 or out.dtype != self.outputs.dtype or torch.is_grad_enabled():
            return False
        torch.mul(*self.operands(slice(None), slice(None), Scratch()), out=out.view(self.columns, self.n, *self.matrix))
        return True

    def total(self, weights: Tensor | None = None) -> Tensor:
        left, right = self.ordered(self.outputs[0], self.inputs)
        if weights is None:
            return matmul(left.flatten(0, 1).T, right.flatten(0, 1)).view(self.shape)
        is_left = left.shape[2] < right.shape[2]
        side, weights = left if is_left else right, weights.to(self.device, wide(left.dtype))
        weights = weights.view(self.n, -1 if self.n else 1, 1)  # For each sample, or for each of its positions.

        other = (right if is_left else left).flatten(0, 1)  # It may be a copy, so it is made once.

        def times_other(part: Tensor) -> Tensor:
            rows = part.flatten(0, 1)
            return (matmul(rows.T, other) if is_left else matmul(other.T, rows)).view(self.shape)

        if side.dtype != torch.bfloat16 or not self.is_quick_to_multiply:
            return times_other(side * weights)
        # Rounded, the side would give another gradient than the one that was clipped. So take off what rounding added.
        rounded = torch.mul(side, weights, out=side.new_empty(side.shape))
        total = times_other(rounded)
        return total.sub_(times_other(torch.addcmul(rounded, side, -weights, out=rounded)))

    def norms(self) -> Tensor | None:
        return (squared_lengths(self.outputs) * squared_lengths(self.inputs)).view(-1) if self.positions == 1 else None

    def norms_by_grams(self) -> tuple[Tensor, Tensor] | None:
        # Expanding costs no more than the ordinary gradient, which it replaces, so the Grams must cost far less.
        work = self.positions * sum(self.matrix)
        # With tensor cores it is the bytes that count: eight for each entry of a gradient.
        moves_less = self.is_quick_to_multiply and 4 * work + 28 * self.positions**2 < 8 * self.size
        if 2 * work > self.size and not (moves_less and self.positions < LONG_ROWS):
            return None
        return self.grams()

    def grams(self) -> tuple[Tensor, Tensor]:
        outputs, inputs, norms, scales = self.outputs[0], self.inputs, [], []
        for i in spans(self.n, chunk_size(self.device) // max(self.positions**2, 1)):
            products = (product(outputs[i], outputs[i].mH) * product(inputs[i], inputs[i].mH)).real
            norms.append(products.sum((1, 2)))
            scales.append(products.diagonal(0, 1, 2).sum(1))
        return torch.cat(norms), torch.cat(scales)

    def dots(self) -> tuple[Tensor, Tensor | None] | None:
        n, positions = self.n, self.positions
        if positions > 1 and n * positions**2 * sum(self.matrix) > (n + positions) * self.size:
            return None
        outputs, inputs = self.outputs.flatten(0, 2), self.inputs.flatten(0, 1)

        def dots_of(samples: slice) -> Tensor:
            rows = slice(samples.start * positions, samples.stop * positions)
            products = (product(outputs[rows], outputs.mH) * product(inputs[rows], inputs.mH)).real
            return products.view(-1, positions, n, positions).sum((1, 3))

        dots = torch.cat([dots_of(samples) for samples in spans(n, chunk_size(self.device) // (n * positions**2))])
        return dots, None if positions == 1 else (squared_lengths(outputs) * squared_lengths(inputs)).view(n, -1).sum(1)
