"""Deep models, whose small layers are served together."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract
from curvext import extensions as ext
from curvext._engine.run.plugins import grouping
from test.engine.drivers.test_compile import Pair
from test.privacy.support import CLIPPINGS, clipped_by_loop, private, released
from test.problems.base import Net
from test.support import assert_statistics_are_right, batch, gradients_by_loop, results, sample_losses, silent

pytestmark = [pytest.mark.usefixtures("float64"), silent]


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    """Each test must have used a group."""
    calls, send = [], grouping._Waiting._send
    monkeypatch.setattr(grouping._Waiting, "_send", lambda self: (calls.append(self), send(self)))
    yield
    assert calls


def deep(norm=nn.LayerNorm, change=lambda h: h):
    def body(m, h):
        for block in m.blocks:
            h = h + change(block(h))
        return m.head(h)

    blocks = nn.ModuleList(nn.Sequential(norm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(5))
    return extend(Net(body, blocks=blocks, head=nn.Linear(4, 3)))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_gradient_statistics(norm, positions):
    model, (x, y) = deep(norm), batch(*positions)
    assert_statistics_are_right(model, lambda: sample_losses(model(x), y))
    losses = sample_losses(model(x), y)
    expected = [g.square().sum(0) for g in gradients_by_loop(losses, list(model.parameters()))]
    with extract(ext.SumGradSquared()):
        losses.sum().backward()
    assert_close(results(model.parameters(), "sum_grad_squared"), expected)


@pytest.mark.parametrize("extension", [ext.DiagGGNMC(), ext.KFAC(), ext.EmpiricalKFAC()], ids=lambda e: e.savefield)
@pytest.mark.parametrize("scale", [None, 2.0**10])
def test_curvature_is_that_of_the_layers_one_by_one(extension, scale, positions, device):
    model, (x, y), found = deep(), batch(*positions), []
    scaler = scale and torch.amp.GradScaler(device, scale)
    for hook in None, lambda module: None:  # With a hook nothing is grouped.
        loss = sample_losses(model(x), y).sum()
        torch.manual_seed(0)
        with extract(extension, extension_hook=hook, scaler=scaler):
            (scaler.scale(loss) if scaler else loss).backward()
        found.append(results(model.parameters(), extension.savefield))
    assert_close(*found)


def test_a_hook_further_down_may_change_a_cotangent_in_place():
    def forward(halve):
        handle = model.blocks[1].register_forward_pre_hook(lambda _, given: (given[0].register_hook(halve), None)[1])
        with handle:
            return sample_losses(model(x), y)

    model, (x, y) = deep(), batch()
    expected = gradients_by_loop(forward(lambda g: g / 2), list(model.parameters()))
    with extract(ext.BatchGrad()):
        forward(partial(torch.Tensor.div_, other=2)).sum().backward()
    assert_close(results(model.parameters(), "grad_batch"), expected)


@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_a_private_step_drops_a_sample_that_is_not_finite(clipping, positions):
    model, (x, y) = deep(), batch(*positions)
    expected = clipped_by_loop(model, sample_losses(model(x[1:]), y[1:]), clipping)
    x[0, ..., 0] = torch.nan
    engine, optimizer = private(model, clipping=clipping)
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), expected)


def test_a_compiled_step():
    pair = Pair(deep())
    for _ in range(2):
        pair.agrees(*batch())
    assert pair.backend.calls == 2
