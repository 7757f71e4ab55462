"""`PrivacyEngine.compile`: the forward pass and the clipped sums of a piece, as one graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from curvext._engine import Batch, Calls, Compiled, Outcome

Sums = dict[Tensor, Tensor]


class CompiledPiece(Compiled[list[Tensor]]):
    """Takes a piece's inputs and targets. The engine's `clip` turns its losses into sums, and `add` keeps those."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        clip: Callable[[Tensor], Sums],
        add: Callable[[Sums], None],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(model, loss_fn, options)
        self._clip, self._add = clip, add
        self._largest = 0

    def _is_worth_compiling(self, samples: int) -> bool:
        """Poisson batches differ in size. Only their full pieces recur."""
        recurs, self._largest = samples == self._largest, max(samples, self._largest)
        return recurs and samples > 0

    def _settings(self) -> list:
        return [self._clip.__self__.max_norm]  # type: ignore[attr-defined]

    @torch.enable_grad()
    def _eagerly(self, batch: Batch, calls: Calls) -> Tensor:
        losses = self._loss_fn(batch.output(self._model), batch.targets)
        self._add(self._clip(losses))
        return losses.detach()

    @torch.enable_grad()
    def _purely(self, batch: Batch, end_of_forward: Callable[[], None]) -> Outcome[list[Tensor]]:
        losses = self._loss_fn(batch.output(self._model), batch.targets)
        end_of_forward()
        sums = self._clip(losses)
        return [losses, *sums.values()], list(sums)

    def _apply(self, tensors: Sequence[Tensor], meaning: list[Tensor]) -> Tensor:
        self._add(dict(zip(meaning, tensors[1:])))
        return tensors[0]
