"""Code between the model and the losses, where a detached value can carry one sample to another."""

import copy
import io
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError, linear_cross_entropy, samples
from test.privacy.support import clipped_by_loop, private, released, seeded
from test.problems.base import Net

N, T, C = 6, 5, 4


def tokens(logits, y):
    return F.cross_entropy(logits.mT, y, reduction="none")


def each(logits, y):
    return tokens(logits, y).mean(1)


def weighted(weigh):
    def losses(logits, y):
        plain = each(logits, y)
        return plain * weigh(plain.detach())

    return losses


def without_a_graph(logits, y):
    with torch.no_grad():
        centre = logits.mean(0)
    return each(logits - centre, y)


def in_place(logits, y):
    weights = torch.ones(len(y))
    weights[each(logits, y).argmax()] = 0
    return each(logits, y) * weights


def filled(logits, y):
    losses = logits.new_zeros(len(y))
    for n in range(len(y)):
        losses[n] = each(logits[n, None], y[n, None])[0] * logits[n].detach().sigmoid().mean()
    return losses


MIXING = {
    "softmax weights": weighted(lambda losses: losses.softmax(0)),
    "the hardest half": weighted(lambda losses: losses > losses.median()),
    "ranks": weighted(lambda losses: losses.argsort().argsort()),
    "advantages": weighted(lambda losses: losses - losses.mean()),
    "one mean": weighted(lambda losses: 1 / losses.mean()),
    "a neighbour's target": lambda logits, y: (logits - logits.data.roll(1, 0)).square().mean((1, 2)),
    "a centre": without_a_graph,
    "dropping the worst": in_place,
    "probabilities": lambda logits, y: (logits.sigmoid() / logits.detach().sigmoid().sum(0)).log().mean((1, 2)) ** 2,
}
APART = {
    "focal weights": weighted(lambda losses: (1 - (-losses).exp()) ** 2),
    "a threshold": weighted(lambda losses: losses > 1.3),
    "weights over its own tokens": lambda logits, y: (tokens(logits, y) * tokens(logits, y).detach().softmax(1)).sum(1),
    "its own labels": lambda logits, y: each(logits, logits.argmax(-1)),
    "a shift of the value alone": lambda logits, y: each(logits, y) - each(logits, y).detach().mean(),
    "a loop": filled,
    "sampling by rejection": lambda logits, y: each(logits * torch.poisson(logits.detach().exp()), y),
    "a generator": lambda logits, y: each(
        logits * logits.detach().sigmoid().cpu().bernoulli(generator=seeded()).to(y.device), y
    ),
    "a random mask": lambda logits, y: each(F.dropout(logits, 0.5) * (logits > 0), y),
}


def problem(n=N):
    return nn.Sequential(nn.Linear(3, C), nn.Tanh(), nn.Linear(C, C)), torch.randn(n, T, 3), torch.randint(C, (n, T))


@pytest.mark.parametrize("n", [2, N])
@pytest.mark.parametrize("name", MIXING)
def test_detached_values_of_other_samples_are_refused(name, n):
    model, x, y = problem(n)
    engine, optimizer = private(model)
    with pytest.raises(UnsupportedError, match="detached values of other samples"):
        engine.backward(MIXING[name](model(x), y))
    assert not released(model, optimizer).any()


@pytest.mark.parametrize("name", APART)
def test_a_samples_own_detached_values_are_accepted(name):
    model, x, y = problem()
    engine, optimizer = private(model)
    losses = APART[name](model(x), y)
    expected = clipped_by_loop(model, losses)
    engine.backward(losses)
    assert_close(released(model, optimizer), expected)


def test_it_is_seen_behind_an_autograd_function_and_for_stated_samples():
    model = Net(lambda m, x: m.trunk(x), trunk=nn.Linear(3, C), head=nn.Linear(C, 7))
    engine, _ = private(model)
    x, y, owners = torch.randn(8, 3), torch.randint(7, (8,)), torch.arange(8) // 2
    with samples(x, owners):
        terms = linear_cross_entropy(model(x), model.head.weight, y, reduction="none")
    losses = terms.new_zeros(4).index_add(0, owners, terms)
    with pytest.raises(UnsupportedError, match="detached values"):
        engine.backward(losses * losses.detach().softmax(0))


def test_it_is_seen_between_parts_that_are_called_in_turn():
    model, x, y = problem()
    engine, _ = private(model)
    with samples(x):
        hidden = model[0](x)
        logits = model[2](hidden / hidden.detach().std(0))
    with pytest.raises(UnsupportedError, match="detached values"):
        engine.backward(each(logits, y))


def test_an_output_that_all_samples_share_is_nobodys():
    model = Net(lambda m, x: (m.trunk(x), m.codes.weight * 2), trunk=nn.Linear(3, C), codes=nn.Linear(C, 9, bias=False))
    engine, optimizer = private(model)
    features, codes = model(torch.randn(N, 3))
    losses = (features - codes[torch.cdist(features, codes).argmin(1)]).square().sum(1)
    expected = clipped_by_loop(model, losses)
    engine.backward(losses)
    assert_close(released(model, optimizer), expected)


def test_two_passes_may_wait_for_their_backward():
    model, x, y = problem()
    engine, _ = private(model)
    first, second = model(x), model(x)
    engine.backward(each(first, y))
    with pytest.raises(UnsupportedError, match="detached values"):
        engine.backward(MIXING["ranks"](second, y))


def test_outputs_act_as_plain_tensors_and_are_not_kept():
    model, x, y = problem()
    engine, _ = private(model)
    logits = model(x)
    values = logits.detach()
    torch.save(values, file := io.BytesIO())
    file.seek(0)
    assert repr(values).startswith("tensor(")
    assert type(torch.load(file)) is torch.Tensor
    assert_close(copy.deepcopy(values), values)
    for mode in nullcontext(), x.device:
        with mode:
            assert_close(torch.compile(each, backend="eager", fullgraph=True)(logits, y), each(logits, y))
    losses, alive = each(logits, y), weakref.ref(logits)
    del logits
    assert alive() is None
    engine.backward(losses)
    assert type(values) is type(losses) is torch.Tensor
