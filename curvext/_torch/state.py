"""Switches of this thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

without_autocast = torch._C._DisableAutocast  # On all devices at once.
is_transforming = torch._C._are_functorch_transforms_active  # Under `vmap`, `grad` and their kin.


def is_recording() -> bool:
    """Tell whether autograd or `torch.func` follows the operations, which rules out writing into buffers."""
    return torch.is_grad_enabled() or is_transforming()


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Silence torch's advice to file an issue for each operation that vmap loops over."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]
