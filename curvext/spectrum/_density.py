"""The spectral density by stochastic Lanczos quadrature, and its plot."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from curvext._engine import positive_integer
from curvext.spectrum._probing import Operator, Prober, probing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DENSE_DIM = 2048
_MARGIN_IN_WIDTHS = 6
_POINTS_PER_WIDTH = 8


def density(
    operator: Operator, *, steps: int = 64, probes: int = 8, width: float = 0.01, progress: bool = False
) -> tuple[Tensor, Tensor]:
    """The smoothed density of eigenvalues, ρ(t) = Σᵢ N(t; λᵢ, σ²) / D, by stochastic Lanczos quadrature.

    It takes `steps · probes` products, in `steps` passes over the data, and keeps a few vectors for each probe.
    If D is at most that number of products, and at most 2048, the eigenvalues are computed exactly.

    Args:
        operator: A symmetric `[D, D]` operator.
        steps: Lanczos steps for each probe. More resolve finer detail.
        probes: Random start vectors. The noise falls as 1/√probes.
        width: σ, as a fraction of the distance from the lowest eigenvalue to the highest. If those are equal, as a
            fraction of their magnitude, or of 1 for a zero operator.
        progress: Whether to show a progress bar.

    Returns:
        An even grid `[G]` that covers the spectrum with 8 points to a σ, and ρ on it `[G]`, which integrates to 1.
        Both are float64, on the CPU.
    """
    steps, probes = positive_integer("steps", steps), positive_integer("probes", probes)
    if not 1e-4 <= width <= 1:
        raise ValueError(f"`width` is a fraction of the spectrum's range, from 1e-4 to 1, got {width}.")
    with probing(operator, "Density", steps * probes, progress) as prober:
        if prober.dim <= min(steps * probes, _MAX_DENSE_DIM):
            nodes = torch.linalg.eigvalsh(prober.to_dense().cpu().double())
            weights = torch.full_like(nodes, 1 / prober.dim)
        else:
            nodes, weights = _quadrature(prober, steps, probes)

    low, high = float(nodes.min()), float(nodes.max())
    magnitude = max(-low, high)
    sigma = width * (high - low if high - low > 100 * torch.finfo(prober.dtype).eps * magnitude else magnitude or 1)
    margin = _MARGIN_IN_WIDTHS * sigma
    points = round((high - low + 2 * margin) / sigma * _POINTS_PER_WIDTH) + 1
    grid = torch.linspace(low - margin, high + margin, points, dtype=torch.float64, device="cpu")
    kernels = torch.distributions.Normal(nodes, sigma)
    return grid, torch.cat([kernels.log_prob(part[:, None]).exp() @ weights for part in grid.split(1024)])


def _quadrature(prober: Prober, steps: int, probes: int) -> tuple[Tensor, Tensor]:
    """The nodes and weights of all probes' Gauss rules, which sum to 1.

    Nothing is reorthogonalized: lost orthogonality repeats a node, but its copies share the right weight.
    """
    current = prober.random_signs(probes) / prober.dim**0.5
    previous, coupling = torch.zeros_like(current), current.new_zeros(probes)
    diagonals, couplings = [], []
    for _ in range(steps):
        image = prober @ current
        residual = image - coupling * previous
        diagonals.append((current * residual).sum(0))
        residual -= diagonals[-1] * current
        coupling = residual.norm(dim=0)
        exhausted = coupling <= prober.eps * image.norm(dim=0)
        couplings.append(coupling := coupling.masked_fill(exhausted, 0))
        if exhausted.all():
            break
        previous, current = current, (residual / coupling).masked_fill(exhausted, 0)

    lower_triangles = torch.stack(diagonals, 1).diag_embed() + torch.stack(couplings, 1)[:, :-1].diag_embed(-1)
    nodes, vectors = torch.linalg.eigh(lower_triangles.cpu().double())
    weights = vectors[:, 0] ** 2 / probes
    # The steps after a probe was exhausted leave nodes without weight, which must not stretch the grid.
    reached = weights > torch.finfo(weights.dtype).eps
    return nodes[reached], weights[reached]


def plot_density(grid: Tensor, values: Tensor, *, ax: "Axes | None" = None, label: str | None = None) -> "Axes":
    """Draw the result of `density` on a logarithmic axis, where single outliers show beside the bulk.

    Args:
        grid: Eigenvalues, `[G]`.
        values: The density at them, `[G]`.
        ax: The matplotlib axes to draw on. Defaults to those of a new figure.
        label: The curve's name in the legend.

    Returns:
        The axes. `ax.figure.savefig(path)` saves the picture.
    """
    if ax is None:
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise ImportError("plot_density needs matplotlib: pip install matplotlib") from error
        _, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
    # Between the peaks the density falls by hundreds of decades, which would flatten the rest.
    visible = values.where(values > 1e-9 * values.max(), torch.nan)
    ax.semilogy(grid.numpy(force=True), visible.numpy(force=True), label=label)
    ax.set(xlabel="Eigenvalue", ylabel="Density")
    if label is not None:
        ax.legend()
    return ax
