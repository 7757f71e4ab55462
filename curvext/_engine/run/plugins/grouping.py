"""Small layers that are alike, taken as one layer that has all their samples.

In a deep model the cost of such a layer is that of launching its operations, and a group launches them once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvext._engine.base.torch.nodes import saved
from curvext._engine.curvature.sources import SampledRoot
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.matmul import product
from curvext._engine.forms.kernels.memory import chunk_size, spans
from curvext._engine.forms.kernels.squares import squared_lengths, sum_of_squares
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import ColumnRange, Reduction
from curvext._engine.forms.reductions.clipping import HeldGradients
from curvext._engine.forms.reductions.factors import Factors
from curvext._engine.forms.reductions.input_factor import InputFactor
from curvext._engine.forms.reductions.statistics import Norms, Squares, Stack
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.plan.fitting import alike
from curvext._engine.plan.plan import Plan, Use
from curvext._engine.run.stages import Deliver, Finished, SourcePass, Stages, Visits
from curvext._engine.samples.rows import OwnedRows

_FEWEST = 4  # Layers that repay grouping.
_WIDEST_FACTOR = 512
_ROOM_FOR = 16  # A layer is small if this many fit into one chunk of work.


class LayerGroup(NamedTuple):
    """Operations with the same uses.

    Attributes:
        names: Of the saved tensors that the rules read.
        parts: For each use: that of the first operation with the rows of all, and the parameter of each operation.
    """

    ops: Sequence[Op]
    names: Sequence[str]
    parts: list[tuple[Use, list[int]]]


def group_layers(stages: Stages, this: SourcePass) -> Stages:
    has_one_column = this.source.has_one_column or this.source == SampledRoot(1)
    if not has_one_column or not this.may_hold or (this.call.create_graph and not this.is_swept):
        return stages
    accumulators = this.accumulators

    def can_serve(group: LayerGroup) -> bool:
        return all(
            _can_serve(r) for _, indices in group.parts for i in indices for r in accumulators[i].reductions.values()
        )

    if not accumulators or not (groups := list(filter(can_serve, this.plan.derived(_groups_of)))):
        return stages

    def visits(columns: int, place: ColumnRange, deliver: Deliver) -> Visits:
        found = stages.visits(columns, place, deliver)
        for group in groups:
            waiting = _Waiting(this.graph, group, place, deliver)
            found |= dict.fromkeys(group.ops, waiting.arrive)
        return found

    def deliver(finished: Finished) -> None:
        indices, form, place = finished
        if len(indices) == 1 or form is None:
            stages.deliver(finished)
            return
        gradients = cache(lambda: form.dense().reshape(len(indices), form.n // len(indices), *form.shape))
        for request, first in accumulators[indices[0]].reductions.items():
            _SERVE[type(first)]([accumulators[i].reductions[request] for i in indices], form, gradients, place.sign)

    return Stages(stages.columns, visits, deliver)


def _like_layers(plan: Plan) -> list[list[Op]]:
    def kind_of(op: Op) -> Hashable:
        roles = [(u.slot, u.rule, u.edge.shape, u.is_transposed, u.rows and u.rows.owners) for u in plan.uses[op]]
        return (
            op.kind,
            op.device,
            op.shape,
            *op.dtypes,
            *op.options.values(),
            *roles,
            plan.layout.owners.get(op.outputs[0]),
        )

    ops = (op for op, uses in plan.uses.items() if all(_can_join(use, plan) for use in uses))
    return [each for each in alike(ops, kind_of) if len(each) >= _FEWEST]


def _groups_of(plan: Plan) -> list[LayerGroup]:
    found = []
    for ops in plan.derived(_like_layers, lasts=True):
        most = chunk_size(ops[0].device) // max(_footprint(use, plan.n) for use in plan.uses[ops[0]])
        found += [_group(ops[span], plan) for span in spans(len(ops), most) if most >= _ROOM_FOR]
    return found


def _can_join(use: Use, plan: Plan) -> bool:
    if use.op.dtypes[0].is_complex or not (
        use.rule and use.rows and 0 in use.rows.axes and (use.op, use.slot) in plan.shortcuts
    ):
        return False
    is_plain = len(use.edge.shape) == 1 + use.rule.factored and prod(use.op.shape) * prod(use.edge.shape) > 0
    return is_plain and use.rule.reads_by_row(use.op, use.slot) is not None


def _footprint(use: Use, n: int) -> int:
    assert use.rows is not None
    return max(n * prod(use.edge.shape), n * int(use.rows.counts.max()) * sum(use.edge.shape), prod(use.op.shape))


def _group(ops: Sequence[Op], plan: Plan) -> LayerGroup:
    names: set[str] = set()
    parts = []
    for use in plan.uses[ops[0]]:
        assert use.rule is not None and use.rows is not None
        names.update(use.rule.reads_by_row(use.op, use.slot) or ())
        rows = use.rows.repeated(len(ops), use.op.shape)
        parts.append((use._replace(rows=rows), [plan.shortcuts[op, use.slot][0] for op in ops]))
    return LayerGroup(ops, tuple(names), parts)


class _JoinedOp(LiveOp):
    """The operations of a group as one, whose rows are those of each in turn."""

    def __init__(self, group: LayerGroup, tensors: dict[str, Tensor]) -> None:
        first = group.ops[0]
        shape = len(group.ops) * first.shape[0], *first.shape[1:]
        self.__dict__ = {**vars(first), "shape": shape, "tensors": tensors}

    def saved(self, name: str, *default: Any) -> Any:
        return vars(self)["tensors"][name]


class _Waiting:
    """Holds a group's tensors in a pass of one column, until all have come."""

    def __init__(self, graph: Graph, group: LayerGroup, place: ColumnRange, deliver: Deliver) -> None:
        self._nodes, self._group, self._place, self._deliver = graph.nodes, group, place, deliver
        self._arrived: dict[Op, list[Tensor]] = {}

    def arrive(self, op: Op, cotangents: Cotangents) -> None:
        # A hook further down may change the cotangent in place, if a residual connection shares it.
        tensors = [op.outputs[0].zeros(1) if cotangents[0] is None else cotangents[0].clone()]
        for name in self._group.names:
            tensors.append(saved(self._nodes[op.number], name).to_dense())
        self._arrived[op] = tensors
        if len(self._arrived) == len(self._group.ops):
            self._send()

    def _send(self) -> None:
        group = self._group
        cotangents, *tensors = zip(*map(self._arrived.pop, group.ops))
        cotangent = torch.cat(cotangents, 1)
        op = _JoinedOp(group, dict(zip(group.names, map(torch.cat, tensors))))
        for use, indices in group.parts:
            assert use.rule is not None and isinstance(use.rows, OwnedRows)
            form = use.rule.form(op, use.slot, cotangent, use.rows)
            self._deliver(Finished(indices, form.transposed() if use.is_transposed else form, self._place))


