"""Communication within a process group. Without a group there is one rank."""

from typing import Optional, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.sharding import is_distributed, is_sharded

T = TypeVar("T")
Group = Optional["dist.ProcessGroup"]  # Some builds of torch lack the class.


def replica(model: nn.Module) -> nn.Module:
    """This rank's whole model, without a wrapper that communicates in each pass and would hang on unequal shards."""
    if is_sharded(model):
        raise UnsupportedError(
            "This needs all parameters at once, but under FSDP no rank holds them. Use DistributedDataParallel. "
            "extract, accumulate and ekfac work with fully_shard."
        )
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def sum_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """Add up, in place, a contiguous tensor that has the same shape on all ranks."""
    if group is None:
        return tensor
    # NCCL takes no tensor from the host, where offloaded parameters and their results are.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    sent = tensor if tensor.device.type in kinds or not tensor.is_cpu else tensor.to(kinds[0])
    dist.all_reduce(sent, group=group)
    return tensor if sent is tensor else tensor.copy_(sent)


def gather(value: T, group: Group) -> list[T]:
    """Each rank's value, which must be picklable, in the order of the ranks."""
    if group is None:
        return [value]
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def sum_like(parameter: Tensor, tensor: Tensor, group: Group) -> Tensor:
    """Add up a tensor in a parameter's shape over the ranks, and shard it as the parameter is."""
    if not is_distributed(parameter):
        return sum_over_ranks(tensor.contiguous(), group)
    from torch.distributed.tensor import DTensor, Partial

    assert isinstance(parameter, DTensor)
    terms = DTensor.from_local(tensor.contiguous(), parameter.device_mesh, [Partial()] * parameter.device_mesh.ndim)
    return terms.redistribute(placements=parameter.placements).to(parameter.device)


def whole(tensor: Tensor) -> Tensor:
    """Gather a `DTensor`, for which all ranks must call this."""
    if not is_distributed(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
