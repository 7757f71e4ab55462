"""A term that belongs to no sample is in `.grad` only, with a warning."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import disable, extend, extract
from curvext.extensions import HMP, BatchGrad, DiagHessian
from test.support import N, batch, both_orders, gradients_by_loop, mlp, results, sample_losses, trainable

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


PENALTIES = {
    "squares": lambda parameters: sum(p.square().sum() for p in parameters),
    "one norm": lambda parameters: torch.cat([p.flatten() for p in parameters]).norm(),
    "mse_loss": lambda parameters: sum(F.mse_loss(p, torch.ones_like(p)) for p in parameters),
    "orthogonality": lambda parameters: (parameters[0].T @ parameters[0] - torch.eye(4)).square().sum(),
}
WAYS_TO_ADD = {
    "plus": lambda losses, penalty: [losses.sum() + penalty],
    "in place": lambda losses, penalty: [losses.sum().add_(penalty)],
    "scaled together": lambda losses, penalty: [(2 * penalty + 2 * losses.sum()) / 2],
    "second root": lambda losses, penalty: [losses.sum(), penalty],
    "stacked": lambda losses, penalty: [torch.stack([losses.sum(), penalty]).sum()],
    "to each sample's loss": lambda losses, penalty: [(losses + penalty / N).sum()],
}


@pytest.mark.parametrize(
    ("penalty", "way"), [(name, "plus") for name in PENALTIES] + [("squares", way) for way in list(WAYS_TO_ADD)[1:]]
)
def test_weight_decay_is_in_grad_only_with_one_warning(step, penalty, way):
    term = PENALTIES[penalty](step.parameters)
    slopes = gradients_by_loop([term], step.parameters)
    roots = WAYS_TO_ADD[way](sample_losses(step.model(step.x), step.y), term)
    with pytest.warns(UserWarning, match="weight decay") as caught, both_orders():
        torch.autograd.backward(roots)
    assert [warning.filename for warning in caught] == [__file__]
    step.assert_results()
    assert_close(results(step.parameters, "grad"), [total + slope[0] for total, slope in zip(step.totals, slopes)])


def test_weight_decay_is_left_out_of_the_hessian(step):
    with extract(DiagHessian(), HMP()):
        step.loss().backward()
    weight, vectors = step.parameters[0], torch.randn(1, 5, 4)
    expected = weight.diag_h, weight.hmp(vectors)
    with pytest.warns(UserWarning, match="weight decay"), extract(DiagHessian(), HMP()):
        (step.loss() + weight.square().sum()).backward()
    assert_close((weight.diag_h, weight.hmp(vectors)), expected)


def test_weight_decay_on_parameters_that_are_left_out_gives_no_warning(step):
    with extract(BatchGrad()):
        (step.loss() + step.parameters[0].square().sum()).backward(inputs=step.parameters[1:])
    assert_close(results(step.parameters[1:], "grad_batch"), step.gradients[1:])


def test_a_term_computed_under_disable_is_left_out_with_a_warning():
    model, (x, y) = extend(mlp()), batch()
    with disable():
        unrecorded = model(x + 1).square().sum()
    losses = sample_losses(model(x), y)
    expected = gradients_by_loop(losses, trainable(model))
    with pytest.warns(UserWarning, match="disable"), extract(BatchGrad()):
        (losses.sum() + unrecorded).backward()
    assert_close(results(trainable(model), "grad_batch"), expected)
