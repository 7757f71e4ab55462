"""Mixing of samples is refused where a gradient crosses it, and counts as data elsewhere."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import (
    extend,
    extract,
)
from curvext.extensions import (
    KFAC,
    KFRA,
    BatchDiagGGNExact,
    BatchGrad,
    BatchL2Grad,
    DiagGGNExact,
    DiagGGNMC,
    SqrtGGNMC,
)
from test.problems.base import Net
from test.support import (
    SEQUENCE_LAYERS,
    Apply,
    N,
    assert_grad_batch_is_right,
    assert_refused,
    assert_works,
    batch,
    every_extension,
    gradients_by_loop,
    mlp,
    name_of,
    results,
    sample_losses,
    trainable,
)

pytestmark = pytest.mark.usefixtures("float64")


class CentreInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def add_first_row_to_second(h):
    h = h.clone()
    h[1] += h[0]
    return h


MIXING = {
    "centring": lambda h: h - h.mean(0),
    "centring with keepdim": lambda h: h - h.mean(0, keepdim=True),
    "the overall mean": lambda h: h - h.mean(),
    "the overall norm": lambda h: h / h.norm(),
    "the overall maximum": lambda h: h / h.abs().max(),
    "standard deviation": lambda h: h / h.std(0),
    "median": lambda h: h - h.median(0).values,
    "softmax": lambda h: h.softmax(0),
    "normalize": lambda h: F.normalize(h, dim=0),
    "cumsum": lambda h: h.cumsum(0),
    "a neighbour": lambda h: h + h.roll(1, 0),
    "the mirror image": lambda h: h * h.flip(0),
    "mixup": lambda h: 0.7 * h + 0.3 * h[torch.tensor([1, 0, 3, 2, 5, 4])],
    "the first sample": lambda h: h - h[0],
    "the first sample expanded": lambda h: h - h[:1].expand_as(h),
    "one pair only": add_first_row_to_second,
    "one feature only": lambda h: torch.cat([h[:, 1:], h[:, :1].mean(0).expand(len(h), 1)], 1),
    "a constant matrix": lambda h: torch.ones(len(h), len(h)).tril() @ h,
    "a sparse matrix": lambda h: torch.sparse.mm(torch.ones(len(h), len(h)).tril().to_sparse(), h),
    "Gram matrix": lambda h: h @ h.T @ h,
    "einsum": lambda h: torch.einsum("nd,md->nd", h, h),
    "cdist": lambda h: h + torch.cdist(h, h + 1).sum(1, keepdim=True),
    "attention": lambda h: F.scaled_dot_product_attention(*[h[None, None]] * 3)[0, 0],
    "pooling": lambda h: F.avg_pool1d(h.T, 3, 1, 1).T,
    "a wrong reshape": lambda h: h + h.reshape(-1, len(h)).T,
    "layer norm over all": lambda h: F.layer_norm(h, h.shape),
    "functional batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "ghost batch norm": lambda h: F.instance_norm(h.view(2, 3, -1).mT).mT.flatten(0, 1),
    "Fourier transform": lambda h: torch.fft.fft(h, dim=0).real,
    "QR": lambda h: torch.linalg.qr(h).Q,
    "group means": lambda h: h + h.new_zeros(2, h.shape[1]).index_add(0, torch.arange(N) % 2, h)[torch.arange(N) % 2],
    "only in backward": CentreInBackward.apply,
}


@pytest.mark.parametrize("extension", [BatchGrad, DiagGGNMC], ids=name_of)
@pytest.mark.parametrize("mixing", MIXING)
def test_mixing_is_refused(mixing, extension):
    model, (x, y) = extend(mlp(Apply(MIXING[mixing]))), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, extension(), "module '1'", "mixes the samples", "allow_coupling=True")


@pytest.mark.parametrize("mixing", ["centring", "mixup", "cumsum"])
def test_mixing_is_refused_in_float32(mixing):
    model, (x, y) = extend(mlp(Apply(MIXING[mixing])).float()), batch()
    assert_refused(model, F.cross_entropy(model(x.float()), y), BatchGrad(), "mixes the samples")


@pytest.mark.parametrize("mixing", ["centring", "a neighbour", "softmax", "the overall norm"])
@pytest.mark.parametrize("place", ["last", "between roots", "after tokens", "after a detach", "in one branch"])
def test_mixing_is_refused_wherever_it_is(place, mixing):
    mix, (x, y) = Apply(MIXING[mixing]), batch()
    model = {
        "last": lambda: extend(mlp().append(mix)),
        "between roots": lambda: nn.Sequential(extend(mlp()), mix, extend(nn.Linear(3, 3))),
        "after tokens": lambda: extend(nn.Sequential(Apply(lambda x: x.argmax(1)), nn.Embedding(4, 4), mix, mlp())),
        "after a detach": lambda: extend(nn.Sequential(nn.Linear(4, 4), Apply(torch.detach), mlp(mix))),
        "in one branch": lambda: extend(Net(lambda self, x: self.a(x) + self.b(x), a=mlp(), b=mlp(mix))),
    }[place]()
    assert_refused(model, F.cross_entropy(model(x), y), BatchL2Grad(), "mixes the samples")


@pytest.mark.parametrize("extension", every_extension(), ids=name_of)
def test_batch_norm_in_training_mode_is_refused(extension):
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5))), batch()
    phrases = "module '1' (BatchNorm1d)", "training mode", "eval()", "allow_coupling=True"
    assert_refused(model, F.cross_entropy(model(x), y), extension, *phrases)
    assert_works(model.eval())


def test_batch_norm_without_running_statistics_is_refused_in_eval_mode_too():
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5, track_running_stats=False)).eval()), batch()
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "module '1' (BatchNorm1d)", "GroupNorm")


def test_a_refused_graph_still_serves_a_plain_pass():
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5))), batch()
    expected = torch.autograd.grad(F.cross_entropy(model(x), y), trainable(model))
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, BatchGrad())
    assert_close(torch.autograd.grad(loss, trainable(model)), expected)


@pytest.mark.parametrize("by", ["a branch", "a matrix", "an index"])
def test_mixing_that_starts_at_a_later_step_is_refused_then(by):
    mixes = False

    def layer(h):
        matrix = torch.ones(N, N).tril() if mixes else torch.eye(N)
        if by == "a branch":
            return h + h.roll(int(mixes), 0)
        if by == "an index":
            return h + h[torch.arange(N).roll(int(mixes))]
        return matrix @ h

    model, (x, y) = extend(mlp(Apply(layer))), batch()
    assert_works(model)
    mixes = True
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "module '1'", "mixes the samples")
    mixes = False
    assert_works(model)


def test_mixing_behind_a_gate_that_starts_at_zero_is_refused():
    gated = Net(lambda self, h: h + self.gate * h.mean(0), gate=nn.Parameter(torch.zeros(())))
    model, (x, y) = extend(mlp(gated)), batch()
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "module '1'", "mixes the samples")


@pytest.mark.parametrize("steps", [2, N])
@pytest.mark.parametrize("place", ["first", "later"])
@pytest.mark.parametrize("layer", SEQUENCE_LAYERS)
def test_a_wrong_batch_first_is_refused_and_batch_dim_is_the_remedy(layer, place, steps):
    before = nn.Linear(4, 4) if place == "later" else nn.Identity()
    model = nn.Sequential(before, SEQUENCE_LAYERS[layer](batch_first=False), nn.Linear(4, 3))
    remedied, (x, y) = extend(copy.deepcopy(model), batch_dim=1), batch(steps)
    assert_refused(model, sample_losses(extend(model)(x), y).sum(), BatchGrad(), "mixes the samples", "batch_dim")
    assert_grad_batch_is_right(remedied, sample_losses(remedied(x.transpose(0, 1)).transpose(0, 1), y))


FUSED = {"LSTM": partial(nn.LSTM, 4, 2), "bidirectional GRU": partial(nn.GRU, 4, 1, bidirectional=True)}


@pytest.mark.parametrize("steps", [2, N])
@pytest.mark.parametrize("layer", FUSED)
def test_a_fused_first_layer_that_steps_through_the_samples_is_refused(layer, steps):
    """No gradient reaches its input, so only the layer's own layout shows the mixing."""
    model = extend(Net(lambda self, x: self.f(x)[0], f=FUSED[layer]()).float())
    x = torch.randn(N, steps, 4, dtype=torch.float32)
    assert_refused(model, model(x).square().sum(), BatchGrad(), "mixes the samples", "batch_dim")
    model.zero_grad()
    with extract(BatchGrad(), allow_coupling=True):
        model(x).square().sum().backward()
    for parameter in model.parameters():
        assert_close(parameter.grad_batch.sum(0), parameter.grad)


