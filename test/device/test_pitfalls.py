"""What a device does differently from the CPU: its backward thread, its generator, its nodes, and mixed placement."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import disable, extend, extract, spectrum, verify
from curvext.extensions import KFLR, BatchGrad, DiagGGNExact, DiagHessian, Variance
from curvext.operators import GGN, Hessian
from test import standin
from test.problems.base import Net
from test.support import (
    N,
    assert_grad_batch_is_right,
    batch,
    gradients_by_loop,
    hessian_diagonal,
    mlp,
    results,
    sample_losses,
    trainable,
)

pytestmark = [pytest.mark.no_default_device, pytest.mark.usefixtures("float64")]


def batch_on(device, *positions):
    return [part.to(device) for part in batch(*positions)]


def test_a_model_that_returns_an_input_gradient(device):
    """The backward thread makes the nodes of that gradient, and counts their sequence numbers on its own."""

    def body(m, x):
        return torch.autograd.grad(m.field(x.requires_grad_()).sum(), x, create_graph=True)[0]

    def eikonal(normals):
        return (normals.norm(dim=1) - 1).square().mean()

    model, (x, _) = extend(Net(body, field=mlp()).to(device)), batch_on(device)
    for _ in range(500):  # Any earlier training puts the main thread's count ahead.
        model.field(x)
    normals, weight = model(x), model.field[0].weight
    jacobian = gradients_by_loop(normals.flatten(), [weight])[0].flatten(1)
    hessian = torch.autograd.functional.hessian(eikonal, normals.detach()).view(len(jacobian), -1)
    with extract(DiagGGNExact()):
        eikonal(normals).backward()
    assert_close(weight.diag_ggn_exact.flatten(), (jacobian * (hessian @ jacobian)).sum(0))


def test_variance_of_nearly_equal_gradients(device):
    model, x = extend(nn.Linear(4, 1).float().to(device)), (100 + 0.01 * torch.randn(64, 4)).float()
    with extract(Variance()):
        model(x.to(device)).sum().backward()
    assert_close(model.weight.variance[0].cpu(), x.double().var(0, correction=0).float(), rtol=1e-2, atol=0)


def test_an_input_that_is_a_leaf_on_the_cpu(device):
    layers = nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 3, bias=False)
    model, x = extend(nn.Sequential(*layers).to(device)), batch()[0]
    output, weight = model(x.requires_grad_().to(device)), model[0].weight
    (jacobian,) = gradients_by_loop(output.flatten(), [weight])
    with extract(DiagGGNExact()):
        F.mse_loss(output, torch.ones_like(output), reduction="sum").backward()
    assert_close(weight.diag_ggn_exact, 2 * jacobian.square().sum(0))


def test_a_table_that_stays_on_the_cpu(device):
    layers = {"table": nn.Embedding(9, 3), "head": nn.Linear(3, 1).to(device)}
    model = extend(Net(lambda m, ids: m.head(m.table(ids).to(device).prod(1)), **layers))
    assert_grad_batch_is_right(model, model(torch.randint(9, (N, 2))).square()[:, 0])


def test_disable_around_a_checkpoint(device):
    """The backward thread recomputes it, and must make the same graph as the thread that was disabled."""
    model = Net(lambda m, x: checkpoint(lambda x: m.rnn(x)[0], x, use_reentrant=False), rnn=nn.LSTM(4, 3)).to(device)
    x, _ = batch_on(device, 2)
    expected = torch.autograd.grad(model(x).sum(), trainable(model))
    with disable():
        extend(model)(x).sum().backward()
    assert_close(results(trainable(model), "grad"), list(expected))


def test_a_large_result_on_any_back_end(device):
    """From some size on, curvext asks how much memory is free, which not every back end can tell."""
    model, ids = extend(nn.Embedding(2**20, 1).float().to(device)), torch.arange(80, device=device)
    with extract(BatchGrad()):
        model(ids).sum().backward()
    assert model.weight.grad_batch[ids, ids].sum() == model.weight.grad_batch.sum() == 80


def test_indexing_under_a_default_device(device):
    with torch.device(device):
        model, (x, y) = extend(Net(lambda m, x: m.f(x)[torch.arange(N), torch.arange(N) % 2], f=mlp())), batch(2)
        assert_grad_batch_is_right(model, sample_losses(model(x), y[:, 0]))


def test_verify_under_a_default_device(device):
    with torch.device(device):
        assert verify(mlp(), F.cross_entropy, *batch(), DiagGGNExact())


@pytest.mark.parametrize("estimator", ["trace", "density"])
def test_spectra_under_a_default_device(device, estimator):
    with torch.device(device):
        operator = Hessian(mlp(), F.cross_entropy, [batch()])
        if estimator == "trace":
            estimate, error = spectrum.trace(operator, products=30)
            assert estimate == pytest.approx(float((operator @ torch.eye(43)).trace()), abs=4 * error)
        else:
            grid, values = spectrum.density(operator, steps=5, probes=2)
            assert float(torch.trapezoid(values, grid)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_packed_sequences_get_two_factors(device, mode):
    """cuDNN runs them as one node, which has no backward pass in evaluation mode."""
    model = Net(lambda m, x: m.rnn(pack_padded_sequence(x, [3, 3, 2, 1], batch_first=True))[1][0], rnn=nn.GRU(4, 3))
    x, found = torch.randn(4, 3, 4), []
    for place in ("cpu", device):
        with extract(KFLR()):
            extend(model.to(place).train(mode == "train"))(x.to(place)).square().sum().backward()
        found.append(results(trainable(model), "kflr"))
    assert [len(factor) for factor in found[1][0]] == [9, 4]
    assert_close(*found, check_device=False)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_ggn_products_through_a_frozen_lstm(device, mode):
    rnn = nn.LSTM(3, 3, batch_first=True).requires_grad_(False)
    model = Net(lambda m, x: m.rnn(m.first(x))[0][:, -1], first=nn.Linear(4, 3), rnn=rnn).train(mode == "train")
    data, vector = [(batch(2)[0], torch.randn(N, 3))], torch.randn(15)
    found = [GGN(model.to(place), F.mse_loss, data) @ vector.to(place) for place in ("cpu", device)]
    assert_close(*found, check_device=False)


@pytest.mark.parametrize("cell", ["LSTMCell", "GRUCell"])
def test_fused_cells_go_by_rule(device, cell):
    model, (x, y) = extend(getattr(nn, cell)(4, 3).to(device)), batch_on(device)
    assert_grad_batch_is_right(model, sample_losses(model(x)[0] if cell == "LSTMCell" else model(x), y))


def test_the_hessians_diagonal_without_float64(device):
    model, x = extend(mlp(nn.LayerNorm(5)).float().to(device)), batch()[0].float().to(device)
    expected = hessian_diagonal(model(x).square().mean(), model[0].weight)
    with standin.without_float64() if device == "sim" else nullcontext(), extract(DiagHessian()):
        model(x).square().mean().backward()
    assert_close(model[0].weight.diag_h, expected)


def test_the_linear_node_of_mps_goes_by_rule(device):
    model, (x, y), found = extend(mlp()), batch(2), []
    for place in ("cpu", device):
        with standin.like_mps() if place == "sim" else nullcontext(), extract(BatchGrad(), KFLR()):
            sample_losses(model.to(place)(x.to(place)), y.to(place)).sum().backward()
        found.append([(p.grad_batch, p.kflr) for p in model.parameters()])
    assert_close(*found, check_device=False)


def test_a_sweep_waits_for_the_stream_of_the_forward_pass(device, monkeypatch):
    model, (x, y) = extend(mlp().to(device)), batch_on(device)
    side, main = Mock(device=x.device), Mock(device=x.device)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: side)
    loss = sample_losses(model(x), y).sum()
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: main)
    with extract(DiagGGNExact()):
        loss.backward()
    main.wait_stream.assert_called_once_with(side)


def test_a_model_that_moves_after_a_pass_on_the_cpu(device):
    """The graph has the same shape, but the plan from the CPU would make its tensors there."""
    model, (x, y), found = extend(Net(lambda m, x: m.f(x)[torch.arange(N).flip(0)], f=mlp())), batch(), []
    for place in ("cpu", device):
        with extract(DiagHessian(), DiagGGNExact()):
            (model.to(place)(x.to(place)).flip(0) - y.to(place)[:, None]).pow(4).mean().backward()
        found.append([(p.diag_h, p.diag_ggn_exact) for p in model.parameters()])
    assert_close(*found, check_device=False)
