"""The ways from one sample to another that carry no gradient: values, state, shapes and random numbers."""

import copy
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import UnsupportedError, samples
from curvext.privacy import poisson_loader
from test.privacy.support import clipped_by_loop, private, released, seeded
from test.problems.base import Net
from test.support import Apply

N, T, C = 6, 5, 4


def encoder(**options):
    return nn.TransformerEncoderLayer(C, 2, 8, **options).requires_grad_(False)


def headed(layer):
    return nn.Sequential(layer if isinstance(layer, nn.Module) else Apply(layer), nn.Linear(C, 3))


def zero_head(layer):
    model = headed(layer)
    nn.init.zeros_(model[1].weight)
    return model


def routed(capacity):
    def forward(m, x):
        tokens = x.flatten(0, 1)
        choice, mixed = m.router(tokens).argmax(1), torch.zeros_like(tokens)
        order = choice.argsort(stable=True)
        for expert, rows in zip(m.experts, order.split(choice.bincount(minlength=3).tolist())):
            mixed[rows[:capacity]] = F.dropout(expert(tokens[rows[:capacity]]), 0.1)
        return mixed.view(x.shape)

    experts = nn.ModuleList(nn.Linear(C, C) for _ in range(3))
    return Net(forward, router=nn.Linear(C, 3, bias=False), experts=experts).requires_grad_(False)


def quantized(h):
    unit = h.detach().abs().max() / 7
    return h + ((h / unit).round() * unit - h).detach()


def losses_of(output):
    return (output - 1).square().flatten(1).sum(1)


