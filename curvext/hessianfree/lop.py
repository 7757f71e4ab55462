"""Products with a transposed Jacobian."""

from torch import Tensor

from curvext.hessianfree._autograd import Tensors, as_results, as_variables, as_vector, pull_back

__all__ = ["L_op", "transposed_jacobian_vector_product"]


def L_op(ys: Tensors, xs: Tensors, ws: Tensors, retain_graph: bool = True, detach: bool = True) -> tuple[Tensor, ...]:
    """Compute Jᵀw, where J = d`ys`/d`xs`.

    Args:
        ys: A tensor or several, computed from `xs`.
        xs: A tensor or several that require grad.
        ws: The vector w, shaped like `ys`.
        retain_graph: Whether the graph of `ys` can be used again afterwards.
        detach: If false, the result is differentiable.

    Returns:
        One tensor for each of `xs`, of its shape; zeros where `ys` do not depend on it.
    """
    ys = as_results(ys)
    return pull_back(ys, as_variables(xs), as_vector(ws, like=ys), create_graph=not detach, retain_graph=retain_graph)


def transposed_jacobian_vector_product(
    f: Tensors, x: Tensors, v: Tensors, retain_graph: bool = True, detach: bool = True
) -> tuple[Tensor, ...]:
    """Compute Jᵀv, where J = d`f`/d`x`. It is `L_op` with other names for the arguments."""
    return L_op(f, x, v, retain_graph, detach)
