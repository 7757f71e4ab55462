"""EKFAC against the dense blocks of the Gauss-Newton matrix."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import accumulate
from curvext.extensions import KFLR
from curvext.kronecker import Kronecker, ekfac
from test.datasets.problems import cut, labels, problem, token_loss


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    model[2].weight = model[0].weight
    return model, token_loss, torch.randint(3, (10, 2)), labels(2)


def other_convolutions():
    _, loss_fn, x, y = problem("images")
    layers = nn.ConvTranspose2d(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).double(), loss_fn, x, y


def exact_blocks(model, loss_fn, x, y):
    parameters, out = dict(model.named_parameters()), model(x).detach()
    hessian = torch.autograd.functional.hessian(lambda f: loss_fn(f.view_as(out), y), out.flatten())
    jacobians = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x).flatten())(parameters)
    return {name: (j.flatten(1).T @ hessian @ j.flatten(1)).detach() for name, j in jacobians.items()}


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
