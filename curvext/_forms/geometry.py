"""Which pixels a convolution's kernel reads: its patches, as strided views and as matrices."""

from math import prod
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from curvext._memory import Scratch


class Geometry(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output: tuple[int, ...]  # The size of the map that has one pixel per patch.

    def windows(self, images: Tensor, channels_last: bool) -> Tensor:
        """View `[B, C, *size]` as `[B, *output, groups, C / groups, *kernel]`, copying only to pad or reorder."""
        padding = [amount for amount in self.padding[::-1] for _ in range(2)]
        if channels_last:
            images = images.movedim(1, -1)
            images = (F.pad(images, [0, 0, *padding]) if any(padding) else images).contiguous().movedim(-1, 1)
        elif any(padding):
            images = F.pad(images, padding)
        for axis, (size, stride, dilation, count) in enumerate(
            zip(self.kernel, self.stride, self.dilation, self.output), start=2
        ):
            images = images.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation].narrow(axis, 0, count)
        return images.movedim(1, 1 + len(self.kernel)).unflatten(1 + len(self.kernel), (self.groups, -1))

    def prefers_channels_last(self, channels: int) -> bool:
        """Tell which order lets patches be copied in the longer runs: along the channels, or along a row."""
        along_channels = channels // self.groups * (self.kernel[-1] if self.groups == self.dilation[-1] == 1 else 1)
        return prod(self.kernel) > 1 and along_channels > (self.output[-1] if self.stride[-1] == 1 else 1)

    def patches(self, images: Tensor, frames: int, scratch: Scratch, channels_last: bool) -> Tensor:
        """Copy `[B · frames, C, *size]` into matrices `[B, groups, frames · pixels, width]`.

        A row runs over `(kernel, channels)` if `channels_last`, and else over `(channels, kernel)`.
        """
        dims = len(self.kernel)
        windows = self.windows(images, channels_last).unflatten(0, (-1, frames)).movedim(2 + dims, 1)
        if channels_last:
            return scratch.copy("patches", windows.movedim(3 + dims, -1)).flatten(2, 2 + dims).flatten(3)
        positions = tuple(range(2, 3 + dims))
        across = scratch.copy("patches", windows.movedim(positions, tuple(range(-1 - dims, 0))))
        return across.flatten(2, 2 + dims).flatten(3).mT
