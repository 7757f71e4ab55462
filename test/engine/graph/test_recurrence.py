"""Recurrent layers stay fused, and are unrolled only by a pass that extracts."""

import copy
import warnings
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import SlowPathWarning, extend
from curvext._engine.graph import recurrence
from curvext._engine.samples.record import recurrent
from test.problems.base import Net
from test.support import assert_statistics_are_right, by_owner, silent

pytestmark = silent

# On a CPU, torch fuses just the LSTM in float32. A bidirectional layer takes the same route.
LAYERS = {
    "LSTM": lambda: nn.LSTM(3, 3, 2, batch_first=True),
    "bidirectional GRU": lambda: nn.GRU(3, 3, batch_first=True, bidirectional=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_plain_pass_never_unrolls(name):
    plain, x, found = LAYERS[name](), torch.randn(4, 5, 3), []
    for layer in plain, extend(copy.deepcopy(plain)):
        with patch.object(recurrence, "unroll", None), patch.object(recurrent, "unroll", None):
            output = layer(x)[0]
            found.append([output, *torch.autograd.grad(output.square().sum(), list(layer.parameters()))])
    assert_close(*found, rtol=0, atol=0)


# Each takes a layer and `[N, T, 3]`.
USES = {
    "the state carried on": lambda rnn, x: rnn(x[:, 2:], rnn(x[:, :2])[1])[0],
    "sample by sample": lambda rnn, x: torch.stack([rnn(row)[0] for row in x]),
    "several sequences for a sample": lambda rnn, x: rnn(x.reshape(-1, 2, 3))[0].reshape(len(x), -1),
    "on a sequence that all share": lambda rnn, x: x * rnn(torch.ones(1, 4, 3))[0][..., :3],
    "checkpointed": lambda rnn, x: checkpoint(rnn, x, use_reentrant=False)[0],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_pass_that_extracts_goes_by_rule(name, use):
    model = extend(Net(lambda m, x: USES[use](m.rnn, m.first(x)), first=nn.Linear(3, 3), rnn=LAYERS[name]()))
    x = torch.randn(4, 4, 3)
    assert_statistics_are_right(model, lambda: by_owner(model(x)))


def test_a_checkpoint_that_calls_no_module_finds_the_same_operations_again():
    rnn, x = LAYERS["bidirectional GRU"](), torch.randn(4, 4, 3)
    model = extend(Net(lambda m, x: checkpoint(m.rnn.forward, x, use_reentrant=False)[0], rnn=rnn))
    with warnings.catch_warnings(action="ignore", category=SlowPathWarning):  # On a device it stays fused.
        assert_statistics_are_right(model, lambda: by_owner(model(x)))
