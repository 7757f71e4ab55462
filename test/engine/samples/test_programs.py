"""Random programs with several inputs, colliding sizes, frozen prefixes and rearranged predictions."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from curvext import UnsupportedError, extend, extensions, extract
from test import devices
from test.problems import build
from test.problems.base import Net, Problem, parameter
from test.support import seeded, silent
from test.trial import Trial

pytestmark = [pytest.mark.no_default_device, silent]


def assigned(h, mask, values):
    h = h.clone()
    h[mask] = values
    return h


def routed(m, h):
    rows = h.reshape(-1, h.shape[-1])
    scores, output = m.linear(rows).softmax(-1), torch.zeros_like(rows)
    for index, expert in enumerate(m.experts):
        (chosen,) = torch.where((scores[:, 0] > scores[:, 1]) == index)
        output = output.index_add(0, chosen, rows[chosen] @ expert * scores[chosen, index, None])
    return (output + rows @ m.experts[0].T).view(h.shape)


# From features [N, T, C], a condition [N, C], ids [N, T] and a mask [N, T] to [N, T, C].
ENTRIES = {
    "features": lambda m, x, z, ids, mask: x,
    "joined": lambda m, x, z, ids, mask: m.joined(torch.cat([x, z[:, None].expand_as(x)], -1)),
    "conditioned": lambda m, x, z, ids, mask: x * m.linear(z)[:, None],
    "ids time first": lambda m, x, z, ids, mask: m.table(ids.T).transpose(0, 1) + x,
    "ids from features": lambda m, x, z, ids, mask: m.table(x.argmax(-1)),
    "masked rows": lambda m, x, z, ids, mask: assigned(x, mask, m.linear(x[mask])),
    "einsum": lambda m, x, z, ids, mask: m.linear(torch.einsum("ntc,nc->tnc", x, z)).transpose(0, 1),
    "pooled": lambda m, x, z, ids, mask: m.linear((x * mask[..., None]).mean(1))[:, None] + x,
}
# These keep any shape [..., C].
BY_TOKEN = {
    "linear": lambda m, h: m.linear(h).tanh(),
    "input first": lambda m, h: h + (h @ m.matrix).sin(),
    "norm": lambda m, h: m.norm(h),
    "gain": lambda m, h: h * m.gain,
    "in place": lambda m, h: assigned(h, (..., 0), m.linear(h)[..., 1]),
    "detached": lambda m, h: h * m.linear(h.detach()).cos(),
    "lookup": lambda m, h: h + m.table(h.argmax(-1)),
    "sorted": lambda m, h: m.linear(h).sort(-1).values,
    "routed": routed,
}
# These need [N, T, C].
BY_SAMPLE = {
    "positions": lambda m, h: h + m.positions,
    "convolution": lambda m, h: m.conv(h.mT).mT,
    "attention": lambda m, h: (m.linear(h) @ h.mT).softmax(-1) @ h,
    "running sum": lambda m, h: m.linear(h.cumsum(1)),
    "loop over samples": lambda m, h: torch.stack([m.linear(row) for row in h]),
    "loop over steps": lambda m, h: torch.stack([m.linear(step) for step in h.unbind(1)], 1),
    "best step": lambda m, h: h + m.linear(h[torch.arange(len(h)), h[..., 0].argmax(1)])[:, None],
}


def reordered(step, h):
    order = h.flatten(1).sum(1).argsort()
    return step(h.index_select(0, order))[order.argsort()]


# Each runs a step in another layout. The first ones keep the axes [N, T, C].
FRAMES = {
    "plain": lambda step, h: step(h),
    "reversed": lambda step, h: step(h.flip(0)).flip(0),
    "reordered by value": reordered,
    "two views": lambda step, h: sum(step(torch.cat([h, h.flip(1)])).chunk(2)),
}
TOKEN_FRAMES = {
    "folded": lambda step, h: step(h.flatten(0, 1)).view(h.shape),
    "folded time first": lambda step, h: torch.stack(step(torch.cat(h.unbind(1))).chunk(h.shape[1]), 1),
    "tokens reordered by value": lambda step, h: reordered(step, h.flatten(0, 1)).view(h.shape),
}
TAILS = {
    "plain": lambda h: h,
    "last step": lambda h: h[:, -1],
    "time first": lambda h: h.transpose(0, 1),
    "folded time first": lambda h: torch.cat(h.unbind(1)),
    "reversed": lambda h: h.flip(0),
    "rolled and folded": lambda h: h.roll(1, 0).flatten(0, 1),
}
LOSSES = {
    "cross-entropy": lambda f, y: F.cross_entropy(f.flatten(0, -2), y.flatten(0, -2).softmax(-1)),
    "squared error": F.mse_loss,
    "by hand": lambda f, y: (f.logsumexp(-1) * y[..., 0].exp()).sum(),
}
MIXERS = {
    "centred": lambda h: h - h.mean(0),
    "neighbour": lambda h: h + h.roll(1, 0),
    "softmax": lambda h: h.softmax(0),
    "one pair": lambda h: assigned(h, 0, h[0] * h[1]),
    "overall norm": lambda h: h / h.norm(),
}


@dataclass
class Program:
    """`order` is that of the inputs, `frozen` counts the leading steps, and `mixer` follows the last layer."""

    sizes: tuple
    order: list
    entry: str
    steps: list
    frozen: int
    input_has_gradient: bool
    tail: str
    loss: str
    mixer: str | None

    def layers(self, is_frozen):
        _, t, c = self.sizes
        modules = {"linear": nn.Linear(c, c), "joined": nn.Linear(2 * c, c), "table": nn.Embedding(c, c)}
        modules |= {"norm": nn.LayerNorm(c, eps=0.1), "conv": nn.Conv1d(c, c, 3, padding=1)}
        bare = {"matrix": (c, c), "gain": (c,), "positions": (t, c), "experts": (2, c, c)}
        bare = {name: parameter(*shape) for name, shape in bare.items()}
        return Net(None, **modules, **bare).requires_grad_(not is_frozen)

    def forward(self, m, *inputs):
        h = ENTRIES[self.entry](m.steps[0], *(inputs[self.order.index(i)] for i in range(4)))
        for layers, (frame, step) in zip(m.steps[1:], self.steps):
            h = (FRAMES | TOKEN_FRAMES)[frame](lambda h, m=layers, f=(BY_TOKEN | BY_SAMPLE)[step]: f(m, h), h)
        h = m.head(h)
        return TAILS[self.tail](MIXERS[self.mixer](h) if self.mixer else h)

    def problem(self):
        n, t, c = self.sizes
        x, mask = torch.randn(n, t, c, requires_grad=self.input_has_gradient), torch.rand(n, t) < 0.6
        mask[0, 0] = True
        inputs = [(x, torch.randn(n, c), torch.randint(c, (n, t)), mask)[i] for i in self.order]
        steps = nn.ModuleList(self.layers(i < self.frozen) for i in range(1 + len(self.steps)))
        model = Net(self.forward, steps=steps, head=nn.Linear(c, c))
        output, parameters = model(*inputs), [p for p in model.parameters() if p.requires_grad]
        for p, gradient in zip(parameters, torch.autograd.grad(output.sum(), parameters, allow_unused=True)):
            p.requires_grad_(gradient is not None)  # Most of the layers go unused.
        owners = TAILS[self.tail](torch.arange(n).view(n, 1, 1).expand(n, t, c)).flatten()
        return Problem(model, tuple(inputs), LOSSES[self.loss], torch.randn_like(output), n=n, owners=owners)


def one_of(table):
    return st.sampled_from(list(table))


def programs(samples, orders, mixers):
    steps = st.tuples(one_of(FRAMES), one_of(BY_SAMPLE)) | st.tuples(one_of(FRAMES | TOKEN_FRAMES), one_of(BY_TOKEN))
    sizes = st.sampled_from(samples).flatmap(lambda n: st.tuples(st.just(n), one_of([n, 2]), one_of([max(n, 2), 3])))
    choices = orders, one_of(ENTRIES), st.lists(steps, min_size=1, max_size=3), st.integers(0, 3)
    return st.builds(Program, sizes, *choices, st.booleans(), one_of(TAILS), one_of(LOSSES), mixers)


@settings(seeded, max_examples=60)
@given(programs([3, 2, 3, 1], st.permutations(range(4)), st.none()))
def test_random_programs_are_exact_and_silent(program):
    """The second seed meets the first one's plan with other values."""
    Trial(program.problem, seed=1).check_first_order(extensions.BatchGrad)
    trial = Trial(program.problem)
    trial.check_first_order(extensions.BatchGrad)
    trial.check_clipping()
    trial.check_ggn_diagonal()
    trial.check_kronecker("expand")


@settings(seeded, max_examples=30)
@given(programs([3, 2], st.just([0, 1, 2, 3]), one_of(MIXERS)))
def test_random_programs_that_mix_their_samples_are_refused(program):
    """The features come first. Another input of length N might be common data, and gets a warning instead."""
    problem = build(program.problem)
    problem.move(devices.chosen.type, not devices.chosen.has_float64)
    extend(problem.model)
    with devices.as_default():
        _, loss = problem.forward()
    with pytest.raises(UnsupportedError, match="mixes the samples"), extract(extensions.BatchGrad()):
        loss.backward()
