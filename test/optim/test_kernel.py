"""`KernelNaturalGradient` against dense least squares."""

import copy
import io
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError, extend
from curvext._engine.curvature.objective import Objective
from curvext.optim import KernelNaturalGradient, KFACPreconditioner
from test.engine.drivers.problems import mlp, problem
from test.optim.reference import flat, flat_gradient, jacobian, least_squares
from test.support import load_stored

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


def slope(model, size):
    x = torch.randn(size, 3, requires_grad=True)
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].sum(1) - 1


OUTPUTS = {
    "one call": lambda model: [model(torch.randn(5, 3))],
    "one sample": lambda model: [model(torch.randn(1, 3))],
    "equal calls": lambda model: [model(torch.randn(4, 3)), model(torch.randn(4, 3))[:, 0]][::-1],
    "unequal calls": lambda model: [slope(model, 7), model(torch.randn(4, 3))],
    "an empty call": lambda model: [model(torch.randn(0, 3)), model(torch.randn(4, 3))],
    "input derivatives": lambda model: [slope(model, 6)],
    "picked rows": lambda model: [model(torch.randn(6, 3))[torch.tensor([4, 1, 1])]],
    "transposed": lambda model: [model(torch.randn(5, 3)).T],
    "one tensor twice": lambda model: [model(torch.randn(4, 3))] * 2,
    "log-probabilities": lambda model: [model(torch.randn(4, 3)).log_softmax(1)],
    "complex": lambda model: [torch.complex(*model(torch.randn(4, 3))[:, :2].unbind(1)).exp()],
    "constants": lambda model: [torch.ones(2), model(torch.randn(4, 3))],
}


def assert_steps_are_right(model, outputs_of, centre=False):
    method, previous = KernelNaturalGradient(model, damping=0.03, momentum=0.7, centre=centre), 0
    for _ in range(3):
        outputs = outputs_of(model)
        residuals = [torch.randn_like(output) for output in outputs]
        previous = least_squares(jacobian(model, outputs), flat(residuals), 0.03, 0.7 * previous, centre)
        model.zero_grad()
        method.backward(outputs, residuals)
        assert_close(flat_gradient(model), previous)
    assert not any(vars(p) for p in model.parameters())


@pytest.mark.parametrize("name", OUTPUTS)
def test_solves_the_damped_least_squares_problem(name):
    assert_steps_are_right(mlp(), OUTPUTS[name])


@pytest.mark.parametrize("name", ["one call", "unequal calls"])
def test_centred(name):
    assert_steps_are_right(mlp(), OUTPUTS[name], centre=True)


@pytest.mark.parametrize("name", ["images", "tokens", "routed"])
def test_other_layers_with_a_sweep_for_each_column(name):
    model, _, x, _ = problem(name)
    with mock.patch.object(Objective, "columns_per_sweep", 1):
        assert_steps_are_right(model, lambda model: [model(x)])


def test_complex_parameters():
    model = nn.Sequential(nn.Linear(3, 4, dtype=torch.complex128), nn.Tanh(), nn.Linear(4, 2, dtype=torch.complex128))
    assert_steps_are_right(model, lambda model: [model(torch.randn(4, 3, dtype=torch.complex128))])


def test_rounding_in_the_model_is_not_magnified():
    """Near zero, the second derivative of `prod` has few digits in float32, and other ones in each backward pass."""
    model = nn.Linear(1, 1, bias=False).float()
    x = torch.tensor([[1e-6, 0.7], [2e-6, 0.3], [3e-6, 0.6], [0.5, 0.4]], dtype=torch.float32, requires_grad=True)
    method, u = KernelNaturalGradient(model, damping=1e-4), x.prod(1, keepdim=True) * model(x[:, :1].exp())
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    residual, rows = torch.tensor([3.0, -5, 7, 1]).float(), jacobian(model, [bend[:, 0]])
    method.backward(bend[:, 0], residual)
    assert_close(flat_gradient(model).double(), least_squares(rows, residual, 1e-4), rtol=0.05, atol=0)


def test_complex_outputs_are_centred_by_their_complex_mean():
    model = mlp()
    method = KernelNaturalGradient(model, damping=0.03, centre=True)
    (output,) = OUTPUTS["complex"](model)
    centred = [output - output.mean()]
    expected = least_squares(jacobian(model, centred), flat(centred), 0.03)
    method.backward(output)
    assert_close(flat_gradient(model), expected)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_default_damping_follows_the_residuals_at_any_scale(scale):
    model = mlp()
    method, output = KernelNaturalGradient(model), model(torch.randn(5, 3)) - 100
    expected = least_squares(jacobian(model, [output]), output.flatten(), output.square().mean().item() / 100)
    method.backward(scale * output)
    assert_close(flat_gradient(model), expected)
    assert expected.norm() < 5


