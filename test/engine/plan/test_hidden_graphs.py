"""Graphs that hide the model are refused with the remedy."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import UnsupportedError, extend, extract
from curvext.extensions import BatchGrad
from test.problems.base import Net
from test.support import (
    N,
    assert_refused,
    assert_works,
    batch,
    gradients_by_loop,
    mlp,
    results,
    sample_losses,
    trainable,
)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("region", [slice(0, 1), slice(1, 3), slice(2, 3), slice(0, 3)], ids=str)
def test_reentrant_checkpointing_is_refused(region):
    def forward(self, x):
        inner = checkpoint(self.net[region], self.net[: region.start](x), use_reentrant=True)
        return self.net[region.stop :](inner)

    model, (x, y) = extend(Net(forward, net=mlp())), batch()
    assert_refused(model, F.cross_entropy(model(x.requires_grad_()), y), BatchGrad(), "use_reentrant=False")


def test_reentrant_checkpointing_round_the_whole_model_is_refused():
    model, (x, y) = extend(mlp()), batch()
    loss = F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=True), y)
    assert_refused(model, loss, BatchGrad(), "use_reentrant=False")


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="This torch has no chunked head.")
def test_a_chunked_head_that_nothing_watches_is_refused_and_an_unchunked_one_is_right():
    def forward(self, x, y, **options):
        return F.linear_cross_entropy(self.trunk(x).tanh(), self.head.weight, y, **options)

    x, y = batch()
    model = extend(Net(forward, trunk=nn.Linear(x.shape[1], 6), head=nn.Linear(6, 7, bias=False)))
    chunks = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    loss = F.linear_cross_entropy(model.trunk(x), model.head.weight, y, options=chunks)
    assert_refused(model, loss, BatchGrad(), "fused or chunked head", "curvext.linear_cross_entropy")
    with extract(BatchGrad()):
        model(x, y, reduction="sum").backward()
    for n, row in enumerate(model.head.weight.grad_batch):
        assert_close(row, torch.autograd.grad(model(x[[n]], y[[n]]), model.head.weight)[0])


class Recompute(torch.autograd.Function):
    """Checkpointing as reversible nets write it."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


@pytest.mark.parametrize("n", [1, N])
@pytest.mark.parametrize("also_called_plainly", [False, True])
def test_a_function_that_runs_its_own_backward_pass_is_refused(also_called_plainly, n):
    def forward(self, h):
        return Recompute.apply(self.f, self.f(h) if also_called_plainly else h)

    model, (x, y) = extend(mlp(Net(forward, f=nn.Linear(5, 5)))), batch(n=n)
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "calls backward() itself", "use_reentrant=False")


@pytest.fixture(params=["extend first", "compile first", "in place", "one layer"])
def compile_with(request):
    def compiled(backend):
        if request.param == "extend first":
            return torch.compile(extend(mlp()), backend=backend)
        if request.param == "compile first":
            return extend(torch.compile(mlp(), backend=backend))
        model = extend(mlp())
        (model if request.param == "in place" else model[2]).compile(backend=backend)
        return model

    yield compiled
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_compile_is_right_or_refused_and_the_remedy_works(compile_with, backend):
    model, (x, y) = compile_with(backend), batch()
    with torch.compiler.set_stance("force_eager"):
        expected = gradients_by_loop(sample_losses(model(x), y), trainable(model))
    try:
        with extract(BatchGrad()):
            sample_losses(model(x), y).sum().backward()
    except UnsupportedError:
        assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "torch.compile")
    else:
        assert_close(results(trainable(model), "grad_batch"), expected)
    with torch.compiler.set_stance("force_eager"):
        assert_works(model)


def test_an_extended_model_compiles_without_graph_breaks():
    model, x = extend(mlp()), batch()[0]
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    torch.compiler.reset()
    assert_works(model)
