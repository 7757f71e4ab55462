"""What stands around a model, and what it saves."""

import sys

from torch import nn


def uncompiled(model: nn.Module) -> nn.Module:
    is_compiled = "torch._dynamo" in sys.modules and isinstance(model, sys.modules["torch._dynamo"].OptimizedModule)
    return model._orig_mod if is_compiled else model  # type: ignore[return-value]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def part_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules
