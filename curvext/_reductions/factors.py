"""Kronecker factors of Σ ggᵀ."""

from collections.abc import Hashable, Sequence
from functools import reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._forms.base import Dense, Form
from curvext._forms.factored import Factored
from curvext._forms.joined import Joined
from curvext._forms.outer import Outer
from curvext._forms.sides import Side
from curvext._kernels.memory import Scratch, clone
from curvext._kernels.moment import Moment
from curvext._reductions.statistics import Squares
from curvext._reductions.tally import Place, Reduction, Tally

MAX_DIM = 16384
_CAPPED = (
    "A Kronecker factor longer than max_dim is kept as its diagonal, for {}. Raise max_dim to get the whole matrix."
)


def factored_parts(form: Form) -> Sequence[Factored] | None:
    """Return the uses of a parameter, if they are all outer products that split it in the same way."""
    parts = form.parts if isinstance(form, Joined) else [form]
    factored = [part for part in parts if isinstance(part, Factored)]
    splits = {(part.inputs_first, *(side.width for side in part.sides()), type(part)) for part in factored}
    return factored if len(form.shape) > 1 and len(factored) == len(parts) and len(splits) == 1 else None


def _position_sums(sides: Sequence[Side]) -> Tensor:
    return reduce(torch.add, (side.sums() for side in sides))


def _add_sums(moment: Moment, sums: Tensor, scale: float) -> None:
    moment.add_rows(sums.flatten(0, -2), scale / sums.shape[-2])


def _counts(parts: Sequence[Factored]) -> np.ndarray:
    return reduce(np.add, (part.counts for part in parts))


def _divisor(parts: Sequence[Factored], approx: str) -> int:
    """Return what A is averaged over. A sample that was routed past the layer has no mean input."""
    counts = _counts(parts)
    return int({"expand": counts.sum(), "reduce": np.count_nonzero(counts), "backpack": len(counts)}[approx])


def _input_factor(parts: Sequence[Factored], approx: str, max_dim: int, scratch: Scratch) -> Tensor:
    sides, scale = [part.sides()[1] for part in parts], 1 / _divisor(parts, approx)
    moment = Moment(sides[0].width, sides[0].always_diagonal or sides[0].width > max_dim)
    if approx == "reduce":
        sums = _position_sums(sides)
        _add_sums(moment, sums / torch.from_numpy(_counts(parts).clip(1)).to(sums).view(-1, 1, 1), scale)
    else:
        for side in sides:
            side.add_to(moment, scale, scratch)
    return moment.result()


class FactorList(list[Tensor]):
    """The factors, with what it takes to merge those of several batches. Users get a plain list."""

    input_factor: int | None = None  # Where A stands, if there is one.
    weight: float = 0  # A is an average with this weight.
    reached = True  # False for the zeros of a parameter that the loss does not reach.


class SharedMoments:
    """The factors of one pass that several results hold.

    Extensions share A, and so do neighbouring layers with one input. Without positions, a bias's block is its
    weight's B.
    """

    def __init__(self, exposed: bool) -> None:
        self._exposed = exposed  # Whether a user's hook may change a result before the pass is over.
        self._outputs: tuple[Hashable, Tensor, Moment] | None = None
        self._by_parameter: dict[Hashable, Tensor] = {}
        self._latest: tuple[Hashable, Sequence[Side], Tensor] | None = None  # The sides keep the key's memory taken.

    def twin(self, form: Form, cotangents: Tensor, moment: Moment) -> Moment | None:
        """Return the moment that another parameter of the same operation already keeps of these cotangents."""
        key = form.origin, cotangents.data_ptr(), moment.width, moment.diagonal
        if form.origin and self._outputs and self._outputs[0] == key:
            return self._outputs[2]
        self._outputs = key, cotangents, moment
        return None

    def factor(
        self, parameter: Tensor, parts: Sequence[Factored], approx: str, max_dim: int, scratch: Scratch
    ) -> Tensor:
        sides = [part.sides()[1] for part in parts]
        name, content = (id(parameter), approx, max_dim), (approx, max_dim, *(side.identity() for side in sides))
        # A factor that carries a graph is not for sharing with one that does not.
        if not torch.is_grad_enabled():
            if name in self._by_parameter:
                return clone(self._by_parameter[name])
            if self._latest and self._latest[0] == content:
                self._by_parameter[name] = self._latest[2]
                return clone(self._latest[2])
        moment = _input_factor(parts, approx, max_dim, scratch)
        self._by_parameter[name], self._latest = moment, (content, sides, moment)
        return clone(moment) if self._exposed else moment


