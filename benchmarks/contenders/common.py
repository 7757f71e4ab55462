"""What a user writes around these libraries: collecting results, and reducing per-sample gradients."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.agreement import MAX_NORM, Factors, MissingResult, Results
from benchmarks.workloads import is_transposed_linear


def take(model: nn.Module, attribute: str) -> Results:
    """Move an attribute off every parameter."""
    results = {name: vars(parameter).pop(attribute, None) for name, parameter in model.named_parameters()}
    for name, result in results.items():
        if result is None:
            raise MissingResult(name)
    return results


def by_layer(results: Results, layers: dict[str, nn.Module], approx: Callable[[nn.Module], str]) -> Results:
    """Turn lists of factors, ordered like the axes of each weight, into `Factors`."""
    factors = {}
    for name, layer in layers.items():
        sides = results[f"{name}.weight"]
        factors[name] = Factors(*(sides[::-1] if is_transposed_linear(layer) else sides), approx(layer))
    return factors


def reduce_gradients(gradients: Results, quantity: str) -> Results:
    """A first-order quantity from per-sample gradients. Works in place, to spare the peers a copy."""
    if quantity == "ClippedGrad":
        norms = sum(map(_squared_norms, gradients.values())).sqrt()
        clipping = (MAX_NORM / norms).clamp(max=1)
        return {name: torch.einsum("n,n...->...", clipping, gradient) for name, gradient in gradients.items()}
    return {name: _REDUCTIONS[quantity](gradient) for name, gradient in gradients.items()}


def _squared_norms(gradients: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim))).square()


def _sum_of_squares(gradients: Tensor) -> Tensor:
    return gradients.mul_(gradients).sum(0)


def _variance(gradients: Tensor) -> Tensor:
    mean = gradients.mean(0)  # Two moments are several times faster than `torch.var`.
    return _sum_of_squares(gradients) / len(gradients) - mean.square()


_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "BatchGrad": lambda gradients: gradients,
    "BatchL2Grad": _squared_norms,
    "SumGradSquared": _sum_of_squares,
    "Variance": _variance,
}
