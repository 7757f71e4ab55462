"""Products with a generalized Gauss-Newton matrix."""

import torch
from torch import Tensor, nn

from curvext.hessianfree._autograd import Tensors, as_results, as_scalar, as_variables, pull_back
from curvext.hessianfree.lop import L_op
from curvext.hessianfree.rop import R_op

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
    outputs = [tensor for tensor in as_results(output) if tensor.requires_grad]
    slopes = torch.autograd.grad(as_scalar(loss), outputs, create_graph=True, allow_unused=True)
    used = [(tensor, slope) for tensor, slope in zip(outputs, slopes) if slope is not None]
    if not used:
        raise ValueError("The loss was not computed from this output. Pass the very tensor that went into the loss.")
    predictions, gradient = zip(*used)
    curved = pull_back(gradient, predictions, R_op(predictions, params, v), create_graph=False)
    return L_op(predictions, params, curved)
