"""Results keep their digits at the scales and in the types that plain autograd handles."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract
from curvext.extensions import BatchDotGrad, BatchGrad, BatchL2Grad, ClippedGrad, DiagGGNExact, DiagHessian
from test.problems.base import Net, parameter
from test.support import gradients_by_loop, silent

pytestmark = silent

# Wide enough that norms come from the inner products of positions.
WIDE = {
    "linear": (lambda: nn.Linear(64, 64, bias=False), (64,)),
    "convolution": (lambda: nn.Conv1d(32, 64, 2, bias=False), (32, 2)),
}


def difference_quotient(name, distance, n):
    """Return a layer, and a loss in which the gradients of its two calls nearly cancel."""
    make, shape = WIDE[name]
    layer, a = extend(make()), torch.randn(n, *shape)
    b, weights = a + distance * torch.randn_like(a), torch.randn_like(layer(a))
    return layer, lambda: ((layer(a) - layer(b)) / distance * weights).sum()


@pytest.mark.parametrize("name", WIDE)
def test_norms_and_inner_products_where_positions_cancel(name):
    layer, loss = difference_quotient(name, 1e-3, 4)
    for extension in BatchGrad(), BatchL2Grad(), BatchDotGrad():
        with extract(extension):
            loss().backward()
    gradients = layer.weight.grad_batch.flatten(1)
    assert_close(layer.weight.batch_l2, gradients.square().sum(1), rtol=1e-3, atol=0)
    assert_close(layer.weight.batch_dot.diagonal(), layer.weight.batch_l2, rtol=1e-3, atol=0)


@pytest.mark.parametrize("distance", [1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("name", WIDE)
def test_a_clipped_gradient_keeps_its_bound_where_positions_cancel(name, distance):
    layer, loss = difference_quotient(name, distance, 1)
    with extract(ClippedGrad(1.0)):
        loss().backward()
    assert float(layer.weight.grad_clipped.norm()) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("extension", [DiagGGNExact, DiagHessian])
def test_a_small_head_beside_a_large_one(extension):
    model = extend(Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(3, 1), b=nn.Linear(3, 3)))
    value, logits = model(torch.randn(4, 3))
    with extract(extension()):
        (1e6 * value.square().sum() + logits.logsumexp(1).sum()).backward()
    p = logits.detach().softmax(1)
    assert_close(getattr(model.b.bias, extension.savefield), (p * (1 - p)).sum(0))


def test_float16_with_a_mean_over_many_entries():
    """The cotangents are too small for float16's normal numbers."""
    model, x = extend(Net(lambda m, x: x.half() + m.bias.half(), bias=parameter(1))), torch.randn(2**16, 4)
    with extract(DiagGGNExact()):
        (model(x).float() - x).square().mean().backward()
    assert float(model.bias.diag_ggn_exact) == pytest.approx(2, rel=1e-2)


@pytest.mark.usefixtures("float64")
def test_dot_products_in_several_tiles(monkeypatch):
    monkeypatch.setattr("curvext._engine.forms.reductions.statistics._TILE", 40)
    model = extend(nn.Conv1d(2, 3, 2))
    losses = model(torch.randn(7, 2, 9)).square().sum((1, 2))
    rows = gradients_by_loop(losses, [model.weight])[0].flatten(1)
    with extract(BatchDotGrad()):
        losses.sum().backward()
    torch.testing.assert_close(model.weight.batch_dot, rows @ rows.T)
