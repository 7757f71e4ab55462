"""For each extension: the part of its result that has a reference, beside that reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from curvext import extensions as ext
from curvext._engine.run import Extension
from curvext._verify.reference import Reference

Pair = tuple[Tensor, Tensor] | None  # The result and its reference. None is an approximation, which has none.


def pairs(extension: Extension, results: Sequence[Any], reference: Reference) -> Iterator[Pair]:
    """Yield a pair for each parameter."""
    if isinstance(extension, ext.KFRA | ext.PCHMP):
        return (None for _ in results)
    if (expected := _of_gradients(extension, reference)) is not None:
        return zip(results, expected)
    diagonals = _diagonals(extension, reference)
    return (_at_units(extension, *each) for each in zip(results, diagonals, reference.units))


def _chosen(extension: Extension, rows: Tensor) -> Tensor:
    samples = getattr(extension, "subsampling", None)
    return rows if samples is None else rows[samples]


def _of_gradients(extension: Extension, reference: Reference) -> list[Tensor] | None:
    def rows() -> Iterator[Tensor]:
        return (g.reshape(len(g), -1) for g in reference.gradients)

    match extension:
        case ext.BatchGrad():
            return [_chosen(extension, g) for g in reference.gradients]
        case ext.BatchL2Grad():
            return [g.square().sum(1) for g in rows()]
        case ext.SumGradSquared():
            return [g.square().sum(0) for g in reference.gradients]
        case ext.Variance():
            return [g.var(0, correction=0) for g in reference.gradients]
        case ext.BatchDotGrad():
            return [g @ g.T for g in rows()]
        case ext.ClippedGrad():
            norms = torch.stack([g.square().sum(1).cpu().double() for g in rows()]).sum(0).sqrt()
            factors = (extension.max_norm / norms).clamp(max=1)
            return [torch.tensordot(factors.to(g), g, 1) for g in reference.gradients]
    return None


def _diagonals(extension: Extension, reference: Reference) -> list[Tensor]:
    if isinstance(extension, ext.DiagHessian | ext.BatchDiagHessian | ext.HMP):
        return reference.hessian(per_sample=isinstance(extension, ext.BatchDiagHessian))
    if isinstance(extension, ext.EmpiricalKFAC):
        return [_entries(g, units).square() for g, units in zip(reference.gradients, reference.units)]
    count = getattr(extension, "mc_samples", None)
    return reference.ggn if count is None else reference.sampled_ggn(count)


def _entries(values: Tensor, units: Tensor) -> Tensor:
    """Read `[..., *p]` at the units."""
    leading = values.shape[: values.ndim - units.ndim + 1]
    return values.reshape(*leading, -1)[..., units.reshape(len(units), -1).argmax(1)]


def _at_units(extension: Extension, result: Any, diagonals: Tensor, units: Tensor) -> Pair:
    if callable(result):
        return _entries(result(units), units).diagonal(), diagonals.sum(0)
    if isinstance(result, list):
        if len(result) > 1:
            return None
        diagonal = result[0] if result[0].ndim == 1 else result[0].diagonal()
        return _entries(diagonal.view(units.shape[1:]), units), diagonals.sum(0)
    entries = _entries(result, units)
    if entries.ndim == 3:  # A square root.
        return entries.square().sum(0), _chosen(extension, diagonals)
    return entries, diagonals if entries.ndim == 2 else diagonals.sum(0)