@pytest.mark.parametrize("layer", FUSED)
def test_kfra_refuses_a_fused_recurrent_layer(layer):
    model = extend(Net(lambda self, x: self.f(x)[0][:, -1], f=FUSED[layer](batch_first=True)).float())
    loss = F.cross_entropy(model(torch.randn(N, 3, 4, dtype=torch.float32)), torch.randint(2, (N,)))
    assert_refused(model, loss, KFRA(), "chain")


AS_DATA = {
    "before the first parameter": lambda: nn.Sequential(Apply(MIXING["centring"]), mlp()),
    "batch norm first": lambda: nn.Sequential(nn.BatchNorm1d(4), mlp()),
    "after frozen layers": lambda: nn.Sequential(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False), mlp()
    ),
    "detached mean": lambda: mlp(Apply(lambda h: h - h.mean(0).detach())),
    "detached neighbours": lambda: mlp(Apply(lambda h: h * h.detach().roll(1, 0))),
    "detached keys": lambda: mlp(Apply(lambda h: (h @ h.detach().T).softmax(1) @ h.detach())),
    "a mask from all samples": lambda: mlp(Apply(lambda h: h * (h > h.mean(0)))),
}


@pytest.mark.parametrize("input_requires_grad", [False, True])
@pytest.mark.parametrize("kind", AS_DATA)
def test_mixing_that_no_parameter_gradient_crosses_counts_as_data(kind, input_requires_grad):
    model, (x, y) = extend(AS_DATA[kind]()), batch()
    assert_grad_batch_is_right(model, sample_losses(model(x.requires_grad_(input_requires_grad)), y))


