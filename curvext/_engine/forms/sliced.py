"""Gradients of a stack of weights, such as fused experts, of which each slice has a form of its own."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.memory import Scratch
from curvext._engine.forms.kernels.squares import squared_lengths


class Sliced(Form):
    """`parts` has the form of each slice along the first axis that is not zero."""

    def __init__(self, parts: Mapping[int, Form], count: int) -> None:
        first = next(iter(parts.values()))
        super().__init__(first.columns, first.n, (count, *first.shape), first.device)
        self.parts, self.stored = parts, self.shape
        self.calls_nodes = max(part.calls_nodes for part in parts.values())

    def each(self, change: Callable[[Form], Form]) -> "Sliced":
        return Sliced({index: change(part) for index, part in self.parts.items()}, self.stored[0])

    @property
    def held(self) -> int:
        return sum(part.held for part in self.parts.values())

    def scaled(self, factor: Tensor) -> Form:
        return self.each(lambda part: part.scaled(factor)).reshaped(self.shape)

    def only(self, kept: Tensor) -> Form:
        return self.each(lambda part: part.only(kept)).reshaped(self.shape)

    def picked(self, samples: Sequence[int]) -> Form:
        return self.each(lambda part: part.picked(samples)).reshaped(self.shape)

    def _stacked(self, slices: Mapping[int, Tensor], axis: int) -> Tensor:
        zeros = torch.zeros_like(next(iter(slices.values()))) if len(slices) < self.stored[0] else None
        return torch.stack([slices.get(index, zeros) for index in range(self.stored[0])], axis)  # type: ignore[arg-type]

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        block = self._stacked({index: part.block(columns, samples, Scratch()) for index, part in self.parts.items()}, 2)
        return block.view(*block.shape[:2], *self.shape)

    def write(self, out: Tensor) -> bool:
        if torch.is_grad_enabled():
            return False
        scratch = Scratch()
        for index, place in enumerate(out.view(self.columns, self.n, *self.stored).unbind(2)):
            if index not in self.parts:
                place.zero_()
                continue
            for columns, samples, block in self.parts[index].blocks(scratch):
                place[columns, samples] = block
        return True

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        totals = {index: part.total(weights) for index, part in self.parts.items()}
        return None if any(total is None for total in totals.values()) else self._stacked(totals, 0).view(self.shape)  # type: ignore[arg-type]

    def norms_by_grams(self) -> tuple[Tensor, Tensor]:
        norms, scales = zip(*(part.norms_by_grams() or (_plain_norms(part),) * 2 for part in self.parts.values()))
        return torch.stack(norms).sum(0), torch.stack(scales).sum(0)


def _plain_norms(form: Form) -> Tensor:
    if (norms := form.norms()) is not None:
        return norms
    return torch.cat([squared_lengths(block[0].flatten(1)) for *_, block in form.blocks(Scratch())])
