"""A loss that mixes the samples after the predictions gets a warning, and one that keeps them apart gets none."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Dirichlet
from torch.nn import functional as F

from curvext import extend, extract
from curvext.extensions import ClippedGrad
from test.problems.base import Net
from test.support import N, assert_grad_batch_is_right, batch, mlp, sample_losses, silent

pytestmark = [pytest.mark.usefixtures("float64"), silent]

MIXING = {
    "root of the mean": lambda f: f.square().mean().sqrt(),
    "variance": lambda f: f.var(0).sum(),
    "Dice over the batch": lambda f: f.sigmoid()[:, 0].sum() / f.sigmoid().sum(),
    "partial likelihood": lambda f: f[:, 0].logcumsumexp(0).sum(),
    "pairs of rows": lambda f: F.logsigmoid(torch.sub(*f.chunk(2))).sum(),
    "neighbours as targets": lambda f: F.mse_loss(f, f.roll(1, 0)),
    "softmax over the batch": lambda f: f.log_softmax(0)[0].sum(),
    "a small term": lambda f: f.square().sum() + 1e-2 * f.mean(0).square().sum(),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_warns_in_every_pass_unless_coupling_is_allowed(name):
    model = extend(mlp())
    for _ in range(2):
        with pytest.warns(UserWarning, match="mixes the samples.*allow_coupling"), extract(ClippedGrad(1.0)):
            MIXING[name](model(batch()[0])).backward()
    with extract(ClippedGrad(1.0), allow_coupling=True):
        MIXING[name](model(batch()[0])).backward()


def test_mixing_among_the_losses_that_a_model_returns_warns():
    model = extend(Net(lambda m, x, y: (own := sample_losses(m.net(x), y)) * own.mean(), net=mlp()))
    with pytest.warns(UserWarning, match="mixes the samples"), extract(ClippedGrad(1.0)):
        model(*batch()).sum().backward()


# Each takes predictions `[N, N]`.
APART = {
    "a detached weight from the batch": lambda f: f.square().sum(1) / f.detach().std(),
    "a loop": lambda f: torch.stack([row.square().sum().sqrt() for row in f]),
    "entropy": lambda f: Categorical(logits=f).entropy(),
    "Dirichlet": lambda f: Dirichlet(f.exp()).log_prob(torch.randn(N, N).softmax(1)),
    "cosine": lambda f: F.cosine_similarity(f, torch.randn(N, N)),
    "a norm against a row of targets": lambda f: (f.norm(dim=1, keepdim=True) * torch.randn(N, N)).sum(1),
    "normalized": lambda f: (F.normalize(f) * torch.randn(N, N)).sum(1),
    "one column against a row of targets": lambda f: (f[:, :1] - torch.randn(N, N)).square().sum(1),
    "multi-class margin": lambda f: F.multi_margin_loss(f, torch.arange(N), p=2, reduction="none"),
    "running products": lambda f: f.cumprod(1).sum(1).exp(),
}


@pytest.mark.parametrize("name", APART)
def test_a_loss_that_keeps_the_samples_apart_is_silent(name):
    model = extend(nn.Linear(4, N))
    assert_grad_batch_is_right(model, APART[name](model(batch()[0])))
