"""The operators against dense matrices of one big batch."""

from collections import UserDict
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from curvext import UnsupportedError, extend, linear_cross_entropy
from curvext.kronecker import ekfac
from curvext.operators import GGN, EmpiricalFisher, Hessian
from curvext.spectrum import top_eigenpairs, trace
from test.problems.base import Net
from test.support import damped

every_operator = pytest.mark.parametrize("kind", [Hessian, GGN, EmpiricalFisher])


class VolumeNetWithUnusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.unused, self.head = nn.Conv3d(1, 2, 2), nn.Linear(3, 3), nn.Linear(16, 3)

    def forward(self, volume):
        return self.head(self.conv(volume).tanh().flatten(1))


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3))


def labels(*shape):
    """Classes, of which those of samples 4 and 5 are ignored."""
    return torch.randint(3, (9, *shape)).index_fill(0, torch.tensor([4, 5]), -100)


def token_loss(out, y):
    return 2 * F.cross_entropy(out.flatten(0, 1), y.flatten())


PROBLEMS = {
    "classifier": lambda: (mlp(), nn.CrossEntropyLoss(torch.rand(3).double()), torch.randn(9, 3), labels()),
    "summed regression": lambda: (mlp(), nn.MSELoss(reduction="sum"), torch.randn(9, 3), torch.randn(9, 3).double()),
    "volumes": lambda: (VolumeNetWithUnusedLayer(), F.cross_entropy, torch.randn(9, 1, 3, 3, 3), labels()),
    "tokens": lambda: (mlp(), token_loss, torch.randn(9, 2, 3), labels(2)),
}


def problem(name="classifier"):
    torch.manual_seed(0)
    with torch.device("cpu"):  # The same numbers on every device.
        parts = PROBLEMS[name]()
    model, loss_fn, x, y = (part.to(torch.get_default_device()) if hasattr(part, "to") else part for part in parts)
    return model.double(), loss_fn, x.double(), y


def cut(x, y, sizes=(4, 2, 3)):
    return list(zip(x.split(sizes), y.split(sizes)))


def dense(kind, model, loss_fn, x, y):
    named = dict(model.named_parameters())
    theta = parameters_to_vector(named.values()).detach()

    def predict(theta):
        parts = theta.split([param.numel() for param in named.values()])
        return torch.func.functional_call(model, {n: part.view_as(named[n]) for n, part in zip(named, parts)}, x)

    if kind is Hessian:
        return hessian(lambda theta: loss_fn(predict(theta), y), theta)
    f, J = predict(theta), jacobian(predict, theta).reshape(-1, len(theta))
    if kind is GGN:
        return J.T @ hessian(lambda f: loss_fn(f, y), f).reshape(len(J), len(J)) @ J
    g = (jacobian(lambda f: loss_fn(f, y), f).reshape(-1, 1) * J).reshape(len(x), -1, len(theta)).sum(1)
    return g.T @ g


@cache
def reference(kind, name="classifier"):
    return dense(kind, *problem(name))


@every_operator
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("sizes", [9, (4, 2, 3)], ids=["one batch", "uneven batches"])
def test_matrix(kind, name, sizes):
    model, loss_fn, x, y = problem(name)
    assert_close(kind(model, loss_fn, cut(x, y, sizes)).to_dense(), reference(kind, name), rtol=1e-10, atol=1e-12)


@every_operator
def test_an_extended_model_gives_the_same_matrix(kind):
    model, loss_fn, x, y = problem()
    assert_close(kind(extend(model), extend(loss_fn), cut(x, y)).to_dense(), reference(kind))


@every_operator
def test_vectors_lists_and_scipy(kind):
    model, loss_fn, x, y = problem()
    operator, matrix = kind(model, loss_fn, cut(x, y)), reference(kind)
    parts = [torch.randn_like(param) for param in model.parameters()]
    vector, columns = parameters_to_vector(parts), torch.randn(31, 2, dtype=torch.float64)
    assert operator.shape == (31, 31)
    assert_close(operator @ vector, matrix @ vector)
    assert_close(operator @ columns[:, :0], columns[:, :0])
    assert [part.shape for part in operator @ parts] == [part.shape for part in parts]
    assert_close(parameters_to_vector(operator @ parts), matrix @ vector)
    np.testing.assert_allclose(operator.to_scipy() @ vector.cpu().numpy()[::-1], (matrix @ vector.flip(0)).cpu())
    np.testing.assert_allclose(operator.to_scipy().T @ columns.cpu().numpy(), (matrix @ columns).cpu())