def test_mixing_below_the_chosen_inputs_counts_as_data():
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5))), batch()
    losses, chosen = sample_losses(model(x), y), trainable(model[1:])
    expected = gradients_by_loop(losses, chosen)
    with extract(BatchGrad()):
        losses.sum().backward(inputs=chosen)
    assert_close(results(chosen, "grad_batch"), expected)


def test_a_shuffle_inside_the_model_is_no_mixing_and_results_keep_the_input_order():
    order = torch.tensor([3, 0, 1, 5, 2, 4])
    model, (x, y) = extend(mlp(Apply(lambda h: h[order]))), batch()
    assert_grad_batch_is_right(model, sample_losses(model(x), y[order])[order.argsort()])


@pytest.mark.parametrize("mixing", ["batch norm", "centring", "softmax", "Gram matrix", "a neighbour"])
def test_allow_coupling_gives_each_samples_share_at_each_layer(mixing):
    middle = nn.BatchNorm1d(5) if mixing == "batch norm" else Apply(MIXING[mixing])
    model, (x, y) = extend(mlp(middle)), batch()
    activations, expected = [x], []
    for layer in model:
        activations.append(layer(activations[-1]))
    cotangents = torch.autograd.grad(F.cross_entropy(activations[-1], y), activations[1:], retain_graph=True)
    for layer, output, cotangent in zip(model, activations[1:], cotangents):
        expected += gradients_by_loop((output * cotangent).sum(1), trainable(layer)) if trainable(layer) else []
    with extract(BatchGrad(), allow_coupling=True):
        F.cross_entropy(model(x), y).backward()
    assert_close(results(trainable(model), "grad_batch"), expected)
    assert_close(results(trainable(model), "grad"), [g.sum(0) for g in expected])


def test_allow_coupling_changes_nothing_where_samples_do_not_mix():
    model, (x, y) = extend(mlp()), batch(2)
    assert_grad_batch_is_right(model, sample_losses(model(x), y), allow_coupling=True)


def test_a_model_that_pools_its_samples_is_refused():
    model = extend(mlp().append(Apply(lambda h: h.mean(0))))
    assert_refused(model, model(batch()[0]).square().sum(), BatchGrad(), "[3]", "no axis for the 6 samples")


COUPLED_LOSSES = {
    "InfoNCE": lambda a, b: F.cross_entropy(a @ b.T, torch.arange(N)),
    "InfoNCE by hand": lambda a, b: ((a @ b.T).logsumexp(1) - (a * b).sum(1)).mean(),
    "sigmoid pairs": lambda a, b: F.binary_cross_entropy_with_logits(a @ b.T, torch.eye(N)),
    "root of a mean": lambda a, b: F.mse_loss(a, b).sqrt(),
    "variance": lambda a, b: (a + b).var(0).sum(),
    "ranking": lambda a, b: F.softplus(a[:3] - b[3:]).mean(),
    "softmax over samples": lambda a, b: -(a + b).log_softmax(0)[0].sum(),
}


@pytest.mark.parametrize("extension", [DiagGGNExact, BatchDiagGGNExact, SqrtGGNMC, KFAC], ids=name_of)
@pytest.mark.parametrize("loss", COUPLED_LOSSES)
def test_a_loss_that_couples_samples_has_no_ggn_by_samples(loss, extension):
    model = extend(mlp())
    assert_refused(model, COUPLED_LOSSES[loss](model(batch()[0]), model(batch()[0])), extension(), "mixes the samples")


@pytest.mark.parametrize("loss", ["InfoNCE by hand", "root of a mean", "variance", "ranking"])
def test_a_loss_that_couples_samples_still_splits_its_gradient_at_the_predictions(loss):
    model = extend(mlp())
    views = model(batch()[0]), model(batch()[0])
    value = COUPLED_LOSSES[loss](*views)
    slopes = torch.autograd.grad(value, views, retain_graph=True)
    expected = gradients_by_loop(sum(f * g for f, g in zip(views, slopes)).sum(1), trainable(model))
    with extract(BatchGrad()):
        value.backward()
    assert_close(results(trainable(model), "grad_batch"), expected)
