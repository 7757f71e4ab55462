"""Curvature that does not exist is refused with its cause, and the remedy works."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from curvext import SlowPathWarning, extend, extensions, extract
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


def test_a_complex_prediction_counts_as_two():
    x, model, found = batch()[0], extend(Net(None, a=nn.Linear(4, 4))), []
    chosen = DiagGGNExact(), extensions.Jacobian(), extensions.TangentKernel()
    for inside, outside in (torch.view_as_complex, torch.clone), (torch.clone, torch.view_as_complex):
        model.body = lambda m, x, inside=inside: inside(m.a(x).sin().view(-1, 2, 2))
        with extract(*chosen):
            (outside(model(x)) ** 2 - 1j).abs().square().sum().backward()
        found.append([getattr(model.a.weight, extension.savefield) for extension in chosen])
    assert_close(*found)


def test_only_the_operation_without_a_second_derivative_is_named():
    model = extend(nn.Linear(4, 5))
    logs = model(torch.randn(3, 8, 4)).log_softmax(2).transpose(0, 1)
    loss = F.ctc_loss(logs, torch.randint(1, 5, (3, 2)), [8] * 3, [2] * 3)
    assert_refused(model, loss, DiagGGNExact(), "for CtcLoss. ")