@pytest.mark.parametrize("damping", [0, 1e-30, None])
def test_a_singular_kernel_in_float32_gives_the_least_squares_step(damping):
    model, x = nn.Linear(3, 1).float(), torch.randn(200, 3).float()
    method, y = KernelNaturalGradient(model, damping=damping), x.sum(1, keepdim=True)
    method.backward(model(x) - y)
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert (model(x) - y).norm() < (0.1 if damping is None else 1e-3) * y.norm()


def test_zero_residuals_give_a_zero_step():
    model = mlp()
    KernelNaturalGradient(model).backward(0 * model(torch.randn(5, 3)))
    assert model[0].weight.grad is not None and not flat_gradient(model).any()


def test_adds_to_earlier_gradients_and_leaves_frozen_parameters_alone():
    model, x = mlp(), torch.randn(5, 3)
    model[0].bias.requires_grad_(False)
    method = KernelNaturalGradient(model, damping=np.float32(0.1))
    method.backward(model(x))
    once = flat_gradient(model)
    method.backward(model(x))
    method.backward(model(x[:0]))
    assert_close(flat_gradient(model), 2 * once)
    assert model[0].bias.grad is None


def test_resumes_exactly_from_a_saved_state():
    model, x, file = mlp(), torch.randn(2, 5, 3), io.BytesIO()
    twin = copy.deepcopy(model)
    first, resumed = (KernelNaturalGradient(each, momentum=0.9) for each in (model, twin))
    first.backward(model(x[0]))
    model.zero_grad(set_to_none=False)  # The state shares no memory with `.grad`.
    torch.save(first.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    first.backward(model(x[1]))
    resumed.backward(twin(x[1]))
    assert_close(flat_gradient(twin), flat_gradient(model), rtol=0, atol=0)


def test_a_stored_state_of_format_1_loads():
    """Never regenerate the file. It is of `mlp()` after one step."""
    model, state = mlp(), load_stored("kernel_state_v1.pt")
    method, output = KernelNaturalGradient(model, damping=0.1, momentum=0.5), model(torch.randn(4, 3))
    method.load_state_dict(state)
    expected = least_squares(jacobian(model, [output]), output.flatten(), 0.1, 0.5 * flat(state["previous"].values()))
    method.backward(output)
    assert_close(flat_gradient(model), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, y: m.backward(y.square().mean()), ValueError, "not their loss"),
        (lambda m, y: m.backward(y, y[:, 0]), ValueError, "shapes of outputs"),
        (lambda m, y: m.backward({"y": y}), TypeError, "list of tensors, but got dict"),
        (lambda m, y: m.backward([]), TypeError, "empty list"),
        (lambda m, y: m.backward(y, 1j * y), ValueError, "real part"),
        (lambda m, y: m.backward(y.detach()), ValueError, "no trainable parameter"),
        (lambda m, y: m.backward(y, y * torch.nan), ValueError, "NaN or infinity in the residuals"),
        (lambda m, y: m.backward((y - y.detach()).sqrt()), ValueError, "NaN or infinity in the Jacobian"),
        (lambda m, y: m.load_state_dict({"version": 2}), ValueError, "Upgrade curvext"),
        (lambda m, y: m.load_state_dict(KFACPreconditioner(mlp()).state_dict()), ValueError, "state"),
        (lambda m, y: m.load_state_dict({"version": 1, "previous": {"0.bias": y}}), ValueError, "no parameter 0.bias"),
        (lambda m, y: KernelNaturalGradient(mlp(), damping=-1), ValueError, "damping"),
        (lambda m, y: KernelNaturalGradient(mlp(), momentum=1), ValueError, "momentum"),
        (lambda m, y: KernelNaturalGradient(mlp().parameters()), TypeError, "the model itself"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    model, x = mlp(), torch.randn(4, 3)
    method = KernelNaturalGradient(model, momentum=0.5)
    method.backward(model(x))
    before = flat_gradient(model), copy.deepcopy(method.state_dict())
    with pytest.raises(error, match=message):
        call(method, model(x))
    assert_close((flat_gradient(model), method.state_dict()), before, rtol=0, atol=0)


@pytest.mark.no_default_device
def test_a_kernel_that_cannot_fit_is_refused():
    with pytest.raises(UnsupportedError, match="fewer points"):
        KernelNaturalGradient(model := mlp()).backward(model(torch.randn(4, 3)).repeat(1, 10**5))


def test_outputs_of_no_sample_are_refused():
    model = extend(mlp())
    with pytest.raises(UnsupportedError, match="weight_decay"):
        KernelNaturalGradient(model).backward([model(torch.randn(5, 3)), 0.1 * model[0].bias])
