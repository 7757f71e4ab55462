"""What a user writes around these libraries: collecting results, and reducing per-sample gradients."""

from collections.abc import Callable
from math import isqrt

import torch
from torch import Tensor, nn

from benchmarks.agreement import MAX_NORM, PROJECTED_SIZE, Factors, MissingResult, Results
from benchmarks.workloads import Task, is_transposed_linear


def take(task: Task, attribute: str) -> Results:
    """Move an attribute off every trainable parameter."""
    results = {name: vars(parameter).pop(attribute, None) for name, parameter in task.trainable.items()}
    for name, result in results.items():
        if result is None:
            raise MissingResult(name)
    return results


def kronecker_layers(task: Task) -> dict[str, nn.Module]:
    """The layers that a peer is given. It may leave out embeddings, but not recurrent layers or fused experts."""
    for prefix, layer in task.model.named_modules():
        if not (
            isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding | nn.EmbeddingBag) or is_transposed_linear(layer)
        ):
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                if parameter.requires_grad and parameter.ndim > 1:
                    raise MissingResult(name)
    return task.matrix_layers()


def by_layer(results: Results, layers: dict[str, nn.Module], approx: Callable[[nn.Module], str]) -> Results:
    """Turn lists of factors, ordered like the axes of each weight, into `Factors`."""
    factors = {}
    for name, layer in layers.items():
        sides = results[f"{name}.weight"]
        factors[name] = Factors(*(sides[::-1] if is_transposed_linear(layer) else sides), approx(layer))
    return factors


def reducer(task: Task, quantity: str) -> Callable[[Results], Results]:
    """Like `reduce_gradients`, also for the quantities that need a direction or a random map."""
    if quantity == "DirectionalGrad":
        columns = {name: direction.view(-1, 1) for name, direction in task.direction.items()}
        return lambda gradients: {name: g.flatten(1) @ columns[name] for name, g in gradients.items()}
    if quantity == "ProjectedGrad":
        maps = {name: _projection(parameter) for name, parameter in task.trainable.items()}
        return lambda gradients: {name: maps[name](g) for name, g in gradients.items()}
    return lambda gradients: reduce_gradients(gradients, quantity)


def reduce_gradients(gradients: Results, quantity: str) -> Results:
    """A first-order quantity from per-sample gradients. Works in place, to spare the peers a copy."""
    if quantity == "ClippedGrad":
        norms = sum(map(_squared_norms, gradients.values())).sqrt()
        clipping = (MAX_NORM / norms).clamp(max=1)
        return {name: torch.einsum("n,n...->...", clipping, gradient) for name, gradient in gradients.items()}
    return {name: _REDUCTIONS[quantity](gradient) for name, gradient in gradients.items()}


def _projection(parameter: Tensor) -> Callable[[Tensor], Tensor]:
    """A random matrix on each side of a gradient, which is far cheaper than one for all its entries."""
    if parameter.numel() <= PROJECTED_SIZE:
        return lambda gradients: gradients.flatten(1)
    rows, columns = len(parameter), parameter[0].numel()
    down = min(rows, max(isqrt(PROJECTED_SIZE), PROJECTED_SIZE // columns))
    across = PROJECTED_SIZE // down
    left, right = _signs(rows, down, parameter).T, _signs(columns, across, parameter)
    return lambda gradients: (left @ (gradients.reshape(-1, rows, columns) @ right)).flatten(1)


def _signs(long: int, short: int, like: Tensor) -> Tensor:
    return (torch.eye(long) if short >= long else torch.randn(long, short).sign() / short**0.5).to(like)


def _squared_norms(gradients: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim))).square()


def _sum_of_squares(gradients: Tensor) -> Tensor:
    is_bias = gradients.ndim == 2  # The two biases of a recurrent layer get one tensor for both gradients.
    return (gradients.square() if is_bias else gradients.mul_(gradients)).sum(0)


def _variance(gradients: Tensor) -> Tensor:
    mean = gradients.mean(0)  # Two moments are several times faster than `torch.var`.
    return _sum_of_squares(gradients) / len(gradients) - mean.square()


_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "BatchGrad": lambda gradients: gradients,
    "BatchL2Grad": _squared_norms,
    "SumGradSquared": _sum_of_squares,
    "Variance": _variance,
}
