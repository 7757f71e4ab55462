"""Every way to run a backward pass gives the results of a loop over samples, and plain autograd's `.grad`."""

import copy
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import SlowPathWarning, backpack, extend, extract
from curvext.extensions import (
    GGNMP,
    HMP,
    KFLR,
    PCHMP,
    BatchDiagGGNExact,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagGGNExact,
    DiagHessian,
    SqrtGGNExact,
    Variance,
)
from test.problems.base import Net
from test.support import (
    Apply,
    N,
    as_tensor,
    assert_grad_batch_is_right,
    batch,
    every_extension,
    ggn_diagonals,
    gradients_by_loop,
    live_tensors,
    mlp,
    name_of,
    refused,
    results,
    sample_losses,
    seeded_float64,  # noqa: F401
    trainable,
    without_garbage_collector,
)
from test.trial import FIRST_ORDER

pytestmark = pytest.mark.filterwarnings("error", "ignore:Using backward.. with create_graph=True")


class Step:
    """One forward pass of an extended MLP, with what a loop over samples gives for it."""

    def __init__(self, positions=(), model=None):
        self.model = model or extend(mlp())
        self.parameters = trainable(self.model)
        self.x, self.y = batch(*positions)
        self.gradients = gradients_by_loop(sample_losses(self.model(self.x), self.y), self.parameters)
        self.totals = [g.sum(0) for g in self.gradients]
        self.diagonals = ggn_diagonals(self.model(self.x), self.parameters)

    def loss(self):
        return sample_losses(self.model(self.x), self.y).sum()

    def assert_results(self, factor=1):
        assert_close(results(self.parameters, "grad_batch"), [factor * g for g in self.gradients])
        assert_close(results(self.parameters, "diag_ggn_exact"), [factor * d for d in self.diagonals])

    def assert_grad(self, factor=1):
        assert_close(results(self.parameters, "grad"), [factor * total for total in self.totals])


@pytest.fixture(params=[(), (2,)], ids=["vectors", "sequences"])
def positions(request):
    return request.param


@pytest.fixture
def step(positions):
    return Step(positions)


def both_orders(**options):
    return extract(BatchGrad(), DiagGGNExact(), **options)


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
    with both_orders():
        returned = torch.autograd.grad(step.loss(), named)
    step.assert_results()
    assert_close(returned, dict(zip(named, step.totals)))


def test_backpack_is_a_second_name():
    assert backpack is extract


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


def test_an_index_changed_after_the_forward_pass_does_not_reorder_the_samples():
    model = extend(Net(lambda self, x, order: self.net(x[order]), net=mlp()))
    (x, y), order = batch(), torch.arange(N).roll(1)
    expected = gradients_by_loop(sample_losses(model.net(x), y), trainable(model))
    loss = sample_losses(model(x, order), y[order]).sum()
    order.copy_(torch.arange(N))
    with extract(BatchGrad()):
        loss.backward()
    assert_close(results(trainable(model), "grad_batch"), expected)


# Several passes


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


# Which parameters get a result


@pytest.mark.parametrize("chosen", range(4))
@pytest.mark.parametrize("how", ["inputs", "autograd.grad", "frozen", "frozen after forward"])
def test_other_parameters_lose_their_stale_results(step, how, chosen):
    with both_orders():
        (2 * step.loss()).backward()
    step.model.zero_grad()
    parameter, loss = step.parameters[chosen], step.loss()
    if how.startswith("frozen"):
        step.model.requires_grad_(False)
        parameter.requires_grad_(True)
    with both_orders():
        if how == "autograd.grad":
            (parameter.grad,) = torch.autograd.grad(loss, parameter)
        else:
            (step.loss() if how == "frozen" else loss).backward(inputs=parameter if how == "inputs" else None)
    assert_close(parameter.grad_batch, step.gradients[chosen])
    assert_close(parameter.diag_ggn_exact, step.diagonals[chosen])
    assert_close(parameter.grad, step.totals[chosen])
    assert all(not vars(other) and other.grad is None for other in step.parameters if other is not parameter)


def test_a_parameter_unfrozen_after_extend_gets_results(positions):
    step = Step(positions, extend(mlp().requires_grad_(False)).requires_grad_(True))
    with both_orders():
        step.loss().backward()
    step.assert_results()


def test_layers_added_after_extend_get_results(positions):
    model = extend(mlp())
    model[2] = nn.Linear(5, 3)
    step = Step(positions, model.append(nn.LayerNorm(3)))
    with both_orders():
        step.loss().backward()
    step.assert_results()


def test_a_parameter_of_an_extended_loss_gets_results():
    class ScaledLoss(nn.MSELoss):
        def __init__(self):
            super().__init__(reduction="none")
            self.scale = nn.Parameter(torch.rand(3))

        def forward(self, predictions, targets):
            return super().forward(predictions * self.scale, targets).sum(1)

    model, loss_fn = extend(mlp()), extend(ScaledLoss())
    assert_grad_batch_is_right(nn.ModuleList([model, loss_fn]), loss_fn(model(batch()[0]), torch.randn(N, 3)))


def test_a_wholly_frozen_model_still_gives_the_input_gradient(step):
    with both_orders():
        step.loss().backward()
    step.model.requires_grad_(False)
    step.x.requires_grad_()
    (expected,) = torch.autograd.grad(step.loss(), step.x)
    with both_orders():
        step.loss().backward()
    assert_close(step.x.grad, expected)
    assert not any(map(vars, step.parameters))


@pytest.mark.parametrize("listed", [False, True])
def test_the_input_gets_its_gradient_too(step, listed):
    step.x.requires_grad_()
    (expected,) = torch.autograd.grad(step.loss(), step.x)
    with both_orders():
        step.loss().backward(inputs=[step.x, *step.parameters] if listed else None)
    assert_close(step.x.grad, expected)
    step.assert_results()


def test_a_derivative_by_the_input_alone_leaves_the_results(step):
    step.x.requires_grad_()
    with both_orders():
        step.loss().backward()
        torch.autograd.grad(2 * step.loss(), step.x)
    step.assert_results()


@pytest.mark.parametrize("extension", every_extension(), ids=name_of)
def test_an_unreached_parameter_gets_zeros_of_the_usual_shape(extension):
    model = extend(Net(lambda self, x: self.used(x), used=nn.Linear(4, 3), unused=nn.Linear(4, 3)))
    x, y = batch()
    with extract(extension):
        F.cross_entropy(model(x), y).backward()
    for used, unused in zip(model.used.parameters(), model.unused.parameters()):
        assert_close(as_tensor(unused, extension), torch.zeros_like(as_tensor(used, extension)))
        assert unused.grad is None


def test_autograd_grad_keeps_its_options_for_unreached_parameters():
    model = extend(Net(lambda self, x: self.used(x), used=nn.Linear(4, 3), unused=nn.Linear(4, 3)))
    x, parameters = batch()[0], trainable(model)
    with extract(BatchL2Grad()):
        with pytest.raises(RuntimeError, match="allow_unused"):
            torch.autograd.grad(model(x).sum(), parameters)
        assert torch.autograd.grad(model(x).sum(), parameters, allow_unused=True)[2] is None
        assert_close(torch.autograd.grad(model(x).sum(), parameters, materialize_grads=True)[3], torch.zeros(3))
    assert_close(results(parameters[1::2], "batch_l2"), [torch.full((N,), 3.0), torch.zeros(N)])


def test_a_nan_stays_with_its_sample(step):
    step.x[2] = torch.nan
    with extract(BatchGrad()):
        step.loss().backward()
    others = torch.arange(N) != 2
    for parameter, expected in zip(step.parameters, step.gradients):
        assert parameter.grad_batch[2].isnan().all()
        assert_close(parameter.grad_batch[others], expected[others])


# Differentiable results


def tied():
    def forward(self, ids):
        return self.table(ids).tanh() @ self.table.weight.T

    return Net(forward, table=nn.Embedding(5, 3))


def eval_batch_norm():
    norm = nn.BatchNorm1d(4)
    norm(torch.randn(8, 4))
    return norm.eval()


# Each layer, and the shape of one sample. No shape stands for token numbers.
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), (4,)),
    "Linear on sequences": (lambda: nn.Linear(4, 3), (5, 4)),
    "wide Linear on pairs": (lambda: nn.Linear(24, 20), (2, 24)),
    "Conv1d": (lambda: nn.Conv1d(4, 2, 2, padding=1, padding_mode="circular"), (4, 5)),
    "Conv2d": (lambda: nn.Conv2d(4, 2, 2, stride=2, groups=2), (4, 4, 4)),
    "depthwise Conv2d": (lambda: nn.Conv2d(2, 2, 3, padding=1, groups=2), (2, 4, 4)),
    "Conv3d": (lambda: nn.Conv3d(1, 2, 2), (1, 3, 3, 3)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(2, 2, 2, stride=2), (2, 2, 2)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (2, 4)),
    "RMSNorm": (lambda: nn.RMSNorm(4), (2, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (4, 3)),
    "InstanceNorm": (lambda: nn.InstanceNorm1d(4, affine=True), (4, 3)),
    "BatchNorm": (eval_batch_norm, (4, 3)),
    "PReLU": (lambda: nn.PReLU(4), (4, 3)),
    "GRU": (lambda: Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(2, 2, batch_first=True)), (3, 2)),
    "called twice": (lambda: Net(lambda self, x: self.f(self.f(x).tanh()), f=nn.Linear(4, 4)), (4,)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)).eval(), (4,)),
    "Bilinear": (lambda: Net(lambda self, x: self.f(x, x.sin()), f=nn.Bilinear(3, 3, 2)), (3,)),
    "Embedding": (lambda: nn.Embedding(5, 3, padding_idx=0), None),
    "tied Embedding": (tied, None),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_first_order_results_have_the_right_derivatives(layer):
    make, shape = LAYERS[layer]
    x = torch.randn(3, *shape) if shape else torch.randint(5, (3, 4))
    before = [nn.Linear(shape[-1], shape[-1]), nn.Tanh()] if shape else []
    model = extend(nn.Sequential(*before, make()))
    parameters, output = trainable(model), model(x)
    losses = (output + torch.randn_like(output)).sin().flatten(1).sum(1)
    gradients = gradients_by_loop(losses, parameters, create_graph=True)
    norms = sum(map(FIRST_ORDER[BatchL2Grad], gradients)).sqrt()
    max_norm = norms.detach().mean().item()
    expected = {kind(): list(map(statistic, gradients)) for kind, statistic in FIRST_ORDER.items()}
    expected[ClippedGrad(max_norm)] = [
        torch.einsum("n,n...->...", (max_norm / norms).clamp(max=1), g) for g in gradients
    ]
    for extension, references in expected.items():
        with pytest.warns(SlowPathWarning) if layer == "Bilinear" else nullcontext(), extract(extension):
            torch.autograd.grad(losses.sum(), parameters, create_graph=True)
        values, directions = results(parameters, extension.savefield), list(map(torch.randn_like, references))
        assert_close(values, references)
        derivatives = [
            torch.autograd.grad(outputs, parameters, directions, retain_graph=True) for outputs in (values, references)
        ]
        assert_close(*derivatives, msg=lambda text, extension=extension: f"{extension}: {text}")


def test_per_sample_gradients_can_be_differentiated_by_the_input(step):
    losses = sample_losses(step.model(step.x.requires_grad_()), step.y)
    references = gradients_by_loop(losses, step.parameters, create_graph=True)
    with extract(BatchL2Grad()):
        losses.sum().backward(create_graph=True)
    (expected,) = torch.autograd.grad(sum(g.square().sum() for g in references), step.x, retain_graph=True)
    assert_close(torch.autograd.grad(sum(p.batch_l2.sum() for p in step.parameters), step.x)[0], expected)


def test_without_create_graph_no_result_holds_a_graph():
    step, chosen = Step(), every_extension()
    with extract(*chosen):
        step.loss().backward()
    assert not any(as_tensor(p, extension).requires_grad for p in step.parameters for extension in chosen)


