"""The user's own hooks fire as in a plain pass, and `extension_hook` sees final results."""

import copy
from collections import defaultdict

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
    KFLR,
    BatchDiagGGNExact,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagGGNExact,
    DiagHessian,
    SqrtGGNExact,
    SumGradSquared,
    Variance,
)
from test.problems.base import Net
from test.support import (
    N,
    as_tensor,
    assert_grad_batch_is_right,
    batch,
    both_orders,
    ggn_diagonals,
    mlp,
    name_of,
    results,
    sample_losses,
    trainable,
)
from test.trial import FIRST_ORDER, trial_of

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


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


@pytest.mark.no_default_device
@pytest.mark.parametrize("name", ["deep_mlp", "conv2d_pooled", "layer_called_three_times", "tied_embedding_and_head"])
@pytest.mark.parametrize("kind", [BatchL2Grad, SumGradSquared])
def test_a_hook_reduces_each_per_sample_gradient(name, kind):
    trial, seen = trial_of(name), set()

    def reduce_in_place(module):
        for p in set(module.parameters(recurse=False)) - seen:
            p.grad_batch = FIRST_ORDER[kind](p.grad_batch)
            seen.add(p)

    (found,) = trial.results(BatchGrad(), extension_hook=reduce_in_place)
    gradients = trial.reference.split(trial.reference.gradients)
    trial.compare(found, {name: FIRST_ORDER[kind](g) for name, g in gradients.items()})


def test_hooks_on_a_view_of_a_weight_and_callbacks_at_the_end_of_the_pass():
    """The layers are large enough that autograd is handed their gradients."""

    def body(m, x):
        views.append(m.b.weight.t())
        views[0].register_hook(lambda gradient: 2 * gradient)
        return m.a(x) @ views[0]

    views, at_the_end, x = [], [], torch.randn(4, 128, 128)
    model = extend(Net(body, a=nn.Linear(128, 128), b=nn.Linear(128, 128, bias=False)))
    expected = torch.autograd.grad(model(x).square().mean(), [model.a.weight, model.b.weight])
    queue = torch.autograd.Variable._execution_engine.queue_callback
    model.b.weight.register_hook(lambda _: queue(lambda: at_the_end.append(model.a.weight.grad)))
    views.clear()
    with extract(BatchGrad()):
        model(x).square().mean().backward()
    assert_close([*at_the_end, model.b.weight.grad], list(expected))
