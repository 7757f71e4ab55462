"""Running averages of Kronecker factors, and solves with them. All parameters share each wait for the device."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from curvext.kronecker._algebra import EigenBlock, Kronecker


class Average(NamedTuple):
    """A parameter's running factors, and the block that keeps their decomposition."""

    factors: list[Tensor]
    updates: int
    block: EigenBlock | Kronecker


def all_true(groups: Sequence[Sequence[Tensor]]) -> list[bool]:
    """Tell for each group of flags whether all are set, in one read."""
    flags = [flag for group in groups for flag in group]
    read = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else ())
    return [sum(next(read) for _ in group) == len(group) for group in groups]


def updated(averages: Mapping[str, Average], latest: Mapping[str, list[Tensor]], decay: float) -> dict[str, Average]:
    """Return new averages that take in the latest factors. Factors of another layout start a new average."""
    merged = {}
    for name, factors in latest.items():
        old, updates = averages.get(name), 1
        if old and [factor.shape for factor in old.factors] == [factor.shape for factor in factors]:
            updates += old.updates
            rate = (1 - decay) / (1 - decay**updates)  # The weights then add up to 1 from the start.
            factors = [before.to(now).lerp(now, rate) for before, now in zip(old.factors, factors)]
        merged[name] = factors, updates
    return {**averages, **decomposed(merged)}


def decomposed(running: Mapping[str, tuple[list[Tensor], int]]) -> dict[str, Average]:
    """Decompose all factors, and check them together. `Kronecker` retries any that fail, or says what is wrong."""
    attempts = [_attempt(factors) for factors, _ in running.values()]
    sound = all_true([flags for _, flags in attempts])
    return {
        name: Average(factors, updates, block if block and is_sound else Kronecker(factors))
        for (name, (factors, updates)), (block, _), is_sound in zip(running.items(), attempts, sound)
    }


def _attempt(factors: Sequence[Tensor]) -> tuple[EigenBlock | None, list[Tensor]]:
    spectra, bases, flags = [], [], []
    for factor in factors:
        try:
            values, basis = (factor, None) if factor.ndim == 1 else torch.linalg.eigh(factor)
        except torch.linalg.LinAlgError:
            return None, []
        norm, eps = values.abs().max(), torch.finfo(factor.dtype).eps
        flags += [values.min() >= -(eps**0.5) * norm, (values if basis is None else basis).isfinite().all()]
        spectra.append(torch.where(values > (0 if basis is None else 4 * eps * norm), values, 0))
        bases.append(basis)
    return EigenBlock(bases, reduce(lambda product, values: product[..., None] * values, spectra)), flags


def fits(factors: Sequence[Tensor], parameter: Tensor) -> bool:
    """Tell whether the factors are those of this parameter, alone or joined with a bias."""
    return math.prod(map(len, factors)) == parameter.numel() or bias_axis(factors, parameter) is not None


def bias_axis(factors: Sequence[Tensor], weight: Tensor) -> int | None:
    """Return along which axis of the weight, as a matrix, the factors have room for a bias."""
    if len(factors) != 2 or weight.ndim < 2:
        return None
    sides = len(weight), math.prod(weight.shape[1:])
    return {(1, 0): 0, (0, 1): 1}.get((len(factors[0]) - sides[0], len(factors[1]) - sides[1]))


def solve(average: Average, gradient: Tensor, of_bias: Tensor | None, damping: float) -> tuple[Tensor, Tensor | None]:
    """Return (K + damping·I)⁻¹g for a weight, and for its bias if they share the block. None counts as zero."""
    if (axis := bias_axis(average.factors, gradient)) is None:
        return average.block.solve(gradient.flatten(), damping).view(gradient.shape), None
    matrix = gradient.flatten(1)
    border = matrix.new_zeros(matrix.shape[1 - axis]) if of_bias is None else of_bias
    joined = torch.cat([matrix, border.unsqueeze(axis)], axis)
    step, border = average.block.solve(joined.flatten(), damping).view(joined.shape).tensor_split([-1], axis)
    return step.reshape(gradient.shape), border.squeeze(axis)
