"""Curvature that does not exist is refused with its cause, and the remedy works."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from curvext import SlowPathWarning, extend, extract
from curvext.extensions import HMP, KFRA, BatchDiagHessian, DiagGGNExact, DiagHessian, SqrtGGNExact, SqrtGGNMC
from test.problems.base import Net, has_second_derivative
from test.support import (
    Apply,
    N,
    assert_refused,
    batch,
    ggn_diagonals,
    hessian_diagonal,
    mlp,
    name_of,
    results,
    sample_losses,
    trainable,
)

pytestmark = pytest.mark.usefixtures("float64")


def attention(h):
    return F.scaled_dot_product_attention(*[h.view(-1, 1, 5, 1)] * 3).flatten(1)


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian, HMP], ids=name_of)
def test_fused_attention_has_no_second_derivative(extension):
    model, (x, y) = extend(mlp(Apply(attention))), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, extension(), "module '1'", "second derivative", "sdpa_kernel(SDPBackend.MATH)")


def test_the_math_kernel_is_the_remedy_for_fused_attention():
    model, (x, y) = extend(mlp(Apply(attention))), batch()
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        expected = hessian_diagonal(F.cross_entropy(model(x), y), model[0].weight)
        with extract(DiagHessian()):
            F.cross_entropy(model(x), y).backward()
    assert_close(model[0].weight.diag_h, expected)


class OnceSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class NumpySine(OnceSine):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_tensor(gradient.numpy(force=True) * ctx.saved_tensors[0].cos().numpy(force=True))


NO_SECOND_DERIVATIVE = {
    "once_differentiable": OnceSine.apply,
    "through NumPy": NumpySine.apply,
    "cdist": lambda h: torch.cdist(h, torch.eye(5)),
}


@pytest.mark.parametrize("function", NO_SECOND_DERIVATIVE)
def test_without_a_second_derivative_the_hessian_is_refused_and_the_ggn_works(function):
    if function == "cdist" and has_second_derivative(torch.cdist, (N, 5), (5, 5)):
        pytest.skip("This torch has the second derivative.")
    model, (x, y) = extend(mlp(Apply(NO_SECOND_DERIVATIVE[function]))), batch()
    with warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        assert_refused(model, F.cross_entropy(model(x), y), DiagHessian(), "no second derivative", "module '1'")
    with extract(DiagGGNExact()):
        sample_losses(model(x), y).sum().backward()
    assert_close(results(trainable(model), "diag_ggn_exact"), ggn_diagonals(model(x), trainable(model)))


def test_a_loss_without_a_second_derivative_has_no_ggn():
    model = extend(mlp())
    assert_refused(model, OnceSine.apply(model(batch()[0])).sum(), DiagGGNExact(), "no second derivative", "OnceSine")


@pytest.mark.parametrize("extension", [SqrtGGNExact, SqrtGGNMC], ids=name_of)
def test_an_indefinite_loss_has_no_square_root(extension):
    model = extend(mlp())
    assert_refused(model, model(batch()[0]).sin().sum(), extension(), "indefinite", "DiagGGNExact")


def test_kfra_is_refused_outside_a_chain():
    model, (x, y) = extend(mlp(Net(lambda self, h: h + self.f(h), f=nn.Linear(5, 5)))), batch()
    assert_refused(model, F.cross_entropy(model(x), y), KFRA(), "KFRA", "chain", "KFLR")


def test_curvature_in_complex_predictions_is_refused_and_the_remedy_works():
    def real_pairs(m, x):
        return m.a(x).view(-1, 2, 2)

    x, layer = batch()[0], nn.Linear(4, 4)
    model = extend(Net(lambda m, x: torch.view_as_complex(real_pairs(m, x)), a=layer))
    assert_refused(model, model(x).abs().square().sum(), DiagGGNExact(), "complex", "view_as_real")
    model.body = real_pairs
    with extract(DiagGGNExact()):
        torch.view_as_complex(model(x)).abs().square().sum().backward()
    assert_close(layer.bias.diag_ggn_exact, torch.full((4,), 2.0 * N))
