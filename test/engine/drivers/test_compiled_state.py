"""A compiled step follows the Python state that it reads. Each kind sets a step up, yields, and then changes it."""

import dataclasses
import functools
import os
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import Extension, compile_step, extend, extract, samples
from curvext import extensions as ext
from curvext._engine.hooks import extended

GAIN = 1.0
KINDS = {}


def kind(function=None, compiles=True):
    if function is None:
        return functools.partial(kind, compiles=compiles)
    KINDS[function.__name__] = function, compiles
    return function


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(3, 3, bias=False), lambda: 1.0

    def forward(self, x):
        return self.layer(x) * self.gain()


class Holder:
    gain = 1.0

    def get(self):
        return self.gain


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def attribute_of(make):
    def function(s):
        holder = make()
        holder.gain, s.net.gain = 1.0, lambda: holder.gain
        yield
        holder.gain = 2.0

    return function, True


def item_of(make, key):
    def function(s):
        holder = make()
        s.net.gain = lambda: holder[key]
        yield
        holder[key] = 2.0

    return function, True


KINDS |= {
    "attribute of a class": attribute_of(lambda: type("Settings", (), {})),
    "attribute of a config": attribute_of(types.SimpleNamespace),
    "attribute in a slot": attribute_of(Slotted),
    "attribute of a Python module": attribute_of(lambda: types.ModuleType("settings")),
    "item of a long list": item_of(lambda: [1.0] * 2000, 1500),
    "item of an array": item_of(lambda: np.ones(2), 1),
}


@kind
def array_as_a_tensor(s):
    weights = np.ones(3, np.float32)
    s.net.gain = lambda: torch.tensor(weights)
    yield
    weights[1] = 2


@kind
def tensor_replaced(s):
    gain = torch.ones(())
    s.net.gain = lambda: gain
    yield
    gain = gain + 1


@kind
def global_in_a_generator_expression(s):
    s.net.gain = lambda: sum(GAIN for _ in range(2))
    yield
    s.patch.setitem(globals(), "GAIN", 2.0)


@kind
def method_replaced(s):
    holder = Holder()
    s.net.gain = lambda: holder.get()
    yield
    s.patch.setattr(Holder, "get", lambda self: 2.0)


@kind
def method_overridden(s):
    holder = type("Child", (Holder,), {})()
    s.net.gain = lambda: holder.get()
    yield
    type(holder).get = lambda self: 2.0


@kind
def class_attribute_overridden(s):
    holder = type("Child", (Holder,), {})()
    s.net.gain = holder.get
    yield
    type(holder).gain = 2.0


@kind
def class_method_replaced(s):
    holder = type("Settings", (), {"get": classmethod(lambda cls: 1.0)})()
    s.net.gain = lambda: holder.get()
    yield
    type(holder).get = classmethod(lambda cls: 2.0)


@kind
def attribute_added_to_a_python_module(s):
    settings = types.ModuleType("settings")
    s.net.gain = lambda: getattr(settings, "extra", 1.0)
    yield
    settings.extra = 2.0


@kind(compiles=False)
def list_that_a_backward_hook_fills(s):
    seen = []
    s.net.layer.register_forward_hook(lambda module, x, y: y.register_hook(lambda g: seen.append(g)) and None)
    yield
    yield
    assert len(seen) >= 8


@kind
def default_argument(s):
    s.net.gain = lambda gain=1.0: gain
    yield
    s.net.gain.__defaults__ = (2.0,)


