"""Making a plan, or refusing."""

from collections import Counter, defaultdict
from math import prod

from curvext._engine.base.errors import InputError, UnsupportedError
from curvext._engine.base.parameter_set import NONE, ParameterSet
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.graph.calls import Communicates
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Edge, Op, Shape, below, reach_of
from curvext._engine.graph.sweep import Step
from curvext._engine.plan.audit import audit
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.mixing import judge_loss
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan, Use
from curvext._engine.plan.reading import STATE_THEM, read_evidence
from curvext._engine.plan.rules.rule import Rule, find_rule
from curvext._engine.plan.rules.user import interior, rehearse
from curvext._engine.samples.layout import Layout, Mixing, Search
from curvext._engine.samples.owners import moved, reshaped
from curvext._engine.samples.rows import OwnedRows
from curvext._engine.samples.sequences import across_sequences

_ALLOW_COUPLING = "or pass allow_coupling=True to extract() to get each sample's share of the gradient at each layer"


class Planner:
    """Makes one plan, or refuses."""

    def __init__(self, graph: ModelGraph, allow_coupling: bool) -> None:
        self._communicating, self.guards = audit(graph), GuardRecorder(graph)
        self.evidence = read_evidence(graph, self.guards)
        self.lasting = GuardRecorder(graph)  # What it is asked does not depend on sizes.
        self.graph, self.n = graph, self.evidence.n
        self.cut = Cut(graph, self.guards)
        self.steps: list[Step] = []
        self.uses: dict[Op, list[Use]] = {}
        self.arrivals: Counter[Op] = Counter()
        self.reused = self.used = NONE
        self.tapped: dict[Op, ParameterSet] = defaultdict(ParameterSet)
        self._interiors = self._closed_interiors()
        penalized, rowwise = below(edge.op for edge in self.cut.penalties), set().union(*self._interiors.values())
        self.search = Search(graph, self.cut.model, self.evidence, penalized, rowwise)
        self.layout = self._find_layout(allow_coupling) if self.n and self.cut.predictions else Layout()
        onward = {}
        for op in self.cut.model:
            if op.reach and op in self.layout.owned:
                self._plan_owned(op)
            elif op in self.arrivals and op.kind != kinds.LEAF:
                onward[op] = op.live_slots[:1] if op.kind == kinds.TAP else op.live_slots
                self.arrivals.update(op.input(slot).op for slot in onward[op])
        self.plan = Plan(
            tuple(self.evidence.offsets), graph.marks.leaves, self.cut, self.layout, self.steps, self.uses, onward,
            dict(self.arrivals), self.used, self.reused, dict(self.tapped),
            self.evidence.assumptions + self.layout.assumptions,
            judge_loss(self.cut, self.layout, self.n, self.guards) ,
        )  # fmt: skip

    def _closed_interiors(self) -> dict[Op, set[Op]]:
        """Return the inside of each tapped layer, unless gradients can also enter it past the tap."""
        found = {op: interior(self.graph, op) for op in self.cut.model if op.kind == kinds.TAP}
        return {
            tap: inside
            for tap, inside in found.items()
            if all(
                op is tap or op in inside or inside.isdisjoint(s for s in op.sources if s.has_data)
                for op in self.graph.ops
            )
        }

    def _find_layout(self, allow_coupling: bool) -> Layout:
        try:
            return self.search.find(self.cut.predictions, allow_coupling)
        except Mixing as mixing:
            raise self._refusal(mixing.op) from None

    def _refusal(self, op: Op | None) -> UnsupportedError:
        if op is not None and op.kind in kinds.BATCH_NORM:
            return UnsupportedError(
                f"Batch norm in training mode mixes the samples in {self.graph.locate(op)}, so none has a gradient "
                f"of its own. Call eval() on it, use GroupNorm, {_ALLOW_COUPLING}."
            )
        if op in self._communicating:
            return Communicates(op)  # type: ignore[arg-type]
        if op is not None and op.has_data:
            return UnsupportedError(
                f"The operation {op} in {self.graph.locate(op)} mixes the samples, so none has a gradient of its own. "
                f"If the input has no batch axis, add one; if that is not axis {self.evidence.batch_dim}, pass "
                f"batch_dim to extend(); if a sample is several rows, {STATE_THEM}. "
                f"Otherwise detach the value that mixes them, {_ALLOW_COUPLING}."
            )
        if (late := self.cut.late or op) is not None:
            names = self.graph.names_in(reach_of(Edge(s, 0) for s in [late, *late.sources] if not s.has_data))
            remedy = (
                "A custom function takes it and returns the reduced loss, as a fused or chunked head does. Use "
                "curvext.linear_cross_entropy, or ordinary operations"
                if late.is_foreign
                else "Apply it to each sample's loss before the reduction"
            )
            return UnsupportedError(
                f"{', '.join(names)} enters {self.graph.locate(late)} where samples can no longer be told apart. "
                f"{remedy}, or leave it out with backward(inputs=...)."
            )
        shapes = " and ".join(str(list(edge.shape)) for edge in self.cut.predictions)
        return InputError(
            f"The predictions {shapes} have no axis for the {self.n} samples of the input. Either the input has no "
            "batch axis (add one, or pass batch_dim to extend()), or the model mixes its samples into one result "
            f"(return one for each sample). If a sample is several rows, {STATE_THEM}."
        )

    def _plan_owned(self, op: Op) -> None:
        live = [slot for slot in op.live_slots if prod(op.input(slot).shape)]
        self.steps.append((op, [slot for slot in live if op.input(slot).op in self.layout.owned]))
        uses = [self._use(op, slot) for slot in live if op.input(slot).op in self.layout.shared]
        if op.kind == kinds.TAP:
            own = [use for use in uses if use.slot and use.rule and op in self._interiors]
            if own:
                self.lasting.ask(rehearse, op)
            for inner in self._interiors.get(op, ()):
                self.tapped[inner] |= reach_of(use.edge for use in own)
            uses = own + [use._replace(rule=None) for use in uses if not use.slot]
        elif op in self.tapped:
            uses = [use for use in uses if use.edge.op.has_data or use.edge.op.reach - self.tapped[op]]
        if uses:
            self.uses[op] = uses
            self.arrivals.update(use.edge.op for use in uses)
            for use in uses:
                self.reused |= self.used & use.edge.op.reach
                self.used |= use.edge.op.reach

    def _use(self, op: Op, slot: int) -> Use:
        rule = find_rule(op, slot)
        if not any(edge in self.layout.owners for edge in op.outputs):
            raise UnsupportedError(
                f"The output of {op} in {self.graph.locate(op)} has no sample axis, so not even allow_coupling can "
                f"share out the gradient of {', '.join(self.graph.names_in(op.input(slot).op.reach))}. Freeze it."
            )
        axes = self._row_axes(rule, op, slot) if rule else None
        if rule and axes is not None and (rows := rows_of(op, rule, axes, self.layout, self.n)):
            return Use(op, slot, rule, rows)
        if op in self._communicating:
            raise Communicates(op)
        return Use(op, slot)

    def _row_axes(self, rule: Rule, op: Op, slot: int) -> Shape | None:
        return self.lasting.ask(_row_axes, rule, op, slot) if rule.reads_node else _row_axes(self.graph, rule, op, slot)


def rows_of(op: Op, rule: Rule, axes: Shape, layout: Layout, n: int) -> OwnedRows | None:
    """Return a layer's rows, if samples differ only along the axes that its rule allows."""
    owners, shape = layout.owners.get(op.outputs[0]), rule.view(op)
    if op.kind == kinds.RECURRENCE and (found := across_sequences(op, list(map(layout.owners.get, op.outputs)))):
        owners = found[0]
    if owners and shape != op.shape:
        owners = reshaped(owners, op.shape, shape)
    if owners and not set(owners.axes) <= set(axes):  # Elements that nobody reads may make it seem so.
        owners = moved(owners, tuple(axis if axis in axes else None for axis in range(len(shape))))
    return OwnedRows(n, shape, axes, owners) if owners else None


def _row_axes(graph: ModelGraph, rule: Rule, op: Op, slot: int) -> Shape | None:
    with KeepRecomputed():
        return rule.row_axes(graph[op], slot)
