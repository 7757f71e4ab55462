"""Code between the model and the losses, where a detached value can carry one sample to another."""

import copy
import io
import weakref
from contextlib import nullcontext
from functools import partial

import numpy as np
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


def hooked(change):
    def losses(logits, y):
        found = each(logits, y)
        logits.register_hook(change)
        return found

    return losses


def unhooked(logits, y):
    logits.register_hook(lambda g: g / g.norm()).remove()
    return weighted(torch.sigmoid)(logits, y)


def by_hand(forward=lambda x: x, backward=lambda x, g: g):
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, g):
            return backward(*ctx.saved_tensors, g)

    return lambda logits, y: each(ByHand.apply(logits), y)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, axes):
        x = x.abs()
        return x / x.amax(axes, keepdim=True)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return g, None


def past_fussy_code(in_a_hook):
    def losses(logits, y):
        def only_its_own(x):
            assert x is logits
            return x.clone()

        plain = (hooked(only_its_own) if in_a_hook else by_hand(forward=only_its_own))(logits, y)
        return plain * plain.detach().argsort().argsort()

    return losses


def rounded(x, scale):
    return (4 * x / scale).round() * scale / 4


def after(read, losses):
    return lambda logits, y: (read(logits.detach().cpu()), losses(logits, y))[1]


def through_numpy(weigh):
    return weighted(lambda losses: torch.as_tensor(weigh(losses.cpu().numpy()), device=losses.device))


def zeroed(pick):
    def losses(logits, y):
        plain = each(logits, y)
        plain[pick(plain.detach().cpu())] = 0
        return plain

    return losses


def without_the_worst(losses):
    weights = torch.ones(len(losses))
    weights[losses.argmax().item()] = 0
    return weights


MIXING = {
    "a hook that normalizes": hooked(lambda g: g / g.norm()),
    "a function with one scale": by_hand(forward=lambda x: rounded(x, x.abs().max().item())),
    "a derivative that normalizes": by_hand(backward=lambda x, g: g / g.abs().max()),
    "a derivative that reads the batch": by_hand(torch.clone, lambda x, g: g * x.std()),
    "a function with setup_context": lambda logits, y: each(Scaled.apply(logits, (0, 1, 2)), y),
    "a centre before a function": lambda logits, y: by_hand()(logits - logits.detach().mean(0), y),
    "ranks after a function that takes no made-up values": past_fussy_code(in_a_hook=False),
    "ranks after a hook that takes none": past_fussy_code(in_a_hook=True),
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
    "a hook that clamps": hooked(lambda g: g.clamp(-0.05, 0.05)),
    "a hook that normalizes each sample": hooked(lambda g: g / g.norm(dim=(1, 2), keepdim=True).clamp(min=1e-9)),
    "a hook that divides zeros": hooked(lambda g: (g / g.norm(dim=-1, keepdim=True)).nan_to_num(0)),
    "a hook that was removed": unhooked,
    "a function that scales each": lambda logits, y: each(Scaled.apply(logits, (1, 2)), y),
    "a reversed gradient": by_hand(backward=lambda x, g: -g),
    "a function with a scale for each": by_hand(forward=lambda x: rounded(x, x.abs().amax((1, 2), keepdim=True))),
    "predictions that are kept": after(lambda logits: logits.argmax(-1).tolist(), each),
    "outputs that are kept": after(
        np.asarray, lambda logits, y: (logits - F.one_hot(y, C)).square().mean((1, 2)) * 0.3
    ),
    "a mean that is logged": after(
        lambda logits: logits.mean().item(), lambda logits, y: (tokens(logits, y) * y).sum(1)
    ),
    "classes' weights": after(
        np.asarray, lambda f, y: F.cross_entropy(f.mT, y, torch.rand(C), reduction="none").sum(1)
    ),
    "targets first": after(np.asarray, lambda logits, y: (y - logits[..., 0]).square().mean(1)),
    "losses that are kept": lambda logits, y: (losses := each(logits, y), losses.tolist())[0],
}
OUTSIDE_TORCH = {
    "their own mean": weighted(lambda losses: losses / losses.mean().item()),
    "a scale for each feature": lambda logits, y: each(logits / torch.tensor(logits.std((0, 1)).tolist()), y),
    "a threshold": weighted(lambda losses: losses > losses.median().item()),
    "a threshold in a tensor": weighted(lambda losses: losses > torch.tensor(float(losses.mean()))),
    "weights": through_numpy(lambda losses: losses / losses.sum()),
    "a mask": through_numpy(lambda losses: losses > np.median(losses)),
    "a list": weighted(lambda losses: torch.tensor([loss.item() for loss in losses]).softmax(0)),
    "an array of indices": zeroed(lambda losses: losses.numpy().argsort()[:1]),
    "a list of indices": zeroed(lambda losses: losses.argsort().tolist()[:1]),
    "one index": weighted(without_the_worst),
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


@pytest.mark.parametrize("name", OUTSIDE_TORCH)
def test_values_that_come_back_from_outside_torch_are_refused(name):
    model, x, y = problem()
    engine, optimizer = private(model)
    with pytest.raises(UnsupportedError, match="left torch"):
        engine.backward(OUTSIDE_TORCH[name](model(x), y))
    assert not released(model, optimizer).any()


def test_a_number_that_follows_a_reading_may_not_change():
    model, x, y = problem()
    engine, optimizer = private(model)
    balanced = weighted(lambda losses: losses > losses.mean().item() - losses.std().item())
    engine.backward(balanced(model(x), y))
    optimizer.step()
    with pytest.raises(UnsupportedError, match="left torch"):
        engine.backward(balanced(model(2 * x), y))


@pytest.mark.parametrize("logs_last", [False, True])
def test_logging_goes_with_constants_and_after_the_losses_with_a_schedule(logs_last):
    model, x, y = problem()
    engine, optimizer = private(model)
    for step in range(1, 4):
        logits = model(x * step)
        terms = each(logits, y), logits.square().mean((1, 2))
        logged = [] if logs_last else [term.mean().item() for term in terms]
        losses = terms[0] + (step if logs_last else 1) / 3 * terms[1]
        logged = logged or [term.mean().item() for term in terms]
        expected = clipped_by_loop(model, losses)
        engine.backward(losses)
        assert_close(released(model, optimizer), expected)


def test_it_is_seen_before_a_head_without_logits():
    model = Net(lambda m, x: m.trunk(x), trunk=nn.Linear(3, C), head=nn.Linear(C, 7))
    engine, _ = private(model)
    hidden, y = model(torch.randn(N, 3)), torch.randint(7, (N,))
    with pytest.raises(UnsupportedError, match="detached values"):
        engine.backward(linear_cross_entropy(hidden / hidden.detach().std(0), model.head.weight, y, reduction="none"))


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


@pytest.mark.parametrize("has_default_device", [False, True])
def test_compiled_code_is_taped_too(has_default_device):
    model, x, y = problem()
    engine, optimizer = private(model)
    compiled = partial(torch.compile, backend="aot_eager")
    with x.device if has_default_device else nullcontext():
        losses = compiled(each)(model(x), y)
        expected = clipped_by_loop(model, losses)
        engine.backward(losses)
        with pytest.raises(UnsupportedError, match="detached values"):
            engine.backward(weighted(compiled(lambda losses: losses.softmax(0)))(model(x), y))
    assert_close(released(model, optimizer), expected)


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
    losses, alive = each(logits, y), weakref.ref(logits)
    del logits
    assert alive() is None
    engine.backward(losses)
    assert type(values) is type(losses) is torch.Tensor
