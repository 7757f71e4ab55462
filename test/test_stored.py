"""Files that release 0.1 wrote still load, and hold the right values. Users have such files: never write them anew.

All but the bare MLP come from one classifier and its six samples, which `classifier_with_results_0.1.pt` holds. The
stored state of the preconditioner is tested in optim/test_kfac.py.
"""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import extend, extract, unextend
from curvext.extensions import DiagGGNExact
from test.problems.base import Problem
from test.reference import Reference
from test.support import (
    assert_behaves_like,
    assert_grad_batch_is_right,
    batch,
    hook_counts,
    load_stored,
    mlp,
    sample_losses,
)
from test.trial import dense

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


@pytest.fixture
def classifier():
    return load_stored("classifier_with_results_0.1.pt", weights_only=False)


@pytest.fixture
def reference(classifier):
    model, _, x, y = classifier
    return Reference(Problem(unextend(copy.deepcopy(model)), (x,), nn.CrossEntropyLoss(), y, n=len(x)))


@pytest.fixture
def expected(reference):
    return {
        "grad_batch": reference.split(reference.gradients),
        "variance": reference.split(reference.gradients.var(0, correction=0)),
        "diag_ggn_exact": reference.split(reference.ggn_diagonals.sum(0)),
        "kflr": {name: reference.factors(name, reference.H, "expand") for name in reference.parameters},
    }


def test_an_extended_model_keeps_its_batch_dim_and_works():
    """The file holds `extend(mlp(), batch_dim=1)`."""
    model, (x, y) = load_stored("extended_mlp_0.1.pt", weights_only=False), batch(2)
    assert_grad_batch_is_right(model, sample_losses(model(x.transpose(0, 1)).transpose(0, 1), y))
    assert hook_counts(unextend(model)) == hook_counts(mlp())


def test_a_model_keeps_its_results_but_no_product(classifier, expected):
    model = classifier[0]
    for name, parameter in model.named_parameters():
        assert_close(vars(parameter), {field: values[name] for field, values in expected.items()})
    assert not any(map(vars, unextend(model).parameters()))


def test_a_model_and_its_loss_are_still_extended(classifier, expected):
    model, loss_fn, x, y = classifier
    with extract(DiagGGNExact()):
        (2 * loss_fn(model(x), y)).backward()
    assert_close({name: p.diag_ggn_exact / 2 for name, p in model.named_parameters()}, expected["diag_ggn_exact"])
    assert hook_counts(loss_fn) == hook_counts(extend(loss_fn)) != hook_counts(nn.CrossEntropyLoss())
    assert hook_counts(unextend(loss_fn)) == hook_counts(nn.CrossEntropyLoss())


def test_accumulated_results_are_plain_data(expected):
    found = load_stored("accumulated_0.1.pt")
    assert_close(found, expected)
    assert {type(factors) for factors in found["kflr"].values()} == {list}


@pytest.mark.parametrize("file", ["kronecker_0.1.pt", "kronecker_solved_0.1.pt", "kronecker_solved_v2.pt"])
def test_kronecker_blocks_with_and_without_a_decomposition(file, expected):
    blocks = load_stored(file, weights_only=False)
    for name, factors in expected["kflr"].items():
        assert_behaves_like(blocks[name], dense(factors), 0.1)


def test_a_decomposition_that_lost_an_eigenvalue_is_made_anew():
    """Format 1 holds `Kronecker([torch.tensor([1e8, 1.0]).diag()])` after a solve, which took the 1 for a zero."""
    assert_close(load_stored("kronecker_unequal_v1.pt").logdet(), torch.tensor(1e8).log().float())


def test_ekfac_blocks(reference, expected):
    blocks = load_stored("ekfac_0.1.pt", weights_only=False)
    for name, factors in expected["kflr"].items():
        basis = dense([torch.eye(len(f)) if f.ndim == 1 else torch.linalg.eigh(f).eigenvectors for f in factors])
        values = (basis.T @ reference.block(name, reference.H) @ basis).diagonal()
        assert_behaves_like(blocks[name], basis * values @ basis.T, 0.1)
