"""A warm pass makes at most two transfers, whatever the depth and the number of columns."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from curvext import extend, extract
from curvext import extensions as ext
from curvext._engine.forms.kernels import memory
from curvext.optim import KFACPreconditioner
from curvext.privacy import PrivacyEngine
from test.support import batch, mlp, name_of, sample_losses

transformers = pytest.importorskip("transformers")


def cnn():
    blocks = (layer for _ in range(3) for layer in (nn.Conv2d(2, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.ReLU()))
    model, x, y = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(18, 3)), torch.randn(4, 2, 3, 3), torch.arange(4) % 3
    return model, lambda: F.cross_entropy(model(x), y)


def on_text(model):
    ids, mask = torch.randint(1, 9, (3, 5)), (torch.arange(5) < torch.tensor([[5], [3], [2]])).long()
    return model.eval(), lambda: model(input_ids=ids, attention_mask=mask, labels=ids.where(mask > 0, -100)).loss


def llama():
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    return on_text(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=3)))


def t5():
    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_heads": 2, "decoder_start_token_id": 0}
    return on_text(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, num_layers=2)))


EXTENSIONS = [ext.BatchGrad(), ext.BatchL2Grad(), ext.Variance(), ext.ClippedGrad(0.1), ext.ProjectedGrad(4)]
EXTENSIONS += [ext.DiagGGNMC(8), ext.KFAC(), ext.EmpiricalKFAC()]


@pytest.mark.parametrize("extension", EXTENSIONS, ids=name_of)
@pytest.mark.parametrize("make", [cnn, llama, t5])
def test_a_warm_pass(make, extension, transfers):
    model, forward = make()
    extend(model)
    for _ in range(3):
        with transfers() as counted, extract(extension):
            loss = forward()
            in_forward = counted.calls.copy()
            loss.backward()
    assert (counted.calls - in_forward).total() <= 2, counted


def test_a_private_piece(transfers):
    model, (x, y) = mlp(), batch(3)
    optimizer = torch.optim.SGD(model.parameters())
    engine = PrivacyEngine(model, optimizer, max_norm=1, noise_multiplier=1, batch_size=6, dataset_size=60)
    for _ in range(3):
        with transfers() as counted:
            engine.backward(sample_losses(model(x), y))
    assert counted.calls.total() <= 2, counted


@pytest.mark.parametrize("chunk", [2**20, 10], ids=["always masked", "masked if need be"])
def test_a_sample_that_is_not_finite_adds_nothing(chunk, device):
    def gradients(rows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        engine = PrivacyEngine(model, optimizer, max_norm=0.1, noise_multiplier=0, batch_size=6, dataset_size=60)
        with patch.dict(memory._CHUNK, {device: chunk}):
            engine.backward(sample_losses(model(x[rows]), y[rows]))
        optimizer.step()
        found = [p.grad.clone() for p in model.parameters()]
        optimizer.zero_grad()
        return found

    model, (x, y) = mlp(), batch(3)
    x[0] = torch.nan
    torch.testing.assert_close(gradients(slice(None)), gradients(slice(1, None)))


def test_the_preconditioner_with_a_scaler(transfers, device):
    model, (x, y), scaler, counts = mlp(), batch(), torch.amp.GradScaler(device), []
    preconditioner = KFACPreconditioner(model, update_every=2, scaler=scaler)
    for _ in range(4):
        model.zero_grad()
        with transfers() as counted:
            preconditioner.backward(F.cross_entropy(model(x), y))
        counts.append(counted.calls)
    assert counts[2].total() <= 3 and not counts[3], counts