@kind
def count_of_samples(s):
    count = 2

    def forward(x):
        with samples(x, torch.arange(4) // 2, count=count):
            return s.net.layer(x)

    s.net.forward = forward
    yield
    count = 3


@kind
def owners_of_samples(s):
    def forward(x):
        with samples(x, owners, count=2):
            return s.net.layer(x)

    s.net.forward, owners = forward, torch.arange(4) // 2
    yield
    owners = torch.arange(4) % 2


@kind
def environment_variable(s):
    s.net.gain = lambda: float(os.environ.get("CURVEXT_GAIN", "1"))
    yield
    s.patch.setenv("CURVEXT_GAIN", "2")


@kind
def scheduler_and_rate(s):
    optimizer = torch.optim.SGD(s.net.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    s.net.gain = lambda: scheduler.last_epoch + 1
    yield
    optimizer.step()
    scheduler.step()


@kind
def option_of_the_loss(s):
    yield
    s.loss_fn.label_smoothing = 0.5


@kind
def mode(s):
    s.net.gain = lambda: 1.0 if s.net.layer.training else 2.0
    yield
    s.net.eval()


@kind
def forward_of_a_class(s):
    yield
    s.patch.setattr(Net, "forward", lambda self, x: self.layer(2 * x))


@kind
def forward_of_an_instance(s):
    yield
    s.net.layer.forward = lambda x: F.linear(2 * x, s.net.layer.weight)


@kind
def parameter_replaced(s):
    yield
    s.net.layer.weight = nn.Parameter(torch.randn(3, 3))


@kind
def memory_of_a_parameter_replaced(s):
    yield
    s.net.layer.weight.data = torch.randn(3, 3).T


@kind
def unused_parameter_added(s):
    yield
    s.net.spare = nn.Parameter(torch.randn(3))


@kind
def parameter_frozen(s):
    s.net.layer.bias = nn.Parameter(torch.randn(3))
    yield
    s.net.layer.bias.requires_grad_(False)


@kind
def weights_untied(s):
    s.net.layer = nn.Sequential(s.net.layer, nn.Linear(3, 3, bias=False))
    s.net.layer[1].weight = s.net.layer[0].weight
    yield
    s.net.layer[1].weight = nn.Parameter(torch.randn(3, 3))


@kind
def forward_hook_added(s):
    yield
    s.net.layer.register_forward_hook(lambda module, x, y: 2 * y)


@kind
def pre_hook_added_to_an_extended_model(s):
    extend(s.net)
    yield
    s.net.register_forward_pre_hook(lambda module, x: 2 * x[0])


@kind
def hook_for_all_modules(s):
    yield
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: 2 * y):
        yield


@kind(compiles=False)
def backward_hook_added(s):
    s.net.layer = nn.Sequential(s.net.layer, nn.Tanh())
    yield
    s.net.layer[1].register_full_backward_hook(lambda module, inner, outer: (2 * inner[0],))


@kind(compiles=False)
def gradient_hook_added(s):
    yield
    s.net.layer.weight.register_hook(torch.zeros_like)


@kind
def hook_on_an_activation(s):
    gain = 1.0

    def reverse(module, x, y):
        y.register_hook(lambda gradient: gain * gradient)

    s.net.layer.register_forward_hook(reverse)
    yield
    gain = 2.0


@kind
def backward_of_a_function(s):
    gain = 1.0

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -gain * gradient

    s.net.layer.register_forward_hook(lambda module, x, y: Reversal.apply(y))
    yield
    gain = 2.0


@kind
def autocast(s):
    yield
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        yield


@kind
def option_of_an_extension(s):
    s.extension = ext.ClippedGrad(0.01)
    yield
    s.extension.max_norm = 0.02


@kind
def state_that_an_own_extension_reads(s):
    powers = {"layer.weight": 2}

    class Moment(Extension):
        savefield = "moment"

        def reduce(self, block):
            return block.values[0].pow(powers[block.name]).sum(0)

    s.extension = Moment()
    yield
    powers["layer.weight"] = 3


@kind
def flag_that_the_forward_pass_sets(s):
    def gain():
        s.net.was_called = True
        return 1.0

    s.net.gain = gain
    yield
    s.net.was_called = False
    yield
    assert s.net.was_called


def draws(draw, seed):
    def function(s):
        s.net.gain, s.rewind = draw, lambda: seed(s.turn)
        yield

    return function, False


_numpy = np.random.default_rng()
KINDS |= {
    "Python's generator": draws(lambda: random.random(), random.seed),
    "NumPy's generator": draws(lambda: np.random.uniform(), np.random.seed),
    "a generator of NumPy's": draws(
        lambda: _numpy.beta(1, 1), lambda seed: setattr(_numpy.bit_generator, "state", np.random.PCG64(seed).state)
    ),
}


def outcome(s, take_step):
    s.net.zero_grad()
    s.rewind()
    loss = take_step()
    return loss.detach(), [(p.grad, vars(p).pop(s.extension.savefield, None)) for p in s.net.parameters()]


@pytest.mark.parametrize("name", KINDS)
def test_a_change_is_followed(name, monkeypatch):
    function, compiles = KINDS[name]
    s = types.SimpleNamespace(net=Net(), loss_fn=nn.CrossEntropyLoss(), extension=ext.BatchGrad())
    s.patch, s.rewind = monkeypatch, lambda: None
    x, y, story = torch.randn(4, 3), torch.tensor([0, 1, 2, 0]), function(s)
    next(story)
    step, eager_turns = compile_step(s.net, s.loss_fn, s.extension, disable=True), []
    eagerly = step._eagerly
    step._eagerly = lambda *arguments: eager_turns.append(s.turn) or eagerly(*arguments)

    def by_hand():
        with extended(s.net), extract(s.extension):
            loss = s.loss_fn(s.net(x), y)
            loss.backward()
        return loss

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for s.turn in range(4):
            if s.turn == 2:
                next(story, None)
            assert_close(outcome(s, lambda: step(x, y)), outcome(s, by_hand))
    next(story, None)
    said = [str(each.message) for each in caught if "runs eagerly" in str(each.message)]
    assert len(said) == (not compiles), said
    assert not compiles or set(eager_turns) <= {0, 2}
