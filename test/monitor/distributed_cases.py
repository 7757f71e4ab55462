"""What each of two ranks runs. Their pieces are unequal."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from curvext.monitor import Monitor
from test.monitor.support import assert_describes, rows_of
from test.support import Apply, batch, mlp, sample_losses


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def joins_the_ranks(wrap, **options):
    torch.set_default_dtype(torch.float64)
    rank = dist.get_rank()
    plain, probe = mlp(), [batch(), batch()]
    model = wrap(copy.deepcopy(plain))
    optimizer, reference = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain))
    hessian = (F.cross_entropy, probe[rank:][:1]) if wrap is DistributedDataParallel else None
    monitor = Monitor(model, optimizer, 2, hessian=hessian, **options)
    for step in range(1 if options else 3):
        x, y = batch(n=10)
        rows = rows_of(sample_losses(plain(x), y), plain)
        optimizer.zero_grad(), reference.zero_grad()
        for is_last, part in enumerate(torch.arange(10).split([1, 3, 4, 2])[2 * rank :][:2]):
            if wrap is sharded:
                model.set_requires_gradient_sync(bool(is_last))
            with nullcontext() if is_last or wrap is not DistributedDataParallel else model.no_sync():
                monitor.backward(sample_losses(model(x[part]), y[part]).sum())
        (sample_losses(plain(x), y).sum() / 2).backward()
        optimizer.step(), reference.step()
        if step != 1:
            assert_describes(monitor.history[-1], rows)
    assert len(monitor.history) == (1 if options else 2)
    if hessian:
        loss = sum(F.cross_entropy(plain(x), y) for x, y in probe) / 2
        gradient = torch.autograd.grad(loss, list(plain.parameters()), create_graph=True)
        top = torch.linalg.eigvalsh(rows_of(torch.cat([g.flatten() for g in gradient]), plain))[-1].item()
        assert monitor.history[-1]["top_eigenvalue"] == pytest.approx(top, rel=1e-3)


def give_up_together(wrap):
    """Only one rank's samples are mixed."""
    model = wrap(mlp(Apply(lambda h: h - h.mean(0) if dist.get_rank() else h)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = Monitor(model, optimizer, 1)
    with pytest.warns(UserWarning, match="cannot watch.*mixes") as said:
        for x, y in (batch(), batch()):
            monitor.backward(F.cross_entropy(model(x), y))
            optimizer.step()
    assert sum("cannot watch" in str(each.message) for each in said) == 1 and not monitor.history


def joins_a_given_group():
    joins_the_ranks(lambda model: model, group=dist.group.WORLD)


CASES = {
    "monitor, a group": joins_a_given_group,
    "monitor, DDP": partial(joins_the_ranks, DistributedDataParallel),
    "monitor, fully_shard": partial(joins_the_ranks, sharded),
    "monitor, DDP, one rank's samples mixed": partial(give_up_together, DistributedDataParallel),
    "monitor, fully_shard, one rank's samples mixed": partial(give_up_together, sharded),
}
