"""Each rank's peak memory under `fully_shard`, on gloo processes with a CPU mesh.

    for ranks in 1 2 4; do torchrun --nproc-per-node=$ranks -m benchmarks.sharding; done

Every rank has a batch of the same size, so only sharding can lower the figure. It is the largest over the ranks, and
holds the rank's share of the parameters, `.grad` and the results.
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.meters import HostMeter
from benchmarks.models import Decoder
from curvext import extend, extract
from curvext.extensions import BatchL2Grad, ClippedGrad, DiagGGNMC, Variance

BATCH, TOKENS, VOCABULARY = 4, 32, 4096
EXTENSIONS = [BatchL2Grad(), Variance(), ClippedGrad(1.0), DiagGGNMC()]


def sharded_decoder(width: int, depth: int) -> nn.Module:
    with torch.device("meta"):  # No rank ever holds the whole model.
        model = Decoder(TOKENS, VOCABULARY, width, depth, heads=8)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.normal_(parameter, std=0.02)
    return extend(model)


def step(model: nn.Module, *extensions) -> None:
    ids = torch.randint(VOCABULARY, (BATCH, TOKENS))
    loss = F.cross_entropy(model(ids), ids.flatten())
    with extract(*extensions):
        loss.backward()


def peak_bytes(meter: HostMeter, *extensions) -> float:
    step(sharded_decoder(width=8, depth=1), *extensions)  # What is imported or cached once belongs to no step.
    model = sharded_decoder(width=512, depth=12)
    held = sum(parameter.to_local().nbytes for parameter in model.parameters())
    peak = torch.tensor(held + meter.peak_bytes(partial(step, model, *extensions))[0])
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item()


def main() -> None:
    dist.init_process_group("gloo")
    meter = HostMeter("cpu")
    peaks = {"plain": peak_bytes(meter)} | {type(one).__name__: peak_bytes(meter, one) for one in EXTENSIONS}
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks:", ", ".join(f"{k} {peak / 1e6:.0f} MB" for k, peak in peaks.items()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
