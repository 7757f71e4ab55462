"""The patches that a convolution's kernel multiplies, as strided views, and their second moment."""

from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._forms.moment import Moment
from curvext._forms.sides import Side, memory_key
from curvext._memory import Scratch, allocate, chunk_size, clone, spans

_WIDE = 96  # Channels from which one product keeps all threads busy.
_FEWEST_CHANNELS_TO_CORRELATE = 16  # Below this, the products of single taps are too small to run well.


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

    def patches(self, images: Tensor, frames: int, scratch: Scratch) -> Tensor:
        """Copy `[B · frames, C, *size]` into matrices `[B, groups, frames · pixels, width]`.

        A row runs over `(kernel, channels)` if `prefers_channels_last`, and else over `(channels, kernel)`.
        """
        dims, channels_last = len(self.kernel), self.prefers_channels_last(images.shape[1])
        windows = self.windows(images, channels_last).unflatten(0, (-1, frames)).movedim(2 + dims, 1)
        if channels_last:
            return scratch.copy("patches", windows.movedim(3 + dims, -1)).flatten(2, 2 + dims).flatten(3)
        positions = tuple(range(2, 3 + dims))
        across = scratch.copy("patches", windows.movedim(positions, tuple(range(-1 - dims, 0))))
        return across.flatten(2, 2 + dims).flatten(3).mT


