"""A result that cannot fit is refused with its size, before anything changes."""

from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import UnsupportedError, extend, extract
from curvext._engine.run import budget, run
from curvext.extensions import KFAC, BatchDiagGGNExact, BatchDiagHessian, BatchGrad, SqrtGGNExact
from test.support import assert_refused, fail_once, mlp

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


@pytest.mark.parametrize("is_held", [False, True])
def test_the_last_result_counts_as_freed_unless_the_user_holds_it(is_held, monkeypatch):
    model, x = extend(nn.Linear(4, 3)), torch.randn(5, 4)
    with extract(BatchGrad()):
        model(x).sum().backward()
    held = model.weight.grad_batch[0] if is_held else None
    for module in budget, run:
        monkeypatch.setattr(module, "ALWAYS_FITS", 0)
    monkeypatch.setattr(budget, "available_bytes", lambda device: 0)
    with pytest.raises(UnsupportedError, match="are free") if is_held else nullcontext(), extract(BatchGrad()):
        model(2 * x).sum().backward()
    assert_close(model.weight.grad_batch[:, 0], x if held is not None else 2 * x)


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_running_out_of_memory_in_the_pass_says_what_state_grad_is_in(error):
    model = extend(mlp())
    model[0].weight.register_hook(fail_once(error))
    with pytest.raises(error, match=r"some parameters only.*zero_grad"), extract(BatchGrad()):
        model(torch.randn(5, 4)).sum().backward()
