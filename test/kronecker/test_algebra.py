import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_wine
from torch.testing import assert_close

from curvext.kronecker import EigenBlock, Kronecker
from test.support import assert_behaves_like, damped
from test.trial import dense


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def gram(size, rank=None):
    root = randn(size, 2 * size if rank is None else rank)
    return root @ root.T


KINDS = {
    "full": gram,
    "singular": lambda size: gram(size, size // 2),
    "diagonal": lambda size: randn(size).relu(),
}


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 4)), min_size=1, max_size=3),
    st.sampled_from([1e-3, 1.0]),
)
def test_agrees_with_the_dense_block(layout, damping):
    torch.manual_seed(0)
    factors = [KINDS[kind](size) for kind, size in layout]
    assert_behaves_like(Kronecker(factors), dense(factors), damping)


def test_eigenvalues_can_be_replaced_in_the_same_basis():
    original = Kronecker([gram(2), randn(3).abs(), gram(2)])._eigen
    basis = dense([original.bases[0], torch.ones(3).double(), original.bases[2]])
    gradients = randn(5, 2, 3, 2)
    rotated = original.to_eigenbasis(gradients)
    assert_close(rotated.flatten(1), gradients.flatten(1) @ basis)
    values = rotated.square().sum(0)
    assert_behaves_like(EigenBlock(original.bases, values), basis @ values.flatten().diag() @ basis.T, 0.1)


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [((3, 4), (3, 4)), ((2, 12), (2, 3, 2, 2)), ((4, 1), (4, 1)), ((1, 4), (1, 4)), ((6,), (2, 3)), ((1,), ())],
)
def test_vector_shaped_like_the_parameter(sizes, shape):
    factors, v = [gram(size) for size in sizes], randn(*shape)
    block, matrix = Kronecker(factors), dense(factors)
    assert_close(block @ v, (matrix @ v.flatten()).view(shape))
    assert_close(block.solve(v), torch.linalg.solve(matrix, v.flatten()).view(shape))


def test_channels_last_weight():
    block, v = Kronecker([gram(2), gram(12)]), randn(2, 3, 2, 2)
    assert_close(block.solve(v.to(memory_format=torch.channels_last), 0.1), block.solve(v, 0.1))


@pytest.mark.parametrize("shape", [(4, 2), (7,), (3, 8), (3, 2, 4), (1, 8), ()])
def test_transposed_or_misfit_vector_is_refused(shape):
    with pytest.raises(ValueError, match=r"does not fit factors of sizes \[2, 4\]"):
        Kronecker([gram(2), gram(4)]) @ randn(*shape)


@pytest.mark.parametrize("kinds", [("full", "singular"), ("diagonal", "full"), ("full",)])
def test_samples_have_the_damped_block_as_precision(kinds):
    factors = [KINDS[kind](3) for kind in kinds]
    block, precision = Kronecker(factors), damped(dense(factors), 0.5)
    white = block.sample(100_000, 0.5) @ torch.linalg.cholesky(precision)
    assert white.mean(0).abs().max() < 0.02
    assert_close(white.T.cov(), torch.eye(len(precision)).double(), atol=0.02, rtol=0)
    assert block.sample(0, 0.5).shape == (0, len(precision))


