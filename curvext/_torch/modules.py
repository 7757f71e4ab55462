"""The families of modules, and their tables."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.nn.modules.loss import _Loss as Loss

__all__ = ["BatchNorm", "Dropout", "Loss"]


# The tables of a module that no forward pass reads.
IDLE_TABLES = [
    name for name in vars(nn.Module()) if "state_dict" in name or name.endswith(("_set", "kwargs", "called"))
]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """Return `list(model.parameters())`, several times sooner, since no names are built."""
    found: dict[int, nn.Parameter] = {}
    stack: list[nn.Module | None] = [model]
    seen: set[nn.Module | None] = {None}
    while stack:
        if (module := stack.pop()) not in seen:
            seen.add(module)
            for parameter in module._parameters.values():  # type: ignore[union-attr]
                if parameter is not None:
                    found[id(parameter)] = parameter
            stack += reversed(module._modules.values())  # type: ignore[union-attr]
    return list(found.values())
