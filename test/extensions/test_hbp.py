"""`HBP` against the extensions that it generalizes, and against its recursion written out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian
from torch.testing import assert_close

from curvext import UnsupportedError, accumulate, extend, extract, verify
from curvext.extensions import HBP, KFAC, KFLR, KFRA
from curvext.extensions.curvature import Curvature
from curvext.extensions.secondorder.hbp.hbp_options import (
    BackpropStrategy,
    ExpectationApproximation,
    LossHessianStrategy,
)
from test.support import Apply, assert_refused, batch, mlp, results

pytestmark = pytest.mark.usefixtures("float64")

MOMENT, MEAN = ExpectationApproximation.BOTEV_MARTENS, ExpectationApproximation.CHEN
ROOT, AVERAGE = BackpropStrategy.SQRT, BackpropStrategy.BATCH_AVERAGE


def factors(model, x, y, extension):
    with torch.random.fork_rng(devices=[]), extract(extension):
        F.cross_entropy(model(x), y).backward()
    return results(model.parameters(), extension.savefield)


@pytest.mark.parametrize(
    ("of_loss", "down", "known"),
    [("exact", ROOT, KFLR), ("sum", ROOT, KFLR), ("sampling", ROOT, KFAC), ("sum", AVERAGE, KFRA)],
)
def test_strategies_give_the_named_extensions(of_loss, down, known):
    model = extend(nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 3)))
    x, y = torch.randn(6, 2, 4), torch.randint(3, (6,))
    found = []
    for extension in HBP(Curvature.GGN, of_loss, down, MOMENT, savefield="mine"), known():
        torch.manual_seed(0)
        found.append(factors(model, x, y, extension))
    assert_close(*found)


@pytest.mark.parametrize(
    ("curvature", "modify"),
    [("ggn", torch.zeros_like), ("hessian", torch.clone), ("pch-abs", torch.abs), ("pch-clip", torch.relu)],
)
def test_the_average_takes_up_each_activations_curvature(curvature, modify):
    model = extend(nn.Sequential(nn.Linear(4, 5), nn.Sigmoid(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
    (x, y), n = batch(), 6
    found = factors(model, x, y, HBP(curvature, LossHessianStrategy.SUM, AVERAGE, MOMENT))
    matrix = torch.einsum("ninj->ij", hessian(lambda f: F.cross_entropy(f, y), model(x).detach()))
    for depth in 4, 2, 0:
        inputs = model[:depth](x).detach()
        assert_close(found[depth : depth + 2], [[matrix, inputs.T @ inputs / n], [matrix]])
        if depth:
            z = model[: depth - 1](x).detach().requires_grad_()
            a = model[depth - 1](z)
            (cotangent,) = torch.autograd.grad(F.cross_entropy(model[depth:](a), y), a)
            (slope,) = torch.autograd.grad(a.sum(), z, create_graph=True)
            (bend,) = torch.autograd.grad(slope, z, cotangent)
            weight = model[depth].weight
            matrix = (weight.T @ matrix @ weight) * (slope.T @ slope / n) + modify(bend.sum(0)).diag()


@pytest.mark.parametrize("down", [ROOT, AVERAGE])
def test_chen_squares_the_mean_input(down):
    model = extend(nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 3)))
    x, y = torch.randn(6, 2, 4), torch.randint(3, (6,))
    expected = factors(model, x, y, HBP("ggn", "exact", down, MOMENT))
    for index, mean in (0, x.unfold(2, 2, 1).mean((0, 2)).flatten()), (2, model[:3](x).mean(0)):
        expected[index][1] = mean.outer(mean)
    assert_close(factors(model, x, y, HBP("ggn", "exact", down, MEAN)), expected)


def test_roots_accumulate_and_verify():
    model, (x, y), extension = extend(mlp()), batch(), HBP("ggn", "exact", ROOT, MOMENT)
    merged = accumulate(model, F.cross_entropy, [(x[:2], y[:2]), (x[2:], y[2:])], extension)["hbp"]
    assert_close(list(merged.values()), factors(model, x, y, KFLR()))
    assert verify(model, F.cross_entropy, x, y, extension, HBP("hessian", "sum", AVERAGE, MEAN, "other"))
    with pytest.raises(UnsupportedError, match="BATCH_AVERAGE or CHEN.*Use KFLR"):
        accumulate(model, F.cross_entropy, [(x, y)], HBP("ggn", "exact", ROOT, MEAN))


@pytest.mark.parametrize(
    ("middle", "cause"), [(nn.Softmax(1), "another kind"), (Apply(lambda h: h + (2 * h).tanh()), "on a branch")]
)
def test_curvature_that_is_not_on_the_chain_is_refused(middle, cause):
    model, (x, y) = extend(mlp(middle)), batch()
    assert_refused(model, F.cross_entropy(model(x), y), HBP("hessian", "sum", AVERAGE, MOMENT), cause, "Curvature.GGN")


def test_bad_strategies():
    with pytest.raises(ValueError, match="backprop_strategy must be one of BackpropStrategy.SQRT"):
        HBP("ggn", "exact", "root", MOMENT)
    with pytest.raises(ValueError, match="GGN alone, not 'hessian'"):
        HBP(Curvature.HESSIAN, "exact", ROOT, MOMENT)
