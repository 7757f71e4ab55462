"""Running the samples of a piece: together where that changes nothing, and otherwise each alone."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine import InputError, UnsupportedError, gather, samples
from curvext.integrations.transformers._joints import Joints
from curvext.integrations.transformers._made_up import outline_of
from curvext.integrations.transformers._rows import ItemRows, Joint, can_be_packed, joined
from curvext.privacy import PrivacyEngine
from curvext.privacy._clipping import clipped_gradient, clipped_sums
from curvext.privacy._separation import MixedLosses, require_no_side_channel
from curvext.privacy._shards import group_of, local, stored_parameters
from curvext.privacy._snapshot import leaving_no_trace

Sample = list[ItemRows]  # One item, or all those of a person.
_UNBOUNDED = 1e15  # Clipping would hide a factor that depends on the batch.


class _Pass(NamedTuple):
    """Samples for one backward pass. Without a joint, each item has a forward pass of its own."""

    samples: list[Sample]
    joint: Joint | None


class Pieces:
    """Hands the clipped gradients of samples to an engine.

    Args:
        engine: The engine.
        model: Its model.
        losses: Gives one loss for each item of a batch.
        place: Moves a batch to the device.
        size: The most items in a batch.
        packing: Whether to pack them into one row, or the most positions that such a row is to have.
        is_casting: Whether the forward pass runs under autocast.
    """

    def __init__(
        self,
        engine: PrivacyEngine,
        model: nn.Module,
        losses: Callable[[ItemRows], Tensor],
        place: Callable[[ItemRows], ItemRows],
        size: int,
        packing: bool | int,
        is_casting: bool,
    ) -> None:
        self._engine, self._model, self._losses, self._place = engine, model, losses, place
        self._size, self._packing = size, packing
        self._ranks = group_of(model)
        self.joints = Joints(model, self._gradient, size, is_casting)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        self._takes_mask = "attention_mask" in inspect.signature(base.forward).parameters
        self._pad_token = getattr(getattr(base, "config", None), "pad_token_id", None) or 0

    def run(self, piece: list[Sample], may_join: bool, any_item: Callable[[], ItemRows]) -> list[Tensor]:
        """Return the samples' losses. `any_item` serves a rank that must take part in a pass and has no sample."""
        require_no_side_channel(self._model, 1)  # Before a forward pass can leave data in it.
        passes = self._passes(piece) if may_join else [_Pass([sample], None) for sample in piece]
        if self._ranks is None:
            return [self._run(each) for each in passes]
        fitting = gather([len(each.samples[0]) == 1 or bool(each.joint) for each in passes], self._ranks)
        if not all(chain(*fitting)):
            raise UnsupportedError(
                "Under FSDP all rows of a person go through the model in one batch, but this model or loss treats a "
                "row differently in a batch. Pad all rows to one length, or train without sharding."
            )
        found = [self._together(each) for each in passes]
        for _ in range(max(map(len, fitting)) - len(passes)):
            with leaving_no_trace(self._model):
                self._engine._backward_nothing(self._sample_losses(_Pass([[any_item()]], None)))
        return found

    def _passes(self, piece: list[Sample]) -> list[_Pass]:
        passes: list[_Pass] = []
        groups: list[list[Sample]] = []
        for whole in self._with_joints([piece]):
            if whole.joint:
                passes += self._that_fit(whole)
                continue
            by_shape = defaultdict(list)  # These need no padding.
            for sample in whole.samples:
                by_shape[outline_of(sample) or id(sample)].append(sample)
            groups += by_shape.values()
        for group in self._with_joints(groups):
            passes += self._that_fit(group) if group.joint else [_Pass([sample], None) for sample in group.samples]
        return passes

    def _with_joints(self, groups: list[list[Sample]]) -> list[_Pass]:
        wanted = []
        for items in (list(chain(*group)) for group in groups):
            outline = outline_of(items) if len(items) > 1 else None
            wanted.append((outline, bool(self._packing and outline and all(map(can_be_packed, items)))))
        return list(map(_Pass, groups, self.joints.find(wanted)))

    def _that_fit(self, whole: _Pass) -> Iterator[_Pass]:
        room = self._packing if whole.joint == "packed" and self._packing is not True else None
        part: list[Sample] = []
        for sample in whole.samples:
            items = [*chain(*part), *sample]
            if part and (len(items) > self._size or (room and sum(item.main.shape[1] for item in items) > room)):
                yield _Pass(part, whole.joint)
                part = []
            part.append(sample)
        yield _Pass(part, whole.joint)

    def _run(self, each: _Pass) -> Tensor:
        if len(each.samples) > 1:
            try:
                return self._together(each)
            except MixedLosses:
                raise
            except UnsupportedError:  # What only these values or training mode bring out. Nothing has been added.
                pass
        return torch.stack([self._alone(sample, each.joint) for sample in each.samples])

    def _together(self, each: _Pass) -> Tensor:
        with leaving_no_trace(self._model):
            losses = self._sample_losses(each)
            self._engine.backward(losses)
        return losses.detach()

    def _alone(self, sample: Sample, joint: Joint | None) -> Tensor:
        size, terms = self._size if joint else 1, []

        def parts() -> Iterator[Tensor]:
            for start in range(0, len(sample), size):
                rows = self._joined(sample[start : start + size], joint)
                with leaving_no_trace(self._model):
                    term = self._item_losses(rows).sum() / len(sample)
                    terms.append(term.detach())
                    yield term

        self._engine._backward_one(parts())
        return torch.stack(terms).sum()

    def _joined(self, items: Sequence[ItemRows], joint: Joint | None) -> ItemRows:
        return self._place(joined(items, joint or "right", self._pad_token, self._takes_mask))

    def _item_losses(self, rows: ItemRows) -> Tensor:
        losses = self._losses(rows)
        if not isinstance(losses, Tensor) or losses.shape != (rows.count,):
            found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(
                f"sample_losses must return one loss for each item, here [{rows.count}], not {found}. Use "
                "reduction='none', and reduce within each item."
            )
        return losses

    def _sample_losses(self, each: _Pass) -> Tensor:
        """A person's loss is the mean over their items."""
        rows = self._joined(list(chain(*each.samples)), each.joint)
        sizes = torch.tensor([len(sample) for sample in each.samples], device="cpu")
        sample_of_item = torch.repeat_interleave(sizes)
        owners = sample_of_item[rows.owners]
        with samples(rows.main, None if owners.shape == sizes.shape else owners):
            losses = self._item_losses(rows)
        if len(sizes) == rows.count:
            return losses
        totals = losses.new_zeros(len(sizes)).index_add(0, sample_of_item.to(losses.device), losses)
        return totals / sizes.to(losses.device)

    def _gradient(self, items: Sequence[ItemRows], joint: Joint) -> Tensor:
        """Return some thousand entries of the sum of the items' gradients, for each parameter."""
        parameters = [parameter for parameter in stored_parameters(self._model) if parameter.requires_grad]
        with leaving_no_trace(self._model):
            if len(items) == 1 and self._ranks is None:
                sums = clipped_gradient(self._item_losses(self._joined(items, joint)), parameters, "flat", _UNBOUNDED)
            else:
                losses = self._sample_losses(_Pass([[item] for item in items], joint))
                sums = clipped_sums(losses, parameters, "flat", _UNBOUNDED)
        found = (local(sums[p] if p in sums else torch.zeros_like(p)).flatten() for p in parameters)
        return torch.cat([entries[:: len(entries) // 4096 | 1].float().cpu() for entries in found])
