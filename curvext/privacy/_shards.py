"""Treating the parameters of a plain, a replicated and a sharded model alike."""

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curvext._engine.base.placement import ShardedPlacement
from curvext._engine.base.ranks import Group
from curvext._engine.base.torch.modules import modules_of, parameters_in
from curvext._engine.base.torch.sharding import is_distributed


def stored_parameters(model: nn.Module) -> list[Tensor]:
    """Return those that the optimizer holds. After a forward pass, a sharded model shows gathered ones instead."""
    stored = lockstep.sharded if (lockstep := ShardedPlacement.of([model])) else {}
    return [stored.get(id(parameter), parameter) for parameter in parameters_in(modules_of([model]))]


def group_of(model: nn.Module) -> Group:
    if isinstance(model, DistributedDataParallel):
        return model.process_group
    return lockstep.group if (lockstep := ShardedPlacement.of([model])) else None


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]
