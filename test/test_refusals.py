"""What cannot be had is refused with its cause and remedy, before anything changes."""

import copy
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import SlowPathWarning, UnsupportedError, disable, extend, extract
from curvext.extensions import (
    HMP,
    KFAC,
    KFLR,
    KFRA,
    PCHMP,
    BatchDiagGGNExact,
    BatchDiagHessian,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagGGNExact,
    DiagGGNMC,
    DiagHessian,
    EmpiricalKFAC,
    SqrtGGNExact,
    SqrtGGNMC,
)
from test.problems.base import Net
from test.support import (
    Apply,
    N,
    assert_grad_batch_is_right,
    assert_nothing_is_left_active,
    assert_works,
    batch,
    every_extension,
    ggn_diagonals,
    gradients_by_loop,
    mlp,
    name_of,
    refused,
    results,
    sample_losses,
    seeded_float64,  # noqa: F401
    trainable,
)

pytestmark = pytest.mark.filterwarnings("error::curvext.SlowPathWarning")


def assert_refused(model, loss, extension, *phrases, **options):
    with refused(model, *phrases), extract(extension, **options):
        loss.backward()


# Mixing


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


SEQUENCE_LAYERS = {
    "LSTM": lambda **option: Net(lambda self, h: self.f(h)[0], f=nn.LSTM(4, 4, **option)),
    "GRU": lambda **option: Net(lambda self, h: self.f(h)[0], f=nn.GRU(4, 4, **option)),
    "attention": lambda **option: Net(lambda self, h: self.f(h, h, h)[0], f=nn.MultiheadAttention(4, 2, **option)),
    "encoder": lambda **option: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, **option),
}


@pytest.mark.parametrize("steps", [2, N])
@pytest.mark.parametrize("place", ["first", "later"])
@pytest.mark.parametrize("layer", SEQUENCE_LAYERS)
def test_a_wrong_batch_first_is_refused_and_batch_dim_is_the_remedy(layer, place, steps):
    before = nn.Linear(4, 4) if place == "later" else nn.Identity()
    model = nn.Sequential(before, SEQUENCE_LAYERS[layer](batch_first=False), nn.Linear(4, 3))
    remedied, (x, y) = extend(copy.deepcopy(model), batch_dim=1), batch(steps)
    assert_refused(model, sample_losses(extend(model)(x), y).sum(), BatchGrad(), "mixes the samples", "batch_dim")
    assert_grad_batch_is_right(remedied, sample_losses(remedied(x.transpose(0, 1)).transpose(0, 1), y))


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


# Shapes and options


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss_fn",
    [
        F.mse_loss,
        extend(nn.MSELoss()),
        F.l1_loss,
        lambda f, t: (t - f).square().mean(),
        lambda f, t: F.mse_loss(f[:, 0], t[:, None]),
    ],
    ids=["function", "module", "l1", "by hand", "the other way round"],
)
def test_a_column_of_predictions_against_a_row_of_targets_is_refused(loss_fn):
    model = extend(nn.Linear(4, 1))
    assert_refused(model, loss_fn(model(batch()[0]), torch.randn(N)), BatchGrad(), "[N, 1] against [N]", "squeeze")


def test_as_many_outputs_as_samples_is_no_broadcast():
    model = extend(nn.Linear(4, N))
    assert_grad_batch_is_right(model, (model(batch()[0]) - torch.randn(N)).square().sum(1))


UNBATCHED = {
    "MLP": (mlp, (4,)),
    "square Linear": (lambda: nn.Linear(4, 4), (4,)),
    "Conv1d": (lambda: nn.Conv1d(3, 3, 2), (3, 4)),
    "Conv2d of one channel": (lambda: nn.Conv2d(1, 3, 2), (1, 4, 4)),
    "pooling, then Conv2d": (lambda: nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(3, 3, 1)), (3, 4, 4)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (4,)),
    "LSTM": (lambda: SEQUENCE_LAYERS["LSTM"](batch_first=True), (3, 4)),
    "a number": (lambda: nn.PReLU(), ()),
}


