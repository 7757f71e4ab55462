"""The factor A of a layer's inputs, and the moments that several results of one pass share."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.forms.base import Form
from curvext._engine.forms.factored import Factored
from curvext._engine.forms.kernels.memory import Scratch, clone
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.sides import Side

MAX_DIM = 16384


class FactorOptions(NamedTuple):
    """The options of a Kronecker extension. `mask` gives the flags `[N, T]` of a use's positions that count."""

    approx: str = "expand"
    max_dim: int = MAX_DIM
    mask: Callable[[Factored], Tensor | None] | None = None


class InputFactor(NamedTuple):
    """A, and the count that it is a mean over. With a mask, that stays on the device."""

    matrix: Tensor
    weight: float | Tensor


def position_sums(sides: Sequence[Side]) -> Tensor:
    return reduce(torch.add, (side.sums() for side in sides))


def add_sums(moment: Moment, sums: Tensor, scale: float) -> None:
    moment.add_rows(sums.flatten(0, -2), scale / sums.shape[-2])


def _input_factor(parts: Sequence[Factored], recipe: FactorOptions, with_bias: bool, scratch: Scratch) -> InputFactor:
    masks = [recipe.mask(part) if recipe.mask else None for part in parts]
    sides = [part.sides()[1] if kept is None else part.masked_inputs(kept) for part, kept in zip(parts, masks)]
    counts: np.ndarray | Tensor = reduce(np.add, (part.counts for part in parts))
    if is_masked := any(kept is not None for kept in masks):
        each = (on_device(p.counts, p.device) if kept is None else kept.sum(1) for p, kept in zip(parts, masks))
        counts = reduce(torch.add, each)
    # A sample that was routed past the layer has no mean input.
    count = {"expand": counts.sum(), "reduce": (counts != 0).sum(), "backpack": len(counts)}[recipe.approx]
    scale = 1.0 if is_masked else 1 / max(int(count), 1)
    moment = Moment(sides[0].width, sides[0].always_diagonal or sides[0].width > recipe.max_dim)
    sums = position_sums(sides) if with_bias or recipe.approx == "reduce" else None
    if recipe.approx == "reduce" and sums is not None:
        lengths = counts if isinstance(counts, Tensor) else on_device(counts, sums.device)
        add_sums(moment, sums := sums / lengths.clamp(min=1).view(-1, 1, 1), scale)
    else:
        for side in sides:
            side.add_to(moment, scale, scratch)
    matrix = moment.result()
    if with_bias and sums is not None:
        matrix = _bordered(
            matrix,
            sums.flatten(0, -3).mean(1).sum(0) * scale,
            scale * (count if recipe.approx == "reduce" else counts.sum()),
        )
    if is_masked:
        matrix = matrix / (count.clamp(min=1) if isinstance(count, Tensor) else count)
    return InputFactor(matrix, count if isinstance(count, Tensor) else float(count))


def _bordered(matrix: Tensor, means: Tensor, corner: float | Tensor) -> Tensor:
    """Return the moment of the inputs with a one appended."""
    last = torch.cat([means, means.new_ones(1) * corner])
    if matrix.ndim == 1:
        return torch.cat([matrix, last[-1:]])
    return torch.cat([torch.cat([matrix, means[:, None]], 1), last[None]])


class SharedMoments:
    """The factors of one pass that several results hold.

    Extensions share A, and so do neighbouring layers with one input. Without positions, a bias's block is its
    weight's B.
    """

    def __init__(self, exposed: bool) -> None:
        self._exposed = exposed  # Whether a user's hook may change a result before the pass is over.
        self._outputs: tuple[Hashable, Tensor, Moment] | None = None
        self._by_parameter: dict[Hashable, InputFactor] = {}
        self._latest: tuple[Hashable, Sequence[Side], InputFactor] | None = None  # The sides keep their memory taken.

    def twin(self, form: Form, cotangents: Tensor, moment: Moment) -> Moment | None:
        """Return the moment that another parameter of the same operation already keeps of these cotangents."""
        key = form.origin, cotangents.data_ptr(), moment.width, moment.diagonal
        if form.origin and self._outputs and self._outputs[0] == key:
            return self._outputs[2]
        self._outputs = key, cotangents, moment
        return None

    def factor(
        self, index: int, parts: Sequence[Factored], recipe: FactorOptions, scratch: Scratch, with_bias: bool = False
    ) -> InputFactor:
        sides, options = [part.sides()[1] for part in parts], (*recipe[:2], id(recipe.mask), with_bias)
        name, content = (index, options), (options, *(side.identity() for side in sides))
        # A factor that carries a graph is not for sharing with one that does not.
        known = None if torch.is_grad_enabled() else self._by_parameter.get(name)
        if known is None and self._latest and self._latest[0] == content and not torch.is_grad_enabled():
            known = self._by_parameter[name] = self._latest[2]
        if known is None:
            known = self._by_parameter[name] = _input_factor(parts, recipe, with_bias, scratch)
            self._latest = content, sides, known
            if not self._exposed:
                return known
        return known._replace(matrix=clone(known.matrix))