def test_a_variance_penalty_trains_as_with_a_loop_and_in_flat_memory():
    model, (x, y) = extend(mlp()), batch()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.05) for net in (model, twin)]

    def train():
        loss = F.cross_entropy(model(x), y)
        with extract(BatchGrad()):
            loss.backward(inputs=list(model[2].parameters()), create_graph=True)
        model.zero_grad()
        (loss + 10 * model[2].weight.grad_batch.var(0).sum()).backward()
        optimizers[0].step()

    for _ in range(5):
        train()
        losses = sample_losses(twin(x), y) / N
        (gradients,) = gradients_by_loop(losses, [twin[2].weight], create_graph=True)
        twin.zero_grad()
        (losses.sum() + 10 * gradients.var(0).sum()).backward()
        optimizers[1].step()
    assert_close(model.state_dict(), twin.state_dict())
    with without_garbage_collector():
        before = live_tensors()
        for _ in range(1000):
            train()
        assert live_tensors() == before


# Weight decay

PENALTIES = {
    "squares": lambda parameters: sum(p.square().sum() for p in parameters),
    "one norm": lambda parameters: torch.cat([p.flatten() for p in parameters]).norm(),
    "mse_loss": lambda parameters: sum(F.mse_loss(p, torch.ones_like(p)) for p in parameters),
    "orthogonality": lambda parameters: (parameters[0].T @ parameters[0] - torch.eye(4)).square().sum(),
}
WAYS_TO_ADD = {
    "plus": lambda losses, penalty: [losses.sum() + penalty],
    "in place": lambda losses, penalty: [losses.sum().add_(penalty)],
    "scaled together": lambda losses, penalty: [(2 * penalty + 2 * losses.sum()) / 2],
    "second root": lambda losses, penalty: [losses.sum(), penalty],
    "stacked": lambda losses, penalty: [torch.stack([losses.sum(), penalty]).sum()],
    "to each sample's loss": lambda losses, penalty: [(losses + penalty / N).sum()],
}


@pytest.mark.parametrize(
    ("penalty", "way"), [(name, "plus") for name in PENALTIES] + [("squares", way) for way in list(WAYS_TO_ADD)[1:]]
)
def test_weight_decay_is_in_grad_only_with_one_warning(step, penalty, way):
    term = PENALTIES[penalty](step.parameters)
    slopes = gradients_by_loop([term], step.parameters)
    roots = WAYS_TO_ADD[way](sample_losses(step.model(step.x), step.y), term)
    with pytest.warns(UserWarning, match="weight decay") as caught, both_orders():
        torch.autograd.backward(roots)
    assert [warning.filename for warning in caught] == [__file__]
    step.assert_results()
    assert_close(results(step.parameters, "grad"), [total + slope[0] for total, slope in zip(step.totals, slopes)])


def test_weight_decay_is_left_out_of_the_hessian(step):
    with extract(DiagHessian(), HMP()):
        step.loss().backward()
    weight, vectors = step.parameters[0], torch.randn(1, 5, 4)
    expected = weight.diag_h, weight.hmp(vectors)
    with pytest.warns(UserWarning, match="weight decay"), extract(DiagHessian(), HMP()):
        (step.loss() + weight.square().sum()).backward()
    assert_close((weight.diag_h, weight.hmp(vectors)), expected)


def test_weight_decay_on_parameters_that_are_left_out_gives_no_warning(step):
    with extract(BatchGrad()):
        (step.loss() + step.parameters[0].square().sum()).backward(inputs=step.parameters[1:])
    assert_close(results(step.parameters[1:], "grad_batch"), step.gradients[1:])


# The user's own hooks


