"""`DirectionalGrad`, `ProjectedGrad`, `Jacobian` and `TangentKernel`, beyond what test_problems.py reaches."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError, accumulate, extend, extract, samples, verify
from curvext._engine.forms.factored import MatrixProduct
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.kernels import memory
from curvext.extensions import DirectionalGrad, Jacobian, ProjectedGrad, TangentKernel
from test.engine.drivers.problems import cut, one_batch, problem
from test.problems.base import InputFirst
from test.reference import projection
from test.support import Step, assert_refused, batch, gradients_by_loop, load_stored, mlp, results, sample_losses

pytestmark = pytest.mark.usefixtures("float64")


def language_model(positions):
    model = nn.Sequential(nn.Embedding(24, 16), InputFirst(16, 20), nn.Tanh(), nn.Linear(20, 16), nn.Linear(16, 24))
    model[-1].weight = model[0].weight
    return extend(model), torch.randint(24, (3, positions))


def convolutions(positions):
    layers = nn.Conv1d(3, 16, 3, padding=1), nn.Tanh(), nn.Conv1d(16, 16, 2, stride=2, padding=1, groups=2)
    return extend(nn.Sequential(*layers)), torch.randn(3, 3, positions)


def directions_for(model, count):
    return {name: torch.randn(count, *p.shape) for name, p in model.named_parameters()}


def projected(model, gradients, dim, seed=0):
    with torch.device("cpu"):
        maps = [projection(name, p.shape, dim, seed) for name, p in model.named_parameters()]
    return [g.flatten(1) @ R.T.to(g) for g, R in zip(gradients, maps)]


@pytest.mark.parametrize("chunk", [2**21, 100])
@pytest.mark.parametrize(("count", "positions", "dim"), [(0, 1, 1), (1, 9, 9), (3, 2, 40), (7, 12, 16)])
@pytest.mark.parametrize("make", [language_model, convolutions])
def test_every_route_to_directions_and_projections(make, count, positions, dim, chunk, device):
    model, x = make(positions)
    losses, directions = model(x).sin().flatten(1).sum(1), directions_for(model, count)
    gradients = gradients_by_loop(losses, parameters := list(model.parameters()))
    with patch.dict(memory._CHUNK, {device: chunk}), extract(DirectionalGrad(directions), ProjectedGrad(dim, 5)):
        losses.sum().backward()
    expected = [g.flatten(1) @ d.flatten(1).T for g, d in zip(gradients, directions.values())]
    assert_close(results(parameters, "grad_directional"), expected)
    assert_close(results(parameters, "grad_projected"), projected(model, gradients, dim, 5))


@pytest.mark.parametrize("count", [1, 7])
def test_no_gradient_of_a_product_or_a_lookup_is_formed(count):
    model, x = language_model(12)
    with (
        patch.object(MatrixProduct, "blocks", side_effect=AssertionError),
        patch.object(Indexed, "block", side_effect=AssertionError),
        extract(DirectionalGrad(directions_for(model, count)), ProjectedGrad(16)),
    ):
        model(x).sin().sum().backward()
    assert model[0].weight.grad_directional.shape == (3, count) and model[0].weight.grad_projected.shape == (3, 16)


@pytest.mark.parametrize("count", [1, 7])
def test_directions_and_projections_are_differentiable(count):
    model, x = language_model(12)
    losses, directions, parameters = model(x).sin().mean((1, 2)), directions_for(model, count), list(model.parameters())
    gradients = gradients_by_loop(losses, parameters, create_graph=True)
    expected = [g.flatten(1) @ d.flatten(1).T for g, d in zip(gradients, directions.values())]
    expected += projected(model, gradients, 9)
    with extract(DirectionalGrad(directions), ProjectedGrad(9)):
        torch.autograd.grad(losses.sum(), parameters, create_graph=True)
    found = results(parameters, "grad_directional") + results(parameters, "grad_projected")
    slopes = (
        torch.autograd.grad(sum(r.square().sum() for r in each), parameters, None, True) for each in (found, expected)
    )
    assert_close(*slopes)


def test_a_parameter_without_a_direction_gets_zeros(step):
    direction = torch.randn(2, 5, 4, dtype=torch.float32)
    with extract(DirectionalGrad({step.model[0].weight: direction})):
        step.loss().backward()
    first, *others = results(step.parameters, "grad_directional")
    assert_close(first, step.gradients[0].flatten(1) @ direction.flatten(1).T.to(first))
    assert_close(others, [torch.zeros(6, 2)] * 3)


def test_a_score_for_each_token():
    step = Step((2,))
    directions = directions_for(step.model, 2)
    with samples(step.x, torch.arange(12).view(6, 2)):
        loss = step.loss()
    with extract(DirectionalGrad(directions), ProjectedGrad(4), allow_coupling=True):
        loss.backward()
    found = results(step.parameters, "grad_directional"), results(step.parameters, "grad_projected")
    gradients = gradients_by_loop(sample_losses(step.model(step.x.flatten(0, 1)), step.y.flatten()), step.parameters)
    assert_close(found[0], [g.flatten(1) @ d.flatten(1).T for g, d in zip(gradients, directions.values())])
    assert_close(found[1], projected(step.model, gradients, 4))


@pytest.mark.parametrize("name", ["classifier", "images", "tokens", "routed"])
def test_accumulate_and_verify(name):
    model, loss_fn, x, y = problem(name)
    wanted = DirectionalGrad(directions_for(model, 2)), ProjectedGrad(4), Jacobian([9, 0, 4])
    assert_close(accumulate(model, loss_fn, cut(x, y), *wanted), one_batch(model, loss_fn, x, y, *wanted))
    report = verify(model, loss_fn, x, y, *wanted, TangentKernel())
    assert report and "not compared" not in str(report), report


@pytest.mark.parametrize("make", [language_model, convolutions])
def test_an_empty_batch(make):
    model, x = make(2)
    with extract(DirectionalGrad(directions_for(model, 5)), ProjectedGrad(4), Jacobian(), TangentKernel()):
        (output := model(x[:0])).sum().backward()
    weight, v = model[0].weight, output.shape[1:].numel()
    shapes = [
        getattr(weight, field).shape for field in ("grad_directional", "grad_projected", "jacobian", "tangent_kernel")
    ]
    assert shapes == [(0, 5), (0, 4), (0, v, *weight.shape), (0, v, 0, v)]


@pytest.mark.parametrize("chunk", [2**21, 100])
@pytest.mark.parametrize("positions", [1, 2, 5])
def test_every_route_to_the_kernel(positions, chunk, device):
    layers = nn.Embedding(30, 20), nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 2)
    model = extend(nn.Sequential(*layers))
    output = model(torch.randint(4, (3, positions)))
    rows = [j.view(3, 2 * positions, -1) for j in gradients_by_loop(output.flatten(), list(model.parameters()))]
    with (
        patch.dict(memory._CHUNK, {device: chunk}),
        patch("curvext._engine.forms.reductions.kernel._TILE", chunk),
        extract(TangentKernel()),
    ):
        output.backward(torch.randn_like(output))
    assert_close(results(model.parameters(), "tangent_kernel"), [torch.einsum("nvp,mwp->nvmw", j, j) for j in rows])


def test_the_projection_is_that_of_the_stored_vectors():
    """Users have such files: never write it anew."""
    stored = load_stored("projected_v1.pt")
    model = nn.Sequential(nn.Embedding(9, 12), nn.Conv1d(3, 20, 2), nn.Linear(11, 2))
    model.load_state_dict(stored["state"])
    for (dim, seed), expected in stored["vectors"].items():
        found = accumulate(model, lambda out, _: out.sin().sum(), [(stored["ids"], None)], ProjectedGrad(dim, seed))
        assert_close(found["grad_projected"], expected)


def test_a_wrapper_does_not_change_the_projection(step):
    wrapped = extend(nn.Sequential())
    wrapped.add_module("module", mlp())
    wrapped.module.load_state_dict(step.model.state_dict())
    with extract(ProjectedGrad(4)):
        sample_losses(extend(wrapped)(step.x), step.y).sum().backward()
    assert_close(results(wrapped.parameters(), "grad_projected"), projected(step.model, step.gradients, 4))


@pytest.mark.no_default_device
@pytest.mark.parametrize("shape", [(3, 4), (7,)])
def test_the_projection_is_unbiased(shape):
    mean = sum(R.T @ R for R in (projection("weight", shape, 4, seed) for seed in range(1000))) / 1000
    assert_close(mean, torch.eye(len(mean), dtype=mean.dtype), atol=0.1, rtol=0)


def test_refusals():
    model, (x, y) = extend(mlp()), batch()
    for directions, phrase in [
        ({"0.wait": torch.ones(1, 5, 4)}, "'0.wait' as a key"),
        ({model[0].weight.detach(): torch.ones(1, 5, 4)}, "no parameter of the model"),
        ({"0.weight": torch.ones(5, 4)}, "pass d[None]"),
    ]:
        assert_refused(model, sample_losses(model(x), y).sum(), DirectionalGrad(directions), phrase)
    with pytest.raises(ValueError, match="same Q"):
        DirectionalGrad({"0.bias": torch.ones(1, 5), "2.bias": torch.ones(2, 3)})
    with pytest.raises(TypeError, match="must map"):
        DirectionalGrad([torch.ones(1, 5)])
    for options, phrase in ((0,), "dim"), ((4, 0.5), "seed"):
        with pytest.raises(ValueError, match=phrase):
            ProjectedGrad(*options)
    with pytest.raises(UnsupportedError, match="Accumulate BatchGrad, Jacobian"):
        accumulate(model, nn.CrossEntropyLoss(), [(x, y)], TangentKernel())
