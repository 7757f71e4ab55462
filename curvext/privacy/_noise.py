"""From the clipped sums of each rank to the gradients that may be released."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from curvext._ranks import Group
from curvext.privacy._randomness import torch_generator


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing `DTensor` takes a second.


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


@torch.no_grad()
def noisy_means(
    parameters: Sequence[Tensor],
    sums: dict[Tensor, Tensor],
    deviation: float,
    batch_size: float,
    source: np.random.Generator,
    group: Group,
) -> Mapping[Tensor, Tensor]:
    """Return (sum over the ranks + noise) / batch_size, laid out like each parameter. It uses up `sums`.

    The noise of each coordinate is drawn on one rank alone, so the ranks need not agree on a seed.
    """
    generator_on = cache(partial(torch_generator, source))
    totals, transfers = {}, []
    for parameter in parameters:
        totals[parameter] = total = _total(parameter, sums.pop(parameter, None))
        if deviation and (is_sharded(total) or group is None or group.rank() == 0):
            own = local(total)
            noise = torch.randn(own.shape, generator=generator_on(own.device), dtype=own.dtype, device=own.device)
            own.add_(_shared_by_replicas(noise, total), alpha=deviation)
        if group is not None and not is_sharded(total):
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


def _shared_by_replicas(noise: Tensor, total: Tensor) -> Tensor:
    for axis, placement in enumerate(getattr(total, "placements", ())):
        if placement.is_replicate():
            dist.broadcast(noise, group=total.device_mesh.get_group(axis), group_src=0)  # type: ignore[attr-defined]
    return noise
