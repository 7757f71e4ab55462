"""Gradients of a stack of matrices that each multiply their own rows, as the modes of a spectral layer do."""

from einops import rearrange
from torch import Tensor

from curvext._engine.base.torch.tensors import wide
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.matmul import product
from curvext._engine.forms.kernels.memory import Scratch
from curvext._engine.forms.kernels.squares import squared_lengths


class Stacked(Form):
    """From the two sides `[V or 1, N, T, G, width]` of G sums of outer products."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        shape = left.shape[3], left.shape[4], right.shape[4]
        super().__init__(max(len(left), len(right)), left.shape[1], shape, left.device)
        self.left, self.right = left, right

    @property
    def held(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        left, right = (side[columns if len(side) > 1 else slice(1), samples] for side in (self.left, self.right))
        block = product(rearrange(left, "v n t g i -> v n g i t"), rearrange(right, "v n t g j -> v n g t j"))
        return block.reshape(*block.shape[:2], *self.shape)

    def total(self, weights: Tensor | None = None) -> Tensor:
        left = self.left[0] if weights is None else self.left[0] * weights.to(wide(self.left.dtype)).view(-1, 1, 1, 1)
        sides = rearrange(left, "n t g i -> g i (n t)"), rearrange(self.right[0], "n t g j -> g (n t) j")
        return product(*sides).view(self.shape)

    def norms(self) -> Tensor | None:
        if self.left.shape[2] != 1:
            return None
        return (squared_lengths(self.left) * squared_lengths(self.right)).sum((0, 2, 3))
