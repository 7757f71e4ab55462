"""What would void the guarantee is refused, and the batch so far is kept."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError, extend
from test.privacy.support import clipped_by_loop, private, released
from test.problems.base import Net
from test.support import Apply, Trilinear, batch, mlp, sample_losses

pytestmark = pytest.mark.usefixtures("float64")


def balancing(logits):
    """As for a router: the share of samples that chose each expert, times its mean probability."""
    return (F.one_hot(logits.argmax(1), 3).to(logits).mean(0) * logits.softmax(1).mean(0)).sum()


LOSSES = {
    "a mean": (lambda f, y: F.cross_entropy(f, y), "not a scalar"),
    "a column": (lambda f, y: sample_losses(f, y)[:, None], r"not \[6, 1\]"),
    "too few": (lambda f, y: sample_losses(f, y)[1:], "5 losses for the 6 samples"),
    "none": (lambda f, y: sample_losses(f, y)[:0], "0 losses for the 6 samples"),
    "too many": (lambda f, y: f.square().flatten(), "18 losses for the 6 samples"),
    "detached": (lambda f, y: sample_losses(f, y).detach(), "no graph"),
    "balancing": (lambda f, y: sample_losses(f, y) + 1e-6 * balancing(f), "mix"),
    "contrastive": (lambda f, y: sample_losses(f @ f.T, torch.arange(6)), "mix"),
    "divided by their sum": (lambda f, y: (each := sample_losses(f, y)) / each.sum(), "mix"),
    "a mean, spread out": (lambda f, y: F.cross_entropy(f, y).expand(6), "mix"),
    "a mean, in one place": (lambda f, y: F.cross_entropy(f, y) * torch.eye(6)[0], "mix"),
    "a neighbour's too": (lambda f, y: (each := sample_losses(f, y)) + each.roll(1), "mix"),
    "folded the wrong way": (lambda f, y: f.square().view(3, 6).sum(0), "mix"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses(loss):
    model, (x, y), (make, phrase) = mlp(), batch(), LOSSES[loss]
    expected = clipped_by_loop(model, sample_losses(model(x), y))
    engine, optimizer = private(model)
    engine.backward(sample_losses(model(x), y))
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=phrase):
            engine.backward(make(model(x), y))
    assert_close(released(model, optimizer), expected)


def test_a_loss_that_mixes_only_for_some_values():
    engine, _ = private(model := mlp())
    x, y = batch()
    engine.backward(torch.eye(6) @ sample_losses(model(x), y))
    with pytest.raises(UnsupportedError, match="mix"):
        engine.backward(torch.ones(6, 6).tril() @ sample_losses(model(x), y))


MODELS = {
    "batch norm": (lambda: mlp(nn.BatchNorm1d(5)), "batch norm"),
    "batch norm on the input": (lambda: nn.Sequential(nn.BatchNorm1d(4, affine=False), mlp()), "batch norm"),
    "batch norm without statistics": (
        lambda: nn.Sequential(nn.BatchNorm1d(4, affine=False, track_running_stats=False).eval(), mlp()),
        "batch norm",
    ),
    "running statistics": (
        lambda: mlp(
            nn.Sequential(nn.Unflatten(1, (1, 5)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten())
        ),
        "running statistics",
    ),
    "a renormed embedding": (
        lambda: nn.Sequential(Apply(lambda x: x.argmax(1)), nn.Embedding(4, 3, max_norm=1.0)),
        "rescales the rows",
    ),
    "scaling by frequency": (
        lambda: nn.Sequential(Apply(lambda x: x.argmax(1)), nn.Embedding(4, 3, scale_grad_by_freq=True)),
        "scale_grad_by_freq",
    ),
    "a mean over the batch": (lambda: mlp(Apply(lambda h: h - h.mean(0))), "mixes"),
    "a trip through a list": (lambda: nn.Sequential(Apply(lambda x: torch.tensor(x.tolist())), mlp()), "only assumed"),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    (make, phrase), (x, y) = MODELS[name], batch()
    engine, optimizer = private(model := make())
    with pytest.raises(UnsupportedError, match=phrase):
        engine.backward(sample_losses(model(x), y))
    assert not released(model, optimizer).any()


def test_batch_norm_with_stored_statistics_is_fine():
    model, (x, y) = mlp(nn.BatchNorm1d(5)).eval(), batch()
    engine, optimizer = private(model)
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y)))


@pytest.mark.filterwarnings("ignore::curvext.SlowPathWarning")
@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_a_nan_that_would_drop_all_samples_on_the_slow_path(clipping):
    model, (x, y) = Net(lambda m, x: m.layer(x, x), layer=Trilinear(4, 4, 3)), batch()
    expected = clipped_by_loop(model, sample_losses(model(x[1:]), y[1:]), clipping)
    x[0] = torch.nan
    engine, optimizer = private(model, clipping=clipping)
    with pytest.raises(UnsupportedError, match="pieces of one sample"):
        engine.backward(sample_losses(model(x), y))
    for rows in (slice(1), slice(1, None)):
        engine.backward(sample_losses(model(x[rows]), y[rows]))
    assert_close(released(model, optimizer), expected)


def test_batches_of_two_sizes():
    engine, _ = private(model := mlp())
    x, y = batch()
    with pytest.raises(UnsupportedError, match="2 and 4 samples"):
        engine.backward(sample_losses(torch.cat([model(x[:2]), model(x[2:])]), y))


def test_the_losses_of_another_model():
    engine, _ = private(mlp())
    x, y = batch()
    with pytest.raises(UnsupportedError, match="the engine's model"):
        engine.backward(sample_losses(extend(mlp())(x), y))


def test_a_parameter_outside_the_model():
    model, stray = Net(None, inner=mlp()), {"params": [nn.Parameter(torch.ones(2))]}
    _, optimizer = private(model)
    optimizer.add_param_group(stray)
    for call in (optimizer.step, lambda: private(model, optimizer)):
        with pytest.raises(UnsupportedError, match="not the model's"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 0},
        {"max_norm": torch.inf},
        {"noise_multiplier": -1.0},
        {"noise_multiplier": torch.nan},
        {"noise_multiplier": None},
        {"epsilon": 1.0, "delta": 1e-5, "steps": 10},
        {"epsilon": 1.0, "noise_multiplier": None, "delta": 1e-5},
        {"delta": 1.0},
        {"batch_size": 101},
        {"dataset_size": 0},
        {"clipping": "layer"},
        {"accountant": "prv"},
    ],
    ids=str,
)
def test_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        private(mlp(), **options)


def test_undoing_an_earlier_pass_that_wrote_data_keeps_the_mode_and_the_weights():
    model, (x, y) = mlp(nn.BatchNorm1d(5)), batch()
    engine, _ = private(model)
    model(x)
    model.eval()[0].weight.data.fill_(0.5)
    with pytest.raises(UnsupportedError, match="running_mean"):
        engine.backward(sample_losses(model(x), y))
    assert not model[1].training and (model[0].weight == 0.5).all() and not model[1].running_mean.any()
