"""Small models and plain-autograd references for the tests of the edge rules."""

import gc
import re
from contextlib import contextmanager
from functools import cache, reduce
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.testing import assert_close
from torch.utils._device import DeviceContext

from curvext import UnsupportedError, disable, extend, extensions, extract, register_rule
from test.problems.base import Net

N = 6
silent = pytest.mark.filterwarnings("error::UserWarning")  # Ordinary code gets no warning of any kind.
# Shrinking would take minutes, and the examples are small already.
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Trilinear(nn.Bilinear):
    """`nn.Bilinear` with its operands in another order, which no rule covers."""

    def forward(self, x, y):
        return torch._trilinear(self.weight, x, y, [0], [1, 3], [1, 2], [2, 3]) + self.bias


def mlp(middle=None):
    return nn.Sequential(nn.Linear(4, 5), middle or nn.Tanh(), nn.Linear(5, 3))


def batch(*positions, n=N):
    """Inputs and labels. With positions, `.grad` is summed from per-sample gradients instead of left to autograd."""
    return torch.randn(n, *positions, 4), torch.randint(3, (n, *positions))


def sample_losses(logits, labels):
    losses = nn.functional.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")
    return losses.flatten(1).sum(1) if losses.ndim > 1 else losses


def by_owner(values, owners=None, n=None):
    """Return a loss for each sample, from rows and the sample of each. By default row n is sample n's."""
    terms = values.sin().reshape(len(values), -1).sum(1)
    return terms if owners is None else terms.new_zeros(n or int(owners.max()) + 1).index_add(0, owners, terms)


def every_extension():
    kinds = [getattr(extensions, name) for name in extensions.__all__]
    options = {extensions.ClippedGrad: [0.1], extensions.ProjectedGrad: [4]}
    return [kind(*options.get(kind, ())) for kind in kinds if kind not in (extensions.DirectionalGrad, extensions.HBP)]


def name_of(value):
    return getattr(value, "__name__", type(value).__name__)


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def gradients_by_loop(losses, parameters, create_graph=False):
    """Return `[N, *p]` for each parameter, from one plain backward pass for each loss."""
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    rows = [torch.autograd.grad(loss, parameters, **options) for loss in losses]
    return [torch.stack([g.to_dense() for g in column]) for column in zip(*rows)]


def ggn_diagonals(logits, parameters):
    """Return the diagonal of the Gauss-Newton matrix of a summed cross-entropy."""
    probabilities = logits.detach().softmax(-1).reshape(-1, logits.shape[-1])
    hessians = probabilities.diag_embed() - probabilities[:, :, None] * probabilities[:, None]
    jacobians = [j.unflatten(0, probabilities.shape) for j in gradients_by_loop(logits.flatten(), parameters)]
    return [torch.einsum("nc...,ncd,nd...->...", j, hessians, j) for j in jacobians]


def hessian_diagonal(loss, parameter):
    (slope,) = torch.autograd.grad(loss, parameter, create_graph=True)
    return gradients_by_loop(slope.flatten(), [parameter])[0].flatten(1).diagonal().view_as(parameter)


def results(parameters, savefield):
    return [getattr(p, savefield) for p in parameters]


def as_tensor(parameter, extension):
    """Return a result, with Kronecker factors multiplied out and a product applied to fixed vectors."""
    value = getattr(parameter, extension.savefield)
    if isinstance(value, list):
        return reduce(torch.kron, [factor.diag() if factor.ndim == 1 else factor for factor in value])
    return value(torch.ones(2, *parameter.shape)) if callable(value) else value


def assert_grad_batch_is_right(model, losses, **options):
    """Run a pass from the sum of the per-sample losses, and compare `grad_batch` and `.grad` with a loop."""
    parameters = trainable(model)
    expected = gradients_by_loop(losses, parameters)
    model.zero_grad()
    with extract(extensions.BatchGrad(), **options):
        losses.sum().backward()
    assert_close(results(parameters, "grad_batch"), expected)
    for parameter, gradients in zip(parameters, expected):
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        assert_close(grad, gradients.sum(0))


def assert_statistics_are_right(model, forward):
    """Compare several quantities with a loop. `forward` returns the per-sample losses, from a new graph each time."""
    parameters = trainable(model)
    with disable():
        expected = gradients_by_loop(forward(), parameters)
    squares = [g.reshape(len(g), -1).square().sum(1) for g in expected]
    norms = sum(squares).sqrt()
    limit = float(norms.mean())
    model.zero_grad()
    for chosen in [extensions.BatchGrad()], [extensions.BatchL2Grad(), extensions.ClippedGrad(limit)]:
        with extract(*chosen):
            forward().sum().backward()
    assert_close(results(parameters, "grad_batch"), expected)
    assert_close(results(parameters, "batch_l2"), squares)
    factors = (limit / norms).clamp(max=1)
    assert_close(results(parameters, "grad_clipped"), [torch.tensordot(factors, g, 1) for g in expected])
    for parameter, gradients in zip(parameters, expected):
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        assert_close(grad, 2 * gradients.sum(0))


