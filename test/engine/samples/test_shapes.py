"""Shapes that hide the samples, or pair them up by accident, are refused with the remedy."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import extend
from curvext.extensions import BatchGrad
from test.support import SEQUENCE_LAYERS, N, assert_grad_batch_is_right, assert_refused, batch, mlp

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss_fn",
    [
        F.mse_loss,
        extend(nn.MSELoss()),
        F.l1_loss,
        lambda f, t: (t - f).square().mean(),
        lambda f, t: F.mse_loss(f[:, 0], t[:, None]),
    ],
    ids=["function", "module", "l1", "by hand", "the other way round"],
)
def test_a_column_of_predictions_against_a_row_of_targets_is_refused(loss_fn):
    model = extend(nn.Linear(4, 1))
    assert_refused(model, loss_fn(model(batch()[0]), torch.randn(N)), BatchGrad(), "[N, 1] against [N]", "squeeze")


def test_as_many_outputs_as_samples_is_no_broadcast():
    model = extend(nn.Linear(4, N))
    assert_grad_batch_is_right(model, (model(batch()[0]) - torch.randn(N)).square().sum(1))


UNBATCHED = {
    "MLP": (mlp, (4,)),
    "square Linear": (lambda: nn.Linear(4, 4), (4,)),
    "Conv1d": (lambda: nn.Conv1d(3, 3, 2), (3, 4)),
    "Conv2d of one channel": (lambda: nn.Conv2d(1, 3, 2), (1, 4, 4)),
    "pooling, then Conv2d": (lambda: nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(3, 3, 1)), (3, 4, 4)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (4,)),
    "LSTM": (lambda: SEQUENCE_LAYERS["LSTM"](batch_first=True), (3, 4)),
    "a number": (lambda: nn.PReLU(), ()),
}


@pytest.mark.parametrize("kind", UNBATCHED)
def test_an_input_with_no_batch_axis_is_refused(kind):
    make, shape = UNBATCHED[kind]
    model = extend(make())
    assert_refused(model, model(torch.randn(shape)).square().sum(), BatchGrad(), "no batch axis")


def test_a_batch_dim_that_the_input_lacks_is_refused():
    model = extend(mlp(), batch_dim=2)
    assert_refused(model, model(batch()[0]).sum(), BatchGrad(), "no axis 2", "batch_dim")


def test_a_hinge_loss_that_broadcasts_a_column_against_a_row_is_refused():
    model, signs = extend(nn.Linear(4, 1)), torch.randn(N).sign()
    assert_refused(model, F.relu(1 - signs * model(batch()[0])).mean(), BatchGrad(), "squeeze")
