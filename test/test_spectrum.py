"""The estimators against dense eigendecompositions."""

import sys

import pytest
import torch
from matplotlib.figure import Figure
from torch.testing import assert_close

from curvext.kronecker import Kronecker
from curvext.operators import GGN, Hessian
from curvext.spectrum import density, plot_density, top_eigenpairs, trace
from test.devices import require_float64
from test.test_operators import cut, problem, reference

require_float64()

RANKS = torch.arange(1, 151, dtype=torch.float64)
SPECTRA = {
    "decaying": 1 / RANKS,
    "steep": 0.7**RANKS,
    "indefinite": (-1) ** RANKS / RANKS,
    "flat": 3 - RANKS / 75,
    "triples": 1 / ((RANKS + 2) // 3),
    "identity": torch.ones_like(RANKS),
    "rank one": 3.0 * (RANKS == 1).double(),
    "rank three": (RANKS <= 3) / RANKS,
    "zero": torch.zeros_like(RANKS),
    "minute": 1e-15 / RANKS,
}


def rotated(eigenvalues):
    basis = torch.linalg.qr(torch.randn(len(eigenvalues), len(eigenvalues), dtype=eigenvalues.dtype)).Q
    return basis * eigenvalues @ basis.T


def assert_top_pairs(operator, matrix, k):
    values, vectors = top_eigenpairs(operator, k)
    exact = torch.linalg.eigvalsh(matrix)
    scale, eps = float(exact.abs().max()), torch.finfo(matrix.dtype).eps
    assert_close(values, exact[exact.abs().argsort(descending=True)[:k]], rtol=0, atol=100 * eps * scale)
    assert_close(matrix @ vectors, vectors * values, rtol=0, atol=eps**0.5 * scale)
    assert_close(vectors.T @ vectors, torch.eye(k, dtype=matrix.dtype))


def density_error(grid, values, eigenvalues):
    """The total variation distance from the eigenvalues, smoothed by the same kernel."""
    exact = (
        torch.distributions.Normal(eigenvalues.to(grid.device), 8 * (grid[1] - grid[0]))
        .log_prob(grid[:, None])
        .exp()
        .mean(1)
    )
    return torch.trapezoid((values - exact).abs(), grid) / 2


@pytest.mark.parametrize("kind", [Hessian, GGN])
def test_a_volume_net_with_an_unused_layer(kind):
    model, loss_fn, x, y = problem("volumes")
    operator, matrix = kind(model, loss_fn, cut(x, y)), reference(kind, "volumes")
    assert_top_pairs(operator, matrix, 4)

    estimate, error = trace(operator, products=50)
    assert estimate == pytest.approx(float(matrix.trace()), abs=3 * error + 1e-12)
    assert error < 0.1 * estimate
    assert trace(operator) == (pytest.approx(float(matrix.trace())), 0)

    eigenvalues = torch.linalg.eigvalsh(matrix)
    assert density_error(*density(operator, steps=20, probes=4, width=0.04), eigenvalues) < 0.06
    assert density_error(*density(operator), eigenvalues) < 1e-9


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("arrange", [rotated, torch.diag])
@pytest.mark.parametrize("name", SPECTRA)
def test_top_eigenpairs(name, arrange, dtype):
    matrix = arrange(SPECTRA[name]).to(dtype)
    assert_top_pairs(matrix, matrix, 5)


@pytest.mark.parametrize(("dim", "k"), [(1, 1), (2, 1), (5, 5), (25, 1), (40, 39), (40, 8)])
def test_top_eigenpairs_of_tiny_operators(dim, k):
    matrix = rotated(SPECTRA["indefinite"][:dim])
    assert_top_pairs(matrix, matrix, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", ["indefinite", "flat", "triples", "identity", "rank three", "zero"])
def test_smallest_eigenpairs(name, sign, dtype):
    """Each eigenvalue occurs four times, and with sign 1 the lowest are mostly positive or zero."""
    eigenvalues = sign * SPECTRA[name].repeat(4)
    matrix, scale, eps = eigenvalues.diag().to(dtype), float(eigenvalues.abs().max()), torch.finfo(dtype).eps
    values, vectors = top_eigenpairs(matrix, 5, "smallest")
    assert_close(values, eigenvalues.sort().values[:5].to(dtype), rtol=0, atol=eps**0.5 * scale)
    assert_close(matrix @ vectors, vectors * values, rtol=0, atol=3 * eps**0.5 * scale)
    assert_close(vectors.T @ vectors, torch.eye(5, dtype=dtype))


def test_smallest_eigenpairs_of_a_small_hessian():
    model, loss_fn, x, y = problem()
    values, _ = top_eigenpairs(Hessian(model, loss_fn, cut(x, y)), 3, which="smallest")
    assert_close(values, torch.linalg.eigvalsh(reference(Hessian))[:3])


class Counted:
    def __init__(self, matrix):
        self.matrix, self.shape, self.dtype, self.device = matrix, matrix.shape, matrix.dtype, matrix.device
        self.products = 0

    def __matmul__(self, columns):
        self.products += columns.shape[1]
        return self.matrix @ columns


def test_a_good_start_saves_products_and_a_misleading_one_does_no_harm():
    matrix = rotated(SPECTRA["flat"]).float()
    exact, vectors = torch.linalg.eigh(matrix)
    cold, warm = Counted(matrix), Counted(matrix)
    assert_close(top_eigenpairs(warm, start=vectors[:, -1])[0], top_eigenpairs(cold)[0], rtol=1e-4, atol=0)
    assert warm.products < 0.5 * cold.products

    matrix = rotated(SPECTRA["decaying"]).float()
    exact, vectors = torch.linalg.eigh(matrix)
    for start in vectors[:, -2], vectors[:, -4:-1], torch.zeros(150):
        assert_close(top_eigenpairs(matrix, 2, start=start)[0], exact.flip(0)[:2])


def test_kronecker_blocks():
    block = Kronecker([rotated(SPECTRA["steep"][:9]), rotated(SPECTRA["indefinite"][:7])])  # No two tie in size.
    blocks = {"weight": block, "bias": Kronecker([SPECTRA["flat"][:9]])}
    whole = torch.block_diag(*(each.to_dense() for each in blocks.values()))
    for operator, matrix in (block, block.to_dense()), (blocks, whole):
        assert_top_pairs(operator, matrix, 3)
        assert trace(operator, products=6) == (pytest.approx(float(matrix.trace())), 0)
        assert density_error(*density(operator), torch.linalg.eigvalsh(matrix)) < 1e-9


def test_no_convergence_is_reported():
    with pytest.raises(RuntimeError, match="Raise `tol` or `max_restarts`"):
        top_eigenpairs(SPECTRA["flat"].diag(), 3, max_restarts=1)


@pytest.mark.parametrize("name", ["decaying", "steep", "indefinite", "flat"])
def test_the_trace_is_unbiased_and_its_standard_error_is_the_real_one(name):
    matrix, runs = rotated(SPECTRA[name]), 300
    estimates, claimed = torch.tensor([trace(matrix, products=24) for _ in range(runs)], dtype=torch.float64).T
    errors = estimates - matrix.trace()
    assert errors.mean().abs() < 3 * errors.std() / runs**0.5
    assert float(claimed.norm() / errors.norm()) == pytest.approx(1, abs=0.2)
    assert (errors.abs() < 2 * claimed).double().mean() > 0.87


@pytest.mark.parametrize("arrange", [rotated, torch.diag])
@pytest.mark.parametrize("name", ["rank one", "rank three", "zero"])
def test_the_trace_of_a_low_rank_is_exact(name, arrange):
    assert trace(arrange(SPECTRA[name]), products=30) == pytest.approx((float(SPECTRA[name].sum()), 0), abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SPECTRA)
def test_density(name, dtype):
    eigenvalues = SPECTRA[name].repeat(4)
    grid, values = density(rotated(eigenvalues.to(dtype)), steps=40, width=0.02)
    assert float(torch.trapezoid(values, grid)) == pytest.approx(1)
    assert density_error(grid, values, eigenvalues) < 0.04


@pytest.mark.parametrize(
    "estimator", [top_eigenpairs, trace, lambda operator, **keywords: density(operator, steps=5, **keywords)]
)
def test_the_global_seed_decides_and_progress_is_optional(estimator, capsys):
    matrix = rotated(SPECTRA["decaying"])
    torch.manual_seed(1)
    first = estimator(matrix)
    assert not capsys.readouterr().err
    torch.manual_seed(1)
    assert_close(estimator(matrix, progress=True), first, rtol=0, atol=0)
    assert "products" in capsys.readouterr().err


def test_plot_density(monkeypatch):
    grid, values = density(SPECTRA["flat"].diag())
    ax = Figure().subplots()
    assert plot_density(grid, values, ax=ax, label="Hessian") is ax
    assert_close(torch.from_numpy(ax.lines[0].get_xydata()), torch.stack([grid, values], dim=1).cpu())
    assert (ax.get_yscale(), ax.get_legend().texts[0].get_text()) == ("log", "Hessian")

    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot_density(grid, values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: top_eigenpairs(torch.eye(3), 0), "k must be a positive integer"),
        (lambda: top_eigenpairs(torch.eye(3), 4), "no 4 eigenpairs"),
        (lambda: top_eigenpairs(torch.eye(3), tol=0), "`tol`"),
        (lambda: trace(torch.eye(3), products=5), "at least 6 products"),
        (lambda: top_eigenpairs(torch.eye(3), 1, "lowest"), "'largest' or 'smallest'"),
        (lambda: top_eigenpairs(torch.eye(3), start=torch.ones(1, 3)), r"D = 3, got \[1, 3\]"),
        (lambda: trace({"weight": [torch.eye(3)]}), "Wrap each list of factors"),
        (lambda: trace(torch.ones(3, 2)), "square"),
        (lambda: trace(torch.ones(3, 3).triu()), "symmetric"),
        (lambda: trace(torch.eye(3) * torch.nan), "not finite"),
        (lambda: trace(torch.eye(3).cpu().numpy()), "to_scipy"),
        (lambda: density(torch.eye(3), steps=2.5), "steps must be a positive integer"),
        (lambda: density(torch.eye(3), width=0), "`width`"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
