"""`verify` passes right results and catches wrong ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import extend, verify
from curvext.extensions import KFRA, PCHMP, BatchGrad, DiagGGNExact, Variance
from test.problems.base import Net
from test.support import batch, every_extension, mlp, name_of, with_rule

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("extension", [e for e in every_extension() if not isinstance(e, KFRA | PCHMP)], ids=name_of)
def test_verify_agrees_and_leaves_the_model_as_it_was(extension):
    model, (x, y) = mlp().float(), batch()
    report = verify(model, nn.CrossEntropyLoss(), x.float(), y, extension)
    assert report, report
    assert name_of(extension) in str(report) or extension.savefield in str(report)
    assert all(p.grad is None and not vars(p) and p.dtype == torch.float32 for p in model.parameters())
    assert not model._forward_hooks


def test_verify_takes_dropout_and_keyword_inputs():
    model, (x, y) = extend(Net(lambda self, data: self.net(data), net=mlp(nn.Dropout()))), batch()
    assert verify(model, F.cross_entropy, {"data": x}, y, BatchGrad(), Variance(), DiagGGNExact())


@pytest.mark.parametrize("extension", [BatchGrad, Variance, DiagGGNExact], ids=name_of)
@pytest.mark.parametrize("spoil", [lambda s: 1.1 * s, lambda s: s.flip(1)], ids=["scaled", "reordered"])
def test_verify_catches_a_wrong_rule(spoil, extension):
    layer = with_rule(lambda layer, inputs, s: {"weight": (spoil(s), inputs[0]), "bias": s})(5, 5)
    report = verify(mlp(layer), F.cross_entropy, *batch(), extension())
    assert not report
    assert "1.weight" in str(report)
