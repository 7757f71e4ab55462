"""Half-precision operands keep every digit: results equal those of float64 arithmetic on the same operands."""

from copy import deepcopy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import extend, extract
from curvext import extensions as ext
from curvext._engine.forms.kernels import memory, moment
from test.problems.base import Net, parameter
from test.support import name_of

LAYERS = {
    "long rows": (lambda: nn.Linear(12, 8), (9, 12)),
    "short rows": (lambda: nn.Linear(48, 40), (3, 48)),
    "vectors": (lambda: nn.Linear(12, 8), (12,)),
    "convolution": (lambda: nn.Conv2d(3, 4, 3, padding=1), (3, 5, 5)),
    "few pixels": (lambda: nn.Conv1d(16, 24, 2), (16, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(3, 4, 2), (3, 5)),
    "stack": (lambda: Net(lambda m, x: torch.einsum("ntgi,gio->ntgo", x, m.w), w=parameter(2, 4, 3)), (3, 2, 4)),
    "batch norm": (lambda: nn.BatchNorm1d(4).eval(), (4, 6)),
}
QUANTITIES = [ext.BatchGrad(), ext.BatchL2Grad(), ext.BatchDotGrad(), ext.SumGradSquared(), ext.Variance()]
QUANTITIES += [ext.ClippedGrad(0.3), ext.ProjectedGrad(16), ext.EmpiricalKFAC(join_bias=True)]


def result(layer, x, cotangent, extension):
    with extract(extension):
        extend(layer)(x).backward(cotangent)
    return [getattr(p, extension.savefield) for p in layer.parameters()]


def assert_all_digits(found, expected):
    for ours, exact in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        assert ours.dtype == torch.float32
        assert_close(ours.cpu().double(), exact, rtol=0, atol=3e-5 * float(exact.abs().max()))


@pytest.mark.parametrize("chunk", [2**20, 100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_quantity(name, dtype, chunk, device):
    make, shape = LAYERS[name]
    layer, x = make().to(dtype), (3 + torch.randn(5, *shape)).to(dtype)
    cotangent, twin = 1 + torch.randn_like(layer(x)) / 4, deepcopy(layer).cpu().double()
    for extension in QUANTITIES:
        with patch.dict(memory._CHUNK, {device: chunk}), patch.object(moment, "_STRIP", 1):
            found = result(layer, x, cotangent, extension)
        with torch.device("cpu"):
            assert_all_digits(found, result(twin, x.cpu().double(), cotangent.cpu().double(), extension))


@pytest.mark.parametrize("distance", [0.2, 0.01])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_clipping_bound_where_positions_cancel(dtype, distance):
    layer, a, s = nn.Linear(64, 64, bias=False).to(dtype), torch.randn(1, 1, 64), torch.randn(1, 1, 64)
    x, cotangent = torch.cat([a, a + distance * torch.randn_like(a)], 1), torch.cat([s, -s], 1)
    (clipped,) = result(layer, x.to(dtype), cotangent.to(dtype), ext.ClippedGrad(0.0137))
    assert float(clipped.norm()) == pytest.approx(0.0137, rel=1e-4)


@pytest.mark.parametrize("extension", [ext.Variance(), ext.SumGradSquared()], ids=name_of)
def test_a_tied_table_by_rows(extension, device):
    model, ids = Net(lambda m, ids: F.embedding(ids, m.w) @ m.w.T, w=parameter(11, 4)), torch.randint(11, (5, 3))
    cotangent = torch.randn(5, 3, 11)
    (gradients,) = result(model, ids, cotangent, ext.BatchGrad())
    with patch.dict(memory._CHUNK, {device: 30}):
        (found,) = result(model, ids, cotangent, extension)
    assert_close(found, gradients.square().sum(0) if extension.savefield != "variance" else gradients.var(0, False))


def test_variance_where_products_round_their_operands(monkeypatch, request):
    """As with TF32. The variance is a thousandth of the mean's square."""
    request.addfinalizer(
        partial(setattr, matmul := torch.backends.cuda.matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "tf32"
    monkeypatch.setattr(torch.Tensor, "mm", lambda a, b: a.half().float() @ b.half().float())
    x, cotangent = 1 + torch.randn(6, 5) / 30, torch.ones(6, 3)
    (found,) = result(nn.Linear(5, 3, bias=False), x, cotangent, ext.Variance())
    assert_close(found, x.var(0, False).expand(3, -1), rtol=1e-4, atol=0)
