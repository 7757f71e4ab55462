"""Torch's chunked `linear_cross_entropy` keeps nothing but finished gradients, so ours runs in its place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.torch.checkpoints import is_checkpointing
from curvext._engine.graph.head import linear_cross_entropy

_TORCHS = getattr(F, "linear_cross_entropy", None)


def is_chunked_head(func: Callable, args: tuple, kwargs: dict) -> bool:
    if func is not _TORCHS or kwargs.get("options") is None or not torch.is_grad_enabled():
        return False
    # A checkpoint must find the same operations when it runs again, and nothing may be watching then.
    return args[0].ndim == args[1].ndim == 2 and args[2].dtype == torch.int64 and not is_checkpointing()


def chunked_head(rows: Tensor, table: Tensor, target: Tensor, **keywords: Any) -> Tensor:
    reduction, weights = keywords.pop("reduction", "mean"), keywords.pop("weight", None)
    given = {name: value for name, value in keywords.items() if value is not None and name != "options"}
    if weights is None:
        return linear_cross_entropy(rows, table, target, reduction=reduction, **given).to(rows.dtype)
    counts = target != given.get("ignore_index", -100)
    weights = weights[target * counts] * counts
    losses = linear_cross_entropy(rows, table, target, reduction="none", **given) * weights
    total = losses if reduction == "none" else losses.sum()
    return (total / weights.sum() if reduction == "mean" else total).to(rows.dtype)
