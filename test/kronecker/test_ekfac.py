"""EKFAC against the dense blocks of the Gauss-Newton matrix."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import accumulate
from curvext.extensions import KFLR, BatchGrad, EmpiricalKFAC
from curvext.kronecker import Kronecker, ekfac
from test.engine.drivers.problems import cut, labels, one_batch, problem, token_loss
from test.influence.reference import with_biases
from test.support import assert_behaves_like, damped


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    model[2].weight = model[0].weight
    return model, token_loss, torch.randint(3, (10, 2)), labels(2)


def other_convolutions():
    _, loss_fn, x, y = problem("images")
    layers = nn.ConvTranspose2d(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).double(), loss_fn, x, y


def derivatives(model, loss_fn, x, y):
    parameters, out = dict(model.named_parameters()), model(x).detach()
    hessian = torch.autograd.functional.hessian(lambda f: loss_fn(f.view_as(out), y), out.flatten())
    jacobians = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x).flatten())(parameters)
    return hessian, {name: j.flatten(1).detach() for name, j in jacobians.items()}


def exact_blocks(model, loss_fn, x, y):
    hessian, jacobians = derivatives(model, loss_fn, x, y)
    return {name: j.T @ hessian @ j for name, j in jacobians.items()}


def eigenvectors(block):
    return block.to_eigenbasis(torch.eye(block.eigenvalues.numel()).double())


@pytest.mark.parametrize("make", ["classifier", "summed", "images", "tokens", "routed", tied, other_convolutions])
def test_has_the_exact_curvature_along_the_kronecker_eigenvectors(make):
    model, loss_fn, x, y = make() if callable(make) else problem(make)
    blocks, factors = ekfac(model, loss_fn, cut(x, y)), accumulate(model, loss_fn, cut(x, y), KFLR())["kflr"]
    assert list(blocks) == list(factors) and all(p.grad is None and not vars(p) for p in model.parameters())
    for name, exact in exact_blocks(model, loss_fn, x, y).items():
        basis, kronecker = eigenvectors(blocks[name]), Kronecker(factors[name]).to_dense()
        rotated = basis.T @ kronecker @ basis
        assert_close(rotated, rotated.diagonal().diag())
        assert_close(blocks[name].to_dense(), basis @ (basis.T @ exact @ basis).diagonal().diag() @ basis.T)


@pytest.mark.parametrize("name", ["classifier", "images", "tokens"])
def test_is_closer_to_the_exact_block_than_kfac(name):
    model, loss_fn, x, y = problem(name)
    blocks, factors = ekfac(model, loss_fn, cut(x, y)), accumulate(model, loss_fn, cut(x, y), KFLR())["kflr"]
    for key, exact in exact_blocks(model, loss_fn, x, y).items():
        if key.endswith("weight"):
            assert (blocks[key].to_dense() - exact).norm() < 0.999 * (Kronecker(factors[key]).to_dense() - exact).norm()


def test_blocks_have_the_methods_of_kronecker():
    model, loss_fn, x, y = problem("images")
    block, vector = ekfac(model, loss_fn, cut(x, y))["0.weight"], torch.randn_like(model[0].weight)
    dense = block.to_dense()
    damped = dense + 0.1 * torch.eye(len(dense)).double()
    assert_close((block @ vector).flatten(), dense @ vector.flatten())
    assert_close(block.solve(vector, 0.1).flatten(), torch.linalg.solve(damped, vector.flatten()))
    assert_close([block.logdet(0.1), block.trace(), block.diagonal()], [damped.logdet(), dense.trace(), dense.diag()])
    assert_close(block.sample(20_000, 0.1).T.cov(), damped.inverse(), atol=0.4, rtol=0)


def test_sampled_eigenvalues_converge():
    model, loss_fn, x, y = problem()
    block = ekfac(model, loss_fn, cut(x, y), mc_samples=10_000)["0.weight"]
    basis, exact = eigenvectors(block), exact_blocks(model, loss_fn, x, y)["0.weight"]
    assert_close(block.eigenvalues.flatten(), (basis.T @ exact @ basis).diagonal(), rtol=0.05, atol=1e-6)


def test_sides_beyond_max_dim_are_not_rotated():
    model, loss_fn, x, y = problem("images")
    with pytest.warns(UserWarning, match="max_dim"):
        blocks = ekfac(model, loss_fn, cut(x, y), max_dim=2)
    for name, exact in exact_blocks(model, loss_fn, x, y).items():
        assert_close(blocks[name].to_dense(), exact.diagonal().diag())


def test_refusals():
    model, loss_fn, x, y = problem("summed")
    with pytest.raises(TypeError, match="iterator"):
        ekfac(model, loss_fn, iter(cut(x, y)))
    with pytest.raises(ValueError, match="convex"):
        ekfac(model, lambda out, y: -loss_fn(out, y), cut(x, y))
    with pytest.raises(ValueError, match="mc_samples"):
        ekfac(model, loss_fn, cut(x, y), empirical=True, mc_samples=2)


@pytest.mark.parametrize("name", ["classifier", "images", "tokens"])
def test_empirical_fisher(name):
    model, loss_fn, x, y = problem(name)
    blocks, whole = (
        ekfac(model, loss_fn, cut(x, y), empirical=True),
        one_batch(model, loss_fn, x, y, BatchGrad(), EmpiricalKFAC()),
    )
    for key, gradients in whole["grad_batch"].items():
        basis = eigenvectors(blocks[key])
        rotated = basis.T @ Kronecker(whole["kfac_emp"][key]).to_dense() @ basis
        assert_close(rotated, rotated.diagonal().diag())
        assert_close(blocks[key].eigenvalues.flatten(), (gradients.flatten(1) @ basis).square().sum(0))


def test_params_pick_layers_and_no_gradient_is_computed():
    model, loss_fn, x, y = problem("images")
    expected = ekfac(model, loss_fn, cut(x, y))
    for parameter in model.parameters():
        parameter.register_hook(lambda _: pytest.fail("A weight's gradient was computed."))
    found = ekfac(model, loss_fn, cut(x, y), params=iter([model[3].bias, model[0].weight]))
    assert list(found) == ["0.weight", "3.bias"]
    assert_close(*([blocks[name].to_dense() for name in found] for blocks in (found, expected)))


def late_patches():
    _, loss_fn, x, y = problem("images")
    return nn.Sequential(nn.Conv2d(2, 6, (3, 2)), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)).double(), loss_fn, x, y


@pytest.mark.parametrize(
    ("make", "kept"),
    [("classifier", []), ("tokens", []), (late_patches, []), (tied, ["2.bias"]), (other_convolutions, ["0.bias"])],
)
def test_a_joined_block_has_the_exact_curvature_of_weight_and_bias(make, kept):
    model, loss_fn, x, y = make() if callable(make) else problem(make)
    blocks = ekfac(model, loss_fn, cut(x, y), join_bias=True)
    assert [name for name in blocks if "bias" in name] == kept
    hessian, jacobians = derivatives(model, loss_fn, x, y)
    for name, jacobian in with_biases(jacobians, model, blocks).items():
        rotated = jacobian @ eigenvectors(blocks[name])
        assert_close(blocks[name].eigenvalues.flatten(), (rotated * (hessian @ rotated)).sum(0))


def test_a_bias_outside_params_is_not_joined():
    model, loss_fn, x, y = problem()
    found, expected = (
        ekfac(model, loss_fn, cut(x, y), params=[model[0].weight], join_bias=flag) for flag in (True, False)
    )
    assert_close(found["0.weight"].to_dense(), expected["0.weight"].to_dense())


def test_a_factor_that_is_not_finite_names_its_layer():
    model, loss_fn, x, y = problem()
    x[1, 0] = 1e200  # Only its square overflows, and the tanh hides it from the next layer.
    with pytest.raises(ValueError, match="factors of '0.weight' are not finite"):
        ekfac(model, loss_fn, cut(x, y))


def test_blocks_survive_a_default_load(tmp_path):
    model, loss_fn, x, y = problem("tokens")
    blocks = ekfac(model, loss_fn, cut(x, y)) | {"factors": Kronecker([torch.eye(2), torch.rand(3)])}
    blocks["factors"].logdet()
    torch.save(blocks, tmp_path / "blocks.pt")
    for name, block in torch.load(tmp_path / "blocks.pt").items():
        assert_behaves_like(block, blocks[name].to_dense(), 0.1)
    with pytest.raises(ValueError, match="format 3.*Upgrade"):
        copy.copy(block).__setstate__(block.__getstate__() | {"version": 3})


@pytest.mark.parametrize("count", [0, 1, 24])
def test_solves_a_stack(count):
    model, loss_fn, x, y = problem("images")
    factors = accumulate(model, loss_fn, [(x, y)], KFLR())["kflr"]["0.weight"]
    stack = torch.randn(count, 3, 2, 2, 2).double()
    for block in ekfac(model, loss_fn, [(x, y)])["0.weight"], Kronecker(factors):
        expected = stack.flatten(1) @ damped(block.to_dense(), 0.1).inverse()
        assert_close(block.solve(stack, 0.1, stacked=True), expected.view_as(stack))
        assert_close(block.solve(stack.flatten(1), 0.1, stacked=True), expected)
        with pytest.raises(ValueError, match=r"no stack.*\[Q, 24\]"):
            block.solve(model[0].weight, 0.1, stacked=True)
