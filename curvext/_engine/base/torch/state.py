"""Switches of this thread."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import _disable_current_modes

from curvext._engine.base.torch.modes import TracingMode

never_compiled = torch._disable_dynamo  # A decorator that imports the compiler only when it is called.
untraced = _disable_current_modes
without_autocast = torch._C._DisableAutocast  # On all devices at once.
is_transforming = torch._C._are_functorch_transforms_active  # Under `vmap`, `grad` and their kin.


def is_recording() -> bool:
    """Tell whether autograd or `torch.func` follows the operations, which rules out writing into buffers."""
    return torch.is_grad_enabled() or is_transforming()


@contextmanager
def outside_inference() -> Iterator[None]:
    """Take `inference_mode` for `no_grad`. Under it `enable_grad` records nothing, so curvature would be zero."""
    has_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_graph):
        yield


def has_dual_tensors() -> bool:
    """Tell whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


class Untraceable(Exception):
    """A graph cannot stand for the step. The message completes "since ..."."""


def is_tracing() -> bool:
    """Tell whether the operators are being written down, for a compiler that will choose buffers and kernels."""
    depth = torch._C._len_torch_dispatch_stack()
    return depth > 0 and any(isinstance(torch._C._get_dispatch_stack_at(i), TracingMode) for i in range(depth))


def refuse_tracing(cause: str) -> None:
    if is_tracing():
        raise Untraceable(cause)


@contextmanager
def without_compiler() -> Iterator[None]:
    """Have modules that the user compiled run as they were written."""
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


def is_inside_function() -> bool:
    """Tell whether the `forward` of an autograd function is running. Its results get their node afterwards."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Silence torch's advice to file an issue for each operation that vmap loops over."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]
