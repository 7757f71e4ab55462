"""Kronecker factors of Σ ggᵀ."""

from collections.abc import Hashable, Sequence
from functools import reduce
from math import prod

import torch
from torch import Tensor

from curvext._forms.base import Form
from curvext._forms.joined import Sum
from curvext._forms.moment import Moment
from curvext._forms.outer import Factored
from curvext._forms.reductions import Squares
from curvext._forms.sides import Side
from curvext._forms.tally import Place, Reduction, Tally
from curvext._memory import Scratch


def factored_parts(form: Form) -> Sequence[Factored] | None:
    """Return the uses of a parameter, if they are all outer products that split it in the same way."""
    parts = form.parts if isinstance(form, Sum) else [form]
    factored = [part for part in parts if isinstance(part, Factored)]
    splits = {(part.inputs_first, *(side.width for side in part.sides()), type(part)) for part in factored}
    return factored if len(form.shape) > 1 and len(factored) == len(parts) and len(splits) == 1 else None


def _add_sides(moment: Moment, sides: Sequence[Side], sum_positions: bool, scale: float, scratch: Scratch) -> Moment:
    if sum_positions:
        sums = reduce(torch.add, (side.sums() for side in sides))
        return moment.add_rows(sums.flatten(0, -2), scale / sums.shape[-2])
    for side in sides:
        side.add_to(moment, scale, scratch)
    return moment


class FactorList(list[Tensor]):
    """The factors, with what it takes to merge those of several batches. It is copied and pickled as a plain list."""

    input_factor: int | None = None  # Where A stands, if there is one.
    weight: float = 0  # A is an average with this weight.
    reached = True  # False for the zeros of a parameter that the loss does not reach.

    def __reduce__(self) -> tuple:
        return list, (), None, iter(self)


class InputMoments:
    """The factors A of one pass. Extensions share them, and so do neighbouring layers with one input."""

    def __init__(self) -> None:
        self._by_parameter: dict[Hashable, Tensor] = {}
        self._latest: tuple[Hashable, Sequence[Side], Tensor] | None = None  # The sides keep the key's memory taken.

    def factor(
        self, parameter: Tensor, parts: Sequence[Factored], approx: str, max_dim: int, scratch: Scratch
    ) -> Tensor:
        sides = [part.sides()[1] for part in parts]
        name, content = (id(parameter), approx, max_dim), (approx, max_dim, *(side.identity() for side in sides))
        # A factor that carries a graph is not for sharing with one that does not.
        if not torch.is_grad_enabled():
            if name in self._by_parameter:
                return self._by_parameter[name].clone()
            if self._latest and self._latest[0] == content:
                self._by_parameter[name] = self._latest[2]
                return self._latest[2].clone()
        n, rows = parts[0].n, sum(part.rows for part in parts)
        divisor = {"expand": rows, "reduce": rows**2 / n, "backpack": n}[approx]
        empty = Moment(sides[0].width, sides[0].always_diagonal or sides[0].width > max_dim)
        moment = _add_sides(empty, sides, approx == "reduce", 1 / divisor, scratch).result()
        self._by_parameter[name], self._latest = moment, (content, sides, moment)
        return moment


class Factors(Reduction):
    """`[B, A]`, or `[A, B]` for a parameter stored input side first, or else `[block]`, exact."""

    def __init__(self, tally: Tally, approx: str, max_dim: int, inputs: InputMoments) -> None:
        super().__init__(tally)
        self.approx, self.max_dim, self.inputs = approx, max_dim, inputs
        # The sides that an ordinary layer would have, until a form shows the real ones.
        self.widths = (self.shape[0], prod(self.shape[1:])) if len(self.shape) > 1 else (prod(self.shape),)
        self.a: Tensor | None = None
        self.b: Moment | None = None  # Or the exact block.
        self.inputs_first, self.weight = False, 0
        self.diagonal: Tally | None = None
        self.capped = False  # Whether `max_dim` turned a factor into a diagonal.

    @property
    def bytes(self) -> int:
        return sum(w if w > self.max_dim else w * w for w in self.widths) * self.dtype.itemsize

    def shortcut(self, form: Form, place: Place) -> bool:
        if (parts := factored_parts(form)) is None:
            self._add_block(form, place)
            return True
        outputs, inputs = parts[0].sides()
        self.capped = outputs.width > self.max_dim or (inputs.width > self.max_dim and not inputs.always_diagonal)
        if self.a is None:
            self.a = self.inputs.factor(self.parameter, parts, self.approx, self.max_dim, self.scratch)
            self.inputs_first = parts[0].inputs_first
            self.weight = sum(part.rows for part in parts) if self.approx == "expand" else self.n
        self.b = self.b or Moment(outputs.width, outputs.width > self.max_dim)
        _add_sides(self.b, [part.sides()[0] for part in parts], self.approx != "expand", place.sign, self.scratch)
        return True

    def _add_block(self, form: Form, place: Place) -> None:
        size = prod(self.shape)
        if size <= self.max_dim:
            self.b = self.b or Moment(size)
            for *_, block in form.blocks(self.scratch):
                self.b.add_rows(block.reshape(block.shape[0] * block.shape[1], size), place.sign)
            return
        if self.diagonal is None:
            self.diagonal, self.capped = Tally(self.parameter, self.n, self.scratch), True
            self.diagonal.need(Squares)
        self.diagonal.add(form, place)

    def result(self) -> FactorList:
        if self.diagonal is not None:
            return FactorList([self.diagonal.need(Squares).result().flatten()])
        if self.b is None:
            factors = FactorList(self.zeros(w) if w > self.max_dim else self.zeros(w, w) for w in self.widths)
            factors.reached = False
            return factors
        factors = FactorList([self.b.result().to(self.dtype)])
        if self.a is not None:
            factors.input_factor, factors.weight = 0 if self.inputs_first else 1, self.weight
            factors.insert(factors.input_factor, self.a.to(self.dtype))
        return factors
