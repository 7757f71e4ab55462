"""Models under `fully_shard`, against the values of a single process."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import device_mesh, fsdp
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import UnsupportedError, accumulate, explain, extend, extract
from curvext import extensions as ext
from curvext._engine.base.ranks import whole
from curvext._engine.base.torch.sharding import units_of
from curvext.kronecker import ekfac
from curvext.operators import Hessian
from test.engine.drivers.problems import cut, one_batch, plain_gradients

PER_SAMPLE = "grad_batch", "batch_l2", "diag_ggn_exact_batch"
SHARDED = "sum_grad_squared", "variance", "grad_clipped", "diag_ggn_exact"


class Block(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.norm, self.base, self.checkpoints = nn.LayerNorm(5), nn.Linear(5, 5), checkpoints
        self.down, self.up = nn.Linear(5, 2, bias=False), nn.Linear(2, 5, bias=False)

    def inner(self, x):
        x = self.norm(x)
        return (self.base(x) + self.up(self.down(x))).tanh()

    def forward(self, x):
        return x + (checkpoint(self.inner, x, use_reentrant=False) if self.checkpoints == "inside" else self.inner(x))


class Stack(nn.Module):
    """A tied head around blocks with adapters."""

    def __init__(self, checkpoints=None):
        super().__init__()
        self.embed, self.checkpoints = nn.Embedding(7, 5), checkpoints
        self.blocks = nn.Sequential(*(Block(checkpoints) for _ in range(3)))

    def forward(self, ids):
        x = self.embed(ids)
        x = checkpoint(self.blocks, x, use_reentrant=False) if self.checkpoints == "around" else self.blocks(x)
        return F.linear(x, self.embed.weight) + 0


def summed(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")


def averaged(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def squared(logits, y):
    return (logits - y[..., None]).square().sum()


def extensions():
    per_sample = ext.BatchGrad(), ext.BatchL2Grad(), ext.BatchDiagGGNExact()
    sums = ext.SumGradSquared(), ext.Variance(), ext.ClippedGrad(0.2), ext.DiagGGNExact()
    return *per_sample, *sums, ext.KFLR(), ext.EmpiricalKFAC()


def setting(checkpoints=None, adapters=False, dtype=torch.float64):
    torch.manual_seed(0)
    model = Stack(checkpoints).to(dtype)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not adapters or "down" in name or "up" in name)
    return model, torch.randint(7, (10, 3)), torch.randint(7, (10, 3))


def sharded(model, **options):
    model, mesh = copy.deepcopy(model), device_mesh.init_device_mesh("cpu", (2,))
    for part in (*model.blocks, model):
        fsdp.fully_shard(part, mesh=mesh, **options)
    return model


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def own_rows(border):
    return slice(border, None) if dist.get_rank() else slice(border)


def extracts(border=4, loss_fn=summed, options=None, tolerance=None, **variant):
    plain, x, y = setting(**variant)
    expected = accumulate(plain, loss_fn, [(x, y)], *extensions())
    gradients, model, rows = (
        plain_gradients(plain, loss_fn, x, y),
        extend(sharded(plain, **options or {})),
        own_rows(border),
    )
    for _ in range(2):
        model.zero_grad()
        loss = loss_fn(model(x[rows]), y[rows])
        with extract(*extensions()):
            loss.backward()
        for name, parameter in trainable(model).items():
            found = {field: getattr(parameter, field) for field in expected} | {"grad": 2 * parameter.grad}
            for field, value in found.items():
                wanted = gradients[name] if field == "grad" else expected[field][name]
                wanted = wanted[rows] if field in PER_SAMPLE else wanted
                assert isinstance(value, DTensor) == (field in (*SHARDED, "grad")), field
                assert not isinstance(value, DTensor) or value.placements == parameter.placements
                for one, other in zip(
                    *((v if isinstance(v, list) else [whole(v)]) for v in (value, wanted)), strict=True
                ):
                    limits = {"rtol": 0, "atol": tolerance * other.norm().item()} if tolerance else {}
                    assert_close(one, other, **limits, msg=lambda text, label=f"{field} of {name}": f"{label}: {text}")


def accumulates(border, **variant):
    plain, x, y = setting(**variant)
    y[4:6] = -100
    expected, batches = one_batch(plain, averaged, x, y, *extensions()), cut(x, y)[own_rows(border)]
    found = accumulate(model := sharded(plain), averaged, batches, *extensions())
    assert all(isinstance(value, DTensor) for field in SHARDED for value in found[field].values())
    assert_close({f: {k: v if isinstance(v, list) else whole(v) for k, v in found[f].items()} for f in found}, expected)
    assert all(isinstance(p, DTensor) and p.grad is None for p in model.parameters())


def corrects_eigenvalues():
    plain, x, y = setting(adapters=True)
    found = ekfac(sharded(plain), averaged, cut(x, y)[own_rows(1)])
    for name, block in ekfac(plain, averaged, [(x, y)]).items():
        assert_close(found[name].to_dense(), block.to_dense())


def holds_one_block_at_a_time():
    plain, x, y = setting()
    model, counts = extend(sharded(plain)), []

    class Counting(ext.DiagGGNMC):
        def _request(self, run):
            add, units = run.placement.add, units_of(list(model.modules()))
            run.placement.add = lambda *arguments: (
                add(*arguments),
                counts.append((sum(unit.is_gathered for unit in units), len(run.placement._unsent))),
            )
            return super()._request(run)

    loss = summed(model(x), y)
    with extract(Counting(8)):
        loss.backward()
    gathered, unsent = map(max, zip(*counts))
    assert gathered == 2  # The root stays.
    assert unsent <= len(list(plain.blocks[0].parameters())) + 1


def refusal_reaches_both_ranks():
    plain, x, y = setting()
    model = extend(sharded(plain))
    loss = summed(model(x[: 2 + 5 * dist.get_rank()]), y[: 2 + 5 * dist.get_rank()])
    assert "embedding" in repr(explain(loss))
    with pytest.raises(UnsupportedError, match="out of range"), extract(ext.DiagGGNMC(), ext.BatchGrad([5])):
        loss.backward()
    for extension in (ext.DiagHessian(), ext.GGNMP()):
        with pytest.raises(UnsupportedError, match="FSDP"), extract(extension):
            loss.backward()
    assert all(p.grad is None for p in model.parameters())
    loss.backward()
    both = [plain_gradients(plain, summed, x[:n], y[:n]) for n in (2, 7)]
    assert_close(
        {k: 2 * whole(p.grad) for k, p in model.named_parameters()}, {k: both[0][k] + both[1][k] for k in both[0]}
    )
    with pytest.raises(UnsupportedError, match="FSDP"):
        Hessian(model, summed, [(x, y)])


def error_reaches_both_ranks():
    plain, x, y = setting()
    with pytest.raises(IndexError):
        accumulate(sharded(plain), summed, [(x, y), (x + 7 * dist.get_rank(), y)], ext.SumGradSquared())


BFLOAT16 = {"mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
CASES = {
    f"fully_shard, {name}": case
    for name, case in {
        "unequal batches": extracts,
        "an empty batch": partial(extracts, 0),
        "squared error, an empty batch": partial(extracts, 0, squared),
        "adapters": partial(extracts, adapters=True),
        "checkpoints inside the units": partial(extracts, 0, checkpoints="inside"),
        "a checkpoint around the units": partial(extracts, checkpoints="around"),
        "no resharding": partial(extracts, options={"reshard_after_forward": False}),
        "a resharded root": partial(extracts, options={"reshard_after_forward": True}),
        "mixed precision": partial(extracts, options=BFLOAT16, tolerance=0.1, dtype=torch.float32),
        "accumulate, unequal shards": partial(accumulates, 1, checkpoints="around"),
        "accumulate, an empty shard": partial(accumulates, 0),
        "ekfac": corrects_eigenvalues,
        "one block at a time": holds_one_block_at_a_time,
        "a refusal": refusal_reaches_both_ranks,
        "an error": error_reaches_both_ranks,
    }.items()
}
