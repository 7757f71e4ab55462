"""A result that cannot fit is refused with its size, before anything changes."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import extend, extract
from curvext.extensions import KFAC, BatchDiagGGNExact, BatchDiagHessian, BatchGrad, SqrtGGNExact
from test.support import assert_refused

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def one_gigabyte_free(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    for name, answer in {"get_memory_info": (10**9, 10**10), "memory_reserved": 0, "memory_allocated": 0}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda device, answer=answer: answer)


@pytest.mark.usefixtures("one_gigabyte_free")
@pytest.mark.parametrize(
    ("extension", "size", "remedy"),
    [
        (BatchGrad, "4,000.0 GB", "BatchL2Grad"),
        (BatchDiagGGNExact, "4,000.0 GB", "DiagGGNMC"),
        (BatchDiagHessian, "4,000.0 GB", "DiagHessian"),
        (SqrtGGNExact, "8,000.0 GB", "SqrtGGNMC"),
    ],
)
def test_a_result_that_cannot_fit_is_refused_with_its_size(extension, size, remedy):
    model, n = extend(nn.Embedding(250_000, 2)), 1_000_000
    loss = F.cross_entropy(model(torch.zeros(n, dtype=torch.long)), torch.zeros(n, dtype=torch.long))
    assert_refused(model, loss, extension(), size, "1.0 GB are free", remedy)


@pytest.mark.usefixtures("one_gigabyte_free")
def test_subsampling_makes_a_large_result_fit():
    model, ids = extend(nn.Embedding(250_000, 2)), torch.arange(10_000)
    with extract(BatchGrad(subsampling=[7])):
        model(ids).sum().backward()
    assert model.weight.grad_batch.nonzero().tolist() == [[0, 7, 0], [0, 7, 1]]


@pytest.mark.usefixtures("one_gigabyte_free")
def test_a_kronecker_factor_that_cannot_fit_is_refused():
    model = extend(nn.Linear(200_000, 1, bias=False))
    loss = model(torch.randn(2, 200_000)).square().sum()
    assert_refused(model, loss, KFAC(max_dim=10**6), "320.0 GB", "max_dim")