# Each serves the reductions of L parameters from their joint form, or from its gradients `[L, N, *shape]`.
Gradients = Callable[[], Tensor]


def _norms(members: list[Norms], form: Form, gradients: Gradients, sign: int) -> None:
    for member, norms in zip(members, squared_lengths(gradients().flatten(2)).unbind()):
        member.value = norms


def _squares(members: list[Squares], form: Form, gradients: Gradients, sign: int) -> None:
    for member, own in zip(members, sum_of_squares(gradients(), (1,)).unbind()):
        member.accumulate(own, sign)


def _stacks(members: list[Stack], form: Form, gradients: Gradients, sign: int) -> None:
    for member, own in zip(members, gradients().to(members[0].dtype).contiguous()[:, None].unbind()):
        member.value, member.missing = own, ()


def _held(members: list[HeldGradients], form: Form, gradients: Gradients, sign: int) -> None:
    jointly: tuple = gradients().flatten(2), [member.index for member in members], {}
    for member in members:
        member.jointly = jointly


def _factors(members: list[Factors], form: Form, gradients: Gradients, sign: int) -> None:
    def moments(side: Tensor) -> Tensor:
        rows = side.reshape(len(members), -1, side.shape[-1])
        return product(rows.mT, rows)

    for member, b in zip(members, moments(form.outputs if isinstance(form, Outer) else gradients()).unbind()):
        (member.b or member.start_outputs(len(b))).add(b, sign)
    if isinstance(form, Outer) and members[0].a is None:
        count = float(form.counts.sum() // len(members))
        for member, a in zip(members, moments(form.inputs).div_(max(count, 1)).unbind()):
            member.a, member.inputs_first = InputFactor(a, count), form.inputs_first


_SERVE: dict[type, Callable] = {
    Norms: _norms,
    Squares: _squares,
    Stack: _stacks,
    HeldGradients: _held,
    Factors: _factors,
}


def _can_serve(reduction: Reduction) -> bool:
    if type(reduction) is Stack:
        return reduction.result_shape[0] == 1 and reduction.samples is None and not reduction.by_sample
    if type(reduction) is Factors:
        recipe, has_bias = reduction.setting.recipe, reduction.index in reduction.setting.with_bias
        is_plain = recipe.approx == "expand" and recipe.mask is None and not has_bias
        return is_plain and max(reduction.widths) <= min(recipe.max_dim, _WIDEST_FACTOR)
    return type(reduction) in _SERVE
