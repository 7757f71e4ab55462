"""`PrivacyEngine.compile` against clipping by plain autograd."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError
from test.engine.drivers.test_compile import Counting
from test.privacy.support import CLIPPINGS, clipped_by_loop, private, released
from test.support import batch, mlp, sample_losses

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error:The step runs eagerly")]


def warm(model, **options):
    """Return a compiled form that has its graph, with the optimizer and the back end."""
    (engine, optimizer), backend = private(model, **options), Counting()
    backward = engine.compile(sample_losses, backend=backend)
    for _ in range(2):
        backward(*batch())
    optimizer.step()
    return backward, optimizer, backend


@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_full_pieces_run_the_graph_and_the_rest_runs_eagerly(clipping):
    backward, optimizer, backend = warm(model := mlp(), clipping=clipping)
    expected = 0
    for rows in (slice(None), slice(None), slice(2), slice(2), slice(None)):
        x, y = (tensor[rows] for tensor in batch())
        losses = sample_losses(model(x), y)
        expected += clipped_by_loop(model, losses, clipping)
        assert_close(backward(x, y), losses.detach())
    assert_close(released(model, optimizer), expected)
    assert (backend.graphs, backend.calls) == (1, 4)


def test_a_gradient_that_is_not_finite_adds_nothing():
    backward, optimizer, _ = warm(model := mlp())
    x, y = batch()
    expected = clipped_by_loop(model, sample_losses(model(x[1:]), y[1:]))
    x[0, 0] = torch.nan
    backward(x, y)
    assert_close(released(model, optimizer), expected)


def test_refusals_outlast_the_compiling():
    x, y = batch()
    model = nn.Sequential(nn.BatchNorm1d(x.shape[1]).eval(), mlp())
    backward, optimizer, _ = warm(model)
    model.train()
    with pytest.raises(UnsupportedError, match="batch norm that mixes"):
        backward(x, y)
    private(model.eval(), optimizer)
    with pytest.raises(UnsupportedError, match="taken over"):
        backward(x, y)
