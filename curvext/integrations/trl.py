"""TRL's trainers for supervised fine-tuning and for preferences, with differential privacy."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from trl import DPOTrainer, SFTTrainer
from trl.trainer.utils import FusedCausalLMOutput

from curvext._engine import UnsupportedError
from curvext.integrations.transformers import PrivateTrainer
from curvext.integrations.transformers._losses import next_token_losses
from curvext.integrations.transformers._rows import IGNORED, ItemRows, one_item, require_unpacked

__all__ = ["PrivateDPOTrainer", "PrivateSFTTrainer"]

_REFERENCES = "ref_chosen_logps", "ref_rejected_logps"


class _PrivateTRLTrainer(PrivateTrainer):
    """An item that is alone gets TRL's own loss. `PrivateTrainer` joins items only where that gives the same."""

    def sample_losses(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        """Return the loss that TRL's trainer gives for each item alone, `[N]`."""
        rows = ItemRows.of(batch)
        # Sharded parameters get their gradients by rule, and TRL's head has none.
        if self._joins_items and (rows.count > 1 or self.is_fsdp_enabled):
            return self._joined_losses(model, rows)
        if rows.count > 1:
            raise UnsupportedError("With these settings, TRL's loss needs a batch for each item. Pass one at a time.")
        return self._silent_copy(self.args.device).compute_loss(model, dict(rows)).reshape(1)

    def _joined_losses(self, model: nn.Module, rows: ItemRows) -> Tensor:
        raise NotImplementedError

    def _silent_copy(self, device: torch.device) -> "_PrivateTRLTrainer":
        """Return a trainer whose statistics go neither to the logs nor to other ranks."""
        twin = copy.copy(self)
        twin._metrics = defaultdict(lambda: defaultdict(list))
        twin.accelerator = SimpleNamespace(
            device=device,
            parallelism_config=None,
            gather=torch.atleast_1d,
            gather_for_metrics=torch.atleast_1d,
            unwrap_model=self.accelerator.unwrap_model,
        )
        return twin

    def _refusals(self) -> dict[str, bool]:
        return super()._refusals() | {
            "The private step does not run under activation_offloading. Use gradient checkpointing": (
                self.args.activation_offloading
            )
        }


class PrivateSFTTrainer(_PrivateTRLTrainer, SFTTrainer):
    """TRL's `SFTTrainer`, whose steps are those of a `PrivacyEngine`.

    A sample is an item of `train_dataset` as you gave it: a text, a prompt with its completion, or a conversation. Its
    loss is the mean over its own scored tokens. With `packing` or `padding_free` in the config, items are drawn first
    and packed afterwards, so the batch size counts items and not rows.

    Args:
        *args: As for `SFTTrainer`.
        **kwargs: As for `SFTTrainer` and `PrivateTrainer`: `max_norm`, and `epsilon` and `delta` or `noise_multiplier`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._joins_items = not self.aux_loss_enabled  # A router's balancing loss reads the whole batch.
        self._packing = self._packing or (self.args.max_length if self.args.packing else self.args.padding_free)

    def _joined_losses(self, model: nn.Module, rows: ItemRows) -> Tensor:
        labels = rows["labels"]
        if self.args.loss_type == "dft":
            terms = next_token_losses(model, rows, labels)
            terms = terms * terms.detach().neg().exp()
        else:
            terms = next_token_losses(model, rows, labels, self.args.label_smoothing_factor)
        prefix = terms.shape[1] - labels.shape[1]  # Of prompt tuning.
        is_scored = F.pad(labels != IGNORED, (prefix - 1, 1)).to(terms)
        return rows.sums(terms) / rows.sums(is_scored).clamp(min=1)

    def _prepare_dataset(self, dataset: Any, processor: Any, args: Any, packing: bool, format: Any, name: str) -> Any:
        """Leave the items apart, and drop none: their number is public, but not how many have a token to score."""
        if name != "train":
            return super()._prepare_dataset(dataset, processor, args, packing, format, name)
        if packing and args.max_length is None:
            raise ValueError("packing needs a max_length for its rows. Give one, or use padding_free.")
        dataset = super()._prepare_dataset(dataset, processor, _without_max_length(args), False, format, name)
        if args.max_length is None:
            return dataset
        slices = {"keep_start": slice(args.max_length), "keep_end": slice(-args.max_length, None)}
        if args.truncation_mode not in slices:
            raise ValueError(f"truncation_mode must be one of {list(slices)}, not {args.truncation_mode!r}.")
        kept = slices["keep_start" if packing else args.truncation_mode]  # As TRL's packing does.
        return dataset.map(lambda item: {key: item[key][kept] for key in ("input_ids", "labels")})

    def _collated(self, item: Any) -> ItemRows:
        if not (self.args.packing or self.args.padding_free):
            return super()._collated(item)
        require_unpacked(item)
        collate = dataclasses.replace(self.data_collator, padding_free=False, pad_to_multiple_of=None)
        return one_item(collate([item]), "input_ids")

    def _refusals(self) -> dict[str, bool]:
        strategy = self.args.packing_strategy
        return super()._refusals() | {
            f"packing_strategy={strategy!r} cuts an item between rows, so it would be clipped twice. Use 'bfd'": (
                self.args.packing and strategy != "bfd"
            )
        }


class PrivateDPOTrainer(_PrivateTRLTrainer, DPOTrainer):
    """TRL's `DPOTrainer`, whose steps are those of a `PrivacyEngine`.

    A sample is a preference pair: a prompt with both of its answers. The reference is a model, or the adapters switched
    off, as in TRL. It must not have been trained on the private data without privacy.

    Args:
        *args: As for `DPOTrainer`.
        **kwargs: As for `DPOTrainer` and `PrivateTrainer`: `max_norm`, and `epsilon` and `delta` or `noise_multiplier`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # These need more of a forward pass than each token's log-probability, or have inputs that are not by row.
        self._joins_items = not (self.aux_loss_enabled or self.args.use_weighting or self._is_vision_dataset)

    def sample_losses(self, model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        """Return the loss that TRL's trainer gives for each pair alone, `[N]`.

        Args:
            model: The policy.
            batch: From the trainer, each pair's chosen row is followed by its rejected one. Any other mapping is read
                as TRL's collator makes it, with all chosen rows first.
        """
        if not isinstance(batch, ItemRows):
            count = len(batch["input_ids"]) // 2
            order = torch.arange(2 * count, device="cpu").view(2, count).T.flatten()
            batch = ItemRows(_reordered(batch, order), torch.arange(2 * count, device="cpu") // 2)
        return super().sample_losses(model, batch)

    def _joined_losses(self, model: nn.Module, rows: ItemRows) -> Tensor:
        """TRL scores each pair on its own, from detached log-probabilities. The chain rule joins that to the model."""
        references = self._references(rows)
        log_probs = self._log_probs(model, rows)
        losses, slopes = self._pair_losses(rows, log_probs.detach(), references)
        linear = rows.sums(log_probs * slopes.to(log_probs))
        return losses.to(linear) + (linear - linear.detach())

    def _references(self, rows: ItemRows) -> list[Tensor]:
        """Return the reference's log-probabilities of the chosen and of the rejected answers, each `[N]`."""
        if self.precompute_ref_logps:
            return [rows[key] for key in _REFERENCES]
        chosen_first = torch.arange(2 * rows.count, device="cpu").view(-1, 2).T.flatten()
        return list(self.compute_ref_log_probs(self.ref_model or self.model, _reordered(rows, chosen_first)))

    def _log_probs(self, model: nn.Module, rows: ItemRows) -> Tensor:
        """Return `[2N, T − 1]`: the log-probability of each next token of an answer, and zero elsewhere."""
        inputs = {key: value for key, value in rows.items() if key not in ("completion_mask", *_REFERENCES)}
        labels = rows["input_ids"].masked_fill(rows["completion_mask"] == 0, IGNORED)
        if not (self.args.padding_free or self._packing):
            terms = next_token_losses(model, ItemRows(inputs | {"use_cache": False}), labels)
            return -terms[:, -labels.shape[1] : -1]
        mask = inputs.pop("attention_mask") != 0
        inputs["position_ids"] = mask.cumsum(1) - 1
        packed = {key: value[mask][None] for key, value in inputs.items()}
        packed_labels = labels[mask][None].masked_fill(packed["position_ids"] == 0, IGNORED)
        terms = next_token_losses(model, ItemRows(packed | {"use_cache": False}), packed_labels)
        return -terms.new_zeros(mask.shape).index_put((mask,), terms[0])[:, :-1]

    @torch.enable_grad()
    def _pair_losses(self, rows: ItemRows, log_probs: Tensor, references: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the losses and their derivatives by `log_probs`. On the host, TRL's many reads stall no device."""
        log_probs = log_probs.cpu().requires_grad_()
        twin = self._silent_copy(log_probs.device)
        twin.precompute_ref_logps = True
        columns = {key: rows[key].cpu().split(2) for key in ("input_ids", "attention_mask", "completion_mask")}
        columns |= {key: value.cpu().split(1) for key, value in zip(_REFERENCES, references)}
        losses = []
        for index, own in enumerate(log_probs.split(2)):
            unused = torch.zeros_like(own)  # Only the statistics read these.
            output = FusedCausalLMOutput(log_probs=own, entropy=unused, mean_logits=unused, is_top1=unused.bool())
            pair = {key: values[index] for key, values in columns.items()}
            losses.append(twin.compute_loss(lambda output=output, **_: output, pair))
        (slopes,) = torch.autograd.grad(losses, log_probs)
        return torch.stack(losses).detach(), slopes

    def _prepare_dataset(self, dataset: Any, processor: Any, args: Any, name: str) -> Any:
        """Drop no pair: their number is public, but not how many have too long a prompt. The collator truncates."""
        args = _without_max_length(args) if name == "train" else args
        return super()._prepare_dataset(dataset, processor, args, name)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """A pair's reference must not depend on its neighbours in the data set."""
        return super()._precompute_ref_logps(dataset, name, 1 if name == "train" else batch_size)

    def _refusals(self) -> dict[str, bool]:
        return super()._refusals() | {
            f"loss_type={name!r} sorts the pairs of a batch, so none has a loss of its own. Use another": (
                name in self.args.loss_type
            )
            for name in ("aot", "aot_unpaired")
        }


def _without_max_length(args: Any) -> Any:
    args = copy.copy(args)
    args.max_length = None
    return args


def _reordered(batch: Mapping[str, Tensor], order: Tensor) -> dict[str, Tensor]:
    """Put the inputs that have an entry for each row in this order."""
    return {key: value[order] if len(value) == len(order) else value for key, value in batch.items()}
