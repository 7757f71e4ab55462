"""The device that `--device` chose, and how a problem that was built on the CPU gets there."""

from contextlib import ExitStack, contextmanager
from types import FunctionType, SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from test import standin

NAMES = ["cpu", "cuda", "mps", "sim", "sim-mps"]
chosen = SimpleNamespace(name="cpu", type="cpu", has_float64=True)


@contextmanager
def choosing(name):
    chosen.name, chosen.type, chosen.has_float64 = name, name.partition("-")[0], not name.endswith("mps")
    with ExitStack() as stack:
        if chosen.type == "sim":
            stack.enter_context(standin.like_cuda())
            stack.enter_context(patch("torch.accelerator.empty_cache"))  # Trainers call it, and there is no cache.
        if name == "sim-mps":
            stack.enter_context(standin.like_mps())
            stack.enter_context(standin.without_float64())
        if name == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # Convolutions in float32 would keep three digits.
        yield


@contextmanager
def as_default():
    """Make new tensors on the chosen device. For the CPU, no function mode comes between the tests and torch."""
    with ExitStack() as stack:
        if chosen.type != "cpu":
            stack.enter_context(torch.device(chosen.type))
        yield


def require_float64():
    if not chosen.has_float64:
        pytest.skip("This needs float64, which the device lacks.", allow_module_level=True)


def moved(value, convert):
    """Convert each tensor that a value holds, in modules and closures too. Those two are changed in place."""
    seen = set()

    def move(value):
        if isinstance(value, torch.Tensor):
            return convert(value)
        if type(value) in (tuple, list):
            return type(value)(map(move, value))
        if type(value) is dict:
            return {key: move(item) for key, item in value.items()}
        if isinstance(value, nn.Module | FunctionType) and value not in seen:
            seen.add(value)
            for cell in getattr(value, "__closure__", None) or ():
                cell.cell_contents = move(cell.cell_contents)
            if isinstance(value, nn.Module):
                for module in value._apply(convert).modules():
                    move(getattr(module, "body", None))
        return value

    return move(value)


class DrawsFromTheCpu(TorchDispatchMode):
    """Give dropout and noise on any device the values that they have in float64 on the CPU."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        aten, options = torch.ops.aten, options or {}
        if operator.overloadpacket not in (aten.native_dropout, aten.bernoulli_, aten.randn_like):
            return operator(*arguments, **options)
        x, *others = arguments
        drawn = operator(x.cpu().double(), *others, **options)
        if operator.overloadpacket is aten.native_dropout:
            return drawn[0].to(x), drawn[1].to(x.device)
        return x.copy_(drawn.to(x)) if operator.overloadpacket is aten.bernoulli_ else drawn.to(x)