@every_operator
def test_subsets_keep_their_order_and_frozen_parameters_get_zeros(kind):
    model, loss_fn, x, y = problem()
    model[0].bias.requires_grad_(False)
    assert kind(model, loss_fn, cut(x, y)).shape == (27, 27)

    entries = torch.cat([torch.arange(28, 31), torch.arange(12, 16), torch.arange(12)])
    expected = reference(kind)[entries][:, entries]
    expected[3:7] = expected[:, 3:7] = 0
    assert_close(kind(model, loss_fn, cut(x, y), [model[2].bias, model[0].bias, model[0].weight]).to_dense(), expected)
    assert not kind(model, loss_fn, cut(x, y), [model[0].bias]).to_dense().any()


@every_operator
def test_only_unused_parameters(kind):
    model, loss_fn, x, y = problem("volumes")
    assert_close(kind(model, loss_fn, cut(x, y), model.unused.parameters()).to_dense(), torch.zeros(12, 12).double())


@every_operator
def test_dict_inputs_from_a_shuffling_loader_in_float32_without_grad_mode(kind, device):
    model, loss_fn, x, y = problem("volumes")
    samples = [({"volume": volume}, label) for volume, label in zip(x.float(), y)]
    loader = DataLoader(samples, 4, shuffle=True, generator=torch.Generator(device))
    with torch.no_grad():
        matrix = kind(model.float(), loss_fn, loader).to_dense()
    assert_close(matrix, reference(kind, "volumes").float())


@pytest.mark.parametrize("training", [False, True])
def test_grad_and_buffers_stay_as_they_were(training):
    _, loss_fn, x, y = problem()
    model = mlp(nn.BatchNorm1d(4)).double().train(training)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    before = [buffer.clone() for buffer in model.buffers()]
    matrix = Hessian(model, loss_fn, [(x, y)]).to_dense()
    assert_close(list(model.buffers()), before, rtol=0, atol=0)
    assert model[0].weight.grad.eq(1).all()
    assert model[0].bias.grad is None
    assert_close(matrix, dense(Hessian, model, loss_fn, x, y))


@every_operator
def test_the_graph_of_a_single_batch_is_reused(kind):
    model, loss_fn, x, y = problem()
    operator, calls = kind(model, loss_fn, DataLoader(TensorDataset(x, y), batch_size=9)), []
    model.register_forward_hook(lambda *_: calls.append(1))
    for vector in torch.randn(3, 31, dtype=torch.float64):
        assert_close(operator @ vector, reference(kind) @ vector)
    assert len(calls) == 1


@pytest.mark.parametrize("batch_size", [9, 4])
def test_augmentation_is_refused(batch_size):
    model, loss_fn, x, y = problem()

    def augment(rows):
        return x[rows] + 1e-3 * torch.randn_like(x[rows]), y[rows]

    operator = Hessian(model, loss_fn, DataLoader(range(9), batch_size, collate_fn=augment))
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="differs between passes.*augmentation"):
            operator @ torch.ones(31)


def test_dropout_is_refused():
    model, loss_fn, x, y = problem()
    model.insert(1, nn.Dropout(0.1))
    with pytest.raises(UnsupportedError, match="'1' applies dropout"):
        Hessian(model, loss_fn, cut(x, y))
    assert_close(Hessian(model.eval(), loss_fn, cut(x, y)).to_dense(), reference(Hessian))

    model.register_forward_hook(lambda module, inputs, output: F.dropout(output))
    with pytest.raises(UnsupportedError, match="differs between passes.*dropout"):
        Hessian(model, loss_fn, [(x, y)]) @ torch.ones(31)


def test_changed_parameters_are_refused():
    model, loss_fn, x, y = problem()
    operator = Hessian(model, loss_fn, [(x, y)])
    operator @ torch.ones(31)
    model[0].bias.data += 1e-4
    with pytest.raises(UnsupportedError, match="parameters have changed"):
        operator @ torch.ones(31)


def test_bad_input_is_explained():
    model, loss_fn, x, y = problem()
    with pytest.raises(TypeError, match=r"list\(data\)"):
        Hessian(model, loss_fn, iter(cut(x, y)))
    for params, message in [([], "empty"), ([x], r"params\[0\]"), ([model[0].bias] * 2, "twice")]:
        with pytest.raises(ValueError, match=message):
            Hessian(model, loss_fn, cut(x, y), params)

    operator = Hessian(model, loss_fn, cut(x, y))
    with pytest.raises(ValueError, match=r"D = 31, got \[2, 31\]"):
        operator @ torch.ones(2, 31)
    with pytest.raises(ValueError, match="one tensor for each parameter"):
        operator @ [torch.ones(31)]
    with pytest.raises(TypeError, match="to_scipy"):
        operator @ np.ones(31)
    with pytest.raises(TypeError, match="real"):
        operator @ torch.ones(31, dtype=torch.complex64)


