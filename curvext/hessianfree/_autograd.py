"""Autograd's product with a transposed Jacobian, in which whatever is not connected counts as zero."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from curvext._engine import ModelGraph, exact_second_derivatives, require_second_derivatives, unintercepted

Tensors = Tensor | Iterable[Tensor]


def as_tuple(tensors: Tensors) -> tuple[Tensor, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def as_variables(tensors: Tensors) -> tuple[Tensor, ...]:
    """The tensors to differentiate by. A frozen one is refused, since zero is not its derivative."""
    variables = as_tuple(tensors)
    if not variables:
        raise ValueError("There is nothing to differentiate by. Pass at least one tensor that requires grad.")
    for position, variable in enumerate(variables):
        if not variable.requires_grad:
            raise ValueError(
                f"Tensor {position} of those to differentiate by does not require grad. "
                "Leave it out, or call requires_grad_() on it before the forward pass."
            )
    return variables


def as_vector(tensors: Tensors, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
    vector = as_tuple(tensors)
    shapes, expected = [list(part.shape) for part in vector], [list(part.shape) for part in like]
    if shapes != expected:
        raise ValueError(
            f"The vector must be tensors of shapes {expected}, but has {shapes}. "
            "To split a flat vector, use curvext.utils.convert_parameters.vector_to_parameter_list."
        )
    return vector


def as_results(tensors: Tensors) -> tuple[Tensor, ...]:
    """The tensors to differentiate. Some may be constants, but if all are, the graph was never recorded."""
    results = as_tuple(tensors)
    if not any(result.requires_grad for result in results):
        raise ValueError("What is to be differentiated has no graph. Compute it outside no_grad, and do not detach it.")
    return results


def checked_graph(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> ModelGraph:
    """The graph of `ys`, which is refused unless they can be differentiated twice by `xs`."""
    graph = ModelGraph(ys, xs)
    require_second_derivatives(graph, xs)
    return graph


def pull_back(
    ys: Sequence[Tensor], xs: Sequence[Tensor], ws: Sequence[Tensor], *, create_graph: bool, retain_graph: bool = True
) -> tuple[Tensor, ...]:
    """Return Σᵢ (dyᵢ/dx)ᵀ wᵢ for each x."""
    connected = [(y, w) for y, w in zip(ys, ws) if y.requires_grad]
    if not connected:
        return tuple(torch.zeros_like(x) for x in xs)
    outputs, cotangents = zip(*connected)
    with unintercepted(), exact_second_derivatives(checked_graph(outputs, xs)) if create_graph else nullcontext():
        products = torch.autograd.grad(
            outputs, xs, cotangents, retain_graph=retain_graph, create_graph=create_graph, allow_unused=True
        )
    return tuple(
        torch.zeros_like(x) if product is None else product if create_graph else product.detach()
        for x, product in zip(xs, products)
    )


def as_scalar(loss: Tensor) -> Tensor:
    if loss.numel() != 1:
        raise ValueError(f"Curvature needs a scalar, not shape {list(loss.shape)}. Reduce it with sum() or mean().")
    return as_results(loss)[0]
