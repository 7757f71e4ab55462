"""Solves with the blocks of all parameters at once.

In a small model the calls cost more than the arithmetic. So gradients are copied into one flat tensor, by one call,
and blocks of one shape are solved as a stack.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine import Parameters, biases_of, without_autocast
from curvext.kronecker._scope import bias_axis, split_bias
from curvext.optim._inverses import EigenInverse, FactoredInverse, eigen_inverses, factored_inverses

_LARGEST_STACKED = 192  # The side of a factor. A larger one gains nothing from company.


class _Member(NamedTuple):
    """A block, with its parameter, and the bias if they share it."""

    factors: list[Tensor]
    weight: Tensor
    bias: Tensor | None

    def views(self, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter with its part of the block's `[rows, columns]`."""
        if (axis := bias_axis([len(factor) for factor in self.factors], self.weight)) is not None:
            matrix, border = split_bias(matrix, axis)
            yield from [] if self.bias is None else [(self.bias, border)]
        yield self.weight, matrix.view(self.weight.shape)


class _Buffer:
    """The gradients and steps of some stacks, which have one device and one type."""

    def __init__(self, stacks: Sequence[Sequence[_Member]]) -> None:
        shapes = [(len(stack), *([1] + [len(factor) for factor in stack[0].factors])[-2:]) for stack in stacks]
        self.gradients, self.steps = stacks[0][0].factors[0].new_zeros(2, sum(map(prod, shapes)))
        given, solved = (
            [part.view(shape) for part, shape in zip(flat.split([prod(shape) for shape in shapes]), shapes)]
            for flat in (self.gradients, self.steps)
        )
        self.stacks = list(zip(given, solved))
        self._inlets, self._outlets = _views(stacks, given), _views(stacks, solved)
        self.parameters = list(self._inlets)

    def fill(self) -> None:
        """Copy `.grad` in. None counts as zero."""
        present = [p for p in self.parameters if p.grad is not None]
        if len(present) < len(self.parameters):
            self.gradients.zero_()
        for parameter in present:
            if parameter.grad.is_sparse:  # type: ignore[union-attr]
                parameter.grad = parameter.grad.to_dense()  # type: ignore[union-attr]
        if present:
            torch._foreach_copy_([self._inlets[p] for p in present], [p.grad for p in present])  # type: ignore[misc]

    def empty(self) -> None:
        """Copy the steps to `.grad`."""
        if present := [p for p in self.parameters if p.grad is not None]:
            torch._foreach_copy_([p.grad for p in present], [self._outlets[p] for p in present])  # type: ignore[misc]


def _views(stacks: Sequence[Sequence[_Member]], tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    pairs = (pair for stack, tensor in zip(stacks, tensors) for pair in zip(stack, tensor))
    return {parameter: view for member, matrix in pairs for parameter, view in member.views(matrix)}


class Solver:
    """Replaces `.grad` by steps, for as long as the factors stay.

    Args:
        factored_damping: If given, the inverses are factored, with this damping. Else they are exact; see `damp`.

    Attributes:
        parameters: Those that have a block.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        factors: Mapping[str, list[Tensor]],
        factored_damping: Tensor | None,
    ) -> None:
        places = _stacked(_members(model, parameters, factors))
        stacks = [[member.factors for member in stack] for place in places for stack in place]
        self._inverses: Sequence[EigenInverse | FactoredInverse] = (
            eigen_inverses(stacks) if factored_damping is None else factored_inverses(stacks, factored_damping)
        )
        self._buffers = [_Buffer(place) for place in places]
        self._stacks = [stack for buffer in self._buffers for stack in buffer.stacks]
        self.parameters = {parameter for buffer in self._buffers for parameter in buffer.parameters}

    def damp(self, damping: float | Tensor, factor_damping: float) -> None:
        """Set the damping of exact inverses."""
        for inverse in self._inverses:
            if isinstance(inverse, EigenInverse):
                inverse.damp(damping, factor_damping)

    def precondition(self, kl_clip: float | Tensor | None, scale: Tensor | None) -> None:
        """Solve, and shrink the steps v until Σ gᵀv ≤ kl_clip. `.grad` is multiplied by `scale`, and stays so."""
        for buffer in self._buffers:
            buffer.fill()
            if scale is not None:
                buffer.gradients.div_(scale.to(buffer.gradients.device))
        factor = scale
        with without_autocast():
            for inverse, (gradients, steps) in zip(self._inverses, self._stacks):
                inverse(gradients, steps)
            if kl_clip is not None and self._buffers:
                first, *others = (buffer.gradients.dot(buffer.steps) for buffer in self._buffers)
                length = sum((other.to(first) for other in others), first)
                limit = kl_clip.to(length) if isinstance(kl_clip, Tensor) else kl_clip
                shrink = (length / limit).clamp_(min=1).rsqrt_()
                factor = shrink if scale is None else shrink * scale.to(shrink.device)
        for buffer in self._buffers:
            if factor is not None:
                buffer.steps.mul_(factor.to(buffer.steps))
            buffer.empty()


def _members(model: nn.Module, parameters: Parameters, factors: Mapping[str, list[Tensor]]) -> Iterator[_Member]:
    biases, served = dict(biases_of(model)), set()
    # Weights come first, since a block that they share with their bias serves that too.
    for name, parameter in sorted(parameters.items(), key=lambda item: item[1] not in biases):
        if name in factors and parameter not in served:
            is_joined = bias_axis([len(factor) for factor in factors[name]], parameter) is not None
            bias = biases.get(parameter) if is_joined and biases.get(parameter) not in served else None
            served |= {parameter, bias}
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            yield _Member([factor.to(parameter.device, dtype) for factor in factors[name]], parameter, bias)


def _stacked(members: Iterator[_Member]) -> list[list[list[_Member]]]:
    """Group them by device and type, and then by the shapes of their factors."""
    places: dict[tuple, dict[tuple, list[_Member]]] = defaultdict(lambda: defaultdict(list))
    for number, member in enumerate(members):
        first, is_large = member.factors[0], max(map(len, member.factors)) > _LARGEST_STACKED
        key = (number,) if is_large else tuple(factor.shape for factor in member.factors)
        places[first.device, first.dtype][key].append(member)
    return [list(stacks.values()) for stacks in places.values()]
