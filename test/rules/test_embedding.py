"""An embedding's options that change its gradient but not its output."""

import pytest
import torch
from torch import nn

from curvext import extend
from test.support import N, assert_grad_batch_is_right, mlp, sample_losses

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_gradients_scaled_by_frequency_in_the_whole_batch(padding_idx):
    model = extend(nn.Sequential(nn.Embedding(5, 4, padding_idx, scale_grad_by_freq=True), mlp()))
    assert_grad_batch_is_right(model, sample_losses(model(torch.randint(5, (N, 3))), torch.randint(3, (N, 3))))
