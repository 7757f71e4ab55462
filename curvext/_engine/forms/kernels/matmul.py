"""Products of matrices, in at least float32, by the fastest way that keeps those digits.

The product of two half-precision numbers is exact in float32, so tensor cores take such operands as they are.

`torch.mm` calls MKL, which leaves half of an AMD processor's AVX-512 units idle. oneDNN, which runs torch's
convolutions, uses them all. On Intel's processors MKL is the faster.
"""

from functools import reduce

import torch
from torch import Tensor

from curvext._engine.base.torch.state import is_recording, is_tracing
from curvext._engine.base.torch.tensors import has_tensor_cores, onednn_is_enabled, onednn_linear, wide
from curvext._engine.forms.kernels.memory import allocate, chunk_size, output, spans

_IS_ONEDNN_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
_LEAST_WORK = 2**20  # Multiplications that repay a call to oneDNN.
_FEWEST_ROWS = 256  # Of a piece of a product, for which the right operand is packed anew.


def _onednn_takes(tensor: Tensor) -> bool:
    is_enabled = _IS_ONEDNN_FASTER and onednn_is_enabled()
    return is_enabled and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.layout == torch.strided


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_large = left.numel() * right.shape[1] >= _LEAST_WORK
    return is_large and _onednn_takes(left) and _onednn_takes(right) and not is_recording() and not is_tracing()


def on_tensor_cores(tensor: Tensor) -> bool:
    return tensor.itemsize == 2 and has_tensor_cores(tensor) and not is_recording() and not is_tracing()


def products_are_rounded() -> bool:
    """Tell whether the user has let float32 products round their operands, as TF32 does."""
    return any(
        backend.matmul.fp32_precision in ("tf32", "bf16") for backend in (torch.backends.cuda, torch.backends.mkldnn)
    )


def outruns_autograd(operand: Tensor, work: int) -> bool:
    """Tell whether `matmul` gives a linear layer's gradient enough sooner to repay taking it out of autograd's pass."""
    return work >= 64 * _LEAST_WORK and _onednn_takes(operand)


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right`. `out` is memory that it may use."""
    if left.itemsize < 4 or left.dtype != right.dtype:
        return _widened(left, right)
    shape = left.shape[0], right.shape[1]
    if out is None and shape[0] * shape[1] * left.shape[1] < _LEAST_WORK:
        return left.mm(right)
    if not suits_onednn(left, right):
        return torch.mm(left, right, out=output(shape, left) if out is None else out)
    # oneDNN copies a transposed left operand and allocates its result, so a large product goes in pieces.
    most = max(chunk_size(left.device) // max(right.shape), _FEWEST_ROWS)
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    if shape[0] <= most:
        return onednn_linear(left, weight)
    out = allocate(shape, left.dtype, left.device) if out is None else out
    for rows in spans(shape[0], most):
        out[rows] = onednn_linear(left[rows], weight)
    return out


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right` for operands with leading axes. `out` is memory that it may use."""
    if left.dtype == right.dtype and left.itemsize >= 4:
        return torch.matmul(left, right, out=out)
    if right.ndim == 2:
        return _widened(left.flatten(0, -2), right).view(*left.shape[:-1], right.shape[1])
    if left.dtype != right.dtype or not on_tensor_cores(left):
        return torch.matmul(*_in_common_type(left, right), out=out)
    leading = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (side.expand(*leading, -1, -1).flatten(0, -3) for side in (left, right))
    return torch.bmm(left, right, out_dtype=torch.float32).unflatten(0, leading)


def split(tensor: Tensor, count: int) -> list[Tensor]:
    """Return bfloat16 tensors that add up to one in float32. Each holds eight more bits."""
    parts = [tensor.bfloat16()]
    for _ in range(count - 1):
        tensor = tensor - parts[-1]
        parts.append(tensor.bfloat16())
    return parts


def _widened(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == right.dtype and on_tensor_cores(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    if (left.dtype, right.dtype) == (torch.bfloat16, torch.float32) and on_tensor_cores(left):
        parts = torch.mm(left, torch.cat(split(right, 3), 1), out_dtype=torch.float32)
        return parts.view(len(left), 3, right.shape[1]).sum(1)
    # A copy of a whole operand could be the largest tensor of the pass.
    most = max(4 * chunk_size(left.device) // max(len(left) + right.shape[1], 1), _FEWEST_ROWS)
    terms = (matmul(*_in_common_type(left[:, span], right[span])) for span in spans(max(len(right), 1), most))
    return reduce(torch.add, terms)


def _in_common_type(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(wide(left.dtype), wide(right.dtype))
    return left.to(dtype), right.to(dtype)
