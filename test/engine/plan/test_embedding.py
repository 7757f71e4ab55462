"""Lookups with options that change their gradients, and bags in every mode."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract
from curvext.extensions import BatchGrad, DiagGGNExact
from test.problems.base import Net
from test.support import (
    N,
    assert_grad_batch_is_right,
    assert_statistics_are_right,
    by_owner,
    ggn_diagonals,
    mlp,
    results,
    sample_losses,
    silent,
)

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_gradients_scaled_by_frequency_in_the_whole_batch(padding_idx):
    model = extend(nn.Sequential(nn.Embedding(5, 4, padding_idx, scale_grad_by_freq=True), mlp()))
    assert_grad_batch_is_right(model, sample_losses(model(torch.randint(5, (N, 3))), torch.randint(3, (N, 3))))


BAGS = {
    "sum": {"mode": "sum"},
    "mean": {"mode": "mean"},
    "max": {"mode": "max"},
    "mean with padding": {"mode": "mean", "padding_idx": 1},
    "max with padding": {"mode": "max", "padding_idx": 1},
    "the last offset given": {"mode": "mean", "include_last_offset": True},
    "weighted": {"mode": "sum", "padding_idx": 1},
}


@silent
@pytest.mark.parametrize("name", BAGS)
def test_bags_of_any_size_with_repeated_ids(name):
    """Each sample has two bags. Both steps have equal shapes, so they share a plan."""

    def body(m, x, ids, offsets):
        weights = torch.linspace(1, 2, len(ids)) if name == "weighted" else None
        return m.bag(ids, offsets, weights).view(3, -1) * x

    model = extend(Net(body, bag=nn.EmbeddingBag(5, 2, **BAGS[name])))
    x, ids, parameters = torch.randn(3, 4), torch.tensor([3, 3, 1, 0, 1, 4, 2, 4]), [model.bag.weight]
    for starts in [0, 3, 3, 4, 5, 8], [0, 0, 0, 5, 6, 7]:
        inputs = x, ids, torch.tensor(starts + [8] * model.bag.include_last_offset)
        assert_statistics_are_right(model, lambda inputs=inputs: by_owner(model(*inputs)))
        expected = ggn_diagonals(model(*inputs), parameters)
        with extract(DiagGGNExact()):
            sample_losses(model(*inputs), torch.arange(3)).sum().backward()
        assert_close(results(parameters, "diag_ggn_exact"), expected)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_cotangent_that_is_not_finite_at_padding_is_skipped_as_torch_does(kind):
    table, ids = extend(kind(5, 3, padding_idx=0)), torch.tensor([[1, 2], [0, 0], [3, 0]])
    with extract(BatchGrad()):
        table(ids).square().sum(-1).sqrt().sum().backward()
    assert_close(table.weight.grad_batch.sum(0), table.weight.grad)
