"""From the clipped sums of each rank to the gradients that may be released."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from curvext._engine import Group, is_distributed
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
    shards_on: torch.device | None,
) -> Mapping[Tensor, Tensor]:
    """Return (sum over the ranks + noise) / batch_size, laid out like each parameter. It uses up `sums`.

    The noise of each coordinate is drawn on one rank alone, so the ranks need not agree on a seed. The sums of a
    sharded model are over all ranks already, and `shards_on` is the device through which those talk.
    """
    generator_on = cache(partial(torch_generator, source))
    totals, transfers, is_sharded = {}, [], shards_on is not None
    for parameter in parameters:
        totals[parameter] = total = _total(parameter, sums.pop(parameter, None))
        if deviation and (is_sharded or group is None or group.rank() == 0):
            own = local(total)
            own = torch.view_as_real(own) if own.is_complex() else own  # Each part is a coordinate.
            noise = torch.randn(own.shape, generator=generator_on(own.device), dtype=own.dtype, device=own.device)
            if shards_on is not None:
                _share_among_replicas(noise, total, group, shards_on)
            own.add_(noise, alpha=deviation)
        if group is not None and not is_sharded:
            transfers.append(dist.all_reduce(total, group=group, async_op=True))
    for transfer in transfers:
        transfer.wait()
    for parameter, total in totals.items():
        if total.dtype != parameter.dtype or total.stride() != parameter.stride():
            totals[parameter] = torch.empty_like(parameter)
        torch.div(local(total), batch_size, out=local(totals[parameter]))
    return totals


def _total(parameter: Tensor, found: Tensor | None) -> Tensor:
    """Rounding comes after the noise, where it costs no privacy."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if found is None:
        return torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    return found.to(dtype).contiguous()


def _share_among_replicas(noise: Tensor, total: Tensor, group: Group, device: torch.device) -> None:
    """Offloaded shards lie on the host, and NCCL sends nothing from there."""
    groups = [] if is_distributed(total) else [group]
    for axis, placement in enumerate(getattr(total, "placements", ())):
        if placement.is_replicate():
            groups.append(total.device_mesh.get_group(axis))  # type: ignore[attr-defined]
    for replicas in groups:
        sent = noise.to(device)
        dist.broadcast(sent, group=replicas, group_src=0)
        noise.copy_(sent)
