"""Sweeps through checkpointed regions."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import (
    extend,
    extract,
)
from curvext.extensions import (
    GGNMP,
    KFAC,
    BatchGrad,
    DiagGGNExact,
    DiagHessian,
)
from test.problems.base import Net
from test.support import (
    Apply,
    as_tensor,
    batch,
    mlp,
    name_of,
    run,
    sample_losses,
)

pytestmark = pytest.mark.usefixtures("float64")


def checkpointed(module):
    return Net(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=module)


@pytest.mark.parametrize("extension", [BatchGrad(), DiagGGNExact(), KFAC(), DiagHessian(), GGNMP()], ids=name_of)
@pytest.mark.parametrize("nested", [False, True])
def test_checkpointing_with_dropout_changes_no_result(nested, extension):
    net, (x, y), found = mlp(nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.3), nn.Tanh())), batch(2), []
    wrapped = checkpointed(nn.Sequential(net[0], checkpointed(net[1]), net[2]) if nested else net)
    for model in (copy.deepcopy(net), wrapped):
        torch.manual_seed(1)
        with extract(extension):
            sample_losses(extend(model)(x), y).sum().backward()
        found.append([(p.grad, as_tensor(p, extension)) for p in model.parameters()])
    assert_close(*found)


@pytest.mark.parametrize(("extension", "passes"), [(BatchGrad, 1), (KFAC, 2)])
def test_a_checkpoint_is_recomputed_once_for_each_pass(extension, passes):
    calls = []
    model = extend(checkpointed(mlp(Apply(lambda h: calls.append(None) or h.tanh()))))
    run(model, extension())
    assert len(calls) == 1 + passes