@every_operator
def test_solve_matches_the_dense_inverse(kind):
    model, loss_fn, x, y = problem()
    operator, matrix = kind(model, loss_fn, [(x, y)]), damped(dense(kind, model, loss_fn, x, y), 0.05)
    assert (torch.linalg.eigvalsh(matrix)[0] < 0) == (kind is Hessian)
    columns = torch.randn(len(matrix), 3).double() * torch.tensor([1, 0, 1e-200], dtype=torch.float64)
    found, expected = operator.solve(columns, 0.05), torch.linalg.solve(matrix, columns)
    assert_close(found[:, :2], expected[:, :2])
    assert_close(found[:, 2] * 1e200, expected[:, 2] * 1e200)


def test_solve_takes_each_form_over_several_batches():
    model, loss_fn, x, y = problem()
    params = list(model[2].parameters())
    operator, v = GGN(model, loss_fn, cut(x, y), params), [torch.randn_like(p) for p in params]
    solution = operator.solve(v, torch.tensor(0.5))
    assert_close([image + 0.5 * part for image, part in zip(operator @ solution, solution)], v)
    assert_close(
        operator.solve(parameters_to_vector(v), 0.5, tol=1e-3), parameters_to_vector(solution), atol=0.01, rtol=0
    )
    assert operator.solve(torch.ones(15, 0), 0.5).shape == (15, 0)


def test_solve_in_float32_goes_as_far_as_rounding_allows():
    model, loss_fn, x, y = problem()
    matrix, v = damped(dense(GGN, model, loss_fn, x, y), 1e-4), torch.randn(31)
    operator = GGN(model.float(), loss_fn.float(), [(x.float(), y)])
    expected = torch.linalg.solve(matrix, v.double()).float()
    assert (operator.solve(v, 1e-4) - expected).norm() < 1e-3 * expected.norm()
    with pytest.raises(RuntimeError, match="did not converge.*above 1e-07.*working precision"):
        operator.solve(v, 1e-4, tol=1e-7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "did not converge.*Raise `damping`"),
        ({"damping": 0.01, "max_steps": 2}, RuntimeError, "did not converge: after 2 steps.*max_steps"),
        ({"damping": -1}, ValueError, "damping must be"),
        ({"tol": 0}, ValueError, "`tol`"),
        ({"x0": torch.ones(31, 2)}, ValueError, "`x0` has 2"),
        ({"preconditioner": {}}, ValueError, "preconditioner has no block for '0.weight'"),
        ({"v": torch.full((31,), torch.nan)}, ValueError, "NaN"),
    ],
)
def test_solve_says_why_it_fails(options, error, message):
    model, loss_fn, x, y = problem()
    with pytest.raises(error, match=message):
        GGN(model, loss_fn, [(x, y)]).solve(**{"v": torch.randn(31), "max_steps": 200} | options)


@pytest.mark.parametrize("join_bias", [False, True])
@pytest.mark.parametrize("kind", [Hessian, GGN])
def test_a_start_and_a_preconditioner_leave_the_solution_as_it_is(kind, join_bias):
    model, loss_fn, x, y = problem()
    blocks, (v, x0) = ekfac(model, loss_fn, [(x, y)], join_bias=join_bias), torch.randn(2, 31, 2).double()
    found = kind(model, loss_fn, [(x, y)]).solve(v, 0.05, x0, blocks)
    assert_close(found, torch.linalg.solve(damped(reference(kind), 0.05), v))


def test_an_exact_start_or_preconditioner_solves_in_one_step():
    _, loss_fn, x, y = problem("summed regression")
    model = nn.Linear(3, 3).double()
    operator, v = GGN(model, loss_fn, cut(x, y)), torch.randn(12).double()
    expected = torch.linalg.solve(damped(dense(GGN, model, loss_fn, x, y), 0.1), v)
    blocks = ekfac(model, loss_fn, cut(x, y), join_bias=True)
    assert_close(operator.solve(v, 0.1, preconditioner=blocks, max_steps=1), expected)
    assert_close(operator.solve(v, 0.1, x0=expected, max_steps=1), expected)


def test_a_truncated_solve_has_the_least_residual_of_its_krylov_space():
    model, loss_fn, x, y = problem()
    matrix, v = damped(reference(GGN), 0.01), torch.randn(31).double()
    space = torch.stack([v, matrix @ v, matrix @ matrix @ v], 1)
    found = GGN(model, loss_fn, [(x, y)]).solve(v, 0.01, max_steps=3, truncate=True)
    assert_close(found, space @ (torch.linalg.pinv(matrix @ space) @ v))


