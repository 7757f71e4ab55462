"""The backward passes of one watched step."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curvext._engine import (
    Group,
    SlowPathWarning,
    UnsupportedError,
    extract,
    gather,
    has_gradient_hooks,
    is_distributed,
    sum_over_ranks,
    whole,
)
from curvext.extensions import BatchL2Grad, ClippedGrad
from curvext.monitor._statistics import Measurement, Piece

_PENALTY = "A term of the loss depends on parameters alone"  # How the engine's warning begins.


class _SquaredNorms(BatchL2Grad):
    savefield = "monitor_norms"  # The user's own results stay.


class _Unclipped(ClippedGrad):
    savefield = "monitor_total"


class WatchedStep:
    """Collects ‖gₙ‖² and Σgₙ for each parameter.

    The sum is not read from `.grad`, which may be clipped, averaged, or left over from earlier steps. It is autograd's
    gradient of each piece where that is the samples' alone, and else a product of its own.

    Attributes:
        failure: Why the step cannot be watched, if so.
        remarks: The warnings of its backward passes.
    """

    def __init__(self, model: nn.Module, scaler: torch.amp.GradScaler | None, allow_coupling: bool) -> None:
        self._parameters = dict(model.named_parameters())
        self._is_sharded = any(map(is_distributed, self._parameters.values()))
        self._scaler, self._extract = scaler, partial(extract, scaler=scaler, allow_coupling=allow_coupling)
        self._pieces: list[Piece] = []
        self._sums: dict[str, Tensor] = {}
        self._had_gradients = False
        self.failure = ""
        self.remarks: list[warnings.WarningMessage] = []

    def add(self, loss: Tensor, backward: Callable[[Tensor], Any], ids: Sequence | None) -> None:
        """Run a piece's backward pass, watched if that can be done."""
        if self._had_gradients and not self._has_gradients():  # The loop has dropped a step, as a scaler does.
            self._pieces, self._sums = [], {}
        if self.failure:
            backward(loss)
            return
        started: list[Tensor] = []
        try:
            with loss.register_hook(started.append), warnings.catch_warnings(record=True) as remarks:
                warnings.simplefilter("always")
                warnings.simplefilter("ignore", SlowPathWarning)  # It is exact, and only a few steps pay.
                self._watch(partial(backward, loss), ids)
        except Exception as error:
            if started:  # The graph is used up, and `.grad` is partly written.
                raise
            self.failure = str(error) if isinstance(error, UnsupportedError) else repr(error)
        if self.failure and not started:
            backward(loss)
        else:
            self.remarks += remarks
        self._had_gradients = self._has_gradients()

    def _has_gradients(self) -> bool:
        gradients: list = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        return any((g.to_local() if is_distributed(g) else g).any() for g in sorted(gradients, key=torch.numel))

    def _watch(self, backward: Callable[[], Any], ids: Sequence | None) -> None:
        trainable = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        needs_product = self._is_sharded or any(map(has_gradient_hooks, trainable.values()))
        if needs_product or not self._take_gradients(backward, trainable):
            warnings.filterwarnings("ignore", _PENALTY)
            with self._extract(_SquaredNorms(), _Unclipped(inf)):
                backward()
            for name, total in _taken(trainable, _Unclipped.savefield).items():
                self._add_to_sum(name, total)
        if squares := _taken(trainable, _SquaredNorms.savefield):
            self._pieces.append(Piece(list(squares), _on_host(list(squares.values())), ids))

    def _take_gradients(self, backward: Callable[[], Any], trainable: dict[str, nn.Parameter]) -> bool:
        """Return False, before any pass, if the loss holds a term that belongs to no sample."""
        scale = self._scaler.get_scale() if self._scaler else 1

        def take(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                # A copy, since autograd makes `.grad` of this memory.
                term = gradient.detach().to_dense().to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
                self._add_to_sum(name, term if scale == 1 else term.div_(scale))

        warnings.filterwarnings("error", _PENALTY)
        try:
            with ExitStack() as hooks:
                for name, parameter in trainable.items():
                    hooks.enter_context(parameter.register_hook(partial(take, name)))
                with self._extract(_SquaredNorms()):
                    backward()
        except UserWarning as warning:
            if not str(warning).startswith(_PENALTY):
                raise
            return False
        return True

    def _add_to_sum(self, name: str, term: Tensor) -> None:
        self._sums[name] = self._sums[name].add_(term) if name in self._sums else term

    @torch.no_grad()
    def measure(self, group: Group) -> Measurement | None:
        """Join all ranks, which then agree on `failure`. Return None after one, or if there was no sample."""
        failures, names, pieces = zip(*gather((self.failure, list(self._sums), self._pieces), group))
        self.failure = next(filter(None, failures), "")
        reached = set().union(*names)
        if self.failure or not reached or not any(piece.squares.size for own in pieces for piece in own):
            return None
        totals = {name: _squared_norm(self._whole_sum(name, group)) for name in self._parameters if name in reached}
        by_name = defaultdict(float, zip(totals, _on_host(list(totals.values()))))
        return Measurement([piece for own in pieces for piece in own], by_name)

    def _whole_sum(self, name: str, group: Group) -> Tensor:
        total, parameter = self._sums.pop(name, None), self._parameters[name]
        if total is not None and (group is None or self._is_sharded):
            return total
        summed = torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32)).contiguous()
        return sum_over_ranks(summed if total is None else summed.copy_(total), group)


def _taken(parameters: dict[str, nn.Parameter], savefield: str) -> dict[str, Tensor]:
    return {name: vars(p).pop(savefield) for name, p in parameters.items() if savefield in vars(p)}


def _squared_norm(tensor: Tensor) -> Tensor:
    """Row by row, since one long running sum loses digits."""
    if tensor.ndim < 2:
        return whole(torch.linalg.vector_norm(tensor)).square()
    return whole(torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim))).square().sum())


def _on_host(tensors: list[Tensor]) -> np.ndarray:
    return torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).numpy(force=True).astype(np.float64)
