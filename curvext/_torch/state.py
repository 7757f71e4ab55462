"""Switches of this thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

without_autocast = torch._C._DisableAutocast  # On all devices at once.
is_transforming = torch._C._are_functorch_transforms_active  # Under `vmap`, `grad` and their kin.


def is_recording() -> bool:
    """Tell whether autograd or `torch.func` follows the operations, which rules out writing into buffers."""
    return torch.is_grad_enabled() or is_transforming()


def has_dual_tensors() -> bool:
    """Tell whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Tell whether `make_fx` is writing down the operations."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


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
