"""What a step sees without noise."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import samples
from test.privacy.support import CLIPPINGS, MAX_NORM, clipped_by_loop, flat_grad, private, released
from test.problems.base import Net
from test.support import batch, mlp, sample_losses

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_pieces_add_up_to_the_batch(clipping, positions):
    model, (x, y) = mlp(), batch(*positions)
    expected = clipped_by_loop(model, sample_losses(model(x), y), clipping) / 4
    engine, optimizer = private(model, clipping=clipping, batch_size=4)
    for rows in (slice(0, 3), slice(3, 3), slice(3, 4), slice(4, None)):
        engine.backward(sample_losses(model(x[rows]), y[rows]))
        assert all(p.grad is None for p in model.parameters())
        optimizer.zero_grad()
    assert_close(released(model, optimizer), expected)
    assert not released(model, optimizer).any()


def test_an_empty_piece_needs_no_forward_pass():
    engine, optimizer = private(model := mlp())
    engine.backward(torch.empty(0))
    assert not released(model, optimizer).any()


def test_no_ordinary_weight_gradient_is_computed():
    engine, _ = private(model := mlp())
    for parameter in model.parameters():
        parameter.register_hook(lambda _: pytest.fail("Autograd made a weight gradient."))
    x, y = batch()
    engine.backward(sample_losses(model(x), y))
    assert not any(map(vars, model.parameters()))


@pytest.mark.parametrize("clipping", CLIPPINGS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_adds_nothing(clipping, value, positions):
    """After an infinite input the tanh saturates, so only the first weight's gradient shows it."""
    model, (x, y) = mlp(), batch(*positions)
    expected = clipped_by_loop(model, sample_losses(model(x[1:]), y[1:]), clipping)
    x[0, ..., 0] = value
    engine, optimizer = private(model, clipping=clipping)
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), expected)


def test_a_user_is_clipped_as_one_sample():
    model, (x, y), users = mlp(), batch(), torch.tensor([2, 0, 2, 3, 2, 0])

    def losses():
        with samples(x, users):
            return torch.zeros(4).index_add(0, users, sample_losses(model(x), y))

    expected = clipped_by_loop(model, losses())
    engine, optimizer = private(model)
    engine.backward(losses())
    assert_close(released(model, optimizer), expected)


LOSSES = {
    "own token mean": lambda f, y: (
        (F.cross_entropy(f.flatten(0, 1), y.flatten(), reduction="none").view_as(y) * (y > 0)).sum(1)
        / (y > 0).sum(1).clamp(min=1)
    ),
    "gathered": lambda f, y: -f[:, :-1].log_softmax(-1).gather(-1, y[:, 1:, None]).sum((1, 2)),
    "in a loop": lambda f, y: torch.stack([F.cross_entropy(a, b) for a, b in zip(f, y)]),
    "in another order": lambda f, y: sample_losses(f, y).flip(0),
    "selected tokens": lambda f, y: torch.zeros(len(f)).index_add(
        0, (y > 0).nonzero()[:, 0], F.cross_entropy(f[y > 0], y[y > 0], reduction="none")
    ),
    "two terms": lambda f, y: sample_losses(f, y) + f.logsumexp(-1).square().mean(1),
    "einsum": lambda f, y: torch.einsum("ntc,ntc->n", f, f),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_ways_to_write_a_loss_for_each_sample(loss):
    engine, optimizer = private(model := mlp())
    for _ in range(2):
        x, y = batch(3)
        expected = clipped_by_loop(model, LOSSES[loss](model(x), y))
        engine.backward(LOSSES[loss](model(x), y))
        assert_close(released(model, optimizer), expected)


@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_checkpointing(clipping):
    model = Net(lambda m, x: m.head(checkpoint(m.block, x, use_reentrant=False)), block=mlp(), head=nn.Linear(3, 3))
    x, y = batch(5)
    expected = clipped_by_loop(model, sample_losses(model(x[1:]), y[1:]), clipping)
    x[0] = torch.nan
    engine, optimizer = private(model, clipping=clipping)
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), expected)


@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_bfloat16_autocast_keeps_the_bound(clipping, device):
    model, (x, y) = mlp().float(), batch(5)
    expected = clipped_by_loop(model, sample_losses(model(x.float()), y), clipping, 0.01)
    engine, optimizer = private(model, clipping=clipping, max_norm=0.01)
    sums = []
    for count in (5, 6):
        with torch.autocast(device, torch.bfloat16):
            engine.backward(sample_losses(model(x[:count].float()), y[:count]))
        sums.append(released(model, optimizer))
    assert (sums[1] - expected).norm() < 0.03 * expected.norm()
    assert (sums[1] - sums[0]).norm() <= 0.01 * (1 + 1e-4)


def test_gradients_are_laid_out_like_their_parameters():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten()).to(torch.bfloat16, memory_format=torch.channels_last)
    engine, optimizer = private(model, noise_multiplier=1.0)
    engine.backward(model(torch.randn(4, 2, 3, 3).bfloat16()).sum(1))
    optimizer.step()
    assert all((p.grad.dtype, p.grad.stride()) == (p.dtype, p.stride()) for p in model.parameters())


@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_what_is_trainable_is_read_at_each_pass(clipping):
    engine, optimizer = private(model := mlp(), clipping=clipping)
    x, y = batch()
    for trains in (False, True, False):
        model[0].requires_grad_(trains)
        expected = clipped_by_loop(model, sample_losses(model(x), y), clipping)
        engine.backward(sample_losses(model(x), y))
        assert_close(released(model, optimizer), expected)
        assert (model[0].weight.grad is not None) == trains


def test_a_parameter_that_the_optimizer_lacks_gets_a_private_gradient_too():
    model, (x, y) = mlp(), batch()
    engine, optimizer = private(model, torch.optim.SGD(model[2].parameters(), lr=0.0))
    for _ in range(2):
        optimizer.zero_grad()
        engine.backward(sample_losses(model(x), y))
        assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y)))


@pytest.mark.no_default_device
@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_a_run_equals_that_of_opacus(clipping):
    opacus = pytest.importorskip("opacus")
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), *mlp()).float()
    peer = opacus.GradSampleModule(copy.deepcopy(model), loss_reduction="mean")
    kind, bound = {
        "flat": (opacus.optimizers.DPOptimizer, MAX_NORM),
        "per_layer": (opacus.optimizers.DPPerLayerOptimizer, [MAX_NORM / 7**0.5] * 7),
    }[clipping]
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.5, momentum=0.9) for each in (model, peer))
    theirs = kind(theirs, noise_multiplier=0.0, max_grad_norm=bound, expected_batch_size=5)
    engine, _ = private(model, ours, clipping=clipping, batch_size=5)
    for n in (5, 3, 8, 1, 6):
        x, y = torch.randint(7, (n, 3)), torch.randint(3, (n, 3))
        engine.backward(sample_losses(model(x), y))
        theirs.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            sample_losses(peer(x), y).mean().backward()
        ours.step(), theirs.step()
        assert_close(flat_grad(model), flat_grad(peer))
        assert_close(list(model.parameters()), list(peer.parameters()))
