"""A plan is made once for each graph, and never outlives its truth."""

import gc
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import extend, extract, samples
from curvext._engine.plan import reuse
from curvext.extensions import GGNMP, KFAC, BatchGrad
from test.problems.base import Net
from test.support import (
    Apply,
    assert_grad_batch_is_right,
    assert_refused,
    assert_works,
    batch,
    by_owner,
    mlp,
    run,
    sample_losses,
    silent,
    wait_for_backward_thread,
)

pytestmark = [pytest.mark.usefixtures("float64"), silent]

N = 4  # Every axis has this size, so that a change shows in no shape.


def two_layers(body):
    return extend(Net(body, a=nn.Linear(N, N), b=nn.Linear(N, N)))


@pytest.mark.parametrize(
    "middle",
    [nn.Dropout(), Apply(lambda h: h.cumprod(1)), Apply(lambda h: h.gather(1, h.argsort(1)))],
    ids=["dropout", "probed", "indices"],
)
def test_steps_with_the_same_graph_share_one_plan(middle):
    model = extend(mlp(middle))
    assert_works(model)
    with patch.object(reuse, "Planner", side_effect=AssertionError("Planned again.")):
        assert_works(model)
        run(model, KFAC())


def test_batch_sizes_that_give_equal_shapes_after_folding():
    model = extend(nn.Sequential(nn.Flatten(0, 1), mlp()))
    for n, t in (2, 6), (6, 2), (3, 4), (1, 12), (12, 1), (2, 6):
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(n, t, 4)).view(n, -1)))


def test_a_change_of_mode():
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5))), batch()
    for _ in range(2):
        assert_works(model.eval())
        assert_refused(model, sample_losses(model.train()(x), y).sum(), BatchGrad(), "Batch norm")


def test_a_plan_that_allows_coupling_serves_no_pass_that_does_not():
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5))), batch()
    with extract(BatchGrad(), allow_coupling=True):
        sample_losses(model(x), y).sum().backward()
    assert_refused(model, sample_losses(model(x), y).sum(), BatchGrad(), "Batch norm")


def test_changes_of_the_frozen_set():
    inner = Net(lambda m, h: m.layer(h.transpose(0, 1).flatten(0, 1)), layer=nn.Linear(N, N))
    model = extend(nn.Sequential(nn.Linear(N, N), nn.Linear(N, N), inner))
    for frozen in [], [], [0, 1], [0, 1, 2, 3], [2, 3], [0, 2, 4], [1, 3, 5], []:
        for index, parameter in enumerate(model.parameters()):
            parameter.requires_grad_(index not in frozen)
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N)), torch.arange(N).repeat(N)))
        assert [i for i, p in enumerate(model.parameters()) if not hasattr(p, "grad_batch")] == frozen


def test_layers_that_swap_places_or_become_tied():
    model = two_layers(lambda m, x, names: getattr(m, names[1])(getattr(m, names[0])(x).tanh()))
    for names in "ab", "ba", "aa", "bb", "ab":
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N), names)))


def test_a_change_of_batch_dim():
    model = nn.Linear(N, N)
    for axis in 0, 1, 0:
        extend(model, batch_dim=axis)
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N)).movedim(axis, 0)))


@pytest.mark.parametrize(
    "function",
    [torch.softmax, torch.cumsum, torch.cumprod, lambda h, dim: h + h.roll(1, dim), lambda h, dim: h * h.flip(dim)],
    ids=["softmax", "cumsum", "cumprod", "roll", "flip"],
)
def test_an_axis_argument_that_starts_to_mix(function):
    model = two_layers(lambda m, x, dim: m.b(function(m.a(x), dim)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N), 1)))
    assert_refused(model, model(torch.randn(N, N), 0).sum(), BatchGrad(), "mixes the samples")


PLACES = {
    "before": lambda m, x, move: m.b(m.a(move(x))),
    "between": lambda m, x, move: m.b(move(m.a(x))),
    "detached": lambda m, x, move: m.b(move(m.a(x).detach())),
}


@pytest.mark.parametrize("place", PLACES)
def test_an_axis_argument_that_moves_the_samples(place):
    model = two_layers(lambda m, x, dim: PLACES[place](m, x, lambda h: h.transpose(0, dim)))
    for dim in 0, 1, 0:
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N), dim).transpose(0, dim)))


