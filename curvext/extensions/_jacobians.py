"""The Jacobians of the predictions, and their inner products."""

from einops import rearrange
from torch import Tensor

from curvext.extensions._gradients import InnerProducts, Values


class Jacobian(Values):
    """`jacobian`, `[N, V, *p]`: Jₙ, the derivatives of the V predictions of each sample.

    Any backward pass from the predictions, or from their loss, triggers it. Predictions count in row-major order, and
    several tensors in the order in which they were computed. A sample with fewer than V gets rows of zeros.
    A complex prediction counts as two: its real part, and then its imaginary part.

    Args:
        subsampling: As for `BatchGrad`.
    """

    savefield, source = "jacobian", "jacobian"
    _cheaper = "TangentKernel or subsampling"


class TangentKernel(InnerProducts):
    """`tangent_kernel`, `[N, V, N, V]`: JₙJₘᵀ, laid out as for `Jacobian`.

    Summed over the parameters, it is the empirical neural tangent kernel. Where the inner products of a layer's inputs
    and cotangents are cheaper, its Jacobians are never formed.
    """

    savefield, source = "tangent_kernel", "jacobian"

    def _plain(self, state: Tensor) -> Tensor:
        return rearrange(state, "n m v w -> n v m w").contiguous()
