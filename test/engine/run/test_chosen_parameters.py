"""Which parameters get a result: frozen ones, those left out by `inputs=`, and those that the loss does not reach."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import extend, extract
from curvext.extensions import BatchL2Grad
from test.problems.base import Net
from test.support import (
    N,
    Step,
    as_tensor,
    assert_grad_batch_is_right,
    batch,
    both_orders,
    every_extension,
    mlp,
    name_of,
    results,
    trainable,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("chosen", range(4))
@pytest.mark.parametrize("how", ["inputs", "autograd.grad", "frozen", "frozen after forward"])
def test_other_parameters_lose_their_stale_results(step, how, chosen):
    with both_orders():
        (2 * step.loss()).backward()
    step.model.zero_grad()
    parameter, loss = step.parameters[chosen], step.loss()
    if how.startswith("frozen"):
        step.model.requires_grad_(False)
        parameter.requires_grad_(True)
    with both_orders():
        if how == "autograd.grad":
            (parameter.grad,) = torch.autograd.grad(loss, parameter)
        else:
            (step.loss() if how == "frozen" else loss).backward(inputs=parameter if how == "inputs" else None)
    assert_close(parameter.grad_batch, step.gradients[chosen])
    assert_close(parameter.diag_ggn_exact, step.diagonals[chosen])
    assert_close(parameter.grad, step.totals[chosen])
    assert all(not vars(other) and other.grad is None for other in step.parameters if other is not parameter)


def test_a_parameter_unfrozen_after_extend_gets_results(positions):
    step = Step(positions, extend(mlp().requires_grad_(False)).requires_grad_(True))
    with both_orders():
        step.loss().backward()
    step.assert_results()


def test_layers_added_after_extend_get_results(positions):
    model = extend(mlp())
    model[2] = nn.Linear(5, 3)
    step = Step(positions, model.append(nn.LayerNorm(3)))
    with both_orders():
        step.loss().backward()
    step.assert_results()


def test_a_parameter_of_an_extended_loss_gets_results():
    class ScaledLoss(nn.MSELoss):
        def __init__(self):
            super().__init__(reduction="none")
            self.scale = nn.Parameter(torch.rand(3))

        def forward(self, predictions, targets):
            return super().forward(predictions * self.scale, targets).sum(1)

    model, loss_fn = extend(mlp()), extend(ScaledLoss())
    assert_grad_batch_is_right(nn.ModuleList([model, loss_fn]), loss_fn(model(batch()[0]), torch.randn(N, 3)))


def test_a_wholly_frozen_model_still_gives_the_input_gradient(step):
    with both_orders():
        step.loss().backward()
    step.model.requires_grad_(False)
    step.x.requires_grad_()
    (expected,) = torch.autograd.grad(step.loss(), step.x)
    with both_orders():
        step.loss().backward()
    assert_close(step.x.grad, expected)
    assert not any(map(vars, step.parameters))


@pytest.mark.parametrize("listed", [False, True])
def test_the_input_gets_its_gradient_too(step, listed):
    step.x.requires_grad_()
    (expected,) = torch.autograd.grad(step.loss(), step.x)
    with both_orders():
        step.loss().backward(inputs=[step.x, *step.parameters] if listed else None)
    assert_close(step.x.grad, expected)
    step.assert_results()


def test_a_derivative_by_the_input_alone_leaves_the_results(step):
    step.x.requires_grad_()
    with both_orders():
        step.loss().backward()
        torch.autograd.grad(2 * step.loss(), step.x)
    step.assert_results()


@pytest.mark.parametrize("extension", every_extension(), ids=name_of)
def test_an_unreached_parameter_gets_zeros_of_the_usual_shape(extension):
    model = extend(Net(lambda self, x: self.used(x), used=nn.Linear(4, 3), unused=nn.Linear(4, 3)))
    x, y = batch()
    with extract(extension):
        F.cross_entropy(model(x), y).backward()
    for used, unused in zip(model.used.parameters(), model.unused.parameters()):
        assert_close(as_tensor(unused, extension), torch.zeros_like(as_tensor(used, extension)))
        assert unused.grad is None


def test_autograd_grad_keeps_its_options_for_unreached_parameters():
    model = extend(Net(lambda self, x: self.used(x), used=nn.Linear(4, 3), unused=nn.Linear(4, 3)))
    x, parameters = batch()[0], trainable(model)
    with extract(BatchL2Grad()):
        with pytest.raises(RuntimeError, match="allow_unused"):
            torch.autograd.grad(model(x).sum(), parameters)
        assert torch.autograd.grad(model(x).sum(), parameters, allow_unused=True)[2] is None
        assert_close(torch.autograd.grad(model(x).sum(), parameters, materialize_grads=True)[3], torch.zeros(3))
    assert_close(results(parameters[1::2], "batch_l2"), [torch.full((N,), 3.0), torch.zeros(N)])
