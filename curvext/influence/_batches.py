"""Batches whose order matters: a sample's place is all that ties it to its scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import RandomSampler

from curvext._engine import Data, Group, LossReduction, gather, warn
from curvext.influence._checksums import checksum, leaves_of

LossFunction = Callable[[Any, Any], Tensor]

read = partial(Data, takes_shards=True, weighs_alone=True)  # Each batch's weight turns its mean into a sum.


def for_queries(
    loss_fn: LossFunction, reduction: LossReduction, query_loss_fn: LossFunction | None, query_reduction: LossReduction
) -> tuple[LossFunction, LossReduction]:
    """What was stated of the training loss says nothing of another function."""
    if query_loss_fn is None:
        return loss_fn, query_reduction or reduction
    return query_loss_fn, query_reduction


class Batches:
    """The user's batches. While `is_checked`, each pass over them leaves a checksum."""

    def __init__(self, items: Iterable[Any], name: str) -> None:
        self._items, self._name = [items] if isinstance(items, Mapping) else items, name
        self.is_checked, self.checksum = False, ""
        self._first_checksum: str | None = None
        if isinstance(getattr(items, "sampler", None), RandomSampler):
            warn(f"`{name}` shuffles, so you cannot tell which score is which sample's. Pass shuffle=False.")

    def __len__(self) -> int:
        return len(self._items)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self.checksum = ""
        for item in self._items:
            if self.is_checked:
                self.checksum = checksum((leaf for leaf in leaves_of(item) if isinstance(leaf, Tensor)), self.checksum)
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
