"""The patches of a convolution, as one side of an outer product."""

from collections.abc import Hashable
from math import prod

from torch import Tensor

from curvext._forms.correlation import correlation_pays, moment_by_correlation
from curvext._forms.geometry import Geometry
from curvext._forms.moment import Moment
from curvext._forms.sides import Side, memory_key
from curvext._memory import Scratch, chunk_size, clone, spans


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
        if not moment.diagonal and correlation_pays(images, geometry):
            by_channel = moment_by_correlation(images.reshape(-1, self.channels, *images.shape[2:]), geometry, scale)
        elif geometry.prefers_channels_last(images.shape[1]):
            by_tap = self._add_patches(Moment(self.width, moment.diagonal), images, scale, scratch).result()
            sides = by_tap.ndim
            by_channel = by_tap.view((self.taps, self.channels) * sides).permute((1, 0, 3, 2)[: 2 * sides])
        else:
            self._add_patches(moment, images, scale, scratch)
            return
        moment.add(clone(by_channel).view([self.width] * (by_channel.ndim // 2)))

    def _add_patches(self, moment: Moment, images: Tensor, scale: float, scratch: Scratch) -> Moment:
        channels_last = self.geometry.prefers_channels_last(images.shape[1])
        each = self.geometry.groups * prod(self.geometry.output) * self.width
        # A wide moment is read and written once per chunk, so it wants at least as many rows as it has.
        most = max(
            chunk_size(images.device), 0 if moment.diagonal else min(self.width**2, 4 * chunk_size(images.device))
        )
        for span in spans(len(images), most // each):
            patches = self.geometry.patches(images[span], span.stop - span.start, scratch, channels_last)
            moment.add_rows(patches.flatten(0, 2), scale)
        return moment
