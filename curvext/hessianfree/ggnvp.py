"""Products with a generalized Gauss-Newton matrix."""

import torch
from torch import Tensor, nn

from curvext._engine import LocalHessian, below, edges_of, ggn_product, outside_inference, seed_columns, steps_to
from curvext.hessianfree._autograd import Tensors, as_results, as_scalar, as_variables, as_vector, checked_graph

__all__ = ["ggn_vector_product", "ggn_vector_product_from_plist"]


def ggn_vector_product(loss: Tensor, output: Tensors, model: nn.Module, v: Tensors) -> tuple[Tensor, ...]:
    """Compute JᵀHJv over the trainable parameters θ of a model, where J = d`output`/dθ and H = d²`loss`/d`output`².

    Args:
        loss: A scalar computed from `output`. Its graph is kept.
        output: The model's predictions: a tensor or several.
        model: The model. Its frozen parameters are left out of `v` and of the result.
        v: One tensor for each trainable parameter, of its shape.

    Returns:
        Detached tensors shaped like `v`; zeros for a parameter that `output` does not depend on.
    """
    return ggn_vector_product_from_plist(loss, output, (p for p in model.parameters() if p.requires_grad), v)


@outside_inference()
def ggn_vector_product_from_plist(loss: Tensor, output: Tensors, plist: Tensors, v: Tensors) -> tuple[Tensor, ...]:
    """Compute JᵀHJv over chosen parameters, where J = d`output`/d`plist` and H = d²`loss`/d`output`².

    Args:
        loss: A scalar computed from `output`. Its graph is kept.
        output: The model's predictions: a tensor or several.
        plist: The parameters, which require grad.
        v: One tensor for each of `plist`, of its shape.

    Returns:
        Detached tensors shaped like `v`; zeros for a parameter that `output` does not depend on.
    """
    params = as_variables(plist)
    outputs, v = as_results(output), as_vector(v, like=params)
    graph = checked_graph([as_scalar(loss)], params)
    if not (predictions := edges_of(graph, outputs)):
        raise ValueError("The loss was not computed from this output. Pass the very tensor that went into the loss.")
    model = below(edge.op for edge in predictions)
    steps = [(op, slots) for op, slots in steps_to(graph, predictions) if op not in model]
    hessian = LocalHessian(graph, steps, seed_columns(graph.roots, [torch.ones_like(loss)]), predictions)
    return tuple(part.detach() for part in ggn_product(graph, hessian, params)(v))
