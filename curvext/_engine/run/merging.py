"""What a merger is."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from curvext._engine.base.placement import LOCAL, Placement
from curvext._engine.base.ranks import Group
from curvext._engine.run.run import Reader, Run

Parameters = Mapping[str, Tensor]
Adder = Callable[[str, int], None]  # Takes in the result of a parameter, given its name and its index in the run.


class Merger:
    """One extension's running result, on one rank.

    The whole loss is Σ (weight / divisor) · batch loss, and the divisor is known only at the end.

    Attributes:
        extension: What it is for, if that is an extension.
        placement: For a sharded model, it keeps the sums in the parameters' shapes, under `key`.
    """

    placement: Placement = LOCAL
    key: Hashable = None

    def __init__(self, extension: Any, parameters: Parameters, group: Group) -> None:
        self.extension, self.parameters, self.group = extension, parameters, group

    def request(self, run: Run, weight: float) -> Adder | None:
        """Ask a batch's run for what is needed. A batch of weight 0 has samples, but its loss may be NaN."""
        raise NotImplementedError

    def second_try(self, divisor: float) -> "Merger | None":
        """Return a merger for another pass, if this one had to guess at totals and was wrong. All ranks agree."""
        return None

    def finish(self, divisor: float) -> dict:
        """Return each parameter's result over all ranks, which must all call this."""
        raise NotImplementedError

    def zeros(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        parameter = self.parameters[name]
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        device = self.placement.device or parameter.device
        return torch.zeros(parameter.shape if shape is None else tuple(shape), dtype=dtype, device=device)


def over_ranks(merger: Merger, run: Run) -> Reader:
    """For one pass on a sharded model: return the reader of the merger's results."""
    merger.placement, merger.key, names = run.graph.placement, merger.extension.savefield, run.graph.names
    add = merger.request(run, 1.0)

    @cache
    def merged() -> dict:
        for index, name in enumerate(names):
            if add:
                add(name, index)
        return merger.finish(1.0)

    return lambda index: merged()[names[index]]
