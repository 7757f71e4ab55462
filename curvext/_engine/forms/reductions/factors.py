"""Kronecker factors of Σ ggᵀ."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from torch import Tensor

from curvext._engine.base.errors import no_complex, warn
from curvext._engine.base.parameter_set import NONE, ParameterSet
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.factored import Factored
from curvext._engine.forms.joined import Joined
from curvext._engine.forms.kernels.memory import clone
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction
from curvext._engine.forms.reductions.input_factor import (
    FactorOptions,
    InputFactor,
    SharedMoments,
    add_sums,
    position_sums,
)
from curvext._engine.forms.reductions.pairing import LONGEST_SIDE, Pair, sides_of
from curvext._engine.forms.reductions.statistics import Squares

_CAPPED = (
    "A Kronecker factor longer than max_dim is kept as its diagonal, for {}. Raise max_dim to get the whole matrix."
)
_HUGE_BLOCK = 2**26  # Bytes.


def factored_parts(form: Form) -> Sequence[Factored] | None:
    """Return the uses of a parameter, if they are all outer products that split it in the same way."""
    if isinstance(form, Factored):
        return [form] if form.is_paired and len(form.shape) > 1 else None
    parts = form.parts if isinstance(form, Joined) else [form]
    factored = [part for part in parts if isinstance(part, Factored) and part.is_paired]
    splits = {
        (part.inputs_first, *(side.width for side in part.sides()), Outer if isinstance(part, Outer) else type(part))
        for part in factored
    }
    return factored if len(form.shape) > 1 and len(factored) == len(parts) and len(splits) == 1 else None


class FactorList(list[Tensor]):
    """The factors, with what it takes to merge those of several batches. Users get a plain list."""

    input_factor: int | None = None  # Where A stands, if there is one.
    weight: float | Tensor = 0  # A is an average with this weight.
    weight_scales = False  # Whether that grows with a factor on the loss, as the other factor does.
    reached = True  # False for the zeros of a parameter that the loss does not reach.


class FactorSetting(NamedTuple):
    """What the factors of all parameters have in common.

    Attributes:
        indirect: The parameters from which no outer product is to be expected. For estimating sizes.
        pairs: Whether uses that do not fit one outer product get a pair all the same.
        with_bias: The weights whose input gets a one appended.
    """

    recipe: FactorOptions
    shared: SharedMoments
    indirect: ParameterSet
    pairs: bool = False
    with_bias: ParameterSet = NONE


class Factors(Reduction):
    """`[B, A]`, or `[A, B]` for a parameter stored input side first, or else `[block]`, exact."""

    a: InputFactor | None = None
    b: Moment | None = None  # Or the exact block.
    pair: Pair | None = None
    diagonal: Accumulator | None = None
    inputs_first = is_twin = False

    def __init__(self, accumulator: Accumulator, setting: FactorSetting) -> None:
        super().__init__(accumulator)
        if self.parameter.is_complex():
            raise no_complex(self.state.name_of(self.index), "Kronecker factors")
        self.setting, self.max_dim = setting, setting.recipe.max_dim
        # The sides that an ordinary layer would have, until a form shows the real ones.
        self.widths = (self.shape[0], prod(self.shape[1:])) if len(self.shape) > 1 else (prod(self.shape),)

    @property
    def bytes(self) -> int:
        is_block = self.index in self.setting.indirect and not self.setting.pairs
        return (
            sum(w if w > self.max_dim else w * w for w in ([prod(self.shape)] if is_block else self.widths))
            * self.dtype.itemsize
        )

    @property
    def lacks_inputs(self) -> bool:  # type: ignore[override]
        return self.b is None and self.diagonal is None and self.pair is None

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        if (parts := factored_parts(form)) is not None:
            self._add_layer(form, parts, place.sign)
        elif self.setting.pairs and (widths := sides_of(form)):
            self.pair = self.pair or Pair(widths, min(self.max_dim, LONGEST_SIDE), self.zeros())
            self.pair.add(form, place.sign)
        else:
            self._add_block(form, place)
        return True

    def take_inputs(self, parts: Sequence[Factored]) -> None:
        outputs, inputs = parts[0].sides()
        if outputs.width > self.max_dim or (inputs.width > self.max_dim and not inputs.always_diagonal):
            self.remark = _CAPPED
        self.inputs_first = parts[0].inputs_first
        with_bias = self.index in self.setting.with_bias and not (
            self.inputs_first and isinstance(parts[0], Convolution)
        )
        self.a = self.setting.shared.factor(self.index, parts, self.setting.recipe, self.scratch, with_bias)

    def start_outputs(self, width: int) -> Moment:
        self.b = Moment(width, width > self.max_dim)
        self.remark = _CAPPED if self.b.diagonal else self.remark
        return self.b

    def _add_layer(self, form: Form, parts: Sequence[Factored], sign: int) -> None:
        if self.a is None:
            self.take_inputs(parts)
        sides = [part.sides()[0] for part in parts]
        if not (b := self._own_moment(form, sides[0].width)):
            return
        if self.setting.recipe.approx == "expand":
            for side in sides:
                side.add_to(b, sign, self.scratch)
        else:
            add_sums(b, position_sums(sides), sign)

    def _own_moment(self, form: Form, width: int) -> Moment | None:
        """Return the moment to add the form to, or None if a twin does that."""
        if self.b is None:
            self.b = self.start_outputs(width)
            if isinstance(form, Dense) or (isinstance(form, Outer) and form.positions == 1 and width < form.size):
                cotangents = form.values if isinstance(form, Dense) else form.outputs
                twin = self.setting.shared.twin(form, cotangents, self.b)
                self.b, self.is_twin = twin or self.b, bool(twin)
        return None if self.is_twin else self.b

    def _add_block(self, form: Form, place: ColumnRange) -> None:
        if form.size > self.max_dim:
            if self.diagonal is None:
                self.diagonal, self.remark = Accumulator(self.parameter, self.state, self.index), _CAPPED
                self.diagonal.need((Squares, ()))
            self.diagonal.add(form, place)
            return
        if self.b is None and (size := form.size**2 * self.dtype.itemsize) > _HUGE_BLOCK:
            warn(
                f"{self.state.name_of(self.index)} has no pair of Kronecker factors, so it gets one dense block of "
                f"{form.size:,} × {form.size:,}, which takes {size / 1e6:,.0f} MB and much time. Pass pairs=True for "
                f"two factors where its uses allow, or a max_dim below {form.size:,} for the block's diagonal."
            )
        if moment := self._own_moment(form, form.size):
            for *_, block in form.blocks(self.scratch):
                moment.add_rows(block.reshape(block.shape[0] * block.shape[1], form.size), place.sign)

    def result(self) -> FactorList:
        if self.diagonal is not None:
            return FactorList([self.diagonal.need((Squares, ())).result().flatten()])
        if self.pair is not None:
            factors = FactorList(self.pair.factors())
            factors.input_factor, factors.weight, factors.weight_scales = 1, self.pair.trace, True
            return factors
        if self.b is None:
            factors = FactorList(self.zeros(w) if w > self.max_dim else self.zeros(w, w) for w in self.widths)
            factors.reached = False
            return factors
        factors = FactorList([clone(self.b.result()) if self.is_twin else self.b.result()])
        if self.a is not None:
            factors.input_factor, factors.weight = 0 if self.inputs_first else 1, self.a.weight
            factors.insert(factors.input_factor, self.a.matrix)
        factors[:] = [factor if factor.dtype == self.dtype else factor.to(self.dtype) for factor in factors]
        return factors
