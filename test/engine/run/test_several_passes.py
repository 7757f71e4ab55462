"""Passes follow each other, and contexts nest, without a trace of one in the next."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import (
    extend,
    extract,
)
from curvext.extensions import (
    GGNMP,
    HMP,
    PCHMP,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagGGNExact,
    Variance,
)
from test.support import (
    N,
    Step,
    batch,
    both_orders,
    gradients_by_loop,
    mlp,
    name_of,
    results,
    sample_losses,
    trainable,
)
from test.trial import FIRST_ORDER

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


def test_each_pass_overwrites_the_results_while_grad_accumulates(step):
    loss = step.loss()
    with both_orders():
        loss.backward(retain_graph=True)
        first = results(step.parameters, "grad_batch")
        (2 * loss).backward(retain_graph=True)
        step.assert_results(2)
        (3 * loss).backward()
    step.assert_results(3)
    step.assert_grad(6)
    assert_close(first, step.gradients)


def test_one_context_object_serves_batches_of_any_size():
    model, context = extend(mlp()), extract(BatchL2Grad())
    for n in (5, 1, 3):
        x, y = batch(n=n)
        expected = gradients_by_loop(sample_losses(model(x), y), trainable(model))
        with context:
            sample_losses(model(x), y).sum().backward()
        assert_close(results(trainable(model), "batch_l2"), list(map(FIRST_ORDER[BatchL2Grad], expected)))


def test_retain_graph_as_an_option_of_the_context(step):
    loss = step.loss()
    with both_orders(retain_graph=True):
        loss.backward()
    loss.backward()
    step.assert_grad(2)


@pytest.mark.parametrize("extension", [BatchGrad, DiagGGNExact], ids=name_of)
def test_the_graph_is_freed_as_usual(step, extension):
    loss = step.loss()
    with extract(extension()):
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
    step.assert_grad()


def test_two_forward_passes_before_their_backward_passes():
    first = Step()
    second = Step((3,), first.model)
    losses = first.loss(), second.loss()
    for step, loss in zip((first, second), losses):
        with both_orders():
            loss.backward()
        step.assert_results()


def test_loss_then_logits_on_one_graph_with_most_layers_frozen(positions):
    model = extend(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), mlp(), nn.Linear(3, 3))).requires_grad_(False)
    model[2][0].requires_grad_(True)
    (x, y), parameters = batch(*positions), trainable(model)
    logits = model(x)
    losses, direction = sample_losses(logits, y), torch.randn_like(logits)
    from_loss = gradients_by_loop(losses, parameters)
    from_logits = gradients_by_loop((logits * direction).flatten(1).sum(1), parameters)
    with extract(BatchGrad()):
        losses.sum().backward(retain_graph=True)
        assert_close(results(parameters, "grad_batch"), from_loss)
        logits.backward(direction)
    assert_close(results(parameters, "grad_batch"), from_logits)
    assert_close(results(parameters, "grad"), [(a + b).sum(0) for a, b in zip(from_loss, from_logits)])
    assert sum(hasattr(p, "grad_batch") for p in model.parameters()) == 2


@pytest.mark.parametrize("n", [1, N])
def test_grad_and_the_results_share_no_memory(positions, n):
    model, (x, y) = extend(mlp()), batch(*positions, n=n)
    with extract(BatchGrad(), Variance(), ClippedGrad(1e9)):
        sample_losses(model(x), y).sum().backward()
    before = [copy.deepcopy(vars(p)) for p in model.parameters()]
    model.zero_grad(set_to_none=False)
    assert_close([vars(p) for p in model.parameters()], before)


def test_nested_contexts_both_leave_their_results(step):
    with extract(BatchL2Grad()), extract(BatchGrad()), extract(DiagGGNExact()):
        step.loss().backward()
    step.assert_results()
    step.assert_grad()
    assert_close(results(step.parameters, "batch_l2"), list(map(FIRST_ORDER[BatchL2Grad], step.gradients)))


def test_leaving_an_inner_context_leaves_the_outer_one_in_force(step):
    with both_orders():
        with extract(Variance()):
            pass
        step.loss().backward()
    step.assert_results()
    assert not hasattr(step.parameters[0], "variance")


@pytest.mark.parametrize("product", [HMP, GGNMP, PCHMP], ids=name_of)
def test_a_product_called_inside_the_context_changes_no_result(step, product):
    vectors = torch.randn(2, 5, 4)
    with extract(BatchGrad(), DiagGGNExact(), product()):
        step.loss().backward()
        inside = getattr(step.parameters[0], product.savefield)(vectors)
    step.assert_results()
    assert_close(inside, getattr(step.parameters[0], product.savefield)(vectors))