@pytest.mark.parametrize("kind", UNBATCHED)
def test_an_input_with_no_batch_axis_is_refused(kind):
    make, shape = UNBATCHED[kind]
    model = extend(make())
    assert_refused(model, model(torch.randn(shape)).square().sum(), BatchGrad(), "no batch axis")


def test_a_batch_dim_that_the_input_lacks_is_refused():
    model = extend(mlp(), batch_dim=2)
    assert_refused(model, model(batch()[0]).sum(), BatchGrad(), "no axis 2", "batch_dim")


@pytest.mark.parametrize("index", [N, -N - 1])
@pytest.mark.parametrize("extension", [BatchGrad, SqrtGGNExact, SqrtGGNMC], ids=name_of)
def test_a_subsampling_index_out_of_range_is_refused(extension, index):
    model, (x, y) = extend(mlp()), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, extension(subsampling=[0, index]), f"index {index} is out of range", "6 samples")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: extract(BatchGrad), TypeError, r"BatchGrad\(\), not the class"),
        (lambda: extract([BatchGrad()]), TypeError, "each as an argument"),
        (lambda: extract("grad_batch"), TypeError, "curvext.extensions"),
        (lambda: extract(KFAC(), KFAC(2)), ValueError, "both write 'kfac'"),
        (lambda: extract(extension_hook=True), TypeError, "extension_hook must be a function"),
        (lambda: extend(F.mse_loss), TypeError, "needs no extending"),
        (lambda: extend(mlp(), batch_dim="1"), TypeError, "batch_dim must be an integer"),
        (lambda: BatchGrad(subsampling=2), TypeError, "list of sample indices"),
        (lambda: BatchGrad(subsampling=[0.5]), TypeError, "list of sample indices"),
        (lambda: BatchGrad(subsampling=torch.tensor([True, False])), TypeError, "list of sample indices"),
        (lambda: DiagGGNMC(mc_samples=0), ValueError, "mc_samples must be a positive integer"),
        (lambda: KFAC(mc_samples=1.5), ValueError, "mc_samples must be a positive integer"),
        (lambda: KFLR(approx="exact"), ValueError, "'expand', 'reduce', 'backpack'"),
        (lambda: EmpiricalKFAC(max_dim=0), ValueError, "max_dim must be a positive integer"),
        (lambda: ClippedGrad(0), ValueError, "max_norm must be a positive number"),
        (lambda: ClippedGrad(float("nan")), ValueError, "max_norm must be a positive number"),
        (lambda: PCHMP(modify="square"), ValueError, "'clip' or 'abs'"),
    ],
)
def test_a_bad_option_is_rejected_where_it_is_given(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_batched_gradients_are_refused():
    model = extend(mlp())
    output = model(batch()[0])
    with refused(model, "is_grads_batched", "Loop"), extract(BatchGrad()):
        torch.autograd.grad(output, trainable(model), torch.ones(2, N, 3), is_grads_batched=True)


def test_complex_parameters_are_refused():
    model = extend(nn.Linear(4, 3, dtype=torch.complex128))
    assert_refused(model, model(batch()[0] + 0j).abs().sum(), BatchGrad(), "weight is complex", "Freeze")


# Results that cannot fit


@pytest.fixture
def one_gigabyte_free(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))


@pytest.mark.usefixtures("one_gigabyte_free")
@pytest.mark.parametrize(
    ("extension", "size", "remedy"),
    [
        (BatchGrad, "4,000.0 GB", "BatchL2Grad"),
        (BatchDiagGGNExact, "4,000.0 GB", "DiagGGNMC"),
        (BatchDiagHessian, "4,000.0 GB", "DiagHessian"),
        (SqrtGGNExact, "8,000.0 GB", "SqrtGGNMC"),
    ],
)
def test_a_result_that_cannot_fit_is_refused_with_its_size(extension, size, remedy):
    model, n = extend(nn.Embedding(250_000, 2)), 1_000_000
    loss = F.cross_entropy(model(torch.zeros(n, dtype=torch.long)), torch.zeros(n, dtype=torch.long))
    assert_refused(model, loss, extension(), size, "1.0 GB are free", remedy)


