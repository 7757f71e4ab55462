"""Per-sample values in the eigenbasis of their parameter's block. An outer product stays one."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine import (
    Accumulator,
    ColumnRange,
    Convolution,
    Dense,
    Form,
    Indexed,
    Joined,
    Lazy,
    Outer,
    Reduction,
    Run,
    Scratch,
    Source,
    matmul,
)
from curvext.kronecker._algebra import EigenBlock
from curvext.kronecker._scope import Scope, join_bias


class Rotation:
    """A reduction of Qᵀg for each scope, in one run."""

    def __init__(self, run: Run, source: Source, scopes: Iterable[Scope], kind: type[Reduction], *options: Any) -> None:
        by_parameter = {id(parameter): scope for scope in scopes for parameter in scope.parameters}
        self._scopes = [by_parameter[id(parameter)] for parameter in run.parameters]
        self._request, self._unread = (kind, options), Counter(scope.name for scope in self._scopes)
        self._accumulators: dict[str, Accumulator] = {}
        self._waiting: dict[str, tuple[ColumnRange, dict[bool, Form]]] = {}  # By whether the form is the bias's.
        for index, (scope, parameter) in enumerate(zip(self._scopes, run.parameters)):
            if parameter is scope.weight:
                accumulator = self._accumulators[scope.name] = Accumulator(parameter, run.state, index)
                accumulator.shape = scope.shape
                accumulator.need(self._request)
        run.need(source, _Relay, self)

    def add(self, index: int, parameter: Tensor, form: Form, place: ColumnRange) -> None:
        scope = self._scopes[index]
        if scope.bias is None:
            self._accumulators[scope.name].add(_rotate(form, scope.block), place)
            return
        if scope.name in self._waiting and self._waiting[scope.name][0] != place:
            self._flush(scope)
        _, forms = self._waiting.setdefault(scope.name, (place, {}))
        forms[parameter is scope.bias] = form.settled()
        if len(forms) == 2:
            self._flush(scope)

    def _flush(self, scope: Scope) -> None:
        place, forms = self._waiting.pop(scope.name)
        self._accumulators[scope.name].add(_rotate(_join(scope, forms.get(False), forms.get(True)), scope.block), place)

    def finished(self, index: int) -> Iterator[tuple[Scope, Tensor]]:
        """Note that a parameter is final. If it was the last of its scope, yield that with its result."""
        scope = self._scopes[index]
        self._unread[scope.name] -= 1
        if not self._unread[scope.name]:
            if scope.name in self._waiting:
                self._flush(scope)
            yield scope, self._accumulators.pop(scope.name).reductions[self._request].result()


class _Relay(Reduction):
    """Passes the forms on to a rotation."""

    def __init__(self, accumulator: Accumulator, rotation: Rotation) -> None:
        super().__init__(accumulator)
        self._rotation, self.result_shape = rotation, (0,)

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        self._rotation.add(self.index, self.parameter, form, place)
        return True


def _join(scope: Scope, weight: Form | None, bias: Form | None) -> Form:
    """Return the form of the weight with its bias. None stands for zeros."""
    axis, like = scope.input_axis, weight or bias
    assert like is not None
    matrix = tuple(size - (place == axis) for place, size in enumerate(scope.shape))
    weight = weight and _unfolded(weight, scope.block)
    if bias and isinstance(weight, Outer) and weight.matrix == matrix and weight.inputs_first == (axis == 0):
        outputs, inputs = weight.outputs, F.pad(weight.inputs, (0, 1), value=1)
        # Unless both have the very same cotangents, the bias's gradient becomes one more position.
        if not (weight.positions == 1 and isinstance(bias, Dense) and bias.values.data_ptr() == outputs.data_ptr()):
            outputs = torch.cat([outputs, bias.dense()[:, :, None].to(outputs.dtype)], 2)
            inputs = F.pad(weight.inputs, (0, 1, 0, 1))
            inputs[:, -1, -1] = 1
        return Outer(outputs, inputs, weight.counts, weight.inputs_first)

    def block(columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        weights = None if weight is None else weight.block(columns, samples, scratch)
        biases = None if bias is None else bias.block(columns, samples, Scratch())
        present = biases if weights is None else weights
        assert present is not None
        leading = present.shape[:2]
        weights = present.new_zeros(*leading, *matrix) if weights is None else weights.reshape(*leading, *matrix)
        return join_bias(weights, present.new_zeros(*leading, matrix[1 - axis]) if biases is None else biases, axis)

    return Lazy(like, scope.shape, block)


def _rotate(form: Form, block: EigenBlock | None) -> Form:
    """Return the form of Qᵀg."""
    if block is None or all(basis is None for basis in block.bases):
        return form
    form = _unfolded(form, block)
    parts = form.parts if isinstance(form, Joined) else [form]
    if all(_rotates_by_sides(part, block) for part in parts):
        rotated = [_rotate_sides(part, block) for part in parts]  # type: ignore[arg-type]
        return Joined(rotated) if len(rotated) > 1 else rotated[0]
    return form.mapped(form.shape, lambda values: block.to_eigenbasis(values.flatten(0, 1)).view_as(values))


def _sides_are_cheaper(positions: int, block: EigenBlock) -> bool:
    """A side costs its basis for each position, and the whole gradient costs it for each entry of the other side."""
    sizes = [0 if basis is None else len(basis) for basis in block.bases]
    return len(sizes) == 2 and positions * sum(size**2 for size in sizes) <= block.eigenvalues.numel() * sum(sizes)


def _unfolded(form: Form, block: EigenBlock | None) -> Form:
    """Return a convolution on few pixels as the outer products with its patches."""
    if not isinstance(form, Convolution) or form.geometry.groups > 1 or form.inputs_first or form.shape != form.kernel:
        return form
    if block is None or not _sides_are_cheaper(form.positions, block):
        return form
    maps, patches = form.operands(slice(None), slice(None), Scratch())
    return Outer(maps[:, :, 0].mT, patches[0, :, 0], form.counts).reshaped(form.shape)


def _rotates_by_sides(form: Form, block: EigenBlock) -> bool:
    if not isinstance(form, Outer | Indexed) or form.matrix != block.eigenvalues.shape:
        return False
    return block.bases[0] is None if isinstance(form, Indexed) else _sides_are_cheaper(form.positions, block)


def _rotate_sides(form: Outer | Indexed, block: EigenBlock) -> Form:
    for_outputs, for_inputs = block.bases[::-1] if form.inputs_first else block.bases
    if isinstance(form, Indexed):
        return form.like(_times(form.outputs, for_outputs), form.ids, form.counted)
    return form.like(_times(form.outputs, for_outputs), _times(form.inputs, for_inputs))


def _times(vectors: Tensor, basis: Tensor | None) -> Tensor:
    if basis is None:
        return vectors
    dtype = torch.promote_types(vectors.dtype, basis.dtype)
    return matmul(vectors.flatten(0, -2).to(dtype), basis.to(dtype)).view(vectors.shape)
