"""The patches of a convolution, as one side of an outer product."""

from collections.abc import Hashable
from math import prod

from torch import Tensor

from curvext._engine.base.torch.tensors import wide
from curvext._engine.forms.kernels.correlation import correlation_pays, moment_by_correlation
from curvext._engine.forms.kernels.geometry import Geometry
from curvext._engine.forms.kernels.memory import Scratch, clone, spans
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.sides import Side, memory_key


class Patches(Side):
    """The patches of images `[V, N, frames, C, *size]`. Their moment is averaged over the groups."""

    def __init__(self, images: Tensor, geometry: Geometry) -> None:
        self.images, self.geometry = images, geometry
        self.channels, self.taps = images.shape[3] // geometry.groups, prod(geometry.kernel)
        self.width = self.channels * self.taps

    def identity(self) -> Hashable:
        return memory_key(self.images), self.geometry

    def sums(self) -> Tensor:
        windows = self.geometry.windows(self.images.sum(2, dtype=wide(self.images.dtype)).flatten(0, 1))
        sums = windows.sum(tuple(range(3, 3 + len(self.geometry.kernel))))
        return sums.reshape(*self.images.shape[:2], self.geometry.groups, self.width)

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        geometry, images = self.geometry, self.images.flatten(0, 2)
        scale /= geometry.groups
        if not moment.diagonal and images.itemsize >= 4 and correlation_pays(images, geometry):
            by_channel = moment_by_correlation(images.reshape(-1, self.channels, *images.shape[2:]), geometry, scale)
            moment.add(clone(by_channel).view(self.width, self.width))
            return
        each = self.geometry.groups * prod(self.geometry.output) * self.width
        for span in spans(len(images), moment.chunk_size(images.device) // each):
            patches = self.geometry.patches(images[span], span.stop - span.start, scratch)
            moment.add_groups(patches[0], scale)
