"""A complex parameter counts as its real and imaginary parts."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import accumulate, extend, extract
from curvext import extensions as ext
from test.problems.base import Net
from test.support import N, assert_refused, gradients_by_loop, name_of, silent

pytestmark = [pytest.mark.usefixtures("float64"), silent]


def weight(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.complex128))


def spectral(x, weights):
    return torch.fft.irfft(torch.einsum("bix,iox->box", torch.fft.rfft(x)[..., :3], weights))


MODELS = {
    "linear": lambda: Net(lambda m, x: m.a(x[:, 0] * 1j + 1).cosh(), a=nn.Linear(6, 3, dtype=torch.complex128)),
    "positions": lambda: Net(lambda m, x: (torch.fft.fft(x) @ m.w).abs(), w=weight(6, 12)),
    "broadcast": lambda: Net(
        lambda m, x: (x * m.w + m.b) * m.r, w=weight(6), b=weight(2, 1), r=nn.Parameter(torch.ones(6))
    ),
    "tied and conjugated": lambda: Net(lambda m, x: (x + 0j) @ m.w @ m.w.mH, w=weight(6, 2)),
    "spectral": lambda: Net(lambda m, x: spectral(x, m.w), w=weight(2, 3, 3)),
    "stored as pairs": lambda: Net(
        lambda m, x: spectral(x, torch.view_as_complex(m.w)), w=nn.Parameter(torch.randn(2, 3, 3, 2))
    ),
    "real and cast": lambda: Net(
        lambda m, x: torch.fft.fft(x) @ m.w.to(torch.complex128), w=nn.Parameter(torch.randn(6, 3))
    ),
}


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def summed(output, _=None):
    return F.mse_loss(real(output), torch.ones_like(real(output)), reduction="sum")


@pytest.mark.parametrize("name", MODELS)
def test_each_quantity(name):
    model, x = extend(MODELS[name]()), torch.randn(N, 2, 6)
    parameters, outputs = list(model.parameters()), real(model(x))
    gradients = gradients_by_loop((outputs - 1).square().flatten(1).sum(1), parameters)
    jacobians = gradients_by_loop(outputs.flatten(), parameters)
    norms = sum(g.abs().square().flatten(1).sum(1) for g in gradients).sqrt()
    factors, directions = (norms.mean() / norms).clamp(max=1), {p: torch.randn_like(p)[None] for p in parameters}
    merged = [ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance(), ext.DiagGGNExact()]
    merged += [ext.ClippedGrad(float(norms.mean())), ext.DirectionalGrad(directions), ext.ProjectedGrad(4)]
    for extension in [*merged, ext.BatchDotGrad()]:
        with extract(extension):
            summed(model(x)).backward()
    for p, g, jacobian in zip(parameters, gradients, jacobians):
        rows = real(g).flatten(1)
        assert_close([p.grad_batch, p.grad_clipped], [g, torch.tensordot(factors.to(g), g, 1)])
        assert_close([p.batch_l2, p.batch_dot], [rows.square().sum(1), rows @ rows.T])
        assert_close([p.sum_grad_squared, p.variance], [g.abs().square().sum(0), g.var(0, correction=0)])
        assert_close(p.grad_directional, rows @ real(directions[p]).flatten(1).T)
        assert_close(p.diag_ggn_exact, 2 * jacobian.abs().square().sum(0))
    for savefield, found in accumulate(model, summed, [(x[:2], None), (x[2:], None)], *merged, reduction="sum").items():
        assert_close(list(found.values()), [getattr(p, savefield) for p in parameters])
    output = model(x)
    with extract(ext.Jacobian(), ext.TangentKernel()):
        output.backward(torch.ones_like(output))
    for p, jacobian in zip(parameters, jacobians):
        assert_close(p.jacobian.flatten(0, 1), jacobian)
        assert_close(p.tangent_kernel.view(len(jacobian), -1), real(jacobian).flatten(1) @ real(jacobian).flatten(1).T)


@pytest.mark.parametrize("extension", [ext.KFAC(), ext.KFRA(), ext.DiagHessian(), ext.HMP(), ext.GGNMP()], ids=name_of)
def test_what_has_no_complex_form_is_refused(extension):
    model = extend(MODELS["linear"]())
    assert_refused(model, summed(model(torch.randn(N, 2, 6))), extension, "a.weight is complex", "view_as_real")
