"""With a `GradScaler`, results are those of the unscaled loss, and `.grad` stays scaled."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract
from curvext.extensions import KFAC, BatchGrad, DiagGGNExact
from test.support import as_tensor, batch, every_extension, mlp, name_of, sample_losses

SCALE = 2.0**12


@pytest.mark.parametrize("extension", every_extension(), ids=name_of)
@pytest.mark.parametrize("enabled", [True, False])
def test_results_are_unscaled_and_grad_is_not(enabled, extension, device):
    scaler, found = torch.amp.GradScaler(device, SCALE, enabled=enabled), []
    for given in None, scaler:
        torch.manual_seed(0)
        model, (x, y) = extend(mlp()), batch()
        loss = sample_losses(model(x), y).mean()
        with extract(extension, scaler=given):
            (scaler.scale(loss) if given else loss).backward()
        factor = SCALE if given and enabled else 1
        found.append([(p.grad / factor, as_tensor(p, extension)) for p in model.parameters()])
    assert_close(*found)


def test_a_gradient_that_autograd_is_handed_stays_scaled(device):
    layer, x = extend(nn.Conv1d(64, 128, 2)), torch.randn(4, 64, 129)
    scaler = torch.amp.GradScaler(device, SCALE)
    (expected,) = torch.autograd.grad(layer(x).square().mean(), layer.weight)
    with extract(BatchGrad(), scaler=scaler):
        scaler.scale(layer(x).square().mean()).backward()
    assert_close([layer.weight.grad / SCALE, layer.weight.grad_batch.sum(0)], [expected] * 2)


def test_scaling_rescues_what_float16_would_round_to_zero(device):
    model, (x, y), scaler, found = extend(mlp()), batch(), torch.amp.GradScaler(device, 2.0**40), []
    for given in None, scaler:
        with torch.autocast(device, torch.float16, enabled=bool(given)):
            loss = 1e-12 * sample_losses(model(x).float(), y).sum()
        with extract(BatchGrad(), DiagGGNExact(), scaler=given):
            (scaler.scale(loss) if given else loss).backward()
        found.append([1e12 * model[0].weight.grad_batch, 1e12 * model[0].weight.diag_ggn_exact])
    assert_close(*found, rtol=2e-2, atol=2e-3)


def test_a_step_that_overflows_is_left_for_the_scaler_to_skip(device):
    model, scaler = extend(mlp()), torch.amp.GradScaler(device)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), model[0].weight.clone()
    with extract(BatchGrad(), KFAC(), scaler=scaler):
        scaler.scale((model(batch()[0]) * torch.inf).logsumexp(1).sum()).backward()
    scaler.step(optimizer)
    assert torch.equal(model[0].weight, before)
    assert not model[0].weight.grad_batch.isfinite().all()


def test_a_number_is_no_scaler():
    with pytest.raises(TypeError, match="GradScaler"):
        extract(BatchGrad(), scaler=SCALE)
