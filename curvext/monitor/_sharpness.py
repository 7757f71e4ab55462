"""The Hessian's top eigenvalue, as the weights move."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from curvext._engine import Group, evaluation_mode
from curvext.operators import Hessian
from curvext.spectrum import top_eigenpairs

Probe = tuple[Callable[[Any, Any], Tensor], Iterable[Any]]
_TOLERANCE = 0.01  # Of the residual. The value's error is about its square.


class Sharpness:
    """Each search starts from the last eigenvector."""

    def __init__(self, model: nn.Module, probe: Probe, group: Group) -> None:
        if not isinstance(probe, tuple | list) or len(probe) != 2 or not callable(probe[0]):
            raise TypeError("hessian must be a pair (loss_fn, data), such as (F.cross_entropy, [(x, y)]).")
        loss_fn, data = probe
        self._model, self._loss_fn, self._group = model, loss_fn, group
        self._data = list(data) if isinstance(data, Iterator) else data
        self._vector: Tensor | None = None

    def __call__(self) -> float:
        device = next(self._model.parameters()).device
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type), evaluation_mode(self._model):
            hessian = Hessian(self._model, self._loss_fn, self._data, group=self._group)
            start = self._vector if self._vector is not None and len(self._vector) == hessian.shape[0] else None
            values, self._vector = top_eigenpairs(hessian, start=start, tol=_TOLERANCE)
        return values.item()
