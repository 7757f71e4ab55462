"""A parameter without a rule gets exact results, and one warning."""

import warnings

import pytest
from torch.testing import assert_close

from curvext import SlowPathWarning, extend, extract
from curvext.extensions import KFAC, BatchGrad, BatchL2Grad, DiagGGNExact
from test.problems.base import Net
from test.support import (
    Trilinear,
    assert_works,
    batch,
    ggn_diagonals,
    gradients_by_loop,
    mlp,
    results,
    sample_losses,
    trainable,
)

pytestmark = pytest.mark.usefixtures("float64")


def with_bilinear():
    return extend(mlp(Net(lambda self, h: self.f(h, h.tanh()), f=Trilinear(5, 5, 5))))


def test_the_slow_path_is_exact_and_warns_once_with_parameter_reason_and_remedy():
    model, (x, y) = with_bilinear(), batch()
    losses = sample_losses(model(x), y)
    expected = gradients_by_loop(losses, trainable(model)), ggn_diagonals(model(x), trainable(model))
    with pytest.warns(SlowPathWarning) as caught, extract(BatchGrad(), BatchL2Grad(), DiagGGNExact(), KFAC()):
        losses.sum().backward()
    (warning,) = caught
    assert warning.filename == __file__
    assert all(phrase in str(warning.message) for phrase in ("1.f.weight:", "no rule", "Trilinear", "register_rule"))
    assert "bias" not in str(warning.message)
    assert_close((results(trainable(model), "grad_batch"), results(trainable(model), "diag_ggn_exact")), expected)


def test_a_training_loop_shows_the_slow_path_warning_once():
    model = with_bilinear()
    with warnings.catch_warnings(record=True, action="default") as caught:
        for n in (3, 4, 5):
            with extract(BatchL2Grad()):
                model(batch(n=n)[0]).sum().backward()
    assert [warning.category for warning in caught] == [SlowPathWarning]


def test_a_frozen_parameter_without_a_rule_gives_no_warning():
    model = with_bilinear()
    model[1].f.weight.requires_grad_(False)
    assert_works(model)


def test_the_slow_path_warning_as_an_error_changes_nothing():
    model = with_bilinear()
    with pytest.raises(SlowPathWarning), extract(BatchGrad()):
        model(batch()[0]).sum().backward()
    assert all(p.grad is None and not vars(p) for p in model.parameters())
