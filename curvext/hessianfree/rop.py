"""Products with a Jacobian."""

import torch
from torch import Tensor

from curvext._engine import outside_inference
from curvext.hessianfree._autograd import Tensors, as_results, as_variables, as_vector, pull_back

__all__ = ["R_op", "jacobian_vector_product"]


@outside_inference()
def R_op(ys: Tensors, xs: Tensors, vs: Tensors, retain_graph: bool = True, detach: bool = True) -> tuple[Tensor, ...]:
    """Compute Jv, where J = d`ys`/d`xs`.

    Args:
        ys: A tensor or several, computed from `xs`. An operation that has no second derivative is refused.
        xs: A tensor or several that require grad. One that `ys` do not depend on adds nothing.
        vs: The vector v, shaped like `xs`.
        retain_graph: Whether the graph of `ys` can be used again afterwards.
        detach: If false, the result is differentiable.

    Returns:
        One tensor for each of `ys`, of its shape.
    """
    ys, xs = as_results(ys), as_variables(xs)
    vs = as_vector(vs, like=xs)
    # The map w ↦ Jᵀw is linear, so its transposed Jacobian is J at any w.
    ws = [torch.zeros_like(y, requires_grad=True) for y in ys]
    transposed = pull_back(ys, xs, ws, create_graph=True, retain_graph=retain_graph)
    return pull_back(transposed, ws, vs, create_graph=not detach)


def jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Compute Jv, where J = d`f`/d`x`. It is `R_op` with other names for the arguments."""
    return R_op(f, x, v, retain_graph, detach)
