"""Clipping needs all norms before any sum, and still keeps what checkpointing saves."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from curvext import UnsupportedError, extend, extract
from curvext.extensions import ClippedGrad
from test.problems.base import Net
from test.support import assert_statistics_are_right, by_owner, silent, wait_for_backward_thread

pytestmark = [pytest.mark.usefixtures("float64"), silent]

SHAPE = (3, 2, 16)  # So few positions that a layer's gradients are held as their factors.


def stack(depth, checkpointed=True):
    def body(m, h):
        for block in m.blocks:
            h = h + (checkpoint(block, h, use_reentrant=False) if checkpointed else block(h))
        return h

    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 16)) for _ in range(depth))
    return extend(Net(body, blocks=nn.ModuleList(blocks)))


@pytest.mark.parametrize("n", [3, 12], ids=["factors held", "two passes"])
def test_the_clipped_sum_under_checkpointing_with_dropout(n):
    model, x = stack(2), torch.randn(n, *SHAPE[1:])

    def forward():
        torch.manual_seed(1)
        return by_owner(model(x))

    assert_statistics_are_right(model, forward)


def activations_alive_at_the_first_layer(model, n):
    counts, size = [], n * SHAPE[1] * SHAPE[2]

    def count(gradient):
        tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and item.numel() % size == 0)
        counts.append(sum({tensor.untyped_storage().data_ptr(): tensor.numel() // size for tensor in tensors}.values()))

    model.blocks[0][0].weight.register_hook(count)
    wait_for_backward_thread()
    gc.collect()
    with extract(ClippedGrad(1.0)):
        model(torch.randn(n, *SHAPE[1:])).square().sum().backward()
    return counts[0]


def test_a_checkpointed_block_keeps_nothing_alive_once_it_is_done():
    """Without checkpoints, the factors of each layer wait for the norms."""
    growth = {
        checkpointed: activations_alive_at_the_first_layer(stack(6, checkpointed), 12)
        - activations_alive_at_the_first_layer(stack(2, checkpointed), 12)
        for checkpointed in (False, True)
    }
    assert growth[False] >= 4 * 3
    assert growth[True] <= 0


def test_a_hook_that_enlarges_gradients_cannot_break_the_bound_in_silence():
    model = stack(2)
    output = model(torch.randn(12, *SHAPE[1:]))
    output.register_hook(lambda gradient: 3 * gradient)
    with pytest.raises(UnsupportedError, match="would not keep its bound"), extract(ClippedGrad(1.0)):
        output.square().sum().backward()
