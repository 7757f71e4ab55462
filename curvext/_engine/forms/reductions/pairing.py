"""Two Kronecker factors for a weight whose uses do not all have their cotangents on one side.

Each use counts as further positions, with a vector l along the weight's rows and r along its columns. Which of them
carries the loss's scale differs from use to use, so each position is weighted by the length of its other side:
Σ |r|² llᵀ and Σ |l|² rrᵀ / Σ |l|²|r|². These match both partial traces of Σ llᵀ ⊗ rrᵀ.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from curvext._engine.forms.base import Form
from curvext._engine.forms.head import HeadForm
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.joined import Joined
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.kernels.squares import squared_lengths
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.sliced import Sliced

LONGEST_SIDE = 4096  # A vocabulary, or the rows of all experts, would take minutes to decompose.


class _Band(NamedTuple):
    """A use that fills the weight's rows from `start` on."""

    form: Form
    start: int
    height: int  # Of the whole weight.


def _pieces(form: Form) -> Iterator[_Band]:
    for part in form.parts if isinstance(form, Joined) else [form]:
        if not isinstance(part, Sliced):
            yield _Band(part, 0, getattr(part, "matrix", (0,))[0])
            continue
        for index, each in part.parts.items():
            yield from (_Band(p.form, index * p.height + p.start, part.stored[0] * p.height) for p in _pieces(each))


def sides_of(form: Form) -> tuple[int, int] | None:
    """Return the widths of the pair, if all uses are outer products that split the weight in one way."""
    pieces = list(_pieces(form))
    is_factored = len(form.shape) > 1 and all(isinstance(piece.form, Outer | Indexed | HeadForm) for piece in pieces)
    heights = {piece.height for piece in pieces}
    return (height := heights.pop(), form.size // height) if is_factored and len(heights) == 1 and form.size else None


class Pair:
    """The running factors of one weight. `trace` is what the second is to be divided by."""

    def __init__(self, widths: tuple[int, int], longest: int, like: Tensor) -> None:
        self.left, self.right = (like.new_zeros([width] * (1 if width > longest else 2)) for width in widths)
        self.trace = like.new_zeros(())

    def add(self, form: Form, sign: int) -> None:
        uses = ((p.form.pieces() if isinstance(p.form, HeadForm) else [p.form], p.start) for p in _pieces(form))
        for part, start in ((part, start) for parts, start in uses for part in parts):
            if isinstance(part, Indexed):
                weights = squared_lengths(part.outputs).sum(0)
                diagonal = self.left if self.left.ndim == 1 else self.left.diagonal()
                diagonal.index_add_(0, start + part.ids.flatten(), weights.flatten().to(diagonal.dtype), alpha=sign)
                _add(self.right, 0, part.outputs, sign)
            elif isinstance(part, Outer):
                of_outputs, of_inputs = squared_lengths(part.outputs).sum(0), squared_lengths(part.inputs)
                sides = part.outputs * of_inputs.sqrt()[..., None], part.inputs * of_outputs.sqrt()[..., None]
                left, right = part.ordered(*sides)
                _add(self.left, start, left, sign)
                _add(self.right, 0, right, sign)
                weights = of_outputs * of_inputs
            self.trace = self.trace + sign * weights.sum()

    def factors(self) -> list[Tensor]:
        return [self.left, self.right / torch.where(self.trace == 0, 1, self.trace)]


def _add(total: Tensor, start: int, vectors: Tensor, sign: int) -> None:
    span = slice(start, start + vectors.shape[-1])
    moment = (
        Moment(vectors.shape[-1], total.ndim == 1).add_rows(vectors.flatten(0, -2), sign) if vectors.numel() else None
    )
    if moment:
        total[(span,) * total.ndim] += moment.result()
