"""Refusing a factor that all losses share and that depends on the batch.

A graph does not tell where a constant came from, so such a factor is known by its changing.
"""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from curvext._engine import KeepRecomputed, ModelGraph, Op, Plan, UnsupportedError, kinds

_BY_TENSOR, _BY_NUMBER = (kinds.MUL, kinds.DIV), (kinds.MUL_BY_NUMBER, kinds.DIV_BY_NUMBER)
_CLASS_WEIGHTS = {**dict.fromkeys(kinds.NEGATIVE_LOG_LIKELIHOOD, "weight"), kinds.LOGISTIC_LOSS: "pos_weight"}


class Factor(NamedTuple):
    """`may_follow_schedule` is for a Python float on one term, as a weight or a temperature is."""

    name: str
    value: object
    may_follow_schedule: bool


Factors = tuple[tuple[str, ...], list[Factor | None]]  # The operations of a loss, and the factor in each.


def factors_of(graph: ModelGraph, plan: Plan) -> Factors:
    ops = plan.derived(_candidates, lasts=True)
    with KeepRecomputed():
        return tuple(op.kind for op in ops), [_factor(graph, op, is_whole, plan.n) for op, is_whole in ops.items()]


def _candidates(plan: Plan) -> dict[Op, bool]:
    """Return the operations that all losses go through, and whether each scales the whole of them."""
    loss = [op for op, _ in plan.cut.steps]
    found, stack = {}, [(op, True) for op in (loss or plan.cut.model)[:1]]
    while stack:
        op, is_whole = stack.pop()
        sources = [source for source in op.sources if source.reach]
        is_whole_below = is_whole and len(sources) == 1 and op.is_affine
        # Below a join, each sample may have operations of its own.
        if op not in found and (op in loss or is_whole) and op.kind not in (*kinds.JOINS, kinds.IN_PLACE_ON_VIEW):
            found[op] = is_whole
            stack += [(source, is_whole_below) for source in sources if source.has_data]
    return found


def _factor(graph: ModelGraph, op: Op, is_whole: bool, n: int) -> Factor | None:
    if prod(op.shape) < n:
        return None
    if op.kind == kinds.MEAN:
        return Factor("a mean's number of terms", prod(op.input(0).shape) // prod(op.shape), False)
    if op.kind in _CLASS_WEIGHTS:
        weights = graph[op].saved(_CLASS_WEIGHTS[op.kind])
        is_shared = weights is not None and (weights.ndim < len(op.input(0).shape) or weights.numel() == 1)
        return Factor("the classes' weights", weights.tolist(), False) if is_shared else None
    if op.kind in _BY_NUMBER:
        value = op.options["other"]
    elif op.kind in _BY_TENSOR and len(op.sources) == 1:
        value = graph[op].saved("other" if op.inputs[0] else "self")
    else:
        return None
    is_float = isinstance(value, float)
    if isinstance(value, Tensor):
        if value.numel() > 1 and any(value.stride()):
            is_shared = op.shape[0] == n and n not in value.shape and value.numel() <= 2**16
            return Factor(f"factors of shape {list(value.shape)}", value.tolist(), False) if is_shared else None
        is_float = value.dtype == torch.float64 and not value.ndim  # As a Python number is saved.
        value = value[(0,) * value.ndim].item()
    return Factor("a factor or divisor", value, is_float and not is_whole)


class FactorHistory:
    """The factors that each form of loss has had."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, ...], tuple[int, list[Factor | None]]] = {}

    def require_unchanged(self, factors: Factors, step: int) -> None:
        form, present = factors
        last_step, last = self._last.get(form, (step, present))
        for old, new in zip(last, present):
            if not (old and new and old.name == new.name) or (new.may_follow_schedule and step != last_step):
                continue
            if old.value != new.value:
                raise UnsupportedError(
                    f"All losses share {new.name}, and an earlier piece had other values. If that depends on the "
                    "batch, as the padded length or a count of tokens does, one sample rescales all the others. Divide "
                    "by a constant or by each sample's own count: terms.sum(1) / mask.sum(1). If it does not depend "
                    "on the data, give it once for each sample: losses * torch.full_like(losses, factor)."
                )
        self._last[form] = step, present