def log_of_hooks(model, x, y, context):
    log = defaultdict(list)

    def watch_output(module, args, output):
        output.retain_grad()
        output.register_hook(log[module_names[module], "output"].append)
        outputs.append(output)

    module_names, outputs = {module: name for name, module in model.named_children()}, []
    for module in module_names:
        module.register_forward_hook(watch_output)
    model[1].register_full_backward_hook(lambda module, *gradients: log["module"].append(gradients))
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda grad, name=name: log[name].append(grad.clone()))
        parameter.register_post_accumulate_grad_hook(lambda p, name=name: log[name, "after"].append(p.grad.clone()))
    with context:
        sample_losses(model(x), y).sum().backward()
    return {**log, "retained": [output.grad for output in outputs]}


@pytest.mark.parametrize("extension", [BatchGrad, Variance, DiagGGNExact, KFLR, DiagHessian], ids=name_of)
def test_hooks_fire_once_with_plain_values(positions, extension):
    model, data = mlp(), batch(*positions)
    expected = log_of_hooks(copy.deepcopy(model), *data, torch.enable_grad())
    assert_close(log_of_hooks(extend(model), *data, extract(extension())), expected)


def test_a_multi_grad_hook_fires_once(step):
    seen = []
    torch.autograd.graph.register_multi_grad_hook(step.parameters, seen.append)
    with both_orders():
        step.loss().backward()
    assert_close(seen, [step.totals])


def test_a_parameter_hook_changes_grad_but_not_the_results(step):
    for parameter in step.parameters:
        parameter.register_hook(lambda grad: 3 * grad)
    with both_orders():
        step.loss().backward()
    step.assert_grad(3)
    step.assert_results()


@pytest.mark.parametrize("layer", range(3))
def test_a_tensor_hook_that_reverses_the_gradient_reaches_the_results(positions, layer):
    model, (x, y) = extend(mlp()), batch(*positions)
    model[layer].register_forward_hook(lambda module, args, output: (output.register_hook(torch.neg), output)[1])
    assert_grad_batch_is_right(model, sample_losses(model(x), y))


def test_an_optimizer_step_inside_the_backward_pass(step):
    expected = [p.detach() - total for p, total in zip(step.parameters, step.totals)]

    def descend(parameter):
        parameter.detach().sub_(parameter.grad)
        parameter.grad = None

    for parameter in step.parameters:
        parameter.register_post_accumulate_grad_hook(descend)
    with both_orders():
        step.loss().backward()
    step.assert_results()
    assert_close([p.detach() for p in step.parameters], expected)


def test_a_sparse_embedding_keeps_its_sparse_grad():
    model = extend(nn.Sequential(nn.Embedding(7, 4, sparse=True), mlp()))
    ids, y = torch.randint(7, (N, 3)), torch.randint(3, (N, 3))
    assert_grad_batch_is_right(model, sample_losses(model(ids), y))
    assert model[0].weight.grad.is_sparse
    with extract(DiagGGNExact(), Variance()):
        sample_losses(model(ids), y).sum().backward()
    assert model[0].weight.grad.is_sparse
    assert_close(results(trainable(model), "diag_ggn_exact"), ggn_diagonals(model(ids), trainable(model)))


# extension_hook


@pytest.mark.parametrize("extension", [BatchGrad(), DiagGGNExact(), ClippedGrad(0.1), GGNMP()], ids=name_of)
def test_extension_hook_sees_each_module_once_with_final_results(positions, extension):
    model = extend(Net(lambda self, x: self.net(self.f(self.f(x))), f=nn.Linear(4, 4), net=mlp(), idle=mlp()))
    (x, y), seen = batch(*positions), {}

    def hook(module):
        assert module not in seen and all(child in seen for child in module.children())
        seen[module] = [as_tensor(p, extension).clone() for p in module.parameters()]

    with extract(extension, extension_hook=hook):
        sample_losses(model(x), y).sum().backward()
    assert set(seen) == set(model.modules())
    for module, values in seen.items():
        assert_close(values, [as_tensor(p, extension) for p in module.parameters()])


