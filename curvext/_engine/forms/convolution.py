"""Gradients of a convolution's kernel: outer products of a map's pixels with an image's patches."""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.forms.base import Form, masked
from curvext._engine.forms.factored import MatrixProduct
from curvext._engine.forms.kernels.geometry import Geometry
from curvext._engine.forms.kernels.matmul import on_tensor_cores
from curvext._engine.forms.kernels.memory import Scratch, chunk_size, library_chunk_size, spans
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.patches import Patches
from curvext._engine.forms.sides import GroupedVectors, Pixels, Side


class Convolution(MatrixProduct):
    """From maps `[V, N, frames, O, *output]` and images `[V, N, frames, C, *size]`.

    The cotangents are the maps, and the images have one column for all. A transposed convolution
    is the reverse.
    """

    def __init__(self, maps: Tensor, images: Tensor, geometry: Geometry, counts: np.ndarray, transposed: bool) -> None:
        # A convolution's own kernels would round their sums, so half precision goes by patches or not at all.
        self.is_quick_to_multiply = maps.dtype == images.dtype and geometry.groups == 1 and on_tensor_cores(maps)
        self.maps, self.images = (maps, images) if self.is_quick_to_multiply else map(at_least_float32, (maps, images))
        self.geometry = geometry
        self.counts, self.inputs_first = counts, transposed
        self.kernel = (maps.shape[3], images.shape[3] // geometry.groups, *geometry.kernel)
        super().__init__(max(len(maps), len(images)), maps.shape[1], self.kernel, maps.device)
        self._frames, self.pixels = maps.shape[2], prod(geometry.output)
        self.positions = self._frames * self.pixels
        if not self._prefers_samples_as_groups():
            patches = self.positions * images.shape[3] * prod(geometry.kernel)
            self.footprint = max(self.footprint, patches)
        else:
            largest = max(self.footprint, prod(maps.shape[2:]), prod(images.shape[2:]))
            self.footprint = largest * chunk_size(self.device) // library_chunk_size(self.device)

    @property
    def held(self) -> int:
        return self.maps.nbytes + self.images.nbytes

    def scaled(self, factor: Tensor) -> Form:
        sides = {"maps": at_least_float32(self.maps), "images": at_least_float32(self.images)}
        cotangents = "images" if self.inputs_first else "maps"
        sides[cotangents] = sides[cotangents] * factor.to(self.device)
        return self._changed(**sides, is_quick_to_multiply=False)

    def only(self, kept: Tensor) -> Form:
        return self._changed(maps=masked(self.maps, kept, 1), images=masked(self.images, kept, 1))

    def sides(self) -> tuple[Side, Side]:
        pixels, patches = Pixels(self.maps), Patches(self.images, self.geometry)
        return (patches, pixels) if self.inputs_first else (pixels, patches)

    def masked_inputs(self, kept: Tensor) -> Side:
        if self.inputs_first:
            return Pixels(self.maps * kept.view(1, self.n, self._frames, 1, *self.maps.shape[4:]))
        return GroupedVectors(self.operands(slice(1), slice(None), Scratch())[1][0] * kept[:, None, :, None])

    def picked(self, samples: Sequence[int]) -> Form:
        chosen = on_device(samples, self.device)
        maps, images = self.maps[:, chosen], self.images[:, chosen]
        return Convolution(maps, images, self.geometry, self.counts, self.inputs_first).reshaped(self.shape)

    def _prefers_samples_as_groups(self) -> bool:
        """Patches cost a copy per tap, which only a product with many output channels or few pixels repays."""
        if self.is_quick_to_multiply:
            return False
        out_channels, in_channels = self.kernel[0] // self.geometry.groups, self.kernel[1]
        depthwise = self.geometry.groups > 1 and in_channels == 1
        return depthwise or (in_channels % 8 == 0 and self.pixels >= out_channels and prod(self.kernel[2:]) > 1)

    def goes_one_by_one(self) -> bool:
        return self.geometry.groups == 1 and not self._prefers_samples_as_groups() and super().goes_one_by_one()

    def _select(self, columns: slice, samples: slice) -> list[Tensor]:
        return [side[columns if len(side) > 1 else slice(1), samples] for side in (self.maps, self.images)]

    def operands(self, columns: slice, samples: slice, scratch: Scratch) -> tuple[Tensor, Tensor]:
        maps, images = self._select(columns, samples)
        patches = self.geometry.patches(images.flatten(0, 2), self._frames, scratch)
        maps = maps.movedim(2, 3).flatten(3).unflatten(2, (self.geometry.groups, -1))
        return maps, patches.unflatten(0, images.shape[:2])

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        if not self._prefers_samples_as_groups():
            return super().block(columns, samples, scratch)
        maps, images = self._select(columns, samples)
        leading = max(len(maps), len(images)), maps.shape[1]
        maps, images = (side.expand(*leading, *side.shape[2:]).movedim(2, 0).flatten(1, 3) for side in (maps, images))
        return self._kernel_gradient(maps, images, copies=prod(leading)).reshape(*leading, *self.shape)

    @property
    def is_plain(self) -> bool:
        return self.geometry.groups == 1 and not self.inputs_first

    def as_outers(self, most: int | None = None) -> Iterator[tuple[slice, Outer]]:
        """For a plain convolution: yield its samples in spans, as outer products with their patches."""
        most = chunk_size(self.device) // max(self.positions * prod(self.kernel[1:]), 1) if most is None else most
        for samples in spans(self.n, most):
            maps, patches = self.operands(slice(None), samples, Scratch())
            yield samples, Outer(maps[:, :, 0].mT, patches[0, :, 0], self.counts[samples]).reshaped(self.shape)

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        if self.is_quick_to_multiply:
            if not self.is_plain or not self.n or self.positions * sum(self.kernel[:2]) > self.size:
                return None
            return reduce(torch.add, (f.total(None if weights is None else weights[i]) for i, f in self.as_outers()))
        maps, images = self.maps[0], self.images[0]
        if weights is None:
            return self._kernel_gradient(maps.flatten(0, 1), images.flatten(0, 1)).reshape(self.shape)
        weights, total = weights.to(maps).view(-1, *[1] * (maps.ndim - 1)), maps.new_zeros(self.kernel)
        for i in spans(self.n, 4 * chunk_size(self.device) // maps[0].numel()):
            total += self._kernel_gradient((maps[i] * weights[i]).flatten(0, 1), images[i].flatten(0, 1))
        return total.view(self.shape)

    def norms_by_grams(self) -> tuple[Tensor, Tensor] | None:
        """On a few pixels a kernel's gradients are far larger than the Gram matrices of its patches."""
        most = min(self.kernel[0], prod(self.kernel[1:])) // (2 if self.is_quick_to_multiply else 4)
        if not self.is_plain or not self.n or self.positions > most:
            return None
        norms, scales = zip(*(form.grams() for _, form in self.as_outers()))
        return torch.cat(norms), torch.cat(scales)

    def _kernel_gradient(self, maps: Tensor, images: Tensor, copies: int = 1) -> Tensor:
        """Return the ordinary gradient of `copies` such convolutions, side by side along the channels."""
        kernel, stride, padding, dilation, groups, output = self.geometry
        reach = [(count - 1) * s + (k - 1) * d + 1 for k, s, d, count in zip(kernel, stride, dilation, output)]
        # A transposed convolution's output padding can leave room for a patch that has no pixel in the map.
        if any(size + 2 * p >= end + s for size, p, end, s in zip(images.shape[2:], padding, reach, stride)):
            margins = [(p, end - size - p) for size, p, end in zip(images.shape[2:], padding, reach)]
            images, padding = F.pad(images, sum(margins[::-1], ())), (0,) * len(padding)
        shape_only = maps.new_empty(copies * self.kernel[0], *self.kernel[1:])
        options = stride, padding, dilation, False, [0] * len(stride), copies * groups
        return torch.ops.aten.convolution_backward(maps, images, shape_only, None, *options, (False, True, False))[1]
