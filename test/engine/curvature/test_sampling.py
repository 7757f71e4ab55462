"""Sampled quantities are exact for the columns that were drawn, and those have the loss's Hessian as their moment.

The columns are read back from `SqrtGGNMC`, so nothing here knows how they are drawn from the generator.
"""

from functools import cache
from itertools import chain

import pytest
import torch
from torch import nn

from curvext import extensions
from test.problems import PROBLEMS, build, losses, published
from test.trial import Trial, dense, each_factor, join, trial_of

pytestmark = pytest.mark.no_default_device

LOSSES = ["deep_mlp", "class_weights_smoothing_and_ignored_labels", "tied_autoencoder", "binary_cross_entropy"]
SAMPLED = [extensions.DiagGGNMC, extensions.BatchDiagGGNMC, extensions.SqrtGGNMC, extensions.KFAC]
CLOSE = {"atol": 5e-3, "rtol": 5e-3}
PARTS = 16


def columns_behind(root, reference):
    """Return the columns `[V, N, predictions]`, in the range of H, for which Jₙᵀsₙ is nearest to the root."""
    values, vectors = torch.linalg.eigh(reference.H)
    half = vectors * values.where(values > 1e-6 * values[-1], 0).sqrt() @ vectors.T
    owned = reference.owns[:, :, None] * half
    return torch.einsum("nfg,ngd,vnd->vnf", owned, torch.linalg.pinv(reference.J.T @ owned, rtol=1e-10), root)


def root_tells_the_factors(reference):
    """Equal tokens in a sample can have equal Jacobians, and then the root shows only the sum of their cotangents."""
    columns = reference.H[:, None] * reference.owns
    lost = (columns - columns_behind(columns @ reference.J, reference)).sum(1)
    return all(torch.tensordot(lost, sides.s, 1).norm() <= 1e-5 * sides.s.norm() for sides in reference.sides.values())


def readable_trial(name):
    others = (Trial(PROBLEMS[name], seed) for seed in range(1, 200))
    return next(t for t in chain([trial_of(name)], others) if root_tells_the_factors(t.reference))


@cache
def is_plain_classifier(name):
    """Most problems differ only below their logits, so the same draws would be judged again and again."""
    if PROBLEMS[name].__module__ in (losses.__name__, published.__name__):
        return False
    problem = build(PROBLEMS[name])
    return (
        isinstance(problem.criterion, nn.CrossEntropyLoss) and problem.target.shape == (problem.n,) and not problem.run
    )


def assert_unbiased(trial, estimates, expected, most):
    """The mean of the estimates is within six of its standard errors, and within the share `most` in any case."""
    spreads, means = {}, {}
    for key, value in expected.items():
        spreads[key], means[key] = torch.std_mean(torch.stack([estimate[key].double() for estimate in estimates]), 0)
        allowed = 6 * spreads[key].norm() / len(estimates) ** 0.5 + trial.problem.tolerance * (value.norm() + 1e-7)
        assert (means[key] - value).norm() <= allowed, key
    trial.compare(means, expected, most)


