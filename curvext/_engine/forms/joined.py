"""Gradients of a parameter with several uses. The uses are added up before anything is squared."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.head import HeadForm
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.kernels.memory import Scratch
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.sliced import Sliced


class Joined(Form):
    """Uses whose forms cannot be joined into one."""

    def __init__(self, parts: Sequence[Form]) -> None:
        first = parts[0]
        super().__init__(first.columns, first.n, first.shape, first.device)
        self.parts = parts
        self.footprint = max(part.footprint for part in parts)
        self.is_quick_to_multiply = first.is_quick_to_multiply
        self.calls_nodes = max(part.calls_nodes for part in parts)

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        first, *others = self.parts
        block = first.block(columns, samples, scratch)
        if not isinstance(first, Outer | Indexed | HeadForm):  # It may be a view of something that must stay as it is.
            block = block.clone()
        return reduce(lambda block, part: part.add_to(block, columns, samples), others, block)

    def reshaped(self, shape: Sequence[int]) -> "Joined":
        return Joined([part.reshaped(shape) for part in self.parts])

    def transposed(self) -> Form:
        return Joined([part.transposed() for part in self.parts])

    @property
    def held(self) -> int:
        return sum(part.held for part in self.parts)

    def scaled(self, factor: Tensor) -> Form:
        return Joined([part.scaled(factor) for part in self.parts])

    def only(self, kept: Tensor) -> Form:
        return Joined([part.only(kept) for part in self.parts])

    def rows(self, span: slice) -> Form | None:
        parts = [part.rows(span) for part in self.parts]
        return Joined(parts) if all(parts) else None  # type: ignore[arg-type]

    def picked(self, samples: Sequence[int]) -> Form:
        return Joined([part.picked(samples) for part in self.parts])

    def total(self, weights: Tensor | None = None) -> Tensor | None:
        if not all(isinstance(part, Outer | Indexed | HeadForm) for part in self.parts):
            return None
        return reduce(Tensor.add_, (part.total(weights) for part in self.parts))  # type: ignore[arg-type,misc]

    def norms_by_grams(self) -> tuple[Tensor, Tensor] | None:
        match self.parts:
            case [Outer() as head, Indexed() as table] if head.matrix == table.matrix:
                if (found := head.norms_by_grams()) is not None:
                    own = table.norms()
                    return found[0] + own + 2 * table.inner(head), found[1] + own
        return None


def join(forms: Sequence[Form]) -> Form:
    """Return the form of the sum. Like forms are joined along their positions, so they keep their shortcuts."""
    if len(forms) == 1:
        return forms[0]
    alike = defaultdict(list)
    for form in forms:
        for part in form.parts if isinstance(form, Joined) else [form]:
            alike[_likeness(part)].append(part)
    parts = sorted(map(_join_alike, alike.values()), key=lambda part: isinstance(part, Indexed))
    return parts[0] if len(parts) == 1 else Joined(parts)


def _likeness(form: Form) -> object:
    if isinstance(form, Outer | Indexed):
        return isinstance(form, Outer), form.matrix, form.inputs_first
    if isinstance(form, Sliced):
        return Sliced, form.stored
    return Dense if isinstance(form, Dense) else form


def _join_alike(forms: list) -> Form:
    first = forms[0]
    if len(forms) == 1:
        return first
    if isinstance(first, Dense):
        return Dense(reduce(torch.add, (form.dense() for form in forms)))
    if isinstance(first, Sliced):
        indices = sorted({index for form in forms for index in form.parts})
        parts = {index: join([form.parts[index] for form in forms if index in form.parts]) for index in indices}
        return Sliced(parts, first.stored[0]).reshaped(first.shape)
    fields = ("inputs",) if isinstance(first, Outer) else ("ids", "counted")
    inputs = [torch.cat([getattr(form, field) for form in forms], 1) for field in fields]
    joined = first.like(torch.cat([form.outputs for form in forms], 2), *inputs)
    joined.counts = sum(form.counts for form in forms)
    joined.is_paired = all(form.is_paired for form in forms)
    joined.segments = sum((form.segments or ((form.origin, form.positions),) for form in forms), ())
    return joined
