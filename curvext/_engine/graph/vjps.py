"""Derivatives written out, where calling the node would waste work or go wrong.

A node computes the gradients of all its inputs, a layer's weight among them, for one cotangent.
Each function here takes cotangents `[V, *output]` and gives those of one slot, or None to leave
that slot to the node.
"""

from collections.abc import Callable
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.nodes import signed
from curvext._engine.forms.kernels.matmul import matmul, on_tensor_cores
from curvext._engine.forms.kernels.memory import even_spans, library_chunk_size, output
from curvext._engine.graph.head import through_head, through_loss
from curvext._engine.graph.ops import LiveOp, Op


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor.conjugate()


def matrix_operands(op: Op) -> tuple[dict[int, str], float]:
    """For a matrix product: the saved name of the operand in each slot, and the product's coefficient."""
    if op.kind == kinds.ADDMM:
        return {1: "mat1", 2: "mat2"}, op.options["alpha"]
    if op.kind == kinds.BADDBMM:
        return {1: "batch1", 2: "batch2"}, op.options["alpha"]
    return {0: "self", 1: "mat2"}, 1


def _matrix_product(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor | None:
    names, coefficient = matrix_operands(op)
    if slot not in names:
        return scaled(cotangent, op.options["beta"])
    if slot == min(names):
        columns, rows, _ = cotangent.shape
        multiply = torch.mm if on_tensor_cores(cotangent) else matmul  # The next node takes half precision anyway.
        product = multiply(cotangent.flatten(0, 1), op.saved("mat2").mH)
        return scaled(product.view(columns, rows, product.shape[1]), coefficient)
    left = op.saved(names[slot - 1])
    return None if left.is_sparse_csr else scaled(left.mH @ cotangent, coefficient)


def groups_rows(op: Op) -> bool:
    """For `grouped_mm`: tell whether runs of rows meet the slices of a weight, as they do in fused experts."""
    return (len(op.options["self_sym_sizes"]), len(op.options["mat2_sym_sizes"])) == (2, 3)


def _grouped_product(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor | None:
    if slot or not groups_rows(op):
        return None
    weights, ends = op.saved("mat2").mT, op.saved("offs")
    return torch.stack([F.grouped_mm(column.contiguous(), weights, offs=ends) for column in cotangent])


def is_bilinear(op: Op) -> bool:
    return tuple(op.options[name] for name in ("expand1", "expand2", "expand3", "sumdim")) == (
        (1, 3),
        (0,),
        (1, 2),
        (2, 3),
    )


def _bilinear(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor | None:
    if slot == 1 or not is_bilinear(op):
        return None
    jacobians = torch.einsum("oij,ri->roj" if slot else "oij,rj->roi", op.saved("i2"), op.saved("i1" if slot else "i3"))
    return torch.einsum("vro,rok->vrk", cotangent, jacobians)


def _convolution(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor | None:
    if slot:
        return None
    stacked, weight, each = cotangent.flatten(0, 1), op.saved("weight"), op.input(0).shape[1:]
    options = [op.options[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]

    def transposed(rows: Tensor) -> Tensor:
        shape_only = rows.new_empty(len(rows), *each)  # Never touched, so never mapped.
        return torch.ops.aten.convolution_backward(rows, shape_only, weight, None, *options, (True, False, False))[0]

    most = max(library_chunk_size(stacked.device), 4 * weight.numel()) // max(prod(each), prod(op.shape[1:]))
    if len(stacked) <= most or (out := output((len(stacked), *each), stacked)) is None:
        return transposed(stacked).unflatten(0, cotangent.shape[:2])
    for span in even_spans(len(stacked), max(most, torch.get_num_threads())):
        out[span] = transposed(stacked[span])
    return out.unflatten(0, cotangent.shape[:2])


def _max_pool(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor | None:
    """Calling the node for each column and stacking the results would hold them twice."""
    shape = (len(cotangent), *op.input(0).shape)
    if len(op.shape) != 4 or (out := output(shape, cotangent)) is None:
        return None
    chosen = op.saved("result1").flatten(2).expand(len(cotangent), -1, -1, -1)
    return out.zero_().flatten(3).scatter_add_(3, chosen, cotangent.flatten(3)).view(shape)


def relu_in_place(op: LiveOp, cotangent: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.grad_input(cotangent, op.saved("result"), 0, grad_input=cotangent)


def _relu(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(cotangent, op.saved("result"), 0)


def epsilon_of(op: Op) -> float:
    """For a batch norm."""
    return op.options["eps" if "eps" in op.options else "epsilon"]


def _frozen_batch_norm(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor | None:
    if slot or op.options["training"]:
        return None
    scale, weight = (op.saved("running_var") + epsilon_of(op)).rsqrt(), op.saved("weight")
    scale = scale if weight is None else scale * weight
    return cotangent * scale.to(cotangent.dtype).view(-1, *[1] * (len(op.shape) - 2))


def _product(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor:
    other = op.saved("self" if slot else "other")
    return cotangent * (other.conj() if other.dtype.is_complex else other)


def _cast(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor:
    """Leave the rounding to whoever needs the narrower type: small curvature would underflow in float16."""
    source = op.input(0)
    keeps_type = source.dtype == torch.float16 and cotangent.itemsize == 4
    return (
        cotangent.to(source.op.device)
        if keeps_type or cotangent.is_complex()
        else cotangent.to(source.op.device, source.dtype)
    )


def _reorder(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor:
    if op.kind == kinds.TRANSPOSE and op.shape:
        return cotangent.transpose(*(1 + signed(op.options[name]) % len(op.shape) for name in ("dim0", "dim1")))
    order = op.permutation()
    return cotangent.permute(0, *(1 + order.index(axis) for axis in range(len(order))))


def weight_norm(op: LiveOp, slot: int, cotangent: Tensor) -> Tensor:
    """Torch's formula takes the saved norms for constants, so its second derivative is wrong."""
    direction, length = op.saved("v"), op.saved("g")
    norm = torch.norm_except_dim(direction, 2, op.axes("dim", direction.ndim)[0])
    unit = direction / norm
    along = (cotangent * unit).sum_to_size(len(cotangent), *norm.shape)
    return along if slot else (cotangent - along * unit) * (length / norm)


VJPS: dict[str, Callable[[LiveOp, int, Tensor], Tensor | None]] = {
    kinds.MM: _matrix_product,
    kinds.ADDMM: _matrix_product,
    kinds.CONVOLUTION: _convolution,
    kinds.GROUPED_MM: _grouped_product,
    kinds.TRILINEAR: _bilinear,
    kinds.LINEAR: lambda op, slot, cotangent: None if slot else cotangent @ op.saved("weight"),
    kinds.MUL: _product,
    kinds.ADD: lambda op, slot, cotangent: scaled(cotangent, op.options["alpha"] if slot else 1),
    kinds.CAST: _cast,
    kinds.HEAD: through_head,
    kinds.HEAD_LOSS: through_loss,
    kinds.VIEW_AS_REAL: lambda op, slot, cotangent: torch.complex(*cotangent.unbind(-1)),  # Torch's needs alignment.
    kinds.RELU: _relu,
    kinds.MAX_POOL_2D: _max_pool,
    kinds.WEIGHT_NORM: weight_norm,
    **dict.fromkeys(kinds.BATCH_NORM, _frozen_batch_norm),
    **dict.fromkeys(kinds.REORDER, _reorder),
    **dict.fromkeys(
        kinds.RESHAPE, lambda op, slot, cotangent: cotangent.reshape(cotangent.shape[0], *op.input(0).shape)
    ),
}
