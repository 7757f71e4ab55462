"""Adam that takes the noise's variance from its second moment."""

import copy

import pytest
import torch
from torch.testing import assert_close

from curvext import UnsupportedError
from curvext.privacy import CorrectedAdam
from test.privacy.support import MAX_NORM, flat_grad, private
from test.privacy.tiny import gpt2, texts, trainer_for, weights
from test.support import mlp, sample_losses


def take_step(model, engine, optimizer):
    x = torch.randn(6, model[0].in_features)
    engine.backward(sample_losses(model(x), torch.randint(2, (6,))))
    optimizer.step()


def test_it_follows_its_formula_while_the_noise_changes(float64):
    model = mlp()
    optimizer = CorrectedAdam(model.parameters(), lr=0.1, betas=(0.5, 0.8), weight_decay=0.3, floor=0.2)
    engine, _ = private(model, optimizer, batch_size=4)
    gradients, variances = [], []
    for multiplier in (1.0, 0.2, 2.0):
        before, engine.noise_multiplier = weights(model), multiplier
        take_step(model, engine, optimizer)
        gradients.append(flat_grad(model))
        variances.append((multiplier * MAX_NORM / 4) ** 2)

        ages = torch.arange(len(gradients)).flip(0)
        first, second = (beta**ages / (beta**ages).sum() for beta in (0.5, 0.8))
        mean, square = first @ torch.stack(gradients), second @ torch.stack(gradients).square()
        noise = second @ torch.tensor(variances)
        assert 0 < (square - noise < 0.2 * noise).sum() < len(square)
        expected = 0.97 * before - 0.1 * mean / ((square - noise).clamp(min=0.2 * noise).sqrt() + 1e-8)
        assert_close(weights(model), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_without_noise_it_is_adamw(dtype):
    ours = torch.randn(5, dtype=dtype, requires_grad=True)
    theirs = copy.deepcopy(ours)
    optimizers = CorrectedAdam([ours], 0.1, weight_decay=0.1), torch.optim.AdamW([theirs], 0.1, weight_decay=0.1)
    optimizers[0].noise_deviation = 0.0
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs)


def test_a_state_dict_continues_the_run():
    model = mlp()
    engine, optimizer = private(model, CorrectedAdam(model.parameters()), noise_multiplier=1.0)
    take_step(model, engine, optimizer)
    twin = mlp()
    twin.load_state_dict(model.state_dict())
    resumed = CorrectedAdam(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    take_step(model, engine, optimizer)
    for p, source in zip(twin.parameters(), model.parameters()):
        p.grad = source.grad
    resumed.noise_deviation = MAX_NORM
    resumed.step()
    assert_close(weights(twin), weights(model))


@pytest.mark.no_default_device
def test_the_trainer_tells_it_the_noise(tmp_path, trainers_on_the_device):
    options = {"optimizer_cls_and_kwargs": (CorrectedAdam, {"lr": 0.01}), "noise_multiplier": 3.0, "max_norm": 0.5}
    trainer = trainer_for(gpt2(), texts(), tmp_path, **options)
    trainer.train()
    assert trainer.optimizer.optimizer.noise_deviation == 3.0 * 0.5 / 6


def test_it_needs_an_engine():
    with pytest.raises(UnsupportedError, match="PrivacyEngine"):
        CorrectedAdam(mlp().parameters()).step()


@pytest.mark.parametrize("options", [{"lr": -1.0}, {"betas": (0.9, 1.0)}, {"floor": 0.0}, {"eps": float("nan")}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CorrectedAdam(mlp().parameters(), **options)
