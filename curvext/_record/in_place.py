"""`view += parameter` from plain operations. In place on a view, torch hides the operation from the graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curvext._torch.tensors import base_of

_OUT_OF_PLACE: dict[Callable, Callable] = {Tensor.add_: torch.add, Tensor.sub_: torch.sub, Tensor.mul_: torch.mul}


def _write_back(compute: Callable, view: Tensor, other: Tensor, **options: Any) -> Tensor:
    return view.copy_(compute(view.clone() if compute is torch.mul else view, other, **options))


def exposed(func: Callable, args: tuple) -> Callable:
    """Return what to call in place of a torch function, so that a broadcast parameter meets its rule."""
    if func not in _OUT_OF_PLACE or len(args) != 2 or not isinstance(args[1], Tensor) or not torch.is_grad_enabled():
        return func
    view, other = args
    broadcasts = other.numel() < view.numel() and torch.can_cast(other.dtype, view.dtype)
    return (
        partial(_write_back, _OUT_OF_PLACE[func])
        if base_of(view) is not None and other.requires_grad and broadcasts
        else func
    )
