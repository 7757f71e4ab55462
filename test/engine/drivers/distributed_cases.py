"""What each of two ranks checks against the single-process value."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from curvext import UnsupportedError, accumulate, extend, extract
from curvext import extensions as ext
from curvext.kronecker import ekfac
from curvext.operators import GGN, EmpiricalFisher, Hessian
from curvext.optim import KFACPreconditioner
from test.engine.drivers.problems import cut, exact_extensions, gradients, gram, one_batch, plain_gradients, problem


def part(x, y, rank, border=4):
    rows = slice(border, None) if rank else slice(border)
    return x[rows], y[rows]


def shard(x, y, border):
    """This rank's batches. With a border of 1, rank 0 has one of four, and with 0 it has none."""
    batches = cut(x, y)
    return batches[border:] if dist.get_rank() else batches[:border]


def local_results_and_averaged_gradients(name, extensions, micro_batches=1, **options):
    model, loss_fn, x, y = problem(name)
    own = part(x, y, dist.get_rank())
    expected = one_batch(model, loss_fn, *own, *extensions)
    both = [plain_gradients(model, loss_fn, *part(x, y, rank)) for rank in range(2)]
    average = {key: micro_batches * sum(each.get(key, 0) for each in both) / 2 for key in both[0] | both[1]}
    wrapped = DistributedDataParallel(extend(model), **options)
    for _ in range(3):  # The wrapper treats its first and second step specially.
        model.zero_grad()
        for remaining in reversed(range(micro_batches)):
            with wrapped.no_sync() if remaining else nullcontext():
                loss = loss_fn(wrapped(own[0]), own[1])
                with extract(*extensions):
                    loss.backward()
            if remaining:
                assert_close(gradients(model), both[dist.get_rank()])
        assert_close({f: {key: getattr(p, f) for key, p in model.named_parameters()} for f in expected}, expected)
        assert_close(gradients(model), average)


def accumulates(name, border, wrap=lambda model: model):
    model, loss_fn, x, y = problem(name)
    extensions = [*exact_extensions(), ext.SqrtGGNExact([-1, 1, 7])]
    expected = one_batch(model, loss_fn, x, y, *extensions)
    found = accumulate(wrap(model), loss_fn, shard(x, y, border), *extensions, group=dist.group.WORLD)
    assert_close(gram(found.pop("sqrt_ggn_exact")), gram(expected.pop("sqrt_ggn_exact")))
    assert_close(found, expected)


def refusal_reaches_both_ranks():
    model, loss_fn, x, y = problem()
    with pytest.raises(TypeError, match="must be a pair"):
        accumulate(model, loss_fn, [x if dist.get_rank() else (x, y)], ext.Variance(), group=dist.group.WORLD)


def multiplies(kind, border):
    model, loss_fn, x, y = problem("images")
    whole = kind(model, loss_fn, [(x, y)])
    vectors = torch.randn(whole.shape[1], 2).double()
    sharded = kind(DistributedDataParallel(model), loss_fn, shard(x, y, border), group=dist.group.WORLD)
    assert_close(sharded @ vectors, whole @ vectors)


def corrects_eigenvalues(border):
    model, loss_fn, x, y = problem("summed")
    found = ekfac(model, loss_fn, shard(x, y, border), group=dist.group.WORLD)
    for name, block in ekfac(model, loss_fn, [(x, y)]).items():
        assert_close(found[name].to_dense(), block.to_dense())


def preconditions(name, wrapper=None, curvature=None, border=4, count=lambda y: None, scaled=False):
    model, loss_fn, x, y = problem(name)
    alone, own = copy.deepcopy(model), part(x, y, dist.get_rank(), border)
    options = {"update_every": 2, "curvature": curvature or ext.KFLR()}
    scaler = options["scaler"] = torch.amp.GradScaler("cpu", 4.0, enabled=scaled)
    reference = KFACPreconditioner(alone, **options)
    wrapped = model if wrapper is None else DistributedDataParallel(model, **wrapper)
    preconditioner = KFACPreconditioner(wrapped, group=dist.group.WORLD if wrapper is None else None, **options)
    optimizer = torch.optim.SGD([*alone.parameters(), *model.parameters()], lr=0.1)
    for step in range(4):
        if step != 3:  # The last step adds to the gradients before it.
            optimizer.zero_grad()
        reference.backward(loss_fn(alone(x), y))
        with wrapped.no_sync() if wrapper == {} and step in (1, 2) else nullcontext():
            loss = scaler.scale(loss_fn(wrapped(own[0]), own[1]))
            if step == 2:
                preconditioner.backward(loss, count=count(own[1]))
        if step != 2:
            preconditioner.backward(loss, count=count(own[1]))
        assert_close(gradients(model), gradients(alone))
        optimizer.step()
    assert_close(preconditioner.state_dict(), reference.state_dict())