def assert_works(model):
    """Check a model that takes `batch()`."""
    x, y = (part.to(next(model.parameters()).device) for part in batch())  # A new thread has no default device.
    assert_grad_batch_is_right(model, sample_losses(model(x), y))


def assert_nothing_is_left_active():
    assert [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)] == []
    assert torch.is_grad_enabled()
    assert_works(extend(mlp()))


@contextmanager
def refused(model, *phrases):
    """Expect a refusal that holds each phrase, and that leaves every `.grad` and earlier result as it was."""
    earlier = torch.tensor(7.0)
    savefields = [extension.savefield for extension in every_extension()]
    parameters = trainable(model)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
        vars(parameter).update(dict.fromkeys(savefields, earlier))
    with pytest.raises(UnsupportedError) as refusal:
        yield
    assert [phrase for phrase in phrases if phrase not in str(refusal.value)] == [], str(refusal.value)
    for parameter in parameters:
        assert (parameter.grad == 1).all()
        assert all(vars(parameter).pop(savefield, None) is earlier for savefield in savefields)
    assert_nothing_is_left_active()


@contextmanager
def without_garbage_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def forget_old_objects():
    """Keep full collections short. Each trainer starts one, which would walk through all that was imported since."""
    gc.collect()
    gc.freeze()


@cache
def _leaf_on(device):
    return torch.zeros((), device=device, requires_grad=True), torch.ones((), device=device)


def wait_for_backward_thread():
    """A device's thread may still hold a pass that has returned. It lets go before it takes the next one."""
    leaf, seed = _leaf_on(torch.get_default_device())
    leaf.backward(seed)


def live_tensors():
    wait_for_backward_thread()
    return sum(type(item) in (torch.Tensor, nn.Parameter) for item in gc.get_objects())


def assert_refused(model, loss, extension, *phrases, **options):
    with refused(model, *phrases), extract(extension, **options):
        loss.backward()


class Step:
    """One forward pass of an extended MLP, with what a loop over samples gives for it."""

    def __init__(self, positions=(), model=None):
        self.model = model or extend(mlp())
        self.parameters = trainable(self.model)
        self.x, self.y = batch(*positions)
        self.gradients = gradients_by_loop(sample_losses(self.model(self.x), self.y), self.parameters)
        self.totals = [g.sum(0) for g in self.gradients]
        self.diagonals = ggn_diagonals(self.model(self.x), self.parameters)

    def loss(self):
        return sample_losses(self.model(self.x), self.y).sum()

    def assert_results(self, factor=1):
        assert_close(results(self.parameters, "grad_batch"), [factor * g for g in self.gradients])
        assert_close(results(self.parameters, "diag_ggn_exact"), [factor * d for d in self.diagonals])

    def assert_grad(self, factor=1):
        assert_close(results(self.parameters, "grad"), [factor * total for total in self.totals])


def both_orders(**options):
    return extract(extensions.BatchGrad(), extensions.DiagGGNExact(), **options)


def damped(matrix, damping):
    return matrix + damping * torch.eye(len(matrix), dtype=matrix.dtype)


def assert_behaves_like(block, matrix, damping):
    """Compare the methods of a Kronecker block with those of a dense matrix."""
    assert_close(block.to_dense(), matrix)
    assert_close(block.trace(), matrix.trace())
    assert_close(block.diagonal(), matrix.diagonal())
    assert_close(block.logdet(damping), damped(matrix, damping).logdet())
    for columns in (), (3,), (len(matrix),):
        v = torch.randn(len(matrix), *columns, dtype=matrix.dtype)
        assert_close(block @ v, matrix @ v)
        assert_close(block.solve(v, damping), torch.linalg.solve(damped(matrix, damping), v))


def load_stored(name, weights_only=True):
    return torch.load(Path(__file__).parent / "stored" / name, torch.get_default_device(), weights_only=weights_only)


def hook_counts(model):
    return [(len(part._forward_pre_hooks), len(part._forward_hooks)) for part in model.modules()]


def run(model, *chosen):
    x, y = batch()
    with extract(*chosen):
        sample_losses(model(x), y).sum().backward()


def fail_once(error):
    pending = [error]

    def fail(*arguments):
        if pending:
            raise pending.pop()

    return fail


SEQUENCE_LAYERS = {
    "LSTM": lambda **option: Net(lambda self, h: self.f(h)[0], f=nn.LSTM(4, 4, **option)),
    "GRU": lambda **option: Net(lambda self, h: self.f(h)[0], f=nn.GRU(4, 4, **option)),
    "attention": lambda **option: Net(lambda self, h: self.f(h, h, h)[0], f=nn.MultiheadAttention(4, 2, **option)),
    "encoder": lambda **option: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, **option),
}


def table_rows(report):
    return {row[0]: row[1:] for row in (re.split(r"\s{2,}", line) for line in str(report).splitlines())}


class OpaqueLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return gradient @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)


def with_rule(rule):
    """Return a new class of linear layer that is fast only by the given rule."""

    class Custom(nn.Linear):
        def forward(self, x):
            return OpaqueLinear.apply(x, self.weight, self.bias)

    assert register_rule(Custom)(rule) is rule
    return Custom