@pytest.mark.usefixtures("one_gigabyte_free")
def test_subsampling_makes_a_large_result_fit():
    model, ids = extend(nn.Embedding(250_000, 2)), torch.arange(10_000)
    with extract(BatchGrad(subsampling=[7])):
        model(ids).sum().backward()
    assert model.weight.grad_batch.nonzero().tolist() == [[0, 7, 0], [0, 7, 1]]


@pytest.mark.usefixtures("one_gigabyte_free")
def test_a_kronecker_factor_that_cannot_fit_is_refused():
    model = extend(nn.Linear(200_000, 1, bias=False))
    loss = model(torch.randn(2, 200_000)).square().sum()
    assert_refused(model, loss, KFAC(max_dim=10**6), "320.0 GB", "max_dim")


# Graphs that hide the model


def test_a_model_that_was_not_extended_is_refused():
    model, (x, y) = mlp(), batch()
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "No extended module", "extend(model)")


def test_extending_the_loss_alone_is_refused():
    model, (x, y) = mlp(), batch()
    assert_refused(model, extend(nn.CrossEntropyLoss())(model(x), y), BatchGrad(), "No extended module")


def test_extending_after_the_forward_pass_is_refused():
    model, (x, y) = mlp(), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(extend(model), loss, BatchGrad(), "before the forward pass")


def test_a_forward_pass_under_disable_is_refused():
    model, (x, y) = extend(mlp()), batch()
    with disable():
        loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, BatchGrad(), "disable()")
    assert_works(model)


@pytest.mark.parametrize("region", [slice(0, 1), slice(1, 3), slice(2, 3), slice(0, 3)], ids=str)
def test_reentrant_checkpointing_is_refused(region):
    def forward(self, x):
        inner = checkpoint(self.net[region], self.net[: region.start](x), use_reentrant=True)
        return self.net[region.stop :](inner)

    model, (x, y) = extend(Net(forward, net=mlp())), batch()
    assert_refused(model, F.cross_entropy(model(x.requires_grad_()), y), BatchGrad(), "use_reentrant=False")


def test_reentrant_checkpointing_round_the_whole_model_is_refused():
    model, (x, y) = extend(mlp()), batch()
    loss = F.cross_entropy(checkpoint(model, x.requires_grad_(), use_reentrant=True), y)
    assert_refused(model, loss, BatchGrad(), "use_reentrant=False")


