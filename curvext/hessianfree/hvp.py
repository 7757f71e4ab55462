"""Products with a Hessian."""

import torch
from torch import Tensor

from curvext._engine import hessian_product, outside_inference
from curvext.hessianfree._autograd import (
    Tensors,
    as_scalar,
    as_tuple,
    as_variables,
    as_vector,
    checked_graph,
    pull_back,
)

__all__ = ["hessian_vector_product"]


@outside_inference()
def hessian_vector_product(
    f: Tensor, params: Tensors, v: Tensors, grad_params: Tensors | None = None, detach: bool = True
) -> tuple[Tensor, ...]:
    """Compute Hv, where H = d²`f`/d`params`². The graph of `f` is kept.

    Args:
        f: A scalar, computed from `params`. An operation that has no second derivative is refused.
        params: A tensor or several that require grad.
        v: The vector, shaped like `params`.
        grad_params: The gradient of `f`, taken with `create_graph=True`. It saves one backward pass per product.
        detach: If false, the result is differentiable.

    Returns:
        One tensor for each of `params`, of its shape; zeros where `f` does not depend on it.
    """
    params = as_variables(params)
    v = as_vector(v, like=params)
    gradient = () if grad_params is None else as_tuple(grad_params)
    graph = checked_graph([as_scalar(f)], params)
    # A gradient taken without create_graph would pass for a constant, and give zeros.
    if not any(part.requires_grad for part in gradient):
        if detach:
            return tuple(part.detach() for part in hessian_product(graph, [f], [torch.ones_like(f)], params)(v))
        gradient = pull_back([f], params, [torch.ones_like(f)], create_graph=True)
    return pull_back(as_vector(gradient, like=params), params, v, create_graph=not detach)
