"""Rows that depend on no sample, and batches whose contents must not take a parameter off its rule."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from curvext import AssumptionWarning, extend, extract, samples
from curvext.extensions import BatchL2Grad
from test.problems.base import Net, parameter
from test.support import assert_grad_batch_is_right, by_owner, silent

pytestmark = [pytest.mark.usefixtures("float64"), silent]


def with_mask_token(m, x, seen):
    h = m.token.expand(*seen.shape, 4).clone()
    h[seen] = m.a(x[seen])
    return m.head(h)


def with_sparse_update(m, x, seen):
    return m.head(x + torch.zeros_like(x).index_put((seen,), m.a(x[seen])))


def with_packing(m, x, seen):
    packed = pack_padded_sequence(m.a(x), seen.sum(1).cpu(), batch_first=True, enforce_sorted=False)
    return m.head(pad_packed_sequence(packed, batch_first=True, total_length=3)[0])


@pytest.mark.parametrize("body", [with_mask_token, with_sparse_update, with_packing])
def test_picked_rows_whose_number_is_a_multiple_of_n(body):
    model = extend(Net(body, a=nn.Linear(4, 4), head=nn.Linear(4, 3), token=parameter(4)))
    seen = torch.arange(3) < torch.tensor([[1], [1], [2], [2]])
    even, uneven = [[1, 1, 0]] * 4, [[1, 1, 0], [1, 1, 1], [1, 0, 0], [1, 0, 1]]
    for picked in map(torch.tensor, (even, uneven, even)):
        rows = model(torch.randn(4, 3, 4), seen)[picked > 0]
        assert_grad_batch_is_right(model, by_owner(rows, picked.nonzero()[:, 0]))


def test_picked_nodes_that_have_no_neighbour():
    def body(m, x, sources, targets):
        return m.head(torch.zeros_like(x).index_add(0, targets, m.a(x)[sources]))

    model, x = extend(Net(body, a=nn.Linear(4, 4), head=nn.Linear(4, 3))), torch.randn(7, 4)
    graphs, picked = torch.tensor([0, 0, 0, 0, 1, 1, 1]), torch.tensor([0, 2, 3, 5])
    with samples(x, graphs):
        rows = model(x, torch.tensor([1, 4]), torch.tensor([0, 5]))[picked]
    assert_grad_batch_is_right(model, by_owner(rows, graphs[picked]))


def test_rows_that_are_rolled_after_a_derivative_with_logarithms():
    model = extend(Net(lambda m, x: m.a(x).logcumsumexp(-1).roll(1, 0), a=nn.Linear(3, 4)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(5, 2, 3)), torch.arange(5).roll(1)))


@pytest.mark.parametrize("routes", [[[0, 1, 1], [2, 2, 0], [1, 0, 1]], [[0, 2, 0]]])
def test_an_expert_that_one_sample_alone_uses(routes):
    def body(m, x, routes):
        tokens = m.a(x).flatten(0, 1)
        out = torch.zeros_like(tokens)
        for expert in routes.unique():
            (rows,) = torch.where(routes.flatten() == expert)
            out.index_add_(0, rows, F.linear(tokens[rows], m.experts[expert]))
        return out.view_as(x)

    model = extend(Net(body, a=nn.Linear(4, 4), experts=parameter(3, 4, 4)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(len(routes), 3, 4), torch.tensor(routes))))


def test_a_class_token_in_a_batch_of_one():
    model = extend(Net(lambda m, x: torch.cat([m.token.expand(len(x), 1, 4), x], 1), token=parameter(1, 1, 4)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(1, 5, 4))))


def test_a_position_bias_of_which_each_sample_reads_another_row():
    model = extend(Net(lambda m, x, last: (x + m.bias.tril())[torch.arange(3), last], bias=parameter(6, 6)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(3, 6, 6), torch.tensor([5, 3, 2]))))


@pytest.mark.filterwarnings("ignore::curvext.SlowPathWarning")
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.GroupNorm])
def test_channel_norms_whose_owners_vary_along_the_length(norm):
    model = extend(Net(lambda m, x: m.norm(x)[:, :, -1], norm=norm(2, 4) if norm is nn.GroupNorm else norm(4)).eval())
    picked = torch.tensor([1, 2])
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(4, 4, 6))[picked], picked, 4))


def tagger():
    return extend(
        Net(lambda m, ids, position_ids: m.a(ids) * m.b(position_ids), a=nn.Embedding(9, 2), b=nn.Embedding(9, 2))
    )


def test_positions_that_start_again_are_told_of_also_on_a_reused_plan():
    model, ids, packed = tagger(), torch.randint(9, (1, 7)), torch.tensor([[0, 1, 2, 0, 1, 0, 1]])
    for padded in [1, 1, 0, 1, 2, 3, 4], [0, 1, 2, 3, 1, 1, 1], [0, 1, 2, 3, 4, 0, 0]:
        assert_grad_batch_is_right(model, by_owner(model(ids, position_ids=torch.tensor([padded]))))
    with pytest.warns(AssumptionWarning, match="packed documents.*samples"), extract(BatchL2Grad()):
        model(ids, position_ids=packed).sum().backward()
    owners = (packed == 0).cumsum(1) - 1
    with samples(ids, owners):
        losses = by_owner(model(ids, position_ids=packed)[0], owners[0])
    assert_grad_batch_is_right(model, losses)