@pytest.mark.parametrize("name", PROBLEMS)
def test_all_sampled_quantities_are_exact_for_the_drawn_columns(name):
    is_convex, count = trial_of(name).reference.is_convex, 3
    trial = readable_trial(name) if is_convex else trial_of(name)
    wanted = [extensions.DiagGGNMC(count), extensions.BatchDiagGGNMC(count), extensions.KFAC(count)]
    torch.manual_seed(1)
    diagonal, diagonals, factors, *roots = trial.results(*wanted, *[extensions.SqrtGGNMC(count)] * is_convex)
    trial.compare(diagonal, {name: d.sum(0) for name, d in diagonals.items()})
    blocks = {name: each[0].diagonal() for name, each in factors.items() if len(each) == 1}
    trial.compare(blocks, {name: diagonal[name].flatten() for name in blocks})
    if not is_convex:  # It has no root to read the columns from.
        return
    torch.manual_seed(1)
    reduced, picked = trial.results(extensions.KFAC(count, approx="reduce"), extensions.SqrtGGNMC(count, trial.subset))

    reference = trial.reference
    columns = columns_behind(join(roots[0]), reference)
    root, moment = columns @ reference.J, torch.einsum("vnf,vng->fg", columns, columns)
    trial.compare(roots[0], reference.split(root))
    trial.compare(picked, reference.split(root[:, trial.subset]))
    trial.compare(diagonals, reference.split(root.square().sum(0)))
    trial.check_factors(factors, moment)
    trial.check_factors(reduced, moment, "reduce")
    if is_plain_classifier(name):  # Each column is the gradient p − eᵧ at some label y.
        p = reference.predictions[0].detach().double().softmax(1)
        labels = p - (count * len(p)) ** 0.5 * columns.sum(1).view(count, *p.shape)
        trial.compare({"labels": labels}, {"labels": nn.functional.one_hot(labels.argmax(2), 3).double()})


@pytest.mark.parametrize("name", [name for name in PROBLEMS if not is_plain_classifier(name)])
def test_the_drawn_columns_have_the_hessian_as_their_moment(name):
    trial, is_small = trial_of(name), PROBLEMS[name].__module__ == losses.__name__
    reference, n = trial.reference, trial.problem.n
    if reference.is_convex:
        roots = join(trial.result(extensions.SqrtGGNMC(2**14 if is_small else 2**10))).mul(PARTS**0.5).chunk(PARTS)
        estimates = [{i: r[:, i].T @ r[:, i] for i in range(n)} | {"trace": r.square().sum()} for r in roots]
        expected = {i: reference.ggn(i) for i in range(n)} | {"trace": reference.ggn_diagonals.sum()}
        assert_unbiased(trial, estimates, expected, 0.05 if is_small else 0.3)
    else:  # Terms of both signs cancel, but their noise does not.
        passes = [trial.results(extensions.BatchDiagGGNMC(4096), extensions.KFAC(4096)) for _ in range(PARTS)]
        exact = each_factor({name: reference.factors(name, reference.H, "expand") for name in trial.parameters})
        estimates = [diagonals | each_factor(factors) for diagonals, factors in passes]
        assert_unbiased(trial, estimates, reference.split(reference.ggn_diagonals) | exact, 0.1)


@pytest.mark.parametrize("name", [*LOSSES, "segmentation", "log_cosh_loss"])
def test_sampled_ggn_converges(name):
    trial, chunks = trial_of(name), 15
    reference, ggn, diagonal = trial.reference, 0, 0
    for _ in range(chunks):
        root, squares = trial.results(extensions.SqrtGGNMC(10_000), extensions.DiagGGNMC(10_000))
        joined = torch.cat([part.flatten(0, 1).flatten(1) for part in root.values()], 1)
        ggn += joined.T @ joined / chunks
        diagonal += torch.cat([part.flatten() for part in squares.values()]) / chunks
    exact = reference.J.T @ reference.H @ reference.J
    torch.testing.assert_close(ggn, exact, **CLOSE)
    torch.testing.assert_close(diagonal, exact.diagonal(), **CLOSE)


@pytest.mark.parametrize("name", ["batch_of_one", "every_size_is_one"])
def test_kfac_converges_on_the_ggn_block_of_one_sample(name):
    trial = trial_of(name)
    found = {name: dense(factors) for name, factors in trial.result(extensions.KFAC(300_000)).items()}
    torch.testing.assert_close(found, trial.reference.blocks(trial.reference.H), **CLOSE)


@pytest.mark.parametrize("kind", SAMPLED)
@pytest.mark.parametrize("name", LOSSES)
def test_the_global_seed_decides_the_draw(name, kind):
    trial = trial_of(name)

    def draw(seed):
        torch.manual_seed(seed)
        values = trial.result(kind(20)).values()
        return torch.cat([(dense(value) if kind is extensions.KFAC else value).flatten() for value in values])

    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
