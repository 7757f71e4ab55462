"""Treating the parameters of a plain, a replicated and a sharded model alike."""

import gc
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curvext._engine import Group, is_distributed, modules_of, parameters_in, placement_of, uncompiled


def stored_parameters(model: nn.Module, modules: Sequence[nn.Module] = ()) -> list[Tensor]:
    """Return those that the optimizer holds. After a forward pass, a sharded model shows gathered ones instead."""
    modules = modules or modules_of([model])
    stored = placement_of([model], modules).sharded
    return [stored.get(id(parameter), parameter) for parameter in parameters_in(modules)]


def unwrapped(model: nn.Module) -> nn.Module:
    model = uncompiled(model)
    return uncompiled(model.module) if isinstance(model, DistributedDataParallel) else model


def group_of(model: nn.Module) -> Group:
    if isinstance(model := uncompiled(model), DistributedDataParallel):
        return model.process_group
    return placement_of([model]).group


def group_around(model: nn.Module) -> Group:
    """Return the ranks of a wrapper that a framework has made. Nothing leads from a model to it, so this is slow."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    own = set(modules_of([model]))
    around = (each for each in wrappers if "process_group" in vars(each) and own.intersection(modules_of([each])))
    return next((each.process_group for each in around), None)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]
