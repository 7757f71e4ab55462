"""Cotangents that are large enough for a sweep to place and write over them itself."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract
from curvext.extensions import DiagGGNExact
from test.problems.base import Net
from test.support import ggn_diagonals, results


def forward(m, x):
    first = m.first(x).relu()
    second = m.second(first).relu() + first  # Both terms get one cotangent, which must survive.
    third = m.third(second).relu().contiguous(memory_format=torch.channels_last)
    return m.head(F.max_pool2d(third, 3, 2, 1).relu().mean((2, 3)))


def test_a_cnn_with_large_maps():
    convolutions = {name: nn.Conv2d(4, 4, 1) for name in ("first", "second", "third")}
    model, x = Net(forward, **convolutions, head=nn.Linear(4, 3)).double(), torch.randn(2, 4, 160, 160).double()
    expected = ggn_diagonals(model(x), list(model.parameters()))
    with extract(DiagGGNExact()):
        F.cross_entropy(extend(model)(x), torch.tensor([0, 2]), reduction="sum").backward()
    assert_close(results(model.parameters(), "diag_ggn_exact"), expected)
