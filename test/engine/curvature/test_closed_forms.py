"""Cross-entropy costs no work that grows faster than the classes, however it is written."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import extend, extract
from curvext._engine.curvature import objective
from curvext._engine.curvature.softmax import SoftmaxRoot
from curvext.extensions import KFLR, BatchDiagGGNExact, DiagGGNExact, DiagGGNMC
from test.problems.base import Problem
from test.support import as_tensor, silent
from test.trial import Trial

pytestmark = silent

CLASSES = 32  # From here on, a loss that is not recognised is tested for being a cross-entropy.


def by_hand(f, y):
    return f.logsumexp(-1) - f.gather(-1, y[..., None])[..., 0]


def with_loss(loss, *positions):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, CLASSES))
        return Problem(model, (torch.randn(2, *positions, 2),), loss, torch.randint(9, (2, *positions)), n=2)

    return Trial(make)


CROSS_ENTROPIES = {
    "logsumexp": lambda f, y: by_hand(f, y).mean(),
    "with a temperature": lambda f, y: by_hand(f / 3, y).sum(),
    "weights of both signs": lambda f, y: (by_hand(f, y) * (3 * torch.arange(2) - 1)).sum(),
    "the logarithm of softmax": lambda f, y: -f.softmax(-1).gather(-1, y[..., None]).log().sum(),
    "classes masked out": lambda f, y: by_hand(f.masked_fill(torch.arange(CLASSES) > 20, -1e9), y).sum(),
}
LOOKALIKES = {
    "a z-loss": lambda f, y: (by_hand(f, y) + 0.01 * f.logsumexp(-1) ** 2).sum(),
    "a guard in the logarithm": lambda f, y: -(f.softmax(-1).gather(-1, y[..., None]) + 1e-3).log().sum(),
    "two softmaxes": lambda f, y: f.unflatten(-1, (2, -1)).logsumexp(-1).sum(),
}


@pytest.mark.no_default_device
@pytest.mark.parametrize("name", CROSS_ENTROPIES)
def test_cross_entropy_written_by_hand_is_never_factored(name):
    trial = with_loss(CROSS_ENTROPIES[name], *[2] * (name == "logsumexp"))
    with patch.object(objective, "BlockRoot", side_effect=AssertionError("That is cubic in the classes.")):
        trial.check_ggn_diagonal()
        trial.check_kronecker("expand")
        trial.result(DiagGGNMC())


@pytest.mark.no_default_device
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_loss_that_only_resembles_cross_entropy_is_exact(name):
    with_loss(LOOKALIKES[name]).check_ggn_diagonal()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("extension", [DiagGGNExact(), KFLR()], ids=repr)
def test_an_output_layer_needs_no_column(extension):
    """A per-sample diagonal has no closed form, so asking for one too gives the value by columns."""
    model, x = nn.Sequential(nn.Linear(2, 3).requires_grad_(False), nn.Linear(3, 5)), torch.randn(4, 2)
    options = {"target": torch.tensor([0, 4, -100, 1]), "weight": torch.rand(5), "label_smoothing": 0.1}
    with extract(extension, BatchDiagGGNExact()):
        F.cross_entropy(extend(model)(x), **options).backward()
    expected = [as_tensor(p, extension) for p in model[1].parameters()]
    with patch.object(SoftmaxRoot, "exact", side_effect=AssertionError("A column was made.")), extract(extension):
        F.cross_entropy(model(x), **options).backward()
    assert_close([as_tensor(p, extension) for p in model[1].parameters()], expected)
