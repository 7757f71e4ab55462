"""From the clipped sums of each rank to the gradients that may be released."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from curvext._engine.base.ranks import Group
from curvext._engine.base.torch.sharding import is_distributed
from curvext.privacy._randomness import torch_generator
from curvext.privacy._shards import local


@torch.no_grad()
def noisy_means(
    parameters: Sequence[Tensor],
    sums: dict[Tensor, Tensor],
    deviation: float,
    batch_size: float,
    source: np.random.Generator,
    group: Group,
    is_sharded: bool,
) -> Mapping[Tensor, Tensor]:
    """Return (sum over the ranks + noise) / batch_size, laid out like each parameter. It uses up `sums`.

    The noise of each coordinate is drawn on one rank alone, so the ranks need not agree on a seed. The sums of a
    sharded model are over all ranks already.
    """
    generator_on = cache(partial(torch_generator, source))
    totals, transfers = {}, []
    for parameter in parameters:
        totals[parameter] = total = _total(parameter, sums.pop(parameter, None))
        if deviation and (is_sharded or group is None or group.rank() == 0):
            own = local(total)
            noise = torch.randn(own.shape, generator=generator_on(own.device), dtype=own.dtype, device=own.device)
            if is_sharded:
                _share_among_replicas(noise, total, group)
            own.add_(noise, alpha=deviation)
        if group is not None and not is_sharded:
            transfers.append(dist.all_reduce(total, group=group, async_op=True))
    for transfer in transfers:
        transfer.wait()
    for parameter, total in totals.items():
        local(total).div_(batch_size)
        if total.dtype != parameter.dtype or total.stride() != parameter.stride():
            totals[parameter] = torch.empty_like(parameter).copy_(total)
    return totals


def _total(parameter: Tensor, found: Tensor | None) -> Tensor:
    """Rounding comes after the noise, where it costs no privacy."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if found is None:
        return torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    return found.to(dtype).contiguous()


def _share_among_replicas(noise: Tensor, total: Tensor, group: Group) -> None:
    if not is_distributed(total):
        dist.broadcast(noise, group=group, group_src=0)
    for axis, placement in enumerate(getattr(total, "placements", ())):
        if placement.is_replicate():
            dist.broadcast(noise, group=total.device_mesh.get_group(axis), group_src=0)  # type: ignore[attr-defined]
