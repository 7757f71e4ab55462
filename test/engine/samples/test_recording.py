"""What a forward pass notes, if it is not recorded, is interrupted, or has its arguments changed afterwards."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import disable, extend, extract
from curvext.extensions import BatchGrad
from test.problems.base import Net
from test.support import (
    Apply,
    N,
    assert_nothing_is_left_active,
    assert_refused,
    assert_works,
    batch,
    fail_once,
    gradients_by_loop,
    mlp,
    results,
    sample_losses,
    trainable,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


def test_a_model_that_was_not_extended_is_refused():
    model, (x, y) = mlp(), batch()
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "No extended module", "extend(model)")


def test_extending_the_loss_alone_is_refused():
    model, (x, y) = mlp(), batch()
    assert_refused(model, extend(nn.CrossEntropyLoss())(model(x), y), BatchGrad(), "No extended module")


def test_extending_after_the_forward_pass_is_refused():
    model, (x, y) = mlp(), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(extend(model), loss, BatchGrad(), "before the forward pass")


def test_a_forward_pass_under_disable_is_refused():
    model, (x, y) = extend(mlp()), batch()
    with disable():
        loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, BatchGrad(), "disable()")
    assert_works(model)


@pytest.mark.parametrize("context", [torch.no_grad, disable], ids=["no_grad", "disable"])
def test_an_interrupted_forward_pass_leaves_nothing_for_the_next(context):
    fail = fail_once(KeyboardInterrupt)
    model = extend(mlp(Apply(lambda h: fail() or h)))
    with pytest.raises(KeyboardInterrupt):
        model(batch(n=2)[0])
    with context():
        model(batch(n=3)[0])
    assert_works(model)
    assert_nothing_is_left_active()


def test_a_model_that_catches_its_own_layers_error():
    def forward(self, x):
        try:
            return self.net(x.T)
        except RuntimeError:
            return self.net(x)

    assert_works(extend(Net(forward, net=mlp())))


def test_an_error_in_the_forward_pass_comes_alone():
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        extend(mlp())(torch.ones(2, 7))
    assert_nothing_is_left_active()


def test_an_index_changed_after_the_forward_pass_does_not_reorder_the_samples():
    model = extend(Net(lambda self, x, order: self.net(x[order]), net=mlp()))
    (x, y), order = batch(), torch.arange(N).roll(1)
    expected = gradients_by_loop(sample_losses(model.net(x), y), trainable(model))
    loss = sample_losses(model(x, order), y[order]).sum()
    order.copy_(torch.arange(N))
    with extract(BatchGrad()):
        loss.backward()
    assert_close(results(trainable(model), "grad_batch"), expected)