class Recompute(torch.autograd.Function):
    """Checkpointing as reversible nets write it."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


@pytest.mark.parametrize("n", [1, N])
@pytest.mark.parametrize("also_called_plainly", [False, True])
def test_a_function_that_runs_its_own_backward_pass_is_refused(also_called_plainly, n):
    def forward(self, h):
        return Recompute.apply(self.f, self.f(h) if also_called_plainly else h)

    model, (x, y) = extend(mlp(Net(forward, f=nn.Linear(5, 5)))), batch(n=n)
    assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "calls backward() itself", "use_reentrant=False")


@pytest.fixture(params=["extend first", "compile first", "in place", "one layer"])
def compile_with(request):
    def compiled(backend):
        if request.param == "extend first":
            return torch.compile(extend(mlp()), backend=backend)
        if request.param == "compile first":
            return extend(torch.compile(mlp(), backend=backend))
        model = extend(mlp())
        (model if request.param == "in place" else model[2]).compile(backend=backend)
        return model

    yield compiled
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_compile_is_right_or_refused_and_the_remedy_works(compile_with, backend):
    model, (x, y) = compile_with(backend), batch()
    with torch.compiler.set_stance("force_eager"):
        expected = gradients_by_loop(sample_losses(model(x), y), trainable(model))
    try:
        with extract(BatchGrad()):
            sample_losses(model(x), y).sum().backward()
    except UnsupportedError:
        assert_refused(model, F.cross_entropy(model(x), y), BatchGrad(), "torch.compile")
    else:
        assert_close(results(trainable(model), "grad_batch"), expected)
    with torch.compiler.set_stance("force_eager"):
        assert_works(model)


def test_an_extended_model_compiles_without_graph_breaks():
    model, x = extend(mlp()), batch()[0]
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    torch.compiler.reset()
    assert_works(model)


# Curvature that does not exist


def attention(h):
    return F.scaled_dot_product_attention(*[h.view(-1, 1, 5, 1)] * 3).flatten(1)


def hessian_diagonal(loss, parameter):
    (slope,) = torch.autograd.grad(loss, parameter, create_graph=True)
    return gradients_by_loop(slope.flatten(), [parameter])[0].flatten(1).diagonal().view_as(parameter)


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian, HMP], ids=name_of)
def test_fused_attention_has_no_second_derivative(extension):
    model, (x, y) = extend(mlp(Apply(attention))), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, extension(), "module '1'", "second derivative", "sdpa_kernel(SDPBackend.MATH)")


def test_the_math_kernel_is_the_remedy_for_fused_attention():
    model, (x, y) = extend(mlp(Apply(attention))), batch()
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        expected = hessian_diagonal(F.cross_entropy(model(x), y), model[0].weight)
        with extract(DiagHessian()):
            F.cross_entropy(model(x), y).backward()
    assert_close(model[0].weight.diag_h, expected)


class OnceSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class NumpySine(OnceSine):
    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.detach().numpy() * ctx.saved_tensors[0].detach().cos().numpy())


NO_SECOND_DERIVATIVE = {
    "once_differentiable": OnceSine.apply,
    "through NumPy": NumpySine.apply,
    "cdist": lambda h: torch.cdist(h, torch.eye(5)),
}


@pytest.mark.parametrize("function", NO_SECOND_DERIVATIVE)
def test_without_a_second_derivative_the_hessian_is_refused_and_the_ggn_works(function):
    model, (x, y) = extend(mlp(Apply(NO_SECOND_DERIVATIVE[function]))), batch()
    with warnings.catch_warnings(action="ignore", category=SlowPathWarning):
        assert_refused(model, F.cross_entropy(model(x), y), DiagHessian(), "no second derivative", "module '1'")
    with extract(DiagGGNExact()):
        sample_losses(model(x), y).sum().backward()
    assert_close(results(trainable(model), "diag_ggn_exact"), ggn_diagonals(model(x), trainable(model)))


def test_a_loss_without_a_second_derivative_has_no_ggn():
    model = extend(mlp())
    assert_refused(model, OnceSine.apply(model(batch()[0])).sum(), DiagGGNExact(), "no second derivative", "OnceSine")


@pytest.mark.parametrize("extension", [SqrtGGNExact, SqrtGGNMC], ids=name_of)
def test_an_indefinite_loss_has_no_square_root(extension):
    model = extend(mlp())
    assert_refused(model, model(batch()[0]).sin().sum(), extension(), "indefinite", "DiagGGNExact")


def test_kfra_is_refused_outside_a_chain():
    model, (x, y) = extend(mlp(Net(lambda self, h: h + self.f(h), f=nn.Linear(5, 5)))), batch()
    assert_refused(model, F.cross_entropy(model(x), y), KFRA(), "KFRA", "chain", "KFLR")


def test_one_refused_extension_holds_back_the_others():
    model = extend(mlp())
    loss = model(batch()[0]).sin().sum()
    with refused(model, "indefinite"), extract(BatchGrad(), DiagGGNExact(), SqrtGGNExact()):
        loss.backward()


# Errors in the user's code


def fail_once(error):
    pending = [error]

    def fail(*arguments):
        if pending:
            raise pending.pop()

    return fail


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt], ids=name_of)
@pytest.mark.parametrize("place", ["forward", "pre-hook", "forward hook", "tensor hook", "parameter hook", "extension"])
def test_the_model_works_after_an_error(place, error):
    fail = fail_once(error)

    def layer(h):
        if place == "forward":
            fail()
        if place == "tensor hook":
            h.register_hook(fail)
        return h.tanh()

    model, (x, y) = extend(mlp(Apply(layer))), batch(2, n=4)
    register = {
        "pre-hook": model[2].register_forward_pre_hook,
        "forward hook": lambda hook: model.register_forward_hook(hook, prepend=True),
        "parameter hook": model[2].weight.register_hook,
    }
    register.get(place, id)(fail)
    with pytest.raises(error), extract(BatchGrad(), KFAC(), extension_hook=fail if place == "extension" else None):
        sample_losses(model(x), y).sum().backward()
    assert_works(model)
    assert_nothing_is_left_active()


@pytest.mark.parametrize("context", [torch.no_grad, disable], ids=["no_grad", "disable"])
def test_an_interrupted_forward_pass_leaves_nothing_for_the_next(context):
    fail = fail_once(KeyboardInterrupt)
    model = extend(mlp(Apply(lambda h: fail() or h)))
    with pytest.raises(KeyboardInterrupt):
        model(batch(n=2)[0])
    with context():
        model(batch(n=3)[0])
    assert_works(model)
    assert_nothing_is_left_active()


def test_a_model_that_catches_its_own_layers_error():
    def forward(self, x):
        try:
            return self.net(x.T)
        except RuntimeError:
            return self.net(x)

    assert_works(extend(Net(forward, net=mlp())))


def test_an_error_in_the_forward_pass_comes_alone():
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        extend(mlp())(torch.ones(2, 7))
    assert_nothing_is_left_active()


# The slow path


def with_bilinear():
    return extend(mlp(Net(lambda self, h: self.f(h, h.tanh()), f=nn.Bilinear(5, 5, 5))))


def test_the_slow_path_is_exact_and_warns_once_with_parameter_reason_and_remedy():
    model, (x, y) = with_bilinear(), batch()
    losses = sample_losses(model(x), y)
    expected = gradients_by_loop(losses, trainable(model)), ggn_diagonals(model(x), trainable(model))
    with pytest.warns(SlowPathWarning) as caught, extract(BatchGrad(), BatchL2Grad(), DiagGGNExact(), KFAC()):
        losses.sum().backward()
    (warning,) = caught
    assert warning.filename == __file__
    assert all(phrase in str(warning.message) for phrase in ("1.f.weight:", "no rule", "Bilinear", "register_rule"))
    assert "bias" not in str(warning.message)
    assert_close((results(trainable(model), "grad_batch"), results(trainable(model), "diag_ggn_exact")), expected)


def test_a_training_loop_shows_the_slow_path_warning_once():
    model = with_bilinear()
    with warnings.catch_warnings(record=True, action="default") as caught:
        for n in (3, 4, 5):
            with extract(BatchL2Grad()):
                model(batch(n=n)[0]).sum().backward()
    assert [warning.category for warning in caught] == [SlowPathWarning]


def test_a_frozen_parameter_without_a_rule_gives_no_warning():
    model = with_bilinear()
    model[1].f.weight.requires_grad_(False)
    assert_works(model)


def test_the_slow_path_warning_as_an_error_changes_nothing():
    model = with_bilinear()
    with pytest.raises(SlowPathWarning), extract(BatchGrad()):
        model(batch()[0]).sum().backward()
    assert all(p.grad is None and not vars(p) for p in model.parameters())


def test_curvature_in_complex_predictions_is_refused_and_the_remedy_works():
    def real_pairs(m, x):
        return m.a(x).view(-1, 2, 2)

    x, layer = batch()[0], nn.Linear(4, 4)
    model = extend(Net(lambda m, x: torch.view_as_complex(real_pairs(m, x)), a=layer))
    assert_refused(model, model(x).abs().square().sum(), DiagGGNExact(), "complex", "view_as_real")
    model.body = real_pairs
    with extract(DiagGGNExact()):
        torch.view_as_complex(model(x)).abs().square().sum().backward()
    assert_close(layer.bias.diag_ggn_exact, torch.full((4,), 2.0 * N))


def test_a_hinge_loss_that_broadcasts_a_column_against_a_row_is_refused():
    model, signs = extend(nn.Linear(4, 1)), torch.randn(N).sign()
    assert_refused(model, F.relu(1 - signs * model(batch()[0])).mean(), BatchGrad(), "squeeze")


def test_a_term_computed_under_disable_is_left_out_with_a_warning():
    model, (x, y) = extend(mlp()), batch()
    with disable():
        unrecorded = model(x + 1).square().sum()
    losses = sample_losses(model(x), y)
    expected = gradients_by_loop(losses, trainable(model))
    with pytest.warns(UserWarning, match="disable"), extract(BatchGrad()):
        (losses.sum() + unrecorded).backward()
    assert_close(results(trainable(model), "grad_batch"), expected)
