"""Products of two matrices, by the faster of torch's two CPU libraries.

`torch.mm` calls MKL, which leaves half of an AMD processor's AVX-512 units idle. oneDNN, which runs torch's
convolutions, uses them all. On Intel's processors MKL is the faster.
"""

import torch
from torch import Tensor

from curvext._engine.base.torch.state import is_recording, is_tracing
from curvext._engine.base.torch.tensors import onednn_is_enabled, onednn_linear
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


def outruns_autograd(operand: Tensor, work: int) -> bool:
    """Tell whether `matmul` gives a linear layer's gradient enough sooner to repay taking it out of autograd's pass."""
    return work >= 64 * _LEAST_WORK and _onednn_takes(operand)


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right`. `out` is memory that it may use."""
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
