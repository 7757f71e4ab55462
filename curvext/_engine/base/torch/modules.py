"""The families of modules, and their tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.nn.modules.loss import _Loss as Loss

__all__ = ["BatchNorm", "Dropout", "Loss"]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def modules_of(models: Sequence[nn.Module]) -> list[nn.Module]:
    """Return what `modules()` yields, several times sooner, since no names are built."""
    found: dict[Any, None] = {None: None}
    stack: list[Any] = list(models[::-1])
    while stack:
        if (module := stack.pop()) not in found:
            found[module] = None
            if children := module._modules:
                stack += reversed(children.values())
    return list(found)[1:]


def parameters_in(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Return the modules' own parameters, each once."""
    return list({id(p): p for module in modules for p in module._parameters.values() if p is not None}.values())


def without_wrappers(name: str) -> str:
    """Return a parameter's name without what compiling, a checkpoint wrapper and `DistributedDataParallel` add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "").removeprefix("module.")