def preconditioner_asks_for_an_unclear_count():
    with pytest.raises(UnsupportedError, match="count="):
        preconditions("masked")


def fsdp_is_refused(wrap):
    model, loss_fn, x, y = problem()
    model = wrap(extend(model))
    for job in (accumulate, ekfac):
        with pytest.raises(UnsupportedError, match="FSDP"):
            job(model, loss_fn, [(x, y)], *([ext.Variance()] if job is accumulate else []), group=dist.group.WORLD)
    with pytest.raises(UnsupportedError, match="FSDP"):
        Hessian(model, loss_fn, [(x, y)], group=dist.group.WORLD) @ list(model.parameters())
    with pytest.raises(UnsupportedError, match="FSDP"):
        KFACPreconditioner(model).backward(loss_fn(model(x), y))
    loss = loss_fn(model(x), y)
    with pytest.raises(UnsupportedError, match="FSDP"), extract(ext.BatchGrad()):
        loss.backward()


def flat_fsdp(model, **options):
    from torch.distributed import fsdp

    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


WRAPPERS = {
    "plain": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "find_unused_parameters": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
}
REQUESTS = {"BatchGrad": [ext.BatchGrad()], "KFLR": [ext.KFLR()], "all": exact_extensions()}
CASES = {
    **{
        f"DDP, {wrapper}, {name}, {request}": partial(local_results_and_averaged_gradients, name, extensions, **options)
        for wrapper, options in (WRAPPERS | {"no_sync": {"micro_batches": 2}}).items()
        for name in ("images", "tokens")
        for request, extensions in REQUESTS.items()
    },
    "DDP, a layer that one rank skips": partial(
        local_results_and_averaged_gradients, "routed", exact_extensions(), find_unused_parameters=True
    ),
    "accumulate, unequal shards": partial(accumulates, "images", 1),
    "accumulate, an empty shard": partial(accumulates, "tokens", 0),
    "accumulate, a summed loss": partial(accumulates, "summed", 3),
    "accumulate, a layer that one rank skips": partial(accumulates, "routed", 1),
    "accumulate, inside DDP": partial(accumulates, "classifier", 1, DistributedDataParallel),
    "accumulate, a refusal": refusal_reaches_both_ranks,
    **{
        f"{kind.__name__}, {border} of 4 batches": partial(multiplies, kind, border)
        for kind in (Hessian, GGN, EmpiricalFisher)
        for border in (0, 1)
    },
    **{f"ekfac, {border} of 4 batches": partial(corrects_eigenvalues, border) for border in (0, 1)},
    "preconditioner": partial(preconditions, "images"),
    **{f"preconditioner, DDP, {wrapper}": partial(preconditions, "images", each) for wrapper, each in WRAPPERS.items()},
    "preconditioner, a summed loss": partial(preconditions, "summed", {}),
    "preconditioner, a scaled sum": partial(preconditions, "summed", {}, scaled=True),
    "preconditioner, empirical": partial(preconditions, "tokens", curvature=ext.EmpiricalKFAC()),
    "preconditioner, a layer that one rank skips": partial(preconditions, "routed"),
    "preconditioner, a rank whose labels are ignored": partial(preconditions, "classifier", border=1),
    "preconditioner, a given count": partial(preconditions, "masked", count=lambda y: (y >= 0).sum()),
    "preconditioner, an unclear count": preconditioner_asks_for_an_unclear_count,
    "FSDP": partial(fsdp_is_refused, flat_fsdp),
    "FSDP, original parameters": partial(fsdp_is_refused, partial(flat_fsdp, use_orig_params=True)),
}