MIXING = {
    "batch_first forgotten": lambda: headed(encoder()),
    "one scale": lambda: headed(lambda x: x / x.abs().max()),
    "one scale, as a number": lambda: headed(lambda x: x / x.abs().max().item()),
    "one scale, and a head of zeros": lambda: zero_head(lambda x: x / x.abs().max()),
    "one scale, for large values only": lambda: headed(lambda x: x / x.abs().max().clamp(min=100)),
    "one scale, and noise": lambda: headed(lambda x: x / x.std() + torch.randn_like(x)),
    "quantized": lambda: nn.Sequential(nn.Linear(C, C), headed(quantized)),
    "mixup": lambda: headed(lambda x: x + 0.1 * x.roll(1, 0)),
    "the place in the batch": lambda: headed(lambda x: x + torch.arange(len(x))[:, None, None]),
    "the size of the batch": lambda: headed(lambda x: x / len(x)),
    "a capacity that this batch does not reach": lambda: headed(routed(N * T * 2 // 3)),
}
APART = {
    "a frozen encoder": lambda: headed(encoder(batch_first=True)),
    "a scale for each": lambda: headed(lambda x: x / x.abs().amax((1, 2), keepdim=True)),
    "a check of all values": lambda: headed(lambda x: x if x.isfinite().all() else x.nan_to_num()),
    "frozen experts": lambda: headed(routed(None)),
    "noise": lambda: headed(lambda x: x + torch.randn_like(x)),
    "spectral norm": lambda: headed(spectral_norm(nn.Linear(C, C))),
    "spectral norm by a hook": lambda: headed(nn.utils.spectral_norm(nn.Linear(C, C))),
    "a lazy layer": lambda: headed(nn.LazyLinear(C)),
    "weights that are kept small": lambda: headed(
        Net(lambda m, x: (m.layer.weight.data.clamp_(-0.1, 0.1), m.layer(x))[1], layer=nn.Linear(C, C))
    ),
    "features that are kept to look at": lambda: headed(Net(lambda m, x: (setattr(m, "seen", x.mean(0)), x)[1])),
}


@pytest.mark.parametrize("name", MIXING)
def test_values_that_reach_another_sample_are_refused(name):
    engine, optimizer = private(model := MIXING[name]())
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="no gradient"):
            engine.backward(losses_of(model(torch.randn(N, T, C))))
    assert not released(model, optimizer).any()
    engine.backward(losses_of(model(torch.randn(1, T, C))))
    assert released(model, optimizer).any()


@pytest.mark.parametrize("name", APART)
def test_parts_that_keep_samples_apart_are_accepted_and_left_as_they_were(name):
    engine, optimizer = private(model := APART[name]())
    losses = losses_of(model(torch.randn(N, T, C)))
    state, expected = copy.deepcopy(model.state_dict()), clipped_by_loop(model, losses)
    engine.backward(losses)
    assert_close(released(model, optimizer), expected)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_size_of_a_large_batch_is_refused_though_one_sample_hardly_changes_it():
    engine, _ = private(model := headed(lambda x: x * 500 / len(x)))
    with pytest.raises(UnsupportedError, match="left out"):
        engine.backward(losses_of(model(torch.randn(500, T, C))))


class Shaped(torch.autograd.Function):
    """The identity, with any function of the cotangent and the input for a derivative."""

    @staticmethod
    def forward(ctx, h, shape):
        ctx.save_for_backward(h)
        ctx.shape = shape
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        return ctx.shape(g, *ctx.saved_tensors), None


def by_function(shape):
    return lambda h: Shaped.apply(h, shape)


def by_hook(shape):
    return lambda h: (h.requires_grad and h.register_hook(lambda g: shape(g, h.detach())), h)[1]


def by_detaching(shape):
    return lambda h: h.detach() + ((z := h * shape(torch.ones_like(h), h.detach())) - z.detach())


def shaped(layer):
    return nn.Sequential(nn.Linear(C, C), nn.Dropout(0.1), Apply(layer), nn.Linear(C, 3))


SHAPED_BY_THE_BATCH = {
    "the largest input": lambda g, h: g * h.abs().max(),
    "the number of entries": lambda g, h: g / h.numel() ** 0.5,
    "the norm of all cotangents": lambda g, h: g / g.norm(),
}


@pytest.mark.parametrize("way", [by_function, by_hook, by_detaching])
@pytest.mark.parametrize("name", SHAPED_BY_THE_BATCH)
def test_a_derivative_that_reads_the_batch_is_refused(name, way):
    engine, optimizer = private(model := shaped(way(SHAPED_BY_THE_BATCH[name])))
    with pytest.raises(UnsupportedError, match="though its result does not"):
        engine.backward(losses_of(model(torch.randn(N, T, C))))
    assert not released(model, optimizer).any() and model[1].training


@pytest.mark.parametrize("way", [by_function, by_hook, by_detaching])
@pytest.mark.parametrize("shape", [lambda g, h: g.clamp(-0.1, 0.1), lambda g, h: -g * h.abs().amax((1, 2), True)])
def test_a_derivative_that_reads_its_own_sample_is_accepted(shape, way):
    engine, optimizer = private(model := shaped(way(shape)))
    expected = clipped_by_loop(model, losses := losses_of(model(torch.randn(N, T, C))))
    engine.backward(losses)
    assert_close(released(model, optimizer), expected)


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize(
    "part", [lambda: routed(None), lambda: Apply(partial(checkpoint, F.dropout, use_reentrant=False))]
)
def test_dropout_is_not_taken_for_a_derivative_that_reads_the_batch(part, in_block):
    engine, optimizer = private(model := nn.Sequential(part(), shaped(by_function(lambda g, h: -g))))
    x = torch.randn(N, T, C, requires_grad=True)
    with samples(x) if in_block else nullcontext():
        expected = clipped_by_loop(model, losses := losses_of(model(x)))
        engine.backward(losses)
    assert_close(released(model, optimizer), expected)


@pytest.mark.parametrize("way", [by_function, by_hook, by_detaching])
@pytest.mark.parametrize("in_block", [False, True])
def test_a_derivative_is_tried_when_it_first_appears_and_with_stated_samples(way, in_block):
    def step():
        with samples(x := torch.randn(N, T, C), torch.arange(N) // 2):
            losses = losses_of(model(x)).view(-1, 2).sum(1)
            if in_block:
                engine.backward(losses)
        if not in_block:
            engine.backward(losses)

    ways = [nn.Identity()]
    engine, _ = private(model := shaped(lambda h: ways[-1](h)))
    step(), step()
    ways.append(way(SHAPED_BY_THE_BATCH["the largest input"]))
    with pytest.raises(UnsupportedError, match="though its result does not"):
        step()


def test_a_second_input_and_stated_samples_are_tried_too():
    engine, _ = private(model := Net(lambda m, x, weights: m.head(x) * weights / weights.sum(), head=nn.Linear(C, 3)))
    with pytest.raises(UnsupportedError, match="no gradient"):
        engine.backward(losses_of(model(torch.randn(N, C), torch.rand(N, 1))))
    engine, _ = private(model := headed(lambda x: x - x.mean(0)))
    x, owners = torch.randn(N, C), torch.tensor([0, 0, 0, 1, 2, 2])
    with samples(x, owners):
        rows = losses_of(model(x))
    with pytest.raises(UnsupportedError, match="no gradient"):
        engine.backward(rows.new_zeros(3).index_add(0, owners, rows))


def test_a_call_that_cannot_be_repeated_is_refused():
    engine, _ = private(model := Net(lambda m, x, scales: m.head(x) * next(scales), head=nn.Linear(C, 3)))
    with pytest.raises(UnsupportedError, match="repeats the call.*generator"):
        engine.backward(losses_of(model(torch.randn(N, C), (scale for scale in [2.0]))))


def test_a_warm_pass_makes_no_experiment_until_it_does_something_new():
    calls = []

    def clipped_if_large(x):
        calls.append(x)
        return x / x.max() if x.max() > 1e6 else x

    engine, _ = private(model := headed(clipped_if_large))
    engine.backward(losses_of(model(torch.randn(N, T, C))))
    calls.clear()
    for n in (6, 3, 7, 5):
        engine.backward(losses_of(model(torch.randn(n, n, C))))
    assert len(calls) == 4
    with pytest.raises(UnsupportedError, match="no gradient"):
        engine.backward(losses_of(model(1e7 * torch.rand(N, T, C))))


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.register_buffer("kept", torch.zeros(C))
        self.register_buffer("unsaved", torch.zeros(C), persistent=False)
        self.gain, self.write, self.is_new = nn.Parameter(torch.ones(C)), write, True

    def forward(self, x):
        self.write(self, x.detach().mean((0, 1)))
        self.is_new = False
        return x * self.gain


class Remembering(nn.Module):
    last = 0

    def forward(self, x):
        shifted, self.last = x - self.last, x.mean()
        return shifted


WRITING = {
    "in place": lambda: Writing(lambda m, mean: m.kept.lerp_(mean, 0.1)),
    "through data": lambda: Writing(lambda m, mean: m.kept.data.add_(mean)),
    "a new tensor": lambda: Writing(lambda m, mean: setattr(m, "kept", mean)),
    "a parameter, once": lambda: Writing(lambda m, mean: m.is_new and m.gain.data.copy_(mean)),
    "an observer": lambda: torch.ao.quantization.FakeQuantize(),
    "an attribute that the next pass reads": Remembering,
}


@pytest.mark.parametrize("n", [1, N])
@pytest.mark.parametrize("name", WRITING)
def test_data_that_is_left_in_the_model_is_refused_and_taken_out(name, n):
    engine, _ = private(model := headed(WRITING[name]()))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(UnsupportedError, match="writes values of the data|for the next"):
        engine.backward(losses_of(model(torch.randn(n, T, C))))
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_writing_that_begins_later_is_refused_and_an_unsaved_buffer_is_not():
    engine, _ = private(model := headed(layer := Writing(lambda m, mean: m.unsaved.copy_(mean))))
    engine.backward(losses_of(model(torch.randn(N, T, C))))
    layer.write = lambda m, mean: m.kept.copy_(mean)
    with pytest.raises(UnsupportedError, match="0.kept"):
        engine.backward(losses_of(model(torch.randn(N, T, C))))


def cross_entropies(logits, mask, weight=None):
    return F.cross_entropy(logits.mT, mask.long(), weight, reduction="none") * mask


FACTORS = {
    "the padded length": lambda f, mask: cross_entropies(f, mask).mean(1),
    "all tokens": lambda f, mask: cross_entropies(f, mask).sum(1) / mask.sum(),
    "all tokens, as a number": lambda f, mask: cross_entropies(f, mask).sum(1) * (1 / mask.sum().item()),
    "all tokens, in one term": lambda f, mask: (cross_entropies(f, mask) / mask.sum()).sum(1) + losses_of(f),
    "a scale for each feature": lambda f, mask: losses_of(f / (mask.sum() + torch.arange(3))),
    "weights of classes": lambda f, mask: cross_entropies(f, mask, mask.sum().expand(3).float()).sum(1),
}
CONSTANTS = {
    "a number": lambda f, mask, step: cross_entropies(f, mask).sum(1) / 7,
    "a mean over a fixed axis": lambda f, mask, step: f.square().mean(2).sum(1),
    "each sample's count": lambda f, mask, step: cross_entropies(f, mask).sum(1) / mask.sum(1),
    "a loop": lambda f, mask, step: torch.stack([row[own].square().mean() for row, own in zip(f, mask)]),
    "a schedule": lambda f, mask, step: cross_entropies(f, mask).sum(1) + 0.1 * step * losses_of(f),
    "the remedy": lambda f, mask, step: (each := losses_of(f)) * torch.full_like(each, step),
}


def texts(longest):
    return torch.randn(N, longest, C), torch.arange(longest) < torch.tensor([2, 3, 2, 1, 2, longest])[:, None]


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_of_the_batch_is_refused_when_it_changes(name):
    engine, optimizer = private(model := nn.Linear(C, 3))
    (x, mask), (longer, its_mask) = texts(4), texts(9)
    engine.backward(FACTORS[name](model(x), mask))
    optimizer.step()
    with pytest.raises(UnsupportedError, match="All losses share"):
        engine.backward(FACTORS[name](model(longer), its_mask))


@pytest.mark.parametrize("name", CONSTANTS)
def test_other_factors_are_accepted(name):
    engine, optimizer = private(model := nn.Linear(C, 3))
    for step, (x, mask) in enumerate([texts(4), texts(9)], 1):
        expected = clipped_by_loop(model, losses := CONSTANTS[name](model(x), mask, step))
        engine.backward(losses)
        assert_close(released(model, optimizer), expected)


def test_a_nan_that_crosses_a_packed_row_is_refused():
    def attend(m, x, mask):
        return F.scaled_dot_product_attention(*[m.layer(x)] * 3, attn_mask=mask)

    engine, _ = private(model := Net(attend, layer=nn.Linear(C, C)))
    x, owners = torch.randn(1, N, C), torch.tensor([[0, 0, 1, 1, 2, 2]])
    x[0, 0] = torch.nan
    with samples(x, owners):
        terms = model(x, owners == owners.T).square().sum(2)
    with pytest.raises(UnsupportedError, match="spoiled the others"):
        engine.backward(terms.new_zeros(3).index_add(0, owners[0], terms[0]))


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed_all():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(42)


def in_the_model(generator):
    found = []
    engine, _ = private(
        model := headed(lambda x: (found.append(draws()), x)[1]), generator=generator, noise_multiplier=1.0
    )
    seed_all()
    engine.backward(losses_of(model(torch.ones(N, C))))
    return found[0]


def in_the_collator(generator):
    seed_all()
    return list(next(iter(poisson_loader([0], 1, collate_fn=lambda _: draws(), generator=generator))))[0]


def in_the_loop(generator):
    seed_all()
    return [draws() for _ in next(iter(poisson_loader([0], 1, generator=generator)))][0]


@pytest.mark.parametrize("place", [in_the_model, in_the_collator, in_the_loop])
def test_draws_are_secret_and_leave_no_trace(place):
    seed_all()
    public = draws()
    first, second = place(None), place(None)
    assert draws() == public and len({*first, *second, *public}) == 9
    assert place(seeded()) == place(seeded())


@pytest.mark.parametrize("generator", [torch.Generator(), torch.default_generator])
def test_a_public_generator_is_refused(generator):
    for make in (
        lambda **options: private(nn.Linear(1, 1), **options),
        lambda **options: poisson_loader([0], 1, **options),
    ):
        with pytest.raises(ValueError, match="public"):
            make(generator=generator)