def test_sums_and_multiples_are_operators():
    model, loss_fn, x, y = problem()
    h, g, f = (kind(model, loss_fn, [(x, y)]) for kind in (Hessian, GGN, EmpiricalFisher))
    operator = sum([np.float32(2) * g, -h / 4, f * torch.tensor(9)]) - g
    matrix, v = reference(GGN) - reference(Hessian) / 4 + 9 * reference(EmpiricalFisher), torch.randn(31).double()
    assert_close(operator.to_dense(), matrix)
    assert_close(operator.solve(v, 1), torch.linalg.solve(damped(matrix, 1), v))
    assert_close(top_eigenpairs(operator, 2, "smallest")[0], torch.linalg.eigvalsh(matrix)[:2])
    with pytest.raises(ValueError, match="different parameters"):
        h + GGN(model, loss_fn, [(x, y)], list(model.parameters())[::-1])
    with pytest.raises(TypeError, match="damping"):
        h + 0.1
    with pytest.raises(TypeError, match="one real number"):
        h * v


@pytest.mark.no_default_device
def test_a_matrix_that_does_not_fit_is_refused():
    operator = GGN(nn.Linear(2000, 2000), F.mse_loss, [(torch.ones(1, 2000),) * 2])
    with pytest.raises(UnsupportedError, match="4,002,000 × 4,002,000 matrix would take"):
        operator.to_dense()


@every_operator
def test_a_complex_output_counts_as_two_predictions(kind):
    model, _, x, y = problem("summed regression")
    wave = Net(lambda self, x: torch.complex(self.f(x), self.f(x).roll(1, 1)).cosh(), f=model)
    real = Net(lambda self, x: torch.view_as_real(self.wave(x)), wave=wave)

    def loss_fn(f, y):
        return (f - 1j * y).abs().pow(3).sum()

    expected = dense(kind, real, lambda f, y: loss_fn(torch.view_as_complex(f), y), x, y)
    assert_close(kind(wave, loss_fn, cut(x, y)).to_dense(), expected)


@every_operator
def test_a_complex_parameter_counts_as_its_two_parts(kind):
    _, loss_fn, x, y = problem()
    weight = torch.randn(3, 3, dtype=torch.complex128)
    wave = Net(lambda self, x: ((x + 1j) @ self.w).sin().abs(), w=nn.Parameter(weight))
    real = Net(
        lambda self, x: ((x + 1j) @ torch.view_as_complex(self.w)).sin().abs(),
        w=nn.Parameter(torch.view_as_real(weight)),
    )
    operator, matrix = kind(wave, loss_fn, cut(x, y)), dense(kind, real, loss_fn, x, y)
    assert_close(operator.to_dense(), matrix)
    assert_close(torch.view_as_real((operator @ [weight])[0]).flatten(), matrix @ real.w.flatten())


@every_operator
def test_a_head_without_logits(kind):
    model, _, x, y = problem()
    net = Net(lambda self, x: self.f[:2](x), f=model)

    def loss_fn(hidden, y):
        return linear_cross_entropy(hidden, model[2].weight, y, linear_bias=model[2].bias)

    assert_close(kind(net, loss_fn, cut(x, y)).to_dense(), dense(kind, model, F.cross_entropy, x, y))


@pytest.mark.no_default_device
@pytest.mark.parametrize("kind", [Hessian, GGN])
def test_attention_in_a_forward_that_holds_autocast(kind):
    def attend(self, x):
        return self.f(F.scaled_dot_product_attention(*[self.g(x)[:, None]] * 3)[:, 0])

    torch.manual_seed(0)
    model, x, y = Net(attend, f=mlp(), g=nn.Linear(3, 3)), torch.randn(9, 4, 3), torch.randint(3, (9, 4))
    v = torch.randn(43)
    expected = kind(model, token_loss, [(x, y)]).solve(v, 2)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    loader = DataLoader(TensorDataset(x, y), 5, shuffle=True)
    found = kind(model, lambda out, y: token_loss(out.float(), y), loader).solve(v, 2)
    assert (found - expected).norm() < 0.05 * expected.norm()


class ScoresItself(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return F.cross_entropy(self.model(x), labels)


@every_operator
def test_batches_may_be_mappings_alone(kind):
    model, _, x, y = problem()
    batches = [UserDict(labels=labels, x=inputs) for inputs, labels in cut(x, y)]
    operator, matrix = (
        kind(ScoresItself(model), lambda loss, _: loss, batches),
        dense(kind, model, F.cross_entropy, x, y),
    )
    assert trace(operator)[0] == pytest.approx(matrix.trace().item())
    assert_close(operator @ matrix[0], matrix @ matrix[0])


def test_a_step_of_solve_moves_no_vector_to_the_host(transfers):
    model, loss_fn, x, y = problem()
    operator, v = GGN(model, loss_fn, [(x, y)]), torch.randn(31, 20).double()
    operator @ v[:, 0]
    with transfers() as counted, pytest.raises(RuntimeError, match="after 3 steps"):
        operator.solve(v, 0.01, max_steps=3)
    assert sum(counted.bytes.values()) < v.nbytes / 10