# Each takes rows and an order, and returns `rows[order]`.
PICKS = {
    "index": lambda h, order: h[order],
    "list": lambda h, order: h[order.tolist()],
    "index_select": lambda h, order: h.index_select(0, order),
    "gather": lambda h, order: h.gather(0, order[:, None].expand(N, N)),
    "index_copy": lambda h, order: torch.zeros(N, N).index_copy(0, order.argsort(), h),
    "index_put": lambda h, order: torch.zeros(N, N).index_put((order.argsort(),), h),
    "embedding": lambda h, order: F.embedding(order, h),
    "matrix": lambda h, order: torch.eye(N)[order.tolist()] @ h,
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", PICKS)
def test_index_values_that_reorder_the_samples(name, place):
    model = two_layers(lambda m, x, order: PLACES[place](m, x, lambda h: PICKS[name](h, order)))
    for order in torch.tensor([[0, 1, 2, 3], [0, 1, 3, 2], [2, 0, 1, 3]]):
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N), order), order))


@pytest.mark.parametrize("name", ["index", "index_select", "gather", "embedding", "matrix"])
def test_index_values_that_start_to_mix(name):
    model = two_layers(lambda m, x, order: m.b((h := m.a(x)) * PICKS[name](h, order)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N), torch.arange(N))))
    assert_refused(model, model(torch.randn(N, N), torch.tensor([0, 1, 2, 2])).sum(), BatchGrad(), "mixes")


@pytest.mark.parametrize("place", PLACES)
def test_masks_that_pick_equally_many_rows(place):
    model = two_layers(lambda m, x, mask: PLACES[place](m, x, lambda h: h[mask]))
    for lengths in torch.tensor([[2, 2, 2, 2], [1, 3, 2, 2], [4, 0, 0, 4], [2, 2, 2, 2]]):
        mask = torch.arange(N) < lengths[:, None]
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N), mask), mask.nonzero()[:, 0]))


def test_units_that_were_off_when_the_plan_was_made():
    model = two_layers(lambda m, x, shift: m.b((m.a(x) + shift).relu().cumprod(1).median(1).values))
    for shift in -99.0, 0.0, 3.0:
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N), shift)))


def test_the_same_graph_on_another_device(device):
    with torch.device("cpu"):
        model = extend(mlp(Apply(lambda h: h.cumprod(1))))
        assert_works(model)
    assert_works(model.to(device))


def test_a_kept_plan_holds_no_model_and_no_tensor():
    model, x, order = two_layers(lambda m, x, i: m.b(m.a(x)[i].cumprod(1))), torch.randn(N, N), torch.arange(N).flip(0)
    with extract(BatchGrad(), KFAC()):
        model(x, order).square().sum().backward()
    references = [weakref.ref(value) for value in (model, model.a.weight, x, order)]
    del model, x, order
    wait_for_backward_thread()
    gc.collect()
    assert all(reference() is None for reference in references)


def attending(m, x, mask=None):
    h = (m.a(x) + m.positions[: x.shape[1] if mask is None else 1])[:, None]
    return m.b(F.scaled_dot_product_attention(h, h, h, mask)[:, 0, :-1] + x[:, :-1]).flatten(0, 1)


def attender():
    return extend(Net(attending, a=nn.Linear(2, 2), b=nn.Linear(2, 2), positions=nn.Parameter(torch.randn(30, 2))))


def test_one_plan_serves_every_size_and_length():
    model = attender()
    for step, (n, length) in enumerate([(3, 6), (5, 8), (7, 13), (3, 6)]):
        with patch.object(reuse, "Planner", side_effect=AssertionError("Planned again.")) if step else nullcontext():
            assert_grad_batch_is_right(model, by_owner(model(torch.randn(n, length, 2)).view(n, -1)))


def test_one_plan_serves_all_boundaries_of_packed_documents_until_the_mask_fails():
    def losses_of(lengths, leaks=False):
        owners = torch.repeat_interleave(torch.tensor(lengths))
        x, mask = torch.randn(1, len(owners), 2), ((owners[:, None] == owners) | leaks).tril()
        with samples(x, owners[None]):
            return by_owner(model(x, mask), owners[:-1])

    model = attender()
    for step, lengths in enumerate([(4, 2, 3), (2, 3, 4), (5, 1, 2, 2, 6)]):
        with patch.object(reuse, "Planner", side_effect=AssertionError("Planned again.")) if step else nullcontext():
            assert_grad_batch_is_right(model, losses_of(lengths))
    assert_refused(model, losses_of((3, 3, 5), leaks=True).sum(), BatchGrad(), "mixes the samples")
    assert_grad_batch_is_right(model, losses_of((3, 3, 5)))


def test_a_plan_that_a_product_still_uses_is_not_resized():
    model, (x, y), vector = extend(mlp()), batch(), torch.randn(5, 4)
    with extract(GGNMP()):
        sample_losses(model(x), y).sum().backward()
    multiply = model[0].weight.ggnmp
    before = multiply(vector)
    assert_grad_batch_is_right(model, sample_losses(model(torch.randn(9, 4)), torch.randint(3, (9,))))
    torch.testing.assert_close(multiply(vector), before)
