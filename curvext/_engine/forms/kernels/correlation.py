"""The second moment of the patches of a convolution with stride 1, without forming them.

The block of two taps is Σ x[u] x[u + d]ᵀ, with d the shift between them. All pairs with one shift share that sum
over the whole image, so a 3 × 3 kernel has 13 sums for 81 blocks. The margins that a pair misses are subtracted.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.forms.kernels.geometry import Geometry
from curvext._engine.forms.kernels.matmul import matmul
from curvext._engine.forms.kernels.memory import allocate, chunk_size, spans

_FEWEST_CHANNELS = 16  # Below this, the products of single taps are too small to run well.
_FEWEST_PATCHES = 1024  # Below this, putting the blocks in their places takes longer than the plain product.


class _Stretch(NamedTuple):
    """Pixels along one axis, whose products count with a sign for some pairs of taps."""

    shift: int
    pixels: range
    sign: int
    pairs: list[tuple[int, int]]

    def slice(self, shifted: bool) -> slice:
        return slice(self.pixels.start + shifted * self.shift, self.pixels.stop + shifted * self.shift)


def correlation_pays(images: Tensor, geometry: Geometry) -> bool:
    overlaps = prod(geometry.kernel) > 1 and set(geometry.stride) == {1} and len(geometry.kernel) <= 2
    small_margins = 4 * prod(geometry.output) >= 3 * prod(images.shape[2:])
    many_patches = len(images) * geometry.groups * prod(geometry.output) >= _FEWEST_PATCHES
    return overlaps and small_margins and many_patches and images.shape[1] >= _FEWEST_CHANNELS * geometry.groups


def moment_by_correlation(images: Tensor, geometry: Geometry, scale: float) -> Tensor:
    """Return the scaled moment `[C, taps, C, taps]` of images `[B, C, *size]`."""
    if images.ndim == 3:
        images = images.unsqueeze(2)
        geometry = Geometry(
            (1, *geometry.kernel), (1, 1), (0, *geometry.padding), (1, *geometry.dilation), 1, (1, *geometry.output)
        )
    (height, width), channels, (down, right) = geometry.kernel, images.shape[1], geometry.dilation
    taps, whole = height * width, _correlations(images, geometry).mul_(scale)
    moment = allocate((height, width, height, width, channels, channels), images.dtype, images.device).zero_()
    for rows, columns in product(*(_stretches(geometry, axis, images.shape[2 + axis]) for axis in range(2))):
        if (rows.shift, columns.shift) < (0, 0):
            continue
        if rows.sign == columns.sign == 1:
            block, factor = whole[rows.shift // down, columns.shift // right + width - 1], 1.0
        else:
            here, there = (_by_channel(images[..., rows.slice(s), columns.slice(s)]) for s in (False, True))
            block, factor = matmul(here, there.T), rows.sign * columns.sign * scale
        for (i, k), (j, m) in product(rows.pairs, columns.pairs):
            moment[i, j, k, m].add_(block, alpha=factor)
    moment = moment.view(taps, taps, channels, channels)
    for first in range(taps):
        moment[first + 1 :, first] = moment[first, first + 1 :].mT
    return moment.permute(2, 0, 3, 1)


def _by_channel(images: Tensor) -> Tensor:
    return images.transpose(0, 1).flatten(1)


def _correlations(images: Tensor, geometry: Geometry) -> Tensor:
    """Return the sums `[height, 2 · width − 1, C, C]`: a kernel's gradient, if the images pose as the cotangents."""
    (height, width), (down, right), channels = geometry.kernel, geometry.dilation, images.shape[1]
    options = (1, 1), (0, (width - 1) * right), geometry.dilation, False, (0, 0), 1, (False, True, False)
    total = images.new_zeros(channels, channels, height, 2 * width - 1)
    for span in spans(len(images), chunk_size(images.device) // images[0].numel()):
        padded = F.pad(images[span], (0, 0, 0, (height - 1) * down))
        total = total + torch.ops.aten.convolution_backward(images[span], padded, total.detach(), None, *options)[1]
    return total.permute(2, 3, 0, 1).contiguous()


@lru_cache(maxsize=256)
def _stretches(geometry: Geometry, axis: int, size: int) -> list[_Stretch]:
    """For each shift along an axis, return all pixels that have a partner, and the margins among them."""
    dilation = geometry.dilation[axis]
    read: dict[int, dict[tuple[int, int], range]] = defaultdict(dict)
    for first, second in product(range(geometry.kernel[axis]), repeat=2):
        shift, start = (second - first) * dilation, first * dilation - geometry.padding[axis]
        if pixels := range(max(start, 0, -shift), min(start + geometry.output[axis], size, size - shift)):
            read[shift][first, second] = pixels
    found = []
    for shift, by_pair in read.items():
        whole = range(max(0, -shift), min(size, size - shift))
        found.append(_Stretch(shift, whole, 1, list(by_pair)))
        for start, stop in pairwise(sorted({end for r in (whole, *by_pair.values()) for end in (r.start, r.stop)})):
            if missing := [pair for pair, pixels in by_pair.items() if start not in pixels]:
                found.append(_Stretch(shift, range(start, stop), -1, missing))
    return found
