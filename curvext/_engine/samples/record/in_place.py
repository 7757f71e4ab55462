"""`view += parameter` from plain operations. In place on a view, torch hides the operation from the graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import base_of

_OUT_OF_PLACE: dict[Callable, Callable] = {Tensor.add_: torch.add, Tensor.sub_: torch.sub, Tensor.mul_: torch.mul}


def _write_back(compute: Callable, view: Tensor, other: Tensor, **options: Any) -> Tensor:
    return view.copy_(compute(view.clone() if compute is torch.mul else view, other, **options))


def _exposed(func: Callable, args: tuple) -> Callable | None:
    """Return what to call in place of a torch function, so that a broadcast parameter meets its rule."""
    if len(args) != 2 or not isinstance(args[1], Tensor) or not torch.is_grad_enabled():
        return None
    view, other = args
    if base_of(view) is None or not other.requires_grad or other.is_nested:
        return None
    broadcasts = other.numel() < view.numel() and torch.can_cast(other.dtype, view.dtype)
    return partial(_write_back, _OUT_OF_PLACE[func]) if broadcasts else None


EXPOSED = dict.fromkeys(_OUT_OF_PLACE, _exposed)
