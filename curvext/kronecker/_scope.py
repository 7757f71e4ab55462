"""What a block acts on: one parameter, or a weight with its bias as one more input."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine import biases_of
from curvext.kronecker._algebra import EigenBlock


class Scope(NamedTuple):
    """A block with its parameters. No block is the identity."""

    name: str
    block: EigenBlock | None
    weight: Tensor
    bias: Tensor | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape if self.bias is None or self.block is None else self.block.eigenvalues.shape)

    @property
    def input_axis(self) -> int:
        """For a weight with its bias."""
        axis = bias_axis(self.shape, self.weight)
        assert axis is not None
        return axis

    def split(self, stack: Tensor) -> list[Tensor]:
        """Cut `[Q, *shape]` into `[Q, *p]` for each parameter."""
        parts = [stack] if self.bias is None else split_bias(stack, self.input_axis)
        return [part.reshape(len(stack), *p.shape).contiguous() for part, p in zip(parts, self.parameters)]


def partners(model: nn.Module, parameters: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the name of the bias for each weight that has one to itself, if both are among the parameters."""
    names = {id(parameter): name for name, parameter in model.named_parameters() if name in parameters}
    pairs = dict.fromkeys((names.get(id(weight)), names.get(id(bias))) for weight, bias in biases_of(model))
    counts = Counter(name for pair in pairs for name in pair)
    return {weight: bias for weight, bias in pairs if weight and bias and counts[weight] == counts[bias] == 1}


def bias_axis(sizes: Sequence[int], weight: Tensor) -> int | None:
    """Return along which axis of the weight, as a matrix, factors of these sizes have room for a bias."""
    if len(sizes) != 2 or weight.ndim < 2:
        return None
    return {(1, 0): 0, (0, 1): 1}.get((sizes[0] - len(weight), sizes[1] - prod(weight.shape[1:])))


def fits_both(sizes: Sequence[int], weight: Tensor, bias: Tensor) -> bool:
    """Tell whether factors of these sizes are those of the weight with the bias as its last input."""
    axis = bias_axis(sizes, weight)
    return axis is not None and sizes[1 - axis] == len(bias)


def join_bias(weights: Tensor, biases: Tensor, axis: int) -> Tensor:
    """Append biases `[..., n]` to matrices `[..., rows, columns]`, as the last row (axis 0) or column (axis 1)."""
    return torch.cat([weights, biases.unsqueeze(axis - 2)], axis - 2)


def split_bias(joined: Tensor, axis: int) -> list[Tensor]:
    """Undo `join_bias`, by views."""
    weights, biases = joined.tensor_split([-1], axis - 2)
    return [weights, biases.squeeze(axis - 2)]
