"""Hessian products and errors of `curvext.spectrum` beside PyHessian, on a small CNN and scikit-learn's digits.

    pip install --no-deps pyhessian
    python -m benchmarks.spectrum

Both get the same model and the same single batch, whose graph both reuse. The reference is the dense Hessian.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import pyhessian
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm.auto import tqdm

from curvext.operators import Hessian
from curvext.spectrum import top_eigenpairs, trace

TOP = 5
TARGET = 1e-3
PEER_TOLERANCES = (1e-3, 5e-4, 3e-4, 1e-4)
TRACE_BUDGETS = (30, 100)


class CountedHessian(Hessian):
    products = 0

    def __matmul__(self, columns):
        self.products += columns.shape[1]
        return super().__matmul__(columns)


def trained_model(samples: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    digits = load_digits()
    x = torch.tensor(digits.images[:samples, None] / 16, dtype=torch.float32)
    y = torch.tensor(digits.target[:samples])
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU())
    model.extend([nn.Flatten(), nn.Linear(64, 10)])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), (x, y)


def repeat(run: Callable[[], tuple], seeds: int) -> list[tuple]:
    """Each of the run's results, over all seeds."""
    results = []
    for seed in tqdm(range(seeds), leave=False, disable=None):
        torch.manual_seed(seed)
        results.append(run())
    return list(zip(*results))


def compare_eigenvalues(ours: CountedHessian, peer: pyhessian.hessian, exact: Tensor, seeds: int) -> None:
    def error(values: Tensor) -> float:
        return float((values.sort(descending=True).values / exact - 1).abs().max())

    def run_ours() -> tuple[int, float]:
        ours.products = 0
        values, _ = top_eigenpairs(ours, TOP)
        return ours.products, error(values)

    def run_peer(tol: float) -> tuple[int, float]:
        module = sys.modules["pyhessian.hessian"]
        with patch.object(module, "hessian_vector_product", wraps=module.hessian_vector_product) as product:
            values, _ = peer.eigenvalues(maxIter=1000, tol=tol, top_n=TOP)
        return product.call_count, error(torch.tensor(values))

    runs = {"curvext, defaults": run_ours}
    runs |= {f"PyHessian, `tol={tol:g}`": lambda tol=tol: run_peer(tol) for tol in PEER_TOLERANCES}
    print(f"\n| Top {TOP} eigenvalues | Products, median | Worst relative error, median | Runs within {TARGET:g} |")
    print("|---|---|---|---|")
    for name, run in runs.items():
        products, errors = repeat(run, seeds)
        hits = sum(error <= TARGET for error in errors)
        print(f"| {name} | {median(products):g} | {median(errors):.1e} | {hits} of {seeds} |", flush=True)


def compare_traces(ours: CountedHessian, peer: pyhessian.hessian, exact: float, seeds: int) -> None:
    def relative_rms(values: Tensor) -> str:
        return f"{float(values.square().mean().sqrt()) / exact:.2%}"

    print("\n| Products | PyHessian's trace error | curvext's trace error | curvext's reported standard error |")
    print("|---|---|---|---|")
    for budget in TRACE_BUDGETS:

        def run(budget: int = budget) -> tuple[float, float, float]:
            samples = peer.trace(maxIter=budget, tol=0)  # tol=0 keeps it from stopping short of the budget
            assert len(samples) == budget
            return sum(samples) / budget, *trace(ours, products=budget)

        theirs, estimates, claimed = torch.tensor(repeat(run, seeds), dtype=torch.float64)
        cells = map(relative_rms, (theirs - exact, estimates - exact, claimed))
        print(f"| {budget} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--only", choices=["eigenvalues", "trace"])
    arguments = parser.parse_args()

    model, batch = trained_model(arguments.samples)
    loss_fn = nn.CrossEntropyLoss()
    ours = CountedHessian(model, loss_fn, [batch])
    with warnings.catch_warnings(action="ignore"):  # about its `backward(create_graph=True)`
        peer = pyhessian.hessian(model, loss_fn, data=batch, cuda=False)

    # The reference comes from PyHessian's gradient graph, so it owes nothing to curvext.
    rows = (torch.autograd.grad(entry, peer.params, retain_graph=True) for g in peer.gradsH for entry in g.flatten())
    matrix = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).double()
    spectrum = torch.linalg.eigvalsh(matrix)
    top = spectrum[spectrum.abs().argsort(descending=True)[:TOP]]
    print(f"{len(matrix)} parameters, trace {matrix.trace():.4g}, top eigenvalues {top.numpy().round(3)}")

    if arguments.only != "trace":
        compare_eigenvalues(ours, peer, top, arguments.seeds)
    if arguments.only != "eigenvalues":
        compare_traces(ours, peer, float(matrix.trace()), arguments.seeds)


if __name__ == "__main__":
    main()
