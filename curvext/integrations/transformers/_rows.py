"""Items that were collated one by one, and the ways to join them into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from curvext._engine import UnsupportedError

IGNORED = -100
Joint = Literal["packed", "right", "left"]  # In one row, or padded on that side.

# What a padding-free collator adds for the kernels. It says nothing of a single item.
_PACKING_MARKS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_PREPACKED = (
    "An item of the data set is packed from several documents, so none would be clipped on its own. Give each "
    "document its own item, and pass packing=True to have them packed after they are drawn."
)


class ItemRows(dict[str, Any]):
    """The inputs of a model for `count` items. The main input comes first.

    Attributes:
        owners: The item of each row, `[R]`, or of each position of a packed row, `[1, T]`. It is on the host.
    """

    def __init__(self, batch: Mapping[str, Any], owners: Tensor | None = None) -> None:
        super().__init__(batch)
        self.owners = torch.arange(len(self.main), device="cpu") if owners is None else owners
        self.count = int(self.owners.max()) + 1

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> "ItemRows":
        """Any other mapping has an item in each row."""
        if isinstance(batch, ItemRows):
            return batch
        return cls({key: batch[key] for key in sorted(batch, key=lambda key: key != "input_ids")})

    @property
    def main(self) -> Tensor:
        return next(value for value in self.values() if isinstance(value, Tensor) and value.ndim)

    def sums(self, terms: Tensor) -> Tensor:
        """Add up `[R, T]` terms to `[count]`. Where there are more than positions, the first belong to no input."""
        if self.owners.ndim == 1:
            terms = terms.reshape(len(self.owners), -1).sum(1)
            if len(terms) == self.count:
                return terms
        return terms.new_zeros(self.count).index_add(0, self.owners.flatten().to(terms.device), terms.flatten())


def one_item(batch: Any, main_input: str) -> ItemRows:
    """Read what a collator made of a single item."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"The collator must return the model's inputs by name, not a {type(batch).__name__}.")
    given = {key: value for key, value in batch.items() if value is not None and key not in _PACKING_MARKS}
    if not (tensors := [key for key, value in given.items() if isinstance(value, Tensor) and value.ndim]):
        raise TypeError(f"The collator must return tensors with a batch axis, but none of {list(batch)} is one.")
    if _holds_several(given.get("attention_mask"), given.get("position_ids")):
        raise UnsupportedError(_PREPACKED)
    preferred = main_input, "input_ids", "inputs_embeds", *(key for key in tensors if not is_label(key)), *tensors
    first = next(key for key in preferred if key in tensors)
    return ItemRows({first: given[first], **given}, torch.zeros(len(given[first]), dtype=torch.long, device="cpu"))


def require_unpacked(item: Any) -> None:
    if isinstance(item, Mapping) and any(item.get(key) is not None for key in ("seq_lengths", "cu_seqlens")):
        raise UnsupportedError(_PREPACKED)


def _holds_several(mask: Any, positions: Any) -> bool:
    """Tell whether the mask numbers the documents of a row, or the positions start again."""
    mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
    if mask is not None and (mask > 1).any():
        return True
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    restarts = positions[:, 1:] <= positions[:, :-1]
    return bool((restarts if mask is None else restarts & (mask[:, 1:] * mask[:, :-1] != 0)).any())


def is_label(key: str) -> bool:
    return "label" in key


def joined(items: Sequence[ItemRows], joint: Joint, pad_token: int, takes_mask: bool) -> ItemRows:
    """Join items that differ at most in their lengths. Only an experiment can tell whether a model keeps them apart."""
    if len(items) == 1:
        return items[0]
    if joint == "packed":
        return _packed(items)
    columns = {key: [item[key] for item in items] for key in items[0]}
    if takes_mask and "attention_mask" not in columns and len({item.main.shape for item in items}) > 1:
        columns["attention_mask"] = [item.main.new_ones(item.main.shape[:2], dtype=torch.long) for item in items]
    batch = {}
    for key, values in columns.items():
        if len({value.shape for value in values}) == 1:
            batch[key] = torch.cat(values)
        else:
            filler = IGNORED if is_label(key) else pad_token if key.endswith("input_ids") else 0
            batch[key] = pad_sequence([row for value in values for row in value], True, filler, joint)
    return ItemRows(batch, torch.cat([item.owners + place for place, item in enumerate(items)]))


def can_be_packed(item: ItemRows) -> bool:
    """It must be one row without padding."""
    return item.main.ndim > 1 and len(item.main) == 1 and ("attention_mask" not in item or item["attention_mask"].all())


def _packed(items: Sequence[ItemRows]) -> ItemRows:
    """Transformers tells documents apart by positions that start again, if it has neither a mask nor a cache."""
    lengths = torch.tensor([item.main.shape[1] for item in items], device="cpu")
    batch: dict[str, Any] = {}
    for key in (key for key in items[0] if key != "attention_mask"):
        is_by_position = all(item[key].shape[:2] == item.main.shape[:2] for item in items)
        batch[key] = torch.cat([item[key] for item in items], 1 if is_by_position else 0)
    if "position_ids" not in batch:
        batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
    if "labels" in batch and batch["labels"].shape == batch["position_ids"].shape:
        batch["labels"][0, lengths.cumsum(0) - lengths] = IGNORED  # No document is to predict the next one.
    return ItemRows(batch | {"use_cache": False}, torch.repeat_interleave(lengths)[None])
