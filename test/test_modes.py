"""A mode of torch around a call must not change its result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import accumulate, extend, extract, operators, spectrum
from curvext import extensions as ext
from curvext.hessianfree.ggnvp import ggn_vector_product
from curvext.hessianfree.hvp import hessian_vector_product
from curvext.hessianfree.rop import R_op
from curvext.influence import self_scores
from curvext.kronecker import ekfac
from curvext.optim import KernelNaturalGradient


def ones(model):
    return [torch.ones_like(p) for p in model.parameters()]


def extracted(extension):
    def compute(model, output, loss, data):
        with extract(extension):
            loss.backward()
        results = [getattr(p, extension.savefield) for p in model.parameters()]
        return [result(v) if callable(result) else result for result, v in zip(results, ones(model))]

    return compute


def natural_gradient(model, output, loss, data):
    model.zero_grad()
    KernelNaturalGradient(model).backward(output)
    return [p.grad for p in model.parameters()]


EXTENSIONS = ext.DiagHessian(), ext.DiagGGNExact(), ext.KFLR(), ext.KFRA(), ext.HMP(), ext.GGNMP(), ext.PCHMP()
JOBS = {
    **{extension.savefield: extracted(extension) for extension in EXTENSIONS},
    "hvp": lambda model, output, loss, data: hessian_vector_product(loss, list(model.parameters()), ones(model)),
    "ggnvp": lambda model, output, loss, data: ggn_vector_product(loss, output, model, ones(model)),
    "R_op": lambda model, output, loss, data: R_op(output, list(model.parameters()), ones(model)),
    "kernel": natural_gradient,
    "accumulate": lambda model, output, loss, data: accumulate(model, F.mse_loss, data, ext.DiagHessian()),
    "one batch": lambda model, output, loss, data: operators.GGN(model, F.mse_loss, data[:1]).to_dense(),
    "batches": lambda model, output, loss, data: operators.Hessian(model, F.mse_loss, data).to_dense(),
    "ekfac": lambda model, output, loss, data: [b.eigenvalues for b in ekfac(model, F.mse_loss, data).values()],
    "influence": lambda model, output, loss, data: self_scores(model, F.mse_loss, data),
}


@pytest.mark.parametrize("name", JOBS)
def test_under_inference_mode(name):
    """There `enable_grad` records nothing."""
    model = extend(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))
    data, results = [(torch.randn(n, 3), torch.randn(n, 2)) for n in (5, 3)], []
    for is_inference in (False, True):
        torch.manual_seed(0)
        loss = (output := model(data[0][0])).cosh().mean()
        with torch.inference_mode(is_inference):
            results.append(JOBS[name](model, output, loss, [(x.clone(), y.clone()) for x, y in data]))
    assert_close(*results)


@pytest.mark.no_default_device
def test_autocast_does_not_round_our_own_algebra():
    model, x, results = extend(nn.Linear(3, 2)), torch.randn(5, 3), []
    matrix = torch.randn(40, 40).double()
    operator = Exact(matrix + matrix.T)
    for is_casting in (False, True):
        torch.manual_seed(0)
        output = model(x)
        with torch.autocast("cpu", enabled=is_casting):
            results.append([natural_gradient(model, output, None, None), spectrum.trace(operator, products=10)])
    assert_close(*results)


class Exact:
    """A float32 operator that multiplies in float64, which autocast leaves alone."""

    def __init__(self, matrix):
        self.matrix, self.shape, self.dtype, self.device = matrix, matrix.shape, torch.float32, matrix.device

    def __matmul__(self, columns):
        return (self.matrix @ columns.double()).float()
