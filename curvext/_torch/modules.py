"""The families of modules, and their tables."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.nn.modules.loss import _Loss as Loss

__all__ = ["BatchNorm", "Dropout", "Loss"]


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def is_sharded(model: nn.Module) -> bool:
    return any(getattr(part, "_is_fsdp_managed_module", False) for part in model.modules())
