"""Communication within a process group. Without a group there is one rank."""

from typing import Optional, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from curvext._errors import UnsupportedError
from curvext._torch.modules import is_sharded

T = TypeVar("T")
Group = Optional["dist.ProcessGroup"]  # Some builds of torch lack the class.


def replica(model: nn.Module) -> nn.Module:
    """This rank's whole model, without a wrapper that communicates in each pass and would hang on unequal shards."""
    if is_sharded(model):
        raise UnsupportedError("Under FSDP no rank holds the whole parameters. Use DistributedDataParallel instead.")
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def sum_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """Add up, in place, a contiguous tensor that has the same shape on all ranks."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor


def gather(value: T, group: Group) -> list[T]:
    """Each rank's value, which must be picklable, in the order of the ranks."""
    if group is None:
        return [value]
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def whole(tensor: Tensor) -> Tensor:
    return tensor
