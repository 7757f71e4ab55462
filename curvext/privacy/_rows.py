"""The batches and outputs of Hugging Face models, read as one sample in each row."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError

IGNORED = -100
LABELS = "labels", "shift_labels"
_BY_TOKEN = "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"
_PACKING_MARKS = "cu_seq_lens_q", "cu_seqlens", "seq_idx", "seq_lengths"
_PACKED = (
    "The batch has packed rows, or not one row for each sample, so a document would not be clipped on its own. Give "
    "each its own row, with a collator that pads, or use PrivacyEngine with curvext.samples(...)."
)


def separate_rows(batch: Mapping[str, Any], count: int, main_input: str, has_encoder: bool) -> dict[str, Any]:
    """Return a collated batch of `count` samples in which no row depends on the others, with its main input first."""
    if not isinstance(batch, Mapping) or batch.get("labels") is None:
        raise UnsupportedError(
            "PrivateTrainer computes each sample's loss from 'labels', which the collated batch lacks. For a causal "
            "language model, use DataCollatorForLanguageModeling(tokenizer, mlm=False). For other losses, use "
            "PrivacyEngine."
        )
    preferred = main_input, "input_ids", "inputs_embeds", *(key for key in batch if key not in LABELS)
    first = next(key for key in preferred if key in batch)
    rows = {first: batch[first], **batch}
    require_unpacked(rows)
    mask = rows.get("attention_mask")
    mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
    if {len(rows[first]), len(rows["labels"])} != {count} or _holds_several(mask, rows.get("position_ids")):
        raise UnsupportedError(_PACKED)
    return rows if mask is None else _without_trace_of_padding(rows, mask, has_encoder)


def require_unpacked(item: Any) -> None:
    if isinstance(item, Mapping) and any(item.get(key) is not None for key in _PACKING_MARKS):
        raise UnsupportedError(_PACKED)


def _holds_several(mask: Tensor | None, positions: Tensor | None) -> bool:
    """Tell whether the mask numbers the documents of a row, or the positions start again."""
    if mask is not None and (mask > 1).any():
        return True
    if positions is None or positions.ndim != 2:
        return False
    restarts = positions[:, 1:] <= positions[:, :-1]
    return bool((restarts if mask is None else restarts & (mask[:, 1:] * mask[:, :-1] != 0)).any())


def _without_trace_of_padding(rows: dict[str, Any], mask: Tensor, has_encoder: bool) -> dict[str, Any]:
    """The longest sample sets the padding of all. So that must not be scored, nor shift positions from the left."""
    labels = [] if has_encoder else [key for key in LABELS if _has_a_class_per_token(rows.get(key), mask)]
    rows = rows | {key: rows[key].masked_fill(mask == 0, IGNORED) for key in labels}
    if (leading := (mask != 0).int().argmax(1, keepdim=True)).any():
        order = (leading + torch.arange(mask.shape[1], device=mask.device)) % mask.shape[1]
        index = torch.arange(len(mask), device=mask.device)[:, None], order
        keys = (key for key in (*_BY_TOKEN, *labels) if rows.get(key) is not None and rows[key].shape[:2] == mask.shape)
        rows |= {key: rows[key][index] for key in keys}
    return rows


def _has_a_class_per_token(labels: Tensor | None, mask: Tensor) -> bool:
    return labels is not None and labels.shape == mask.shape and not labels.is_floating_point()


def row_losses(logits: Tensor, rows: Mapping[str, Any], shifts: bool, problem: str | None, smoothing: float) -> Tensor:
    """Return `[N]`: the loss that each row would have in a batch of its own."""
    labels = rows["labels"].to(logits.device)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.ndim > 2:
        shifted = rows.get("shift_labels") if shifts else None
        labels = _on_all_positions(labels if shifted is None else shifted.to(logits.device), logits)
        if shifts and shifted is None:  # Moving the labels spares a copy of the logits.
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        terms = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none", label_smoothing=smoothing)
        return terms.view(labels.shape).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
    if problem == "regression" or (problem is None and logits[0].numel() == 1):
        terms = F.mse_loss(logits, labels.to(logits.dtype).reshape(logits.shape), reduction="none")
    elif problem == "multi_label_classification" or (problem is None and labels.is_floating_point()):
        terms = F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")
    else:
        terms = F.cross_entropy(logits, labels.flatten().long(), reduction="none", label_smoothing=smoothing)
    return terms.view(len(terms), -1).mean(1)


def _on_all_positions(labels: Tensor, logits: Tensor) -> Tensor:
    """Prompt tuning puts positions in front, which have no label."""
    if logits.ndim != 3 or labels.ndim != 2 or labels.shape[1] > logits.shape[1]:
        raise UnsupportedError(
            f"PrivateTrainer has no loss for logits {list(logits.shape)} with labels {list(labels.shape)}. It takes a "
            "label for each sample or for each token. For other losses, use PrivacyEngine."
        )
    return F.pad(labels.long(), (logits.shape[1] - labels.shape[1], 0), value=IGNORED)