def test_vocabulary_side_stays_diagonal():
    counts, width, v = randn(500_000).relu(), gram(2), randn(500_000, 2)
    block = Kronecker([counts, width])
    assert_close(block @ v, counts[:, None] * v @ width)
    assert_close(block.solve(block @ v + 0.1 * v, 0.1), v)
    assert_close(block.logdet(0.1), (counts[:, None, None] * width + 0.1 * torch.eye(2).double()).logdet().sum())
    assert_close(block.trace(), block.diagonal().sum())
    assert block.sample(1, 0.1).shape == (1, 1_000_000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_singular_block_needs_damping(dtype):
    block = Kronecker([gram(6, 5).to(dtype), gram(2).to(dtype)])
    assert block.logdet(0) == -math.inf
    for call in lambda: block.solve(randn(12), 0), lambda: block.sample(1, 0):
        with pytest.raises(ValueError, match="singular.*damping > 0"):
            call()


def test_rounding_in_float32_does_not_outweigh_small_damping():
    factors = [100 * gram(20, 3), 100 * gram(10, 2)]
    block = Kronecker([factor.float() for factor in factors])
    values = torch.outer(*(torch.linalg.eigvalsh(f)[-rank:] for f, rank in zip(factors, (3, 2))))
    expected = (values + 1e-4).log().sum() + (200 - 6) * math.log(1e-4)
    assert_close(block.logdet(1e-4), expected.float())
    assert block.sample(2, 1e-4).isfinite().all()


@pytest.mark.parametrize(
    ("of_factors", "of_vector", "of_result"),
    [
        (torch.float32, torch.float32, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.bfloat16, torch.bfloat16, torch.float32),
    ],
)
def test_precision_is_at_least_float32_even_under_autocast(of_factors, of_vector, of_result, device):
    factors, v = [gram(3).to(of_factors), gram(4).to(of_factors)], randn(12).to(of_vector)
    with torch.autocast(device, torch.bfloat16):
        solution = Kronecker(factors).solve(v, 0.1)
    expected = torch.linalg.solve(damped(dense([factor.double() for factor in factors]), 0.1), v.double())
    assert_close(solution, expected.to(of_result), rtol=1e-4, atol=1e-6)


def test_logdet_is_differentiable_in_the_damping():
    factors, damping = [gram(2), gram(3, 1)], torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    Kronecker(factors).logdet(damping).backward()
    assert_close(damping.grad, damped(dense(factors), 0.5).inverse().trace())


def test_each_matrix_is_decomposed_once_and_only_when_needed():
    block, v = Kronecker([gram(2), randn(2).abs(), gram(3)]), randn(12)
    with mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        block @ v, block.trace(), block.diagonal(), block.to_dense()
        assert eigh.call_count == 0
        block.solve(v, 0.1), block.solve(v, 0.2), block.logdet(0.3), block.sample(1, 0.4)
        assert eigh.call_count == 2


def in_units(decades, size=40):
    """Correlated features, in units that span so many powers of ten, in no order."""
    units = torch.logspace(-decades / 2, decades / 2, size).double()[torch.randperm(size)]
    return (randn(400, size) + randn(400, 1)) * units


FEATURES = {
    "wine": lambda: torch.tensor(load_wine().data),
    "cancer": lambda: torch.tensor(load_breast_cancer().data),
    "4 decades": lambda: in_units(4),
    "10 decades": lambda: in_units(10),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FEATURES)
def test_features_in_unequal_units_keep_their_eigenvalues(name, dtype):
    """Cholesky's method, the reference, does not depend on the units."""
    x = FEATURES[name]()
    factors, v = [gram(3).to(dtype), (x.T @ x / len(x)).to(dtype)], randn(3 * x.shape[1])
    block, matrix = Kronecker(factors), dense([factor.double() for factor in factors])
    for damping in 0, 0.1:
        root = torch.linalg.cholesky(damped(matrix, damping))
        expected = torch.cholesky_solve(v[:, None], root)[:, 0]
        assert abs(block.logdet(damping) - 2 * root.diagonal().log().sum()) < 1e-2
        assert (block.solve(v.to(dtype), damping) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("decades", [0, 3, 8])
def test_singular_factors_keep_their_rank_in_any_units(decades, dtype):
    x = in_units(decades).to(dtype)
    repeated, dead = torch.cat([x, 3 * x[:, :5]], 1), x * (torch.arange(40) >= 2)
    for features, rank in (repeated, 40), (dead, 38), (x[:7], 7):
        assert Kronecker([features.T @ features])._eigen.eigenvalues.count_nonzero() == rank


@pytest.mark.parametrize("factor", [torch.ones(2), torch.ones(2, 2)])
def test_results_share_no_memory_with_arguments(factor):
    block, v = Kronecker([factor]), torch.ones(2)
    for result in block.to_dense(), block.diagonal(), block @ v, block.solve(v, 1.0):
        result.zero_()
    assert factor.all() and v.all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Kronecker(torch.eye(2)), TypeError, "list of factors"),
        (lambda: Kronecker([]), ValueError, "at least one factor"),
        (lambda: Kronecker([torch.arange(2)]), TypeError, "Factor 0 is torch.int64"),
        (lambda: Kronecker([gram(2), randn(2, 3)]), ValueError, r"Factor 1 has shape \[2, 3\]"),
        (lambda: Kronecker([gram(2), gram(2).to("meta")]), ValueError, "one device"),
        (lambda: Kronecker([gram(2)]) @ [1.0, 2.0], TypeError, "must be a tensor"),
        (lambda: Kronecker([gram(2)]).logdet(-1.0), ValueError, "damping must be"),
        (lambda: Kronecker([gram(2)]).logdet(math.nan), ValueError, "damping must be"),
        (lambda: Kronecker([gram(2)]).logdet(torch.ones(2)), ValueError, "damping must be"),
        (lambda: Kronecker([gram(2)]).sample(-1, 1.0), ValueError, "cannot be negative"),
        (lambda: Kronecker([gram(2) * math.nan]).logdet(1.0), ValueError, "NaN or infinity"),
        (lambda: Kronecker([torch.ones(2, 2).triu()]).logdet(1.0), ValueError, "not symmetric"),
        (lambda: Kronecker([-torch.eye(2)]).logdet(1.0), ValueError, "eigenvalue -1"),
        (lambda: Kronecker([-torch.ones(2)]).logdet(1.0), ValueError, "eigenvalue -1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
