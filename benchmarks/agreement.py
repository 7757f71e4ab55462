"""Whether a contender's results are the right ones.

Results run to gigabytes, so they are compared through digests: a few thousand entries of each
tensor, a random projection of each Kronecker factor, or the total of a sampled quantity.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.workloads import Task

MAX_NORM = 1e-3  # Small enough to clip on every workload.
NOISE_MULTIPLIER = 1e-9  # Noise costs the same at any size, and this little leaves the values fit to be checked.
PROJECTED_SIZE = 1024
TOLERANCE = 1e-2  # Rounding flips a few ReLUs and pooling indices, which moves a gradient by more than rounding.

Results = dict[str, Any]
Digest = dict[str, Tensor]


class Factors(NamedTuple):
    """The Kronecker factors of one weight, and curvext's name for the approximation that they follow."""

    output_side: Tensor
    input_side: Tensor
    approx: str = "expand"


class Expected(NamedTuple):
    value: Tensor
    noise: float = 0.0  # The relative error that sampling alone may cause.


class WrongValue(Exception):
    pass


class MissingResult(Exception):
    """Raised with the name of a parameter or layer that a contender left out."""


def require_agreement(digest: Digest, reference: dict[str, Expected]) -> None:
    for key, found in digest.items():
        found, (value, noise) = found.cpu(), reference[key]
        if found.shape != value.shape:
            raise WrongValue(f"{key} has {len(found)} rows for {len(value)} samples")
        error, size = float((found - value).norm()), float(value.norm())
        # Relative to the smaller of the two, so that no amount of noise excuses a result near zero. NaN fails too.
        if not error <= (TOLERANCE + noise) * min(size, float(found.norm())):
            raise WrongValue(f"{key} is off by {error / size:.0%}")


def pick_entries(tensor: Tensor, shape: torch.Size) -> Tensor:
    """The same scattered entries of any tensor whose last axes are `shape`."""
    generator = torch.Generator().manual_seed(0)
    return tensor[..., *(torch.randint(size, (2048,), generator=generator) for size in shape)]


def probes(size: int) -> Tensor:
    """The same few random directions, as columns, for any space of this size."""
    return torch.randn(size, 8, generator=torch.Generator().manual_seed(0))


def entries(task: Task, results: Results) -> Digest:
    return {name: pick_entries(_get(results, name), p.shape) for name, p in task.trainable.items()}


def totals(task: Task, results: Results) -> Digest:
    return {name: _get(results, name).sum() for name in task.trainable}


def whole_norms(task: Task, results: Results) -> Digest:
    """Ghost clipping gives no norms by parameter, so their sum is compared."""
    return {"the squared norm": sum(results.values())}


def whole_products(task: Task, results: Results) -> Digest:
    """Forward-mode differentiation gives no products by parameter, so their sum is compared."""
    return {"the inner product": sum(results.values())}


def projected_norms(task: Task, results: Results) -> Digest:
    """Each library has a random map of its own. All keep the squared norm on average."""
    return {"the squared norm": sum(_get(results, name).square().sum(1) for name in task.trainable)}


def kernel(task: Task, results: Results) -> Digest:
    return {"the kernel": project(sum(results.values()).flatten(2).flatten(0, 1))}


def factors(task: Task, results: Results, sampled: bool = False) -> Digest:
    digest = {}
    for name in task.matrix_layers():
        output_side, input_side, approx = _get(results, name)
        digest[factor_key(name, "A", approx)] = project(input_side)
        digest[factor_key(name, "B", approx)] = output_side.trace() if sampled else project(output_side)
    return digest


def factor_key(layer: str, side: str, approx: str) -> str:
    return f"factor {side} ({approx}) of layer {layer}"


def project(factor: Tensor) -> Tensor:
    directions = probes(len(factor)).to(factor)
    return directions.T @ factor @ directions


def _get(results: Results, name: str) -> Any:
    if name not in results:
        raise MissingResult(name)
    return results[name]