class Patches(Side):
    """The patches of images `[V, N, frames, C, *size]`. Their moment is averaged over the groups."""

    def __init__(self, images: Tensor, geometry: Geometry) -> None:
        self.images, self.geometry = images, geometry
        self.channels, self.taps = images.shape[3] // geometry.groups, prod(geometry.kernel)
        self.width = self.channels * self.taps

    def identity(self) -> Hashable:
        return memory_key(self.images), self.geometry

    def sums(self) -> Tensor:
        windows = self.geometry.windows(self.images.sum(2).flatten(0, 1), channels_last=False)
        sums = windows.sum(tuple(range(1, 1 + len(self.geometry.kernel))))
        return sums.reshape(*self.images.shape[:2], self.geometry.groups, self.width)

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        geometry, images = self.geometry, self.images.flatten(0, 2)
        scale /= geometry.groups
        overlaps = self.taps > 1 and set(geometry.stride) == {1} and len(geometry.kernel) <= 2
        if overlaps and self.channels >= _FEWEST_CHANNELS_TO_CORRELATE and not moment.diagonal:
            by_tap = _moment_by_correlation(images.reshape(-1, self.channels, *images.shape[2:]), geometry, scratch)
        elif geometry.prefers_channels_last(images.shape[1]):
            by_tap = self._add_patches(Moment(self.width, moment.diagonal), images, 1, scratch).result()
        else:
            self._add_patches(moment, images, scale, scratch)
            return
        sides = 1 if moment.diagonal else 2
        by_channel = by_tap.view((self.taps, self.channels) * sides).permute((1, 0, 3, 2)[: 2 * sides])
        moment.add(clone(by_channel).view([self.width] * sides), scale)

    def _add_patches(self, moment: Moment, images: Tensor, scale: float, scratch: Scratch) -> Moment:
        each = self.geometry.groups * prod(self.geometry.output) * self.width
        # A wide moment is read and written once per chunk, so it wants at least as many rows as it has.
        most = max(
            chunk_size(images.device), 0 if moment.diagonal else min(self.width**2, 4 * chunk_size(images.device))
        )
        for span in spans(len(images), most // each):
            moment.add_rows(self.geometry.patches(images[span], span.stop - span.start, scratch).flatten(0, 2), scale)
        return moment


def _moment_by_correlation(images: Tensor, geometry: Geometry, scratch: Scratch) -> Tensor:
    """Return the moment `[taps, C, taps, C]` of a convolution with stride 1, without forming patches.

    The block of two taps is Σ x[u] x[u + d]ᵀ, with d the shift between them and u running over a
    rectangle. All pairs with one shift share those products: a 3 × 3 kernel has 13 shifts for 81 blocks.
    """
    if images.ndim == 3:
        images = images.unsqueeze(2)
        geometry = Geometry(
            (1, *geometry.kernel), (1, 1), (0, *geometry.padding), (1, *geometry.dilation), 1, (1, *geometry.output)
        )
    channels, taps = images.shape[1], prod(geometry.kernel)
    moment = allocate((taps, taps, channels, channels), images.dtype, images.device)
    blocks, written = moment.flatten(0, 1), set()
    for span in spans(len(images), 4 * chunk_size(images.device) // images[0].numel()):
        pixels = scratch.copy("pixels", images[span].permute(2, 3, 0, 1))
        for here, there, pairs in _rectangles(geometry, images.shape[2:]):
            block = _correlate(pixels[here], pixels[there])
            for pair in pairs:
                blocks[pair].add_(block) if pair in written else blocks[pair].copy_(block)
            written.update(pairs)
    for first in range(taps):
        for second in range(first, taps):
            if first * taps + second not in written:
                moment[first, second] = 0
        moment[first + 1 :, first] = moment[first, first + 1 :].mT
    return moment.transpose(1, 2)


_Rectangle = tuple[slice, slice]
_TapPair = tuple[int, int, range]  # Two taps, and the pixels that the first reads while both are inside the image.


@lru_cache(maxsize=256)
def _rectangles(geometry: Geometry, size: tuple[int, int]) -> list[tuple[_Rectangle, _Rectangle, list[int]]]:
    """Return pairs of rectangles of pixels, each with the blocks of the upper triangle that its product adds to."""
    vertical, horizontal = (_tap_pairs(geometry, axis, size[axis]) for axis in range(2))
    width, taps, found = geometry.kernel[1], prod(geometry.kernel), []
    for down, right in (shift for shift in product(vertical, horizontal) if shift >= (0, 0)):
        for rows, columns in product(_segments(vertical[down]), _segments(horizontal[right])):
            here = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
            there = slice(rows.start + down, rows.stop + down), slice(columns.start + right, columns.stop + right)
            pairs = product(_covering(vertical[down], rows), _covering(horizontal[right], columns))
            found.append((here, there, [(i * width + j) * taps + k * width + m for (i, k, _), (j, m, _) in pairs]))
    return found


def _tap_pairs(geometry: Geometry, axis: int, size: int) -> dict[int, list[_TapPair]]:
    """Sort the pairs of taps along one axis by the shift between them."""
    dilation, pairs = geometry.dilation[axis], defaultdict(list)
    for first, second in product(range(geometry.kernel[axis]), repeat=2):
        shift, start = (second - first) * dilation, first * dilation - geometry.padding[axis]
        if pixels := range(max(start, 0, -shift), min(start + geometry.output[axis], size, size - shift)):
            pairs[shift].append((first, second, pixels))
    return pairs


def _segments(pairs: list[_TapPair]) -> list[range]:
    """Cut the pixels so that each pair of taps reads a segment wholly or not at all."""
    cuts = sorted({end for *_, pixels in pairs for end in (pixels.start, pixels.stop)})
    return [range(*ends) for ends in pairwise(cuts) if _covering(pairs, range(*ends))]


def _covering(pairs: list[_TapPair], segment: range) -> list[_TapPair]:
    return [pair for pair in pairs if segment.start in pair[2]]


def _correlate(here: Tensor, there: Tensor) -> Tensor:
    """Return Σ here · thereᵀ over the three leading axes of `[rows, columns, B, C]`, copying neither."""
    if here.is_contiguous() and there.is_contiguous() and (len(here) == 1 or here.shape[3] > _WIDE):
        return here.flatten(0, 2).T @ there.flatten(0, 2)
    return torch.bmm(here.flatten(1, 2).mT, there.flatten(1, 2)).sum(0)
