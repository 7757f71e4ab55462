"""Weighted batches against one big batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from curvext import UnsupportedError, linear_cross_entropy
from curvext._engine.drivers.datasets.passes import Data
from test.devices import require_float64
from test.engine.drivers.problems import cut
from test.problems.base import Net

require_float64()

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
CUTS = {"uneven": [5, 2, 4, 1], "ignored first": [1, 6, 5], "single samples": [1] * 12}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


@pytest.fixture
def x(model):
    return torch.randn(12, 4, dtype=torch.float64)


def classes():
    return torch.tensor([0, 2, 1, 1, 0, 2, 2, 0, 1, 2, 2, 1])


def some_ignored():
    return classes().index_fill(0, torch.tensor([0, 3, 5, 6]), -100)


def soft():
    return torch.rand(12, 3, dtype=torch.float64).softmax(1)


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def decay(model):
    return 1e-7 * sum(param.square().sum() for param in model.parameters())


def gradient(loss, model):
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))


def combine(model, loss_fn, batches, **keywords):
    """The loss and the gradient over all batches."""
    shares = []
    totals = Data(model, loss_fn, batches, **keywords).run(
        lambda forward: gradient(forward(), model), lambda result, weight: shares.append(weight * result), "Gradient"
    )
    return totals.loss, sum(shares) / totals.divisor


def assert_combines_to(loss, model, loss_fn, batches, tol=1e-8, **keywords):
    expected = loss.item(), gradient(loss, model)
    torch.testing.assert_close(combine(model, loss_fn, batches, **keywords), expected, rtol=tol, atol=tol)


LOSSES = {
    "cross-entropy": (nn.CrossEntropyLoss(), classes),
    "summed": (nn.CrossEntropyLoss(reduction="sum"), some_ignored),
    "ignored labels": (nn.CrossEntropyLoss(), some_ignored),
    "class weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS), some_ignored),
    "smoothing": (nn.CrossEntropyLoss(label_smoothing=0.2), some_ignored),
    "smoothing and weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.2), some_ignored),
    "summed smoothing": (nn.CrossEntropyLoss(label_smoothing=0.2, reduction="sum"), some_ignored),
    "soft labels": (nn.CrossEntropyLoss(CLASS_WEIGHTS), soft),
    "mse": (nn.MSELoss(), soft),
    "summed mse": (nn.MSELoss(reduction="sum"), soft),
    "bce": (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), soft),
    "l1": (nn.L1Loss(), soft),
    "huber": (nn.HuberLoss(), soft),
    "margin": (nn.MultiMarginLoss(), classes),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), soft),
    "functional": (F.cross_entropy, some_ignored),
    "partial": (partial(F.cross_entropy, weight=CLASS_WEIGHTS), some_ignored),
    "scaled mean": (lambda out, y: 3 * F.cross_entropy(out, y) / 7, some_ignored),
    "scaled sum": (lambda out, y: F.cross_entropy(out, y, reduction="sum") / 5, some_ignored),
    "mean by hand": (lambda out, y: each(out, y).mean(), some_ignored),
    "sum over length": (lambda out, y: each(out, y).sum() / len(y), classes),
    "sum times inverse": (lambda out, y: torch.tensor(1 / len(y), dtype=out.dtype) * each(out, y).sum(), classes),
    "divided, then summed": (lambda out, y: (each(out, y) / len(y)).sum(), classes),
    "sum of row means": (lambda out, y: (out - y).square().mean(1).sum(), soft),
    "sum of column means": (lambda out, y: (out - y).square().mean(0).sum(), soft),
    "masked mean": (lambda out, y: each(out, y).sum() / (y >= 0).sum(), some_ignored),
    "clamped masked mean": (lambda out, y: each(out, y).sum() / (y >= 0).sum().clamp(min=1), some_ignored),
    "padded masked mean": (lambda out, y: each(out, y).sum() / ((y >= 0).sum().double() + 1e-9), some_ignored),
    "mean of a selection": (lambda out, y: each(out, y)[y >= 0].mean(), some_ignored),
    "two means": (lambda out, y: F.cross_entropy(out, y) + 0.1 * out.square().mean(), classes),
}


@pytest.mark.parametrize("sizes", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("name", LOSSES)
def test_batches_equal_one_big_batch(model, x, name, sizes):
    loss_fn, make_targets = LOSSES[name]
    y = make_targets()
    assert_combines_to(loss_fn(model(x), y), model, loss_fn, iter(cut(x, y, sizes)))


def test_weight_decay_beside_a_mean_counts_once(model, x):
    def loss_fn(out, y):
        return F.cross_entropy(out, y) + 1e6 * decay(model)

    y = some_ignored()
    assert_combines_to(loss_fn(model(x), y), model, loss_fn, cut(x, y, CUTS["ignored first"]))


UNCOMBINABLE = {
    "root of a mean": lambda model, out, y: each(out, y).mean().sqrt(),
    "maximum": lambda model, out, y: each(out, y).max(),
    "centred logits": lambda model, out, y: F.cross_entropy(out - out.mean(0), y),
    "centred targets": lambda model, out, y: F.mse_loss(out[:, 0], y - y.double().mean()),
    "coupled samples": lambda model, out, y: (out - out.mean(0)).square().mean(),
    "hidden count": lambda model, out, y: (each(out, y) * ((y >= 0) / (y >= 0).sum())).sum(),
    "hidden fraction": lambda model, out, y: (each(out, y) * ((y >= 0) / (y >= 0).double().mean())).mean(),
    "fraction": lambda model, out, y: each(out, y).mean() / (y >= 0).double().mean(),
    "count less one": lambda model, out, y: each(out, y).sum() / (len(y) - 1),
    "different counts": lambda model, out, y: F.cross_entropy(out, y) + 1e-7 * out.square().mean(),
    "mean plus sum": lambda model, out, y: F.cross_entropy(out, y) + 1e-7 * out.square().sum(),
    "sum plus decay": lambda model, out, y: each(out, y).sum() + decay(model),
}


@pytest.mark.parametrize("name", UNCOMBINABLE)
def test_a_loss_that_no_weights_are_known_for_is_refused_unless_the_batch_is_alone(model, x, name):
    loss_fn, y = partial(UNCOMBINABLE[name], model), some_ignored()
    with pytest.raises(UnsupportedError, match="reduction='sum'"):
        combine(model, loss_fn, cut(x, y, [8, 4]))
    assert_combines_to(loss_fn(model(x), y), model, loss_fn, [(x, y)])


def test_a_scaled_sum_that_starts_at_zero_is_not_taken_for_an_empty_mean(model, x):
    y = torch.cat([model(x[:6]).detach(), soft()[6:]])
    with pytest.raises(UnsupportedError, match="formula differs"):
        combine(model, lambda out, y: 3 * F.mse_loss(out, y, reduction="sum"), cut(x, y, [6, 6]))


def test_a_normalization_that_only_a_later_batch_reveals_is_refused(model, x):
    y = classes().index_fill(0, torch.tensor([10]), -100)
    with pytest.raises(UnsupportedError, match="parts"):
        combine(model, partial(UNCOMBINABLE["hidden fraction"], model), cut(x, y, [6, 6]))


@pytest.mark.parametrize(
    ("loss_fn", "reduction"),
    [
        (lambda out, y: each(out, y).sum().exp().log(), "sum"),
        (lambda out, y: each(out, y).mean().exp().log(), "mean"),
        (lambda out, y: (each(out, y) * ((y >= 0).double() / (y >= 0).sum())).sum(), lambda x, y: (y >= 0).sum()),
    ],
)
def test_a_declared_reduction_is_followed(model, x, loss_fn, reduction):
    y = some_ignored()
    assert_combines_to(loss_fn(model(x), y), model, loss_fn, cut(x, y, CUTS["uneven"]), reduction=reduction)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()),
        lambda out, y: F.cross_entropy(out.mT, y, CLASS_WEIGHTS, label_smoothing=0.1),
        lambda out, y: (each(out.mT, y).sum(1) / (y >= 0).sum(1)).mean(),
    ],
    ids=["flattened", "classes first", "mean of sequence means"],
)
def test_sequences_of_varying_length_equal_one_padded_batch(model, loss_fn):
    x, y = torch.randn(6, 7, 4, dtype=torch.float64), torch.randint(3, (6, 7))
    y[torch.arange(7) >= torch.tensor([2, 3, 7, 1, 4, 5])[:, None]] = -100
    batches = [(x[:2, :3], y[:2, :3]), (x[2:5], y[2:5]), (x[5:, :5], y[5:, :5])]
    assert_combines_to(loss_fn(model(x), y), model, loss_fn, batches)


def test_a_language_model_that_computes_its_own_loss():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=11, n_positions=6, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.randint(11, (5, 6))
    labels = ids.masked_fill(torch.arange(6) >= torch.tensor([6, 3, 1, 4, 2])[:, None], -100)
    batches = [
        (transformers.BatchEncoding({"input_ids": i, "labels": y}), None) for i, y in cut(ids, labels, [2, 1, 2])
    ]
    assert_combines_to(model(ids, labels=labels).loss, model, lambda out, _: out.loss, batches, tol=1e-5)


def test_a_loss_on_input_derivatives(model, x):
    def loss_fn(out, points):
        return torch.autograd.grad(out.sum(), points, create_graph=True)[0].square().mean()

    batches = [(points, points) for points in x.requires_grad_().split([7, 5])]
    assert_combines_to(loss_fn(model(x), x), model, loss_fn, batches)


def test_dicts_tuples_and_a_loaders_lists_reach_the_model(x):
    model, y = nn.Bilinear(4, 2, 3).double(), classes()
    z = torch.randn(12, 2, dtype=torch.float64)
    for pack in (lambda a, b: (a, b), lambda a, b: {"input2": b, "input1": a}):
        loader = DataLoader([(pack(a, b), label) for a, b, label in zip(x, z, y)], batch_size=5)
        assert_combines_to(F.cross_entropy(model(x, z), y), model, lambda out, y: each(out, y).mean(), loader)


def calls_of(model):
    sizes = []
    model.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    return sizes


@pytest.mark.parametrize(
    ("loss_fn", "make_targets"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), some_ignored),
        (lambda out, y: F.cross_entropy(out[:, :3].float(), y.clone()).double(), some_ignored),
        (lambda out, y: F.mse_loss(out.flatten(), y.flatten(), reduction="sum"), soft),
        (lambda out, y: each(out, y).mean(), some_ignored),
        (lambda out, y: linear_cross_entropy(out, CLASS_WEIGHTS.diag(), y), some_ignored),
    ],
)
def test_a_loss_that_ends_in_one_kernel_costs_one_call_of_the_model_for_each_batch(model, x, loss_fn, make_targets):
    y = make_targets()
    expected, sizes = loss_fn(model(x), y), calls_of(model)
    assert_combines_to(expected, model, loss_fn, cut(x, y, [5, 0, 3, 4]), tol=1e-6)
    assert sizes == [5, 3, 4]


def test_a_models_own_loss_needs_no_batch_axis(model, x):
    """As with the patches of a vision-language model, which come first here."""

    def forward(self, patches, input_ids, labels):
        return F.cross_entropy(self.f(patches)[input_ids].sum(1), labels)

    net, ids, y = Net(forward, f=model), torch.tensor([[0, 1], [2, 3], [4, 5]]), torch.tensor([0, 2, 1])
    batches = [
        {"patches": x[:4], "input_ids": ids[:2], "labels": y[:2]},
        {"patches": x[4:6], "input_ids": ids[:1], "labels": y[2:]},
    ]
    for reduction in None, "mean":
        assert_combines_to(net(x[:6], ids, y), net, lambda loss, _: loss, batches, reduction=reduction)


def test_experiments_take_no_larger_batch_and_spoil_no_graph(model, x):
    """RWKV rescales its weights in place whenever its mode has changed."""

    def rescale(module, _):
        module[2].weight.detach().mul_(1)

    loss_fn, y = LOSSES["masked mean"][0], some_ignored()
    expected, sizes, shares = gradient(loss_fn(model(x), y), model), calls_of(model), []
    model.register_forward_pre_hook(rescale)
    totals = Data(model, loss_fn, cut(x, y, [8, 4])).run(
        lambda forward: forward(), lambda loss, weight: shares.append(weight * gradient(loss, model)), "Gradient"
    )
    torch.testing.assert_close(sum(shares) / totals.divisor, expected)
    assert max(sizes) == 8


def test_a_models_own_contrastive_loss_is_refused(model, x):
    def forward(self, x):
        return F.cross_entropy(self.f(x) @ self.f(x.flip(1)).T / 0.5, torch.arange(len(x)))

    with pytest.raises(UnsupportedError, match="parts"):
        combine(Net(forward, f=model), lambda loss, _: loss, cut(x, classes(), 6))


def test_dropout_does_not_disturb_the_weights_and_modes_are_restored(model, x):
    model.append(nn.Dropout(0.5))
    model[0].eval()
    weights = []
    data = Data(model, lambda out, y: each(out, y).mean(), cut(x, classes(), [7, 5]))
    data.run(lambda forward: forward(), lambda _, weight: weights.append(weight), "Loss")
    assert weights == [7, 5]
    assert [layer.training for layer in model] == [False, True, True, True]


def test_batch_statistics_get_a_warning_and_stay_as_they_were(model, x):
    norm = nn.BatchNorm1d(3).double()
    with pytest.warns(UserWarning, match="Batch norm '3' is in training mode"):
        combine(model.append(norm), lambda out, y: each(out, y).mean(), cut(x, classes(), [10, 2]))
    assert norm.num_batches_tracked == 0
    assert not norm.running_mean.any()


def test_batches_move_to_the_models_device(x):
    class Seen(Exception):
        pass

    def loss_fn(out, y):
        raise Seen(out.device, y["labels"].device)

    with pytest.raises(Seen, match="meta.*meta"):
        combine(nn.Linear(4, 3, device="meta").double(), loss_fn, [(x, {"labels": classes()})])


def test_progress_counts_batches(model, x, capsys):
    loader = DataLoader(TensorDataset(x, classes()), batch_size=4)
    combine(model, F.cross_entropy, loader)
    assert not capsys.readouterr().err
    combine(model, F.cross_entropy, loader, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_bad_input_is_explained(model, x):
    y = classes()
    with pytest.raises(TypeError, match=r"one batch as `\[\(x, y\)\]`"):
        combine(model, F.cross_entropy, (x, y))
    with pytest.raises(ValueError, match=r"scalar tensor, got shape \(12,\)"):
        combine(model, each, [(x, y)])
    with pytest.raises(ValueError, match="`reduction` must be"):
        combine(model, F.cross_entropy, [(x, y)], reduction="none")
    with pytest.raises(ValueError, match="not negative"):
        combine(model, F.cross_entropy, cut(x, y, 6), reduction=lambda x, y: -1)
    with pytest.raises(ValueError, match="divides by zero"):
        combine(model, F.cross_entropy, cut(x, some_ignored(), 1), reduction="mean")
    for nothing in ([], [(x, torch.full_like(y, -100))], cut(x, torch.full_like(y, -100), 6)):
        with pytest.raises(ValueError, match="no sample that counts"):
            combine(model, F.cross_entropy, nothing)
