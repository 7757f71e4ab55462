"""Every way to run a backward pass gives the results of a loop over samples, and plain autograd's `.grad`."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing import assert_close

from curvext import backpack, extend, extract
from curvext.extensions import BatchGrad
from test.support import N, batch, both_orders, mlp, refused, results, sample_losses, trainable

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("error", "ignore:Using backward.. with create_graph=True"),
]


BACKWARD_CALLS = {
    "method": lambda loss, parameters: loss.backward(),
    "function": lambda loss, parameters: torch.autograd.backward(loss),
    "keywords": lambda loss, parameters: torch.autograd.backward(tensors=[loss], grad_tensors=[None]),
    "two halves": lambda loss, parameters: torch.autograd.backward([loss / 4, loss * 0.75]),
    "one root twice": lambda loss, parameters: torch.autograd.backward([loss, loss], [torch.tensor(0.5)] * 2),
    "one element": lambda loss, parameters: loss.view(1).backward(),
    "gradient edge": lambda loss, parameters: torch.autograd.backward(
        [get_gradient_edge(loss)], [torch.tensor(1.0)], inputs=parameters
    ),
    "inputs list": lambda loss, parameters: loss.backward(inputs=parameters),
    "inputs generator": lambda loss, parameters: loss.backward(inputs=iter(parameters)),
    "inputs dict": lambda loss, parameters: loss.backward(inputs={str(i): p for i, p in enumerate(parameters)}),
    "inputs edges": lambda loss, parameters: loss.backward(inputs=[get_gradient_edge(p) for p in parameters]),
    "create_graph": lambda loss, parameters: loss.backward(create_graph=True),
}


@pytest.mark.parametrize("call", BACKWARD_CALLS)
def test_ways_to_call_backward(step, call):
    loss = step.loss()
    with both_orders():
        BACKWARD_CALLS[call](loss, step.parameters)
    step.assert_results()
    step.assert_grad()


def test_autograd_grad_returns_the_gradients_and_leaves_grad_alone(step):
    loss = step.loss()
    with both_orders():
        returned = torch.autograd.grad(loss, step.model.parameters())
    step.assert_results()
    assert_close(list(returned), step.totals)
    assert results(step.parameters, "grad") == [None] * 4


def test_autograd_grad_with_a_dict_returns_a_dict(step):
    named = dict(step.model.named_parameters())
    try:
        torch.autograd.grad(step.loss(), named)
    except (TypeError, RuntimeError):
        pytest.skip("This torch takes no dict.")
    with both_orders():
        returned = torch.autograd.grad(step.loss(), named)
    step.assert_results()
    assert_close(returned, dict(zip(named, step.totals)))


def test_backpack_calls_no_hook_on_a_sequential():
    model, seen = extend(nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Linear(3, 2)))), []
    with backpack(BatchGrad(), extension_hook=seen.append):
        model(torch.randn(5, 4)).sum().backward()
    assert seen == [model[1][0], model[0]]


def test_no_extensions_is_a_plain_pass(step):
    with extract():
        step.loss().backward()
    step.assert_grad()
    assert not any(map(vars, step.parameters))


def test_a_pass_outside_the_context_leaves_no_results(step):
    with both_orders():
        loss = step.loss()
    loss.backward()
    step.assert_grad()
    assert not any(map(vars, step.parameters))


def test_backward_under_no_grad(step):
    loss = step.loss()
    with torch.no_grad(), both_orders():
        loss.backward()
    step.assert_results()


@pytest.mark.parametrize("factor", [2.5, -1.0, 0.0])
def test_an_explicit_gradient_on_the_loss_scales_the_results(step, factor):
    with both_orders():
        step.loss().backward(torch.tensor(factor))
    step.assert_results(factor)


def test_an_explicit_gradient_on_unreduced_losses_weights_the_samples(step):
    weights = torch.rand(N)
    with both_orders():
        (weights @ sample_losses(step.model(step.x), step.y)).backward()
    expected = results(step.parameters, "diag_ggn_exact")
    with both_orders():
        sample_losses(step.model(step.x), step.y).backward(weights)
    weighted = [torch.einsum("n,n...->n...", weights, g) for g in step.gradients]
    assert_close(results(step.parameters, "grad_batch"), weighted)
    assert_close(results(step.parameters, "diag_ggn_exact"), expected)


def test_torch_still_rejects_a_missing_or_misshapen_gradient(step):
    with both_orders():
        with pytest.raises(RuntimeError, match="only for scalar outputs"):
            step.model(step.x).backward()
        with pytest.raises(RuntimeError, match="Mismatch in shape"):
            step.model(step.x).backward(torch.ones(2))
        with pytest.raises(RuntimeError, match="does not require grad"):
            step.loss().detach().backward()
    assert not any(map(vars, step.parameters))


def test_torch_still_notices_an_input_changed_in_place(step):
    loss = step.loss()
    step.x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), extract(BatchGrad()):
        loss.backward()


def test_a_nan_stays_with_its_sample(step):
    step.x[2] = torch.nan
    with extract(BatchGrad()):
        step.loss().backward()
    others = torch.arange(N) != 2
    for parameter, expected in zip(step.parameters, step.gradients):
        assert parameter.grad_batch[2].isnan().all()
        assert_close(parameter.grad_batch[others], expected[others])


def test_batched_gradients_are_refused():
    model = extend(mlp())
    output = model(batch()[0])
    with refused(model, "is_grads_batched", "Loop"), extract(BatchGrad()):
        torch.autograd.grad(output, trainable(model), torch.ones(2, N, 3), is_grads_batched=True)
