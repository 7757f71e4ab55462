"""What `verify` compares for each kind of extension: a part of the result, and its reference."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from curvext import extensions as ext
from curvext._engine import Block, ExactRoot, Extension, OneHotColumns, as_real, called, joined, picked, tree_leaves
from curvext.checks._reference import Reference

Comparison = tuple[Tensor, Tensor] | None  # An approximation has none.


def comparison(extension: Extension, result: Any, index: int, reference: Reference) -> Comparison:
    if extension._is_redefined or extension._overrides("finish") or not extension._overrides("_quick_states"):
        return _by_definition(extension, result, index, reference)
    if extension.source == "gradient":
        return _of_gradients(extension, result, index, reference)
    match extension:
        case ext.Jacobian():
            return result, picked(reference.values(OneHotColumns())[index].transpose(0, 1), extension.subsampling)
        case ext.TangentKernel():
            rows = as_real(reference.values(OneHotColumns())[index])[..., None].flatten(2)
            return result, torch.einsum("vnp,wmp->nvmw", rows, rows)
        case ext.DiagHessian() | ext.BatchDiagHessian():
            expected = reference.hessian(extension.per_sample)[index]
            return reference.entries(result, index), expected if extension.per_sample else expected[0]
        case ext.HMP():
            return _diagonal_of_product(result, index, reference), reference.hessian(False)[index][0]
    return _of_gauss_newton(extension, result, index, reference)


def _of_gradients(extension: Extension, result: Any, index: int, reference: Reference) -> Comparison:
    gradients = reference.gradients[index]
    rows = as_real(gradients)[..., None].flatten(1)
    match extension:
        case ext.BatchGrad():
            return result, picked(gradients, extension.subsampling)
        case ext.BatchL2Grad():
            return result, rows.square().sum(1)
        case ext.BatchDotGrad():
            return result, rows @ rows.T
        case ext.SumGradSquared():
            return result, gradients.abs().square().sum(0)
        case ext.Variance():
            return result, gradients.var(0, correction=0)
        case ext.ClippedGrad():
            factors = (extension.max_norm / reference.norms).clamp(max=1)
            return result, torch.tensordot(factors.to(gradients), gradients, 1)
        case ext.EmpiricalKFAC() if len(result) == 1:
            return _diagonal_of_block(result, index, reference), reference.entries(gradients, index).square().sum(0)
    return None


def _of_gauss_newton(extension: Extension, result: Any, index: int, reference: Reference) -> Comparison:
    def diagonals() -> Tensor:
        return reference.ggn(extension._columns_from)[index]

    match extension:
        case ext.DiagGGNExact() | ext.DiagGGNMC():
            return reference.entries(result, index), diagonals().sum(0)
        case ext.BatchDiagGGNExact() | ext.BatchDiagGGNMC():
            return reference.entries(result, index), diagonals()
        case ext.SqrtGGNExact() | ext.SqrtGGNMC():
            return reference.entries(result, index).square().sum(0), picked(diagonals(), extension.subsampling)
        case ext.GGNGram():  # Roots differ by a rotation of each sample's columns, which these norms do not see.
            rows = as_real(reference.values(ExactRoot())[index])[..., None].flatten(2)
            return result.square().sum((0, 2)), torch.einsum("vnp,wmp->vnwm", rows, rows).square().sum((0, 2))
        case ext.GGNMP():
            return _diagonal_of_product(result, index, reference), diagonals().sum(0)
        case ext.KFLR() | ext.KFAC() | ext.HBP() if len(result) == 1 and not getattr(extension, "_averages", False):
            return _diagonal_of_block(result, index, reference), diagonals().sum(0)
    return None


def _diagonal_of_product(multiply: Callable[[Tensor], Tensor], index: int, reference: Reference) -> Tensor:
    return reference.entries(multiply(reference.units[index]), index).diagonal()


def _diagonal_of_block(factors: list[Tensor], index: int, reference: Reference) -> Tensor:
    diagonal = factors[0] if factors[0].ndim == 1 else factors[0].diagonal()
    return reference.entries(diagonal.view(reference.units[index].shape[1:]), index)


def _by_definition(extension: Extension, result: Any, index: int, reference: Reference) -> Comparison:
    if not extension._is_on_pairs and (
        not extension._overrides("reduce") or isinstance(extension, ext.BatchDiagHessian)
    ):
        return None
    values, name = reference.values(extension._columns_from)[index], reference.names[index]
    merge, finish = partial(called, extension, "merge", name), partial(extension._finished, name=lambda: name)

    def block(values: Tensor) -> Block:
        return Block(values, reference.parameters[index], name)

    def state_of(values: Tensor) -> Any:
        return called(extension, "reduce", name, block(values))

    if extension._is_on_pairs:
        return _flattened([result]), _flattened([finish(called(extension, "reduce_pair", name, *[block(values)] * 2))])
    values = values if extension._subsampling is None else values[:, extension._subsampling]
    # A small model comes in one block, which would not show a wrong `merge` or `degree`.
    rows = [reduce(merge, map(state_of, part.chunk(2))) for part in values.chunk(2, 1)]
    states = [joined(rows) if extension.per_sample else reduce(merge, rows)]
    if extension.degree is not None:
        states.append(extension._scaled(state_of(2 * values), 0.5))
    found = [result, *map(finish, states)]
    return _flattened(found), _flattened([finish(state_of(values))] * len(found))


def _flattened(results: list) -> Tensor:
    return torch.cat([as_real(torch.as_tensor(part)).cpu().double().flatten() for part in tree_leaves(results)])