@pytest.mark.parametrize("extension", [BatchGrad, BatchDiagGGNExact, SqrtGGNExact], ids=name_of)
def test_deleting_in_extension_hook_keeps_one_layer_of_results_alive(positions, extension):
    model, alive, order = extend(nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))), [], []

    def hook(module):
        if isinstance(module, nn.Linear):
            order.append(module)
            alive.append(sum(hasattr(p, extension.savefield) for p in model.parameters()))
            for parameter in module.parameters():
                delattr(parameter, extension.savefield)

    x, y = batch(*positions)
    with extract(extension(), extension_hook=hook):
        sample_losses(model(x), y).sum().backward()
    assert order == list(model)[::-1]
    assert alive == [2] * 4
    assert not any(map(vars, model.parameters()))


@pytest.mark.parametrize("extension", [BatchGrad, DiagGGNExact], ids=name_of)
def test_extension_hook_finds_grad_in_place(step, extension):
    seen = {}

    def hook(module):
        seen.update({p: p.grad.clone() for p in module.parameters(recurse=False)})

    with extract(extension(), extension_hook=hook):
        step.loss().backward()
    assert_close([seen[p] for p in step.parameters], step.totals)


def test_extension_hook_waits_for_every_use_of_a_tied_weight():
    model = extend(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    model[2].weight, seen = model[0].weight, []
    x, y = batch()

    def hook(module):
        if isinstance(module, nn.Linear):
            seen.append(module.weight.grad_batch.clone())

    assert_grad_batch_is_right(model, sample_losses(model(x), y), extension_hook=hook)
    assert_close(seen, [model[0].weight.grad_batch] * 2)


# Several roots and several calls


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
    "extension", [*(kind() for kind in FIRST_ORDER), ClippedGrad(1), BatchDiagGGNExact(), SqrtGGNExact()], ids=name_of
)
def test_per_sample_quantities_are_refused_for_unequal_n(extension):
    model, (x, y) = extend(mlp()), batch()
    loss = F.cross_entropy(model(x), y) + F.cross_entropy(model(x[:2]), y[:2])
    with refused(model, name_of(extension), "2 and 6", "one batch"), extract(extension):
        loss.backward()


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
    assert_grad_batch_is_right(model, sample_losses(call(model, x), y))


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


# Empty batches

EMPTY = {
    "mlp": (mlp, lambda n: torch.randn(n, 4)),
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)),
        lambda n: torch.randn(n, 1, 3, 3),
    ),
    "tokens": (
        lambda: nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), mlp(), Apply(lambda h: h.mean(1))),
        lambda n: torch.randint(5, (n, 2)),
    ),
}


@pytest.mark.parametrize(
    ("kind", "extension"),
    [
        pytest.param(kind, extension, id=f"{kind}-{name_of(extension)}")
        for kind in EMPTY
        for extension in every_extension()
        if kind != "tokens" or name_of(extension) not in ("KFRA", "PCHMP")  # Neither is defined for this model.
    ],
)
def test_an_empty_batch_gives_empty_or_zero_results(kind, extension):
    make, inputs = EMPTY[kind]
    model, full, found = extend(make()), 7, {}
    for n in (full, 0):
        with extract(extension):
            F.cross_entropy(model(inputs(n)), torch.randint(3, (n,))).backward()
        found[n] = [as_tensor(p, extension) for p in model.parameters()]
    assert_close(found[0], [torch.zeros([0 if size == full else size for size in v.shape]) for v in found[full]])


def test_an_empty_subsampling_gives_empty_results(step):
    with extract(BatchGrad(subsampling=[])):
        step.loss().backward()
    assert_close(results(step.parameters, "grad_batch"), [g[:0] for g in step.gradients])
    step.assert_grad()


def test_reduce_averages_over_the_rows_that_each_sample_sends_to_an_expert():
    x, chosen = torch.randn(3, 2, 4), torch.tensor([[True, True], [False, False], [False, True]])

    def route(m, x):
        return x.new_zeros(3, 2, 3).index_put((chosen,), m.expert(x[chosen]))

    model = extend(Net(route, expert=nn.Linear(4, 3)))
    with extract(KFLR(approx="reduce")):
        model(x).square().sum().backward()
    means = torch.stack([x[0].mean(0), x[2, 1]])
    assert_close(model.expert.weight.kflr, [2 * 3 * torch.eye(3), means.T @ means / 2])
