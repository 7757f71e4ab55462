"""A user's own `Extension`."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import Extension, UnsupportedError, accumulate, extend, extract, unextend, verify
from curvext import extensions as ext
from curvext._engine.forms.kernels import memory
from test.engine.drivers.problems import cut, one_batch, problem
from test.kronecker.test_ekfac import other_convolutions, tied
from test.support import batch, gradients_by_loop, mlp, run, sample_losses, table_rows

pytestmark = pytest.mark.usefixtures("float64")


def made(name="Mine", **members):
    return type(name, (Extension,), {"savefield": "mine"} | members)()


class Squares(Extension):
    savefield = "squares"

    def __init__(self, source, degree=None):
        self.source, self.degree = source, degree

    def reduce(self, block):
        return block.values.square().sum((0, 1))


class Norms(Extension):
    savefield, source, per_sample, degree = "norms", "exact_root", True, 2
    was_factored = False

    def reduce(self, block):
        return block.values.square().flatten(2).sum((0, 2))

    def reduce_outers(self, outers):
        self.was_factored = True
        return torch.einsum("vnto,vnuo,nti,nui->n", outers.cotangents, outers.cotangents, outers.inputs, outers.inputs)

    def reduce_lookups(self, outers):
        same = (outers.inputs[:, :, None] == outers.inputs[:, None]).to(outers.cotangents)
        return torch.einsum("vnto,vnuo,ntu->n", outers.cotangents, outers.cotangents, same)


class Extremes(Extension):
    """Its state has several parts, is no sum, and counts zeros."""

    savefield = "extremes"

    def reduce(self, block):
        return block.values.amax((0, 1)), (block.values.abs() < 0.01).sum(), block.values.shape[1]

    def merge(self, first, second):
        return first[0].maximum(second[0]), first[1] + second[1], first[2] + second[2]

    def finish(self, state):
        return state[0], state[1] / state[2]


def expected_from(results):
    return {
        "squares": results["sum_grad_squared"],
        "norms": {name: d.flatten(1).sum(1) for name, d in results["diag_ggn_exact_batch"].items()},
        "extremes": {name: (g.amax(0), (g.abs() < 0.01).sum() / len(g)) for name, g in results["grad_batch"].items()},
    }


@pytest.mark.parametrize("make", ["summed", "images", "tokens", "routed", tied, other_convolutions])
def test_one_batch_small_blocks_and_many_batches_agree(make, device):
    model, loss_fn, x, y = make() if callable(make) else problem(make)
    known = one_batch(model, loss_fn, x, y, ext.BatchGrad(), ext.SumGradSquared(), ext.BatchDiagGGNExact())
    wanted = Squares("gradient"), Norms(), Extremes()
    with patch.dict(memory._CHUNK, {device: 30}):
        assert_close(one_batch(model, loss_fn, x, y, *wanted), expected_from(known))
    assert_close(accumulate(model, loss_fn, cut(x, y), *wanted), expected_from(known))
    assert wanted[1].was_factored == (make is not tied)  # Norms do not add up over a weight's uses.


@pytest.mark.parametrize("degree", [None, 2])
@pytest.mark.parametrize(
    ("source", "known"),
    [("exact_root", ext.DiagGGNExact), ("sampled_root", ext.DiagGGNMC), ("jacobian", ext.Jacobian)],
)
def test_each_source(source, known, degree):
    model, loss_fn, x, y = problem()
    found = accumulate(model, loss_fn, cut(x, y), Squares(source, degree), known())
    expected = found[known.savefield]
    if source == "jacobian":
        expected = {name: jacobian.square().sum((0, 1)) for name, jacobian in expected.items()}
    if (source, degree) != ("sampled_root", None):  # Its second pass draws anew.
        assert_close(found["squares"], expected)
    report = verify(model, loss_fn, x, y, Squares(source, degree))
    assert table_rows(report)["Squares"][0] == "agrees", report


def test_mc_samples_is_an_attribute():
    model = extend(mlp())
    run(model, made(source="sampled_root", mc_samples=3, reduce=lambda _, block: len(block.values)))
    assert model[0].weight.mine == 3


def test_a_degree_spares_the_second_pass():
    model, loss_fn, x, y = problem()
    with pytest.raises(TypeError, match="Squares.*second pass"):
        accumulate(model, loss_fn, iter(cut(x, y)), Squares("gradient"))
    found = accumulate(model, loss_fn, iter(cut(x, y)), Squares("gradient", 2))["squares"]
    assert_close(found, one_batch(model, loss_fn, x, y, ext.SumGradSquared())["sum_grad_squared"])


def test_a_block_names_its_parameter_and_results_may_be_views_of_it(step):
    seen = {}
    keep = made(per_sample=True, reduce=lambda _, block: seen.update({block.name: block.parameter}) or block.values[0])
    with extract(keep):
        step.loss().backward()
    assert_close([p.mine for p in step.parameters], step.gradients)
    assert all(seen[name] is p for name, p in step.model.named_parameters())
    assert not any(map(vars, unextend(step.model).parameters()))


def total(_, block):
    return block.values.sum((0, 1))


@pytest.mark.parametrize(
    "members",
    [
        {"reduce": lambda _, block: block.values.mean((0, 1))},
        {"reduce": total, "degree": 2},
        {"reduce": total, "reduce_outers": lambda _, outers: torch.zeros_like(outers.parameter)},
    ],
    ids=["merge", "degree", "factored"],
)
def test_verify_finds_a_mistake(members):
    report = verify(mlp(), F.cross_entropy, *batch(), made(**members))
    assert not report and "Mine" in str(report) and "DIFFERS" in str(report)


@pytest.mark.parametrize(
    ("error", "phrase", "members"),
    [
        (TypeError, "Mine has no reduce", {}),
        (TypeError, "Mine.savefield", {"reduce": total, "savefield": "grad"}),
        (ValueError, "Mine.source must be one of", {"reduce": total, "source": "hessian"}),
        (ValueError, "Mine.mc_samples", {"reduce": total, "source": "sampled_root", "mc_samples": 0}),
        (TypeError, "Mine.degree", {"reduce": total, "degree": "2"}),
        (RuntimeError, "Mine.reduce failed for 2.*IndexError", {"reduce": lambda _, block: block.values.sum(9)}),
        (TypeError, "Mine.reduce must return", {"reduce": lambda _, block: None}),
        (RuntimeError, "Mine.reduce changed its argument", {"reduce": lambda _, block: block.values.square_()}),
        (ValueError, r"Mine.reduce gave .* return \[6, ...\]", {"reduce": total, "per_sample": True}),
        (RuntimeError, "Mine.reduce_outers failed for 2.weight", {"reduce": total, "reduce_outers": lambda *_: 1 / 0}),
        (RuntimeError, "Mine.finish failed", {"reduce": total, "finish": lambda *_: 1 / 0}),
    ],
)
def test_a_mistake_is_named(error, phrase, members):
    with pytest.raises(error, match=phrase):
        run(extend(mlp()), made(**members))


@pytest.mark.parametrize(("merge", "phrase"), [(lambda *_: 1 / 0, "failed")])
def test_a_mistake_in_merging_is_named(merge, phrase):
    model, loss_fn, x, y = problem("summed")
    with pytest.raises(RuntimeError, match=f"Mine.merge {phrase}"):
        accumulate(model, loss_fn, cut(x, y), made(reduce=total, merge=merge))


def test_an_indefinite_hessian_has_no_root():
    model, loss_fn, x, y = problem("summed")
    with pytest.raises(UnsupportedError, match="indefinite.*Squares"):
        one_batch(model, lambda out, y: -loss_fn(out, y), x, y, Squares("exact_root"))


class Deviation(ext.Variance):
    savefield = "deviation"

    def finish(self, state):
        return state.sqrt()


class Magnitudes(ext.SumGradSquared):
    savefield, degree = "magnitudes", 1

    def reduce(self, block):
        return block.values.abs().sum((0, 1))


class Distances(Extension):
    savefield = "distances"

    def reduce_pair(self, first, second):
        return torch.cdist(first.values[0].flatten(1), second.values[0].flatten(1), p=1)


@pytest.mark.usefixtures("float64")
def test_subclasses_of_our_own_and_pairs_in_tiles(monkeypatch):
    monkeypatch.setattr("curvext._engine.forms.reductions.kernel._TILE", 45)
    model, (x, y), loss_fn = extend(mlp()), batch(), nn.CrossEntropyLoss()
    weight = model[0].weight
    (gradients,) = gradients_by_loop(sample_losses(model(x), y) / len(x), [weight])
    with extract(Deviation(), Magnitudes(), Distances()):
        loss_fn(model(x), y).backward()
    merged = accumulate(model, loss_fn, [(x[:2], y[:2]), (x[2:], y[2:])], Deviation(), Magnitudes())
    for savefield, expected in ("deviation", gradients.std(0, correction=0)), ("magnitudes", gradients.abs().sum(0)):
        assert_close([getattr(weight, savefield), merged[savefield]["0.weight"]], [expected] * 2)
    assert_close(weight.distances, (gradients[:, None] - gradients).abs().sum((2, 3)))
    assert verify(model, loss_fn, x, y, Deviation(), Magnitudes(), Distances())


@pytest.mark.parametrize("has_rows", [False, True])
@pytest.mark.parametrize("chunk", [20, 60])
def test_a_state_on_pairs_from_one_block_is_refused_with_the_remedy(has_rows, chunk, device):
    class Gram(Extension):
        savefield, per_sample = "gram", has_rows

        def reduce(self, block):
            return block.values[0].flatten(1) @ block.values[0].flatten(1).T

    model, (x, y) = extend(mlp()), batch()
    with patch.dict(memory._CHUNK, {device: chunk}), pytest.raises(ValueError, match="reduce_pair"), extract(Gram()):
        sample_losses(model(x), y).sum().backward()
