"""Batches whose order matters: a sample's place is all that ties it to its scores."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler

from curvext._engine.base.errors import warn
from curvext._engine.base.ranks import Group, gather
from curvext._engine.base.torch.tensors import tree_leaves


class Batches:
    """The user's batches. While `is_checked`, each pass over them leaves a checksum."""

    def __init__(self, items: Iterable[Any], name: str) -> None:
        self._items, self._name = [items] if isinstance(items, Mapping) else items, name
        self.is_checked, self.checksum = False, 0
        self._first_checksum: int | None = None
        if isinstance(getattr(items, "sampler", None), RandomSampler):
            warn(f"`{name}` shuffles, so you cannot tell which score is which sample's. Pass shuffle=False.")

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self.checksum = 0
        for item in self._items:
            for tensor in _tensors(item) if self.is_checked else ():
                content = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
                self.checksum = zlib.crc32(content.view(torch.uint8).numpy(), self.checksum)  # type: ignore[arg-type]
            yield item

    def require_same_as_before(self, group: Group) -> None:
        self._first_checksum = self.checksum if self._first_checksum is None else self._first_checksum
        if any(gather(self.checksum != self._first_checksum, group)):
            raise ValueError(
                f"`{self._name}` is read once for each group of queries, but its samples or their order changed. "
                f"Switch off shuffling and random augmentation, or pass `list({self._name})`."
            )

    def require_same_on_all_ranks(self, group: Group) -> None:
        if len(set(gather(self.checksum, group))) > 1:
            raise ValueError(f"The ranks have different `{self._name}`. Give all of them to each, and shard `train`.")


def _tensors(item: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(item, is_leaf=lambda node: isinstance(node, Mapping)):
        if isinstance(leaf, Mapping):  # A tokenizer's is no dict, and the order of keys means nothing.
            yield from _tensors([leaf[key] for key in sorted(leaf, key=str)])
        elif isinstance(leaf, Tensor):
            yield leaf
