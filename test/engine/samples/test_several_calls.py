"""The samples of several roots, of several calls, and of parts that are called alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import AssumptionWarning, extend, extensions, extract, samples
from curvext.extensions import (
    GGNMP,
    KFLR,
    BatchDiagGGNExact,
    BatchGrad,
    ClippedGrad,
    DiagGGNExact,
    DiagHessian,
    SqrtGGNExact,
)
from test.problems.base import Net
from test.support import (
    N,
    as_tensor,
    assert_grad_batch_is_right,
    batch,
    gradients_by_loop,
    mlp,
    name_of,
    refused,
    results,
    sample_losses,
)
from test.trial import FIRST_ORDER

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


def test_chained_roots_share_their_samples():
    body, head = extend(mlp()), extend(nn.Linear(3, 3))
    x, y = batch(2)
    assert_grad_batch_is_right(nn.ModuleList([body, head]), sample_losses(head(body(x).tanh()), y))


def test_a_second_root_that_sees_tokens_as_rows_keeps_the_first_roots_samples():
    body, head = extend(mlp()), extend(nn.Linear(3, 3))
    x, y = batch(2)
    logits = head(body(x).flatten(0, 1)).unflatten(0, (N, 2))
    assert_grad_batch_is_right(nn.ModuleList([body, head]), sample_losses(logits, y))


def test_parallel_roots_with_equal_n_share_their_samples():
    left, right = extend(mlp()), extend(mlp())
    x, y = batch()
    assert_grad_batch_is_right(nn.ModuleList([left, right]), sample_losses(left(x) * right(x.cos()), y))


def test_two_calls_with_equal_n_share_their_samples(positions):
    model, (x, y), (other_x, other_y) = extend(mlp()), batch(*positions), batch()
    assert_grad_batch_is_right(model, sample_losses(model(x), y) + sample_losses(model(other_x), other_y))


def test_curvature_adds_up_over_calls_with_unequal_n():
    model, (x, y) = extend(mlp()), batch()
    chosen = DiagGGNExact(), DiagHessian(), KFLR(), GGNMP()
    with extract(*chosen):
        sample_losses(model(x), y).sum().backward()
    expected = [as_tensor(p, extension) for p in model.parameters() for extension in chosen]
    with extract(*chosen):
        (sample_losses(model(x[:4]), y[:4]).sum() + sample_losses(model(x[4:]), y[4:]).sum()).backward()
    assert_close([as_tensor(p, extension) for p in model.parameters() for extension in chosen], expected)


@pytest.mark.parametrize(
    "extension", [*(kind() for kind in FIRST_ORDER), ClippedGrad(1), BatchDiagGGNExact()], ids=name_of
)
def test_per_sample_quantities_are_refused_for_unequal_n(extension):
    model, (x, y) = extend(mlp()), batch()
    loss = F.cross_entropy(model(x), y) + F.cross_entropy(model(x[:2]), y[:2])
    with refused(model, name_of(extension), "6 and 2", "one batch"), extract(extension):
        loss.backward()


@pytest.mark.parametrize("split", [2, 4])
def test_jacobians_and_roots_of_unequal_calls_are_joined_in_their_order(split):
    model, (x, y) = extend(mlp()), batch()
    chosen, found = [extensions.Jacobian(), extensions.TangentKernel(), SqrtGGNExact()], []
    for parts in [slice(None)], [slice(split), slice(split, None)]:
        with extract(*chosen):
            sum(sample_losses(model(x[part]), y[part]).sum() for part in parts).backward()
        roots = torch.cat([p.sqrt_ggn_exact.flatten(2) for p in model.parameters()], 2)
        grams = torch.einsum("vnp,vnq->npq", roots, roots)
        found.append([grams, *((p.jacobian, p.tangent_kernel) for p in model.parameters())])
    assert_close(*found)


def test_a_call_that_the_loss_does_not_use_does_not_count():
    model, (x, y) = extend(mlp()), batch()
    kept = model(x[:2])
    assert_grad_batch_is_right(model, sample_losses(model(x) + kept.detach().sum(0), y))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model[0](x),
        lambda model, x: model[:2](x),
        lambda model, x: model.forward(x),
        lambda model, x: model[2](model[0](x).relu()),
        lambda model, x: model[2](F.linear(x, model[0].weight)),
    ],
    ids=["one layer", "a slice", "forward", "layers by hand", "a weight by hand"],
)
def test_parts_of_a_model_called_alone(positions, call):
    model, (x, y) = extend(mlp()), batch(*positions)
    with pytest.warns(AssumptionWarning, match="N = 6 .* never called"):
        assert_grad_batch_is_right(model, sample_losses(call(model, x), y))
    with samples(x):
        losses = sample_losses(call(model, x), y)
    assert_grad_batch_is_right(model, losses)


def test_layers_outside_the_extended_part_get_grad_only(positions):
    model, (x, y) = nn.Sequential(nn.Linear(4, 4), extend(mlp()), nn.Linear(3, 3)), batch(*positions)
    outside = [*model[0].parameters(), *model[2].parameters()]
    losses = sample_losses(model(x), y)
    expected = [g.sum(0) for g in gradients_by_loop(losses, outside)]
    assert_grad_batch_is_right(model[1], losses)
    assert_close(results(outside, "grad"), expected)
    assert not any(map(vars, outside))


def test_samples_that_the_loss_leaves_out_get_zeros(step):
    with extract(BatchGrad()):
        sample_losses(step.model(step.x)[1::2], step.y[1::2]).sum().backward()
    for parameter, expected in zip(step.parameters, step.gradients):
        expected[::2] = 0
        assert_close(parameter.grad_batch, expected)


@pytest.mark.parametrize("batch_dim", [1, -2])
def test_batch_dim_with_as_many_steps_as_samples(batch_dim):
    model, (x, y) = extend(mlp(), batch_dim=batch_dim), batch(N)
    assert_grad_batch_is_right(model, sample_losses(model(x).transpose(0, 1), y))


def test_reduce_averages_over_the_rows_that_each_sample_sends_to_an_expert():
    x, chosen = torch.randn(3, 2, 4), torch.tensor([[True, True], [False, False], [False, True]])

    def route(m, x):
        return x.new_zeros(3, 2, 3).index_put((chosen,), m.expert(x[chosen]))

    model = extend(Net(route, expert=nn.Linear(4, 3)))
    with extract(KFLR(approx="reduce")):
        model(x).square().sum().backward()
    means = torch.stack([x[0].mean(0), x[2, 1]])
    assert_close(model.expert.weight.kflr, [2 * 3 * torch.eye(3), means.T @ means / 2])
