"""Per-sample gradients through any operation, by running its own derivative on each sample's cotangent."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.nodes import signed
from curvext._engine.base.torch.tensors import as_real
from curvext._engine.forms.base import Dense, Form, Lazy, Rearranged
from curvext._engine.forms.kernels.memory import Scratch, chunk_size
from curvext._engine.forms.sliced import Sliced
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.graph.sweep import vjp
from curvext._engine.plan.rules.rule import find_rule
from curvext._engine.samples.owners import Owners
from curvext._engine.samples.rows import Rows

_DEEPEST_LAZY = 8  # Each level may call the one below it twice.


def masked(op: LiveOp, slot: int, cotangents: Cotangents, layouts: Sequence[Owners | None], n: int) -> Form | None:
    """The slow path: one call of the node per sample, with the other samples' cotangents set to zero."""

    def own_part(cotangent: Tensor, owners: Owners) -> Form:
        ids = owners.tensor(cotangent.device)

        def block(columns: slice, samples: slice, scratch: Scratch) -> Tensor:
            chosen = torch.arange(n, device=ids.device)[samples].view(-1, *[1] * ids.ndim)
            return torch.where(ids == chosen, cotangent[columns, None], 0)

        return Lazy(Form(len(cotangent), n, (), cotangent.device), cotangent.shape[1:], block)

    parts = [None if c is None or not owners else own_part(c, owners) for c, owners in zip(cotangents, layouts)]
    return _pulled(op, slot, parts) if any(parts) else None


def through_shared(op: LiveOp, slot: int, forms: Sequence[Form | None]) -> Form:
    """Return the form of an input of an operation that all samples share, from the forms of its outputs."""
    form, shape = forms[0], op.input(slot).shape
    if op.kind == kinds.UNBIND and len(shape) > 2 and op.axes("dim", len(shape)) == (0,):
        return Sliced({index: part for index, part in enumerate(forms) if part}, shape[0])
    if form is None:
        return _pulled(op, slot, forms)
    if (order := kept_order(op)) is not None:
        if order == sorted(order):
            return form.reshaped(shape)
        return form.reshaped(tuple(op.shape[axis] for axis in _matrix_axes(op))).transposed().reshaped(shape)
    if op.kind == kinds.SELECT and len(shape) > 2 and op.axes("dim", len(shape)) == (0,):
        return Sliced({signed(op.options["index"]) % shape[0]: form}, shape[0])
    if (
        isinstance(form, Sliced)
        and form.shape == form.stored
        and op.kind in kinds.REORDER
        and op.permutation() == (0, 2, 1)
    ):
        return form.each(lambda part: part.transposed())
    if op.kind == kinds.VIEW_AS_COMPLEX:
        return Rearranged(form, shape, as_real)
    if op.kind in kinds.REORDER:
        back = [2 + op.permutation().index(axis) for axis in range(len(shape))]
        return Rearranged(form, shape, lambda block: block.permute(0, 1, *back))
    rule = find_rule(op, slot)
    if (
        rule
        and rule.factored
        and not rule.reads_all_outputs
        and (axes := rule.row_axes(op, slot)) is not None
        and _is_weight(op, slot, form)
    ):
        form = rule.form(op, slot, form.dense(), Rows(form.n, op.shape, axes))
        form.origin = op.op
        return form
    return _pulled(op, slot, forms)


def kept_order(op: Op) -> list[int] | None:
    """For an operation that keeps a form's structure: the order of the axes that count."""
    if op.kind in kinds.RESHAPE or (op.kind == kinds.CAST and op.dtypes[0].is_complex == op.reads_complex):
        return []
    if op.kind not in kinds.REORDER:
        return None
    order = [op.permutation()[axis] for axis in _matrix_axes(op)]
    return order if len(order) == 2 or order == sorted(order) else None


def _matrix_axes(op: Op) -> list[int]:
    """Return the axes that count: both of a matrix, and otherwise those that are longer than one."""
    return [axis for axis, size in enumerate(op.shape) if size != 1 or len(op.shape) == 2]


def _is_weight(op: Op, slot: int, form: Form) -> bool:
    """Tell a layer on shared rows from a product that builds a large weight, whose gradients should stay lazy."""
    return isinstance(form, Dense) or form.n * form.footprint <= chunk_size(form.device)


def _pulled(op: LiveOp, slot: int, forms: Sequence[Form | None]) -> Form:
    given, edge = [form for form in forms if form], op.input(slot)

    def block(columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        blocks = [form.block(columns, samples, Scratch()) if form else None for form in forms]
        like = next(block for block in blocks if block is not None)
        (pulled,) = vjp(op, [None if block is None else block.flatten(0, 1) for block in blocks], [slot])
        return like.new_zeros(*like.shape[:2], *edge.shape) if pulled is None else pulled.unflatten(0, like.shape[:2])

    form = Lazy(given[0], edge.shape, block, 1 + max(form.calls_nodes for form in given))
    form.device = edge.op.device
    form.footprint = max(form.footprint, *(prod(source.shape) for source in op.inputs if source))
    is_small = form.columns * form.n * form.footprint <= chunk_size(form.device)
    return form.settled() if is_small or form.calls_nodes > _DEEPEST_LAZY else form
