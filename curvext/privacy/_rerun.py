"""Making a model's call again, with other values for some of its inputs."""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from curvext._engine import disable, is_checkpointing, tensors_in
from curvext.privacy._changes import Changes
from curvext.privacy._randomness import drawing_from, generator_states

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout}
_WIDTH = 128  # So many entries along an output's last axis stand for the others.


class RerunOutput(NamedTuple):
    """What a call gave.

    Attributes:
        tensors: Of the output, in order.
        draws: The random state afterwards, if it drew anything but dropout's masks.
        is_half: Whether it computed in half precision.
    """

    tensors: list[Tensor]
    draws: bytes | None
    is_half: bool


@dataclass
class Rerun:
    """One call. `casts` has the type for each device that was under autocast, and `default_device` is torch's then."""

    module: nn.Module
    args: tuple
    kwargs: dict
    devices: set[torch.device]
    casts: dict[str, torch.dtype]
    default_device: torch.device
    needs_graph: bool = False
    failure: str = ""

    def __call__(self, changed: Changes) -> RerunOutput | None:
        """Return None if the model does not take the changes."""
        try:
            with disable(), torch.set_grad_enabled(self.needs_graph):
                args, kwargs, _ = self.arguments(changed)
                with WithoutDropout() as mode:
                    output, draws = self.call(args, kwargs)
        except Exception as error:
            self.failure = repr(error)
            return None
        return RerunOutput(list(map(_narrowed, tensors_in(output))), draws, mode.saw_half)

    def call(self, args: tuple, kwargs: dict) -> tuple[Any, bytes | None]:
        """Return the output, and the random state if anything was drawn."""
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(drawing_from(np.random.default_rng(0), self.devices))
            if self.default_device != torch.get_default_device():
                stack.enter_context(self.default_device)
            for kind, dtype in self.casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            start = generator_states(self.devices)
            output = self.module(*args, **kwargs)
            end = generator_states(self.devices)
        return output, None if start == end else end

    def arguments(self, changed: Changes) -> tuple[tuple, dict, Changes]:
        """Return copies of the arguments, and the new tensors among them."""
        # A deep copy finds the tensors in any container. What its memo holds is taken as the copy.
        memo: dict[int, Any] = {id(part): part for part in (*self.module.modules(), *self.module.parameters())}
        for tensor in tensors_in((self.args, self.kwargs)):
            new = changed.get(id(tensor), tensor).detach().clone()  # The model may write into it.
            memo.setdefault(id(tensor), new.requires_grad_(self.needs_graph and tensor.requires_grad))
        return *copy.deepcopy((self.args, self.kwargs), dict(changed) | memo), memo


def _narrowed(tensor: Tensor) -> Tensor:
    """A language model's logits are too large to keep."""
    tensor = tensor.detach()
    if tensor.is_nested or tensor.layout != torch.strided:
        return torch.zeros(0)
    if tensor.ndim > 1 and tensor.shape[-1] > 2 * _WIDTH:
        tensor = tensor[..., :: tensor.shape[-1] // _WIDTH]
    return tensor.clone()


class WithoutDropout(TorchFunctionMode):
    """Masks would shift wherever one sample decides how many numbers are drawn, as inside an expert."""

    saw_half = False

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        may_skip = not is_checkpointing()  # A recomputation must find the same operations.
        if may_skip and func in _DROPOUTS and args:
            return args[0]
        if may_skip and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = func(*args, **kwargs)
        self.saw_half |= isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16)
        return result
