"""From the clipped sums of each rank to the gradients that may be released."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from curvext._engine import Group, as_real, is_distributed
from curvext.privacy._randomness import torch_generator
from curvext.privacy._shards import local

_BUNDLE = 2**20  # Entries whose noise is drawn at once, since launches are the cost of small parameters.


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
    totals = {parameter: _total(parameter, sums.pop(parameter, None)) for parameter in parameters}
    is_sharded = shards_on is not None
    if deviation and (is_sharded or group is None or group.rank() == 0):
        for bundle in _bundles(totals.values(), 0 if is_sharded else _BUNDLE):
            own = [as_real(local(total)).view(-1) for total in bundle]  # Each part of a complex number is a coordinate.
            sizes, device = [part.numel() for part in own], own[0].device
            noise = torch.randn(sum(sizes), generator=generator_on(device), dtype=own[0].dtype, device=device)
            if shards_on is not None:
                _share_among_replicas(noise, bundle[0], group, shards_on)
            torch._foreach_add_(own, noise.split(sizes), alpha=deviation)
    if group is not None and not is_sharded:
        for transfer in [dist.all_reduce(total, group=group, async_op=True) for total in totals.values()]:
            transfer.wait()
    in_place = []
    for parameter, total in totals.items():
        if total.dtype == parameter.dtype and total.stride() == parameter.stride():
            in_place.append(local(total))
        else:
            totals[parameter] = torch.empty_like(parameter)
            torch.div(local(total), batch_size, out=local(totals[parameter]))
    if in_place:
        torch._foreach_div_(in_place, batch_size)
    return totals


def _bundles(totals: Iterable[Tensor], most: int) -> Iterator[list[Tensor]]:
    """Yield runs of like tensors with fewer than `most` entries in all, or one tensor."""
    bundle: list[Tensor] = []
    size = 0
    for total in totals:
        size += total.numel()
        if bundle and (size >= most or total.dtype != bundle[0].dtype or total.device != bundle[0].device):
            yield bundle
            bundle, size = [], total.numel()
        bundle.append(total)
    if bundle:
        yield bundle


def _total(parameter: Tensor, found: Tensor | None) -> Tensor:
    """Rounding comes after the noise, where it costs no privacy."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if found is None:
        return torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
    return found.to(dtype).resolve_conj().contiguous()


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
