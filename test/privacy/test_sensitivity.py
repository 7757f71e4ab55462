"""The property that the guarantee rests on: a sample moves the sum by at most `max_norm`."""

import zlib
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from curvext import UnsupportedError
from test import devices
from test.privacy.support import CLIPPINGS, clipped, private, released
from test.problems import PROBLEMS, build
from test.support import trainable

pytestmark = [pytest.mark.no_default_device, pytest.mark.filterwarnings("ignore::curvext.SlowPathWarning")]
HOSTILE = [1.0, 0.0, 1e-30, 1e4, 1e18, 1e30, -3e38, torch.inf, -torch.inf, torch.nan]


def test_each_problem_gives_its_clipped_sum(trial, request):
    """The losses are linear in the predictions, with the slopes of the problem's own."""
    reference, problem = trial.reference, trial.problem
    if (name := request.node.callspec.id) == "log_softmax_inside_the_model":
        pytest.skip("Its predictions are not what the model returns.")
    clipping = CLIPPINGS[zlib.crc32(name.encode()) % 3]
    limit = 0.9 * float(reference.gradients.norm(dim=1).mean()) or 1.0
    problem.model.zero_grad()
    engine, optimizer = private(problem.model, clipping=clipping, max_norm=limit)
    with devices.as_default():
        predictions = torch.cat([each.flatten() for each in problem.forward()[0]])
    owners = reference.owns.argmax(0).to(predictions.device)
    losses = predictions.new_zeros(problem.n).index_add(0, owners, predictions * reference.g.to(predictions))
    if name.endswith("count_as_data"):
        with pytest.raises(UnsupportedError, match="no gradient"):
            engine.backward(losses)
        return
    engine.backward(losses)
    expected = clipped(reference.split(reference.gradients).values(), clipping, limit)
    trial.compare({"sum": released(problem.model, optimizer).cpu()}, {"sum": expected})


@cache
def with_removable_samples(name):
    """Return the problem in float32 if a sample is one row of each input and of the output, and else None."""
    problem = build(PROBLEMS[name])
    problem.model.eval()
    if name.endswith("count_as_data"):  # It is refused.
        return None
    if problem.run or problem.batch_dim or problem.owners is not None or problem.n < 3:
        return None
    if not all(isinstance(x, torch.Tensor) and x.ndim and len(x) == problem.n for x in problem.inputs):
        return None
    try:
        output = problem.model(*(x[1:] for x in problem.inputs))
    except (AssertionError, IndexError, RuntimeError):  # The batch size is written into the model.
        return None
    if not isinstance(output, torch.Tensor) or output.shape[:1] != (problem.n - 1,):
        return None
    if not torch.equal(output, problem.model(*(x[1:] for x in problem.inputs))):  # It draws random numbers.
        return None
    problem.move(devices.chosen.type, float32=True)
    return problem


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(sorted(PROBLEMS)).filter(with_removable_samples),
    clipping=st.sampled_from(CLIPPINGS),
    max_norm=st.sampled_from([1e-3, 1.0]),
    removed=st.integers(0, 2),
    input_factor=st.sampled_from([1.0] * 5 + HOSTILE),
    loss_factor=st.sampled_from([1.0] * 5 + HOSTILE),
)
def test_adding_a_sample_moves_the_sum_by_at_most_max_norm(
    name, clipping, max_norm, removed, input_factor, loss_factor
):
    problem = with_removable_samples(name)
    inputs, factors = [x.clone() for x in problem.inputs], trainable(problem.model)[0].new_ones(problem.n)
    factors[removed] = loss_factor
    for x in filter(torch.is_floating_point, inputs):
        x[removed] *= input_factor
    engine, optimizer = private(problem.model, clipping=clipping, max_norm=max_norm)

    def total(rows):
        with devices.as_default():
            output = problem.model(*(x[rows] for x in inputs))
        engine.backward((output.reshape(len(rows), -1) - 1).square().sum(1) * factors[rows])
        return released(problem.model, optimizer)

    everyone = list(range(problem.n))
    without = total([n for n in everyone if n != removed])
    try:
        assert (total(everyone) - without).norm() <= max_norm * (1 + 1e-4)
    except UnsupportedError as refusal:
        assert "not finite" in str(refusal) and not problem.by_rule and input_factor * loss_factor != 1