class Factors(Reduction):
    """`[B, A]`, or `[A, B]` for a parameter stored input side first, or else `[block]`, exact."""

    def __init__(self, tally: Tally, approx: str, max_dim: int, shared: SharedMoments) -> None:
        super().__init__(tally)
        self.approx, self.max_dim, self.shared = approx, max_dim, shared
        # The sides that an ordinary layer would have, until a form shows the real ones.
        self.widths = (self.shape[0], prod(self.shape[1:])) if len(self.shape) > 1 else (prod(self.shape),)
        self.is_layer_weight = tally.is_layer_weight
        self.a: Tensor | None = None
        self.b: Moment | None = None  # Or the exact block.
        self.inputs_first, self.is_twin, self.weight = False, False, 0
        self.diagonal: Tally | None = None

    @property
    def bytes(self) -> int:
        widths = self.widths if self.is_layer_weight else [prod(self.shape)]
        return sum(w if w > self.max_dim else w * w for w in widths) * self.dtype.itemsize

    @property
    def lacks_inputs(self) -> bool:  # type: ignore[override]
        return self.b is None and self.diagonal is None

    def shortcut(self, form: Form, place: Place) -> bool:
        if (parts := factored_parts(form)) is None:
            self._add_block(form, place)
            return True
        outputs, inputs = parts[0].sides()
        if outputs.width > self.max_dim or (inputs.width > self.max_dim and not inputs.always_diagonal):
            self.remark = _CAPPED
        if self.a is None:
            self.a = self.shared.factor(self.parameter, parts, self.approx, self.max_dim, self.scratch)
            self.inputs_first = parts[0].inputs_first
            self.weight = _divisor(parts, self.approx)
        if b := self._own_moment(form, outputs.width):
            sides = [part.sides()[0] for part in parts]
            if self.approx == "expand":
                for side in sides:
                    side.add_to(b, place.sign, self.scratch)
            else:
                _add_sums(b, _position_sums(sides), place.sign)
        return True

    def _own_moment(self, form: Form, width: int) -> Moment | None:
        """Return the moment to add the form to, or None if a twin does that."""
        if self.b is None:
            self.b = Moment(width, width > self.max_dim)
            if isinstance(form, Dense) or (isinstance(form, Outer) and form.positions == 1):
                cotangents = form.values if isinstance(form, Dense) else form.outputs
                twin = self.shared.twin(form, cotangents, self.b)
                self.b, self.is_twin = twin or self.b, bool(twin)
        return None if self.is_twin else self.b

    def _add_block(self, form: Form, place: Place) -> None:
        size = prod(self.shape)
        if size <= self.max_dim:
            if moment := self._own_moment(form, size):
                for *_, block in form.blocks(self.scratch):
                    moment.add_rows(block.reshape(block.shape[0] * block.shape[1], size), place.sign)
            return
        if self.diagonal is None:
            self.diagonal, self.remark = Tally(self.parameter, self.n, self.scratch), _CAPPED
            self.diagonal.need(Squares)
        self.diagonal.add(form, place)

    def result(self) -> FactorList:
        if self.diagonal is not None:
            return FactorList([self.diagonal.need(Squares).result().flatten()])
        if self.b is None:
            factors = FactorList(self.zeros(w) if w > self.max_dim else self.zeros(w, w) for w in self.widths)
            factors.reached = False
            return factors
        factors = FactorList([(clone(self.b.result()) if self.is_twin else self.b.result()).to(self.dtype)])
        if self.a is not None:
            factors.input_factor, factors.weight = 0 if self.inputs_first else 1, self.weight
            factors.insert(factors.input_factor, self.a.to(self.dtype))
        return factors
