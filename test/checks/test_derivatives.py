import copy
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from curvext.checks import GradientMismatch, check_gradient, check_jacobian

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_checks = pytest.mark.parametrize("check", [check_gradient, check_jacobian])


class Tamper(torch.autograd.Function):
    """The identity, whose backward passes the gradient through `change`."""

    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def doubled(x):
    return Tamper.apply(x, lambda grad: 2 * grad)


def float32_only(fn):
    def kernel(x):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return fn(x)

    return kernel


class WrongBias(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, doubled(self.bias))


class Counter(nn.Module):
    """Rebinds a buffer and sets an attribute, where batch norm writes in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        self.last = x
        return x * self.calls


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def stateful_net(container=nn.Sequential):
    return container(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(4, 2))


def tied_net():
    net = nn.Sequential(nn.Embedding(4, 3), nn.Tanh(), nn.Linear(3, 4))
    net[2].weight = net[0].weight
    return net


def with_derivative(x):
    x.requires_grad = True
    (slope,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
    return slope * x


def fill_new_tensor(x):
    result = torch.zeros(2, 3)
    result[0] = 1000 + x.float().exp()
    return result


CORRECT = {
    "floats": lambda: (lambda x, y: x**3 / y, 1.5, -2.0),
    "several": lambda: (lambda a, b, k: (a @ b, a.argmax(), {"p": a**k}), torch.randn(2, 3), torch.randn(3), 2),
    "nested": lambda: (lambda d: d["x"] * d["y"][0], {"x": torch.randn(2), "y": [torch.randn(2), "text"]}),
    "unused input": lambda: (lambda a, b: a.sin(), torch.randn(2), torch.randn(2)),
    "constant output": lambda: (lambda a: (a, torch.ones(2)), torch.randn(2)),
    "strided": lambda: (torch.mul, torch.randn(3, 2).T, torch.randn(3).expand(2, 3)),
    "shapes": lambda: (lambda x, size: x * x.shape.numel() / size.numel(), torch.randn(2), torch.Size([3])),
    "in place": lambda: (lambda x: x.mul_(2).sin_(), torch.randn(3)),
    "bfloat16": lambda: (torch.tanh, torch.randn(3).bfloat16()),
    "casts": lambda: (fill_new_tensor, torch.randn(3)),
    "large": lambda: (torch.exp, torch.tensor([20.0, -3.0])),
    "sharp": lambda: (lambda x: (1000 * x).sin(), torch.randn(3)),
    "near kink": lambda: (torch.relu, torch.tensor([3e-4, -2e-5, 1e-9])),
    "on kink": lambda: (lambda x: (x.relu(), x.abs(), x.max()), torch.zeros(3)),
    "many kinks": lambda: (lambda w: (w * torch.tensor([1.0, -2.0])).relu() @ torch.tensor([1.0, -1.0]), 0.0),
    "near edge": lambda: (torch.log, torch.tensor([1e-4])),
    "derivative": lambda: (with_derivative, torch.randn(3)),
    "torch.func": lambda: (torch.func.vmap(torch.func.grad(lambda x: x.sin() * x)), torch.randn(3)),
    "stateful": lambda: (stateful_net(), torch.randn(4, 3)),
    "checkpoint": lambda: (stateful_net(Checkpointed), torch.randn(4, 3)),
    "conv": lambda: (nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2)), 100 * torch.randn(1, 1, 3, 3)),
    "lstm": lambda: (nn.LSTM(1, 1), torch.randn(3, 1, 1)),
    "tied": lambda: (tied_net(), torch.tensor([0, 2, 2])),
    "sparse gradient": lambda: (nn.Embedding(3, 2, sparse=True), torch.tensor([0, 2, 2])),
}


@both_checks
@pytest.mark.parametrize("case", CORRECT)
def test_correct_derivatives_pass(check, case):
    check(*CORRECT[case]())


@both_checks
@pytest.mark.parametrize(
    "fn",
    [
        doubled,
        lambda x: Tamper.apply(x, lambda grad: 1.01 * grad),
        lambda x: Tamper.apply(x, lambda grad: grad.flip(0)),
        lambda x: Tamper.apply(x, lambda grad: grad * torch.nan),
        lambda x: Tamper.apply(x, lambda grad: grad * torch.inf),
        lambda x: doubled(x).softmax(0),
        lambda x: doubled(x - x.new_tensor([0.5, -1.0, 2.0])).relu(),
        lambda x: x * x.detach(),
        lambda x: x.detach(),
        float32_only(lambda x: doubled(x).sin()),
    ],
    ids=["double", "1%", "flip", "nan", "inf", "softmax", "on kink", "half detached", "detached", "float32 only"],
)
def test_wrong_backward_is_caught(check, fn):
    with pytest.raises(GradientMismatch):
        check(fn, torch.tensor([0.5, -1.0, 2.0]))


def test_error_at_a_single_smooth_point_is_caught():
    with pytest.raises(GradientMismatch, match="is 0 by autograd, but 1 by central"):
        check_gradient(lambda x: x.relu() - (-x).relu(), 0.0)


def test_failure_names_input_index_and_both_values():
    scale = torch.ones(2, 3)
    scale[1, 2] = 1.5

    def fn(a, b):
        return a, 4 * Tamper.apply(b, lambda grad: grad * scale)

    values = " with respect to args[1][1, 2] is 6 by autograd, but 4 by central differences"
    with pytest.raises(AssertionError, match=re.escape("of output[1][1, 2]" + values)):
        check_jacobian(fn, torch.ones(1), torch.ones(2, 3))
    with pytest.raises(AssertionError, match=re.escape("of the sum of output[1]" + values)):
        check_gradient(fn, torch.ones(1), torch.ones(2, 3), reduce_output=True)


@both_checks
def test_parameters_are_checked_unless_frozen_or_left_out(check):
    model, x = nn.Sequential(WrongBias(2, 2)), torch.randn(3, 2)
    with pytest.raises(GradientMismatch, match=r"0\.bias\[0\]"):
        check(model, x)
    check(model, x, input_selector=[0, "0.weight"])
    model[0].bias.requires_grad_(False)
    check(model, x)


def test_parameter_as_an_argument_is_moved_inside_the_model():
    model, x, y = WrongBias(2, 3), torch.randn(4, 2), torch.randn(4, 3)
    check_gradient(lambda _: F.mse_loss(model(x), y), model.weight)
    with pytest.raises(GradientMismatch):
        check_gradient(lambda _: F.mse_loss(model(x), y), model.bias)


@both_checks
def test_selectors(check):
    def fn(a, b):
        return {"right": a * b, "wrong": a * doubled(b)}

    check(fn, 1.0, 2.0, input_selector=[0])
    check(fn, 1.0, 2.0, output_selector="right")
    check(lambda a, b: list(fn(a, b).values()), 1.0, 2.0, output_selector=[0])
    with pytest.raises(GradientMismatch, match=re.escape("output['wrong'] with respect to args[1] is 2")):
        check(fn, 1.0, 2.0, input_selector=[1], output_selector=["wrong"])


def test_max_error_is_absolute_below_one_and_relative_above():
    check_gradient(lambda x: 1e-4 * doubled(x), 1.0)
    with pytest.raises(GradientMismatch):
        check_gradient(lambda x: 1e-4 * doubled(x), 1.0, max_error=1e-5)
    check_gradient(lambda x: 1e4 * Tamper.apply(x, lambda grad: 1.0005 * grad), 1.0)


def test_sampling_moves_only_that_many_entries_and_always_the_same():
    def moved_entries():
        moved = set()

        def fn(x):
            moved.update(x.nonzero().flatten().tolist())
            return x.sin()

        check_gradient(fn, torch.zeros(100_000), sampling_times=5)
        return moved

    assert len(moved_entries()) == 5
    assert moved_entries() == moved_entries()
    with pytest.raises(GradientMismatch):
        check_gradient(doubled, torch.zeros(100_000), sampling_times=1)


def test_float32_model_in_a_closure_is_checked_to_float64_precision():
    model, mixing, y = stateful_net(), torch.randn(2, 2), torch.randn(5, 2)
    check_gradient(lambda x: F.mse_loss(model(x) @ mixing, y), torch.randn(5, 3), max_error=1e-7)


def test_float32_transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    check_gradient(layer, torch.randn(2, 5, 8), sampling_times=3, max_error=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_relu_net_that_refuses_float64(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 200), nn.ReLU(), nn.Linear(200, 1))
    check_gradient(float32_only(model), torch.randn(5, 6))


def test_narrow_kernel_in_the_middle_raises_no_alarm():
    class NumpySine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(x.sin().numpy(force=True).astype("float32")).to(x.device)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    check_jacobian(lambda x: 3 * NumpySine.apply(x), torch.randn(4), delta=1e-2, max_error=2e-5)


def test_warns_where_rounding_would_hide_an_error():
    with pytest.warns(UserWarning, match="Rounding in output hides errors"):
        check_gradient(float32_only(lambda x: x + 1e4), torch.randn(3))


@both_checks
@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_leaves_no_trace(check, closure, fails):
    model = nn.Sequential(stateful_net(), Counter(), (WrongBias if fails else nn.Linear)(2, 1))
    x = torch.randn(4, 3, requires_grad=True)
    model[2].weight.grad = torch.ones(1, 2)
    tensors = [x, *model.parameters(), *model.buffers()]
    values, versions, rng = copy.deepcopy(tensors), [t._version for t in tensors], torch.get_rng_state()
    call = (lambda x, _: model(x), x, model[2].bias) if closure else (model, x)

    if fails:
        with pytest.raises(GradientMismatch):
            check(*call)
    else:
        check(*call)

    assert all(a is b for a, b in zip(tensors[1:], [*model.parameters(), *model.buffers()], strict=True))
    torch.testing.assert_close(tensors, values, rtol=0, atol=0)
    assert [t._version for t in tensors] == versions
    assert [t.grad.tolist() for t in tensors if t.grad is not None] == [[[1.0, 1.0]]]
    assert torch.equal(torch.get_rng_state(), rng)
    assert model.training and not hasattr(model[1], "last")


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_off(context):
    with context():
        check_gradient(nn.Linear(2, 2), torch.randn(2))
        with pytest.raises(GradientMismatch):
            check_gradient(doubled, torch.randn(2))


def test_error_outside_the_domain_names_the_entry():
    with pytest.raises(RuntimeError, match=r"args\[1\]\[0\] moved by 0.001"):
        check_gradient(F.binary_cross_entropy, torch.tensor([0.3]), torch.tensor([1.0]))


def test_other_randomness_is_refused():
    source = random.Random(0)
    with pytest.raises(ValueError, match="differs between two calls"):
        check_gradient(lambda x: x * source.random(), 1.0)


@pytest.mark.parametrize(
    ("call", "options", "error", "message"),
    [
        ((torch.sin, 1.0), {"delta": 0}, ValueError, "delta must be positive"),
        ((torch.sin, 1.0), {"max_error": float("nan")}, ValueError, "max_error must be positive"),
        ((torch.sin, 1.0), {"sampling_times": 0}, ValueError, "sampling_times must be"),
        ((torch.sin, 1.0), {"input_selector": []}, ValueError, "one or more of"),
        ((torch.pow, 1.0, 2), {"input_selector": [1]}, ValueError, r"input_selector is \[1\].* of \[0\]"),
        ((torch.sin, 1.0), {"output_selector": [1]}, ValueError, r"output_selector is \[1\]"),
        ((torch.sin, torch.arange(3)), {}, ValueError, "no input to check"),
        ((torch.argmax, torch.ones(3)), {}, ValueError, "no output to check"),
        ((torch.log, -1.0), {}, ValueError, "NaN or infinity"),
        ((torch.abs, torch.tensor(1j)), {}, TypeError, "view_as_real"),
        ((torch.ones(1), 1.0), {}, TypeError, "function or module itself"),
        ((torch.dot, torch.ones(2), torch.ones(3)), {}, RuntimeError, "inconsistent tensor size"),
    ],
)
def test_bad_input(call, options, error, message):
    with pytest.raises(error, match=message):
        check_gradient(*call, **options)
