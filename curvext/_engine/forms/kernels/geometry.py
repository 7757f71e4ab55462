"""Which pixels a convolution's kernel reads: its patches, as strided views and as matrices."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from curvext._engine.forms.kernels.memory import Scratch


class Geometry(NamedTuple):
    """The options of a convolution."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output: tuple[int, ...]  # The size of the map that has one pixel per patch.

    def windows(self, images: Tensor) -> Tensor:
        """View `[B, C, *size]` as `[B, groups, C / groups, *output, *kernel]`, copying only to pad."""
        if any(self.padding):
            images = F.pad(images, [amount for amount in self.padding[::-1] for _ in range(2)])
        for axis, (size, stride, dilation, count) in enumerate(
            zip(self.kernel, self.stride, self.dilation, self.output), start=2
        ):
            images = images.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation].narrow(axis, 0, count)
        return images.unflatten(1, (self.groups, -1))

    def patches(self, images: Tensor, frames: int, scratch: Scratch) -> Tensor:
        """Copy `[B · frames, C, *size]` into matrices `[B, groups, frames · pixels, width]`, stored transposed."""
        dims = len(self.kernel)
        windows = self.windows(images).unflatten(0, (-1, frames))
        pixels, taps = range(4, 4 + dims), range(4 + dims, 4 + 2 * dims)
        return scratch.copy("patches", windows.permute(0, 2, 3, *taps, 1, *pixels)).flatten(2, 2 + dims).flatten(3).mT
