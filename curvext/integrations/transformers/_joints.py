"""Establishing by experiment that items in one batch get the gradients that they have alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from curvext._engine import gather
from curvext.integrations.transformers._made_up import Outline, made_up, without_chance
from curvext.integrations.transformers._rows import ItemRows, Joint
from curvext.privacy._separation import MixedLosses
from curvext.privacy._shards import group_of

_SHORT = 7  # Long enough for positions and attention to matter.


@dataclass
class _Known:
    """The greatest lengths at which a joint held, and the least at which it failed."""

    held: tuple[int, ...] | None = None
    failed: tuple[int, ...] | None = None


class Joints:
    """Only the shapes of the data choose the experiments, and those only choose between ways to the same result.

    Args:
        model: The model.
        gradient: Gives a sample of the entries of some items' summed gradient, when they are joined in some way.
        most: The most items that fit in a batch.
        is_casting: Whether the forward pass runs under autocast.
    """

    def __init__(
        self, model: nn.Module, gradient: Callable[[Sequence[ItemRows], Joint], Tensor], most: int, is_casting: bool
    ) -> None:
        self._model, self._gradient, self._most = model, gradient, most
        self._ranks = group_of(model)  # Sharded ranks must all make the same passes.
        parameters = list(model.parameters())
        if is_casting or any(p.is_floating_point() and p.dtype.itemsize < 4 for p in parameters):
            self._rounding = 0.1  # By how much a gradient may differ between two shapes of batch.
        else:  # On an accelerator, convolutions default to TF32.
            self._rounding = 1e-4 if all(parameter.is_cpu for parameter in parameters) else 1e-2
        self._known: dict[tuple, _Known] = {}

    def forget_what_held(self) -> None:
        """An effect that was too small to see may have grown with the weights."""
        for known in self._known.values():
            known.held = None

    def find(self, wanted: Sequence[tuple[Outline | None, bool]]) -> list[Joint | None]:
        """Return a joint that holds for each outline, which is given with whether to try packing."""
        everyones = [[self._first_that_holds(*each) for each in own] for own in gather(wanted, self._ranks)]
        return everyones[0 if self._ranks is None else self._ranks.rank()]

    def _first_that_holds(self, outline: Outline | None, packs: bool) -> Joint | None:
        if outline is None:
            return None
        joints: list[Joint] = ["packed", "right"] if packs else ["right"]
        if any(column.varies for column in outline):
            joints.append("left")
        return next((joint for joint in joints if self._holds(outline, joint)), None)

    def _holds(self, outline: Outline, joint: Joint) -> bool:
        lengths = tuple(column.shape[1] if column.shape[1:] else 0 for column in outline)
        key = joint, *(column._replace(shape=column.shape[:1] + column.shape[2:]) for column in outline)
        known = self._known.setdefault(key, _Known())
        if known.held and all(map(int.__le__, lengths, known.held)):
            return True
        if known.failed and all(map(int.__ge__, lengths, known.failed)):
            return False
        if holds := self._experiment(outline, joint):
            known.held = tuple(map(max, lengths, known.held or lengths))
        else:
            known.failed = tuple(map(min, lengths, known.failed or lengths))
        return holds

    def _experiment(self, outline: Outline, joint: Joint) -> bool:
        longest = min((column.shape[1] for column in outline if column.varies), default=0)
        short = min(_SHORT, longest - 1)
        lengths = [short, None, (short + longest) // 2][: max(self._most, 2)]
        try:
            items = [made_up(outline, length, seed, self._model) for seed, length in enumerate(lengths)]
            for stays_training in (True, False):
                with without_chance(self._model, stays_training):
                    together = self._gradient(items, joint)
                    alone = [self._gradient([item], joint) for item in items]
                    if self._agree(together, alone):
                        return True
                    if self._agree(self._gradient(items, joint), [together]):  # So it was no matter of chance.
                        break
        except MixedLosses:
            if joint != "packed":  # Such a loss means nothing on one item.
                raise
        except Exception:  # The model may take neither made-up values nor this batch.
            pass
        return False

    def _agree(self, whole: Tensor, parts: list[Tensor]) -> bool:
        squares = torch.stack([whole - sum(parts), *parts]).square().sum(1)
        error, *sizes = torch.tensor(gather(squares.tolist(), self._ranks), device="cpu").sum(0).sqrt().tolist()
        return error < self._rounding * max(sizes)
