"""How each parameter gets its per-sample gradients: the uses that it has in the graph, and a rule for each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

from curvext._engine.base.cache import bytes_in
from curvext._engine.base.errors import InputError, UnsupportedError
from curvext._engine.base.parameter_set import NONE, ParameterSet
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.graph.calls import Communicates
from curvext._engine.graph.guards import Guard, GuardRecorder
from curvext._engine.graph.ops import Edge, Op, Shape, below, reach_of
from curvext._engine.graph.sweep import Step
from curvext._engine.graph.vjps import VJPS
from curvext._engine.plan.audit import audit
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.mixing import Verdict, judge_loss
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.reading import STATE_THEM, read_evidence
from curvext._engine.plan.reuse import recalled
from curvext._engine.plan.rules.general import kept_order
from curvext._engine.plan.rules.rule import Rule, find_rule
from curvext._engine.plan.rules.user import TAP, interior, rehearse
from curvext._engine.samples.evidence import Assumption
from curvext._engine.samples.layout import Layout, Mixing, Search
from curvext._engine.samples.owners import moved, reshaped
from curvext._engine.samples.rows import OwnedRows
from curvext._engine.samples.sequences import across_sequences

T = TypeVar("T")
_ALLOW_COUPLING = "or pass allow_coupling=True to extract() to get each sample's share of the gradient at each layer"


class Use(NamedTuple):
    """A place where something that all samples share enters an operation on samples."""

    op: Op
    slot: int
    rule: Rule | None = None  # None is the slow path.
    rows: OwnedRows | None = None

    @property
    def edge(self) -> Edge:
        return self.op.input(self.slot)

    @property
    def is_transposed(self) -> bool:
        return any(op.kind == kinds.T for op in _on_the_way(self.edge.op))

    @property
    def why_slow(self) -> str:
        if find_rule(self.op, self.slot):
            return f"samples differ along an axis that the rule for {self.op} does not cover"
        return f"no rule covers the operation {self.op}"


def _on_the_way(op: Op) -> list[Op]:
    """Return the operation and those below it, as long as they are casts or transposes of a matrix."""
    is_cast = op.kind == kinds.CAST and op.device == op.sources[0].device and kept_order(op) is not None
    return [op, *_on_the_way(op.sources[0])] if is_cast or (op.kind == kinds.T and len(op.shape) == 2) else [op]


@dataclass(frozen=True)
class Plan:
    """All that is known of a graph before anything is computed. It holds no tensor and no node.

    Attributes:
        sizes: The distinct batch sizes of the model's calls.
        leaves: The index of the parameter at each leaf.
        steps: The way from the predictions down through the operations on samples.
        uses: The uses at each of those operations.
        onward: For each shared operation, the slots that lead on to parameters.
        arrivals: How many forms each shared operation waits for.
        used: The parameters with a use.
        reused: Those with more than one.
        tapped: The operations inside layers whose registered rule is in force, and that layer's parameters.
        doubts: What was assumed of the samples.
        mixing: Whether the loss keeps the samples apart.
    """

    sizes: tuple[int, ...]
    leaves: dict[Op, int]
    cut: Cut
    layout: Layout
    steps: list[Step]
    uses: dict[Op, list[Use]]
    onward: dict[Op, list[int]]
    arrivals: dict[Op, int]
    used: ParameterSet
    reused: ParameterSet
    tapped: dict[Op, ParameterSet]
    doubts: list[Assumption]
    mixing: Verdict
    _derived: dict[Callable, Any] = field(default_factory=dict)

    @property
    def n(self) -> int:
        return sum(self.sizes)

    def require_common_samples(self, quantity: str) -> None:
        if len(self.sizes) > 1:
            raise UnsupportedError(
                f"{quantity} is a per-sample quantity, but the model was called on batches of "
                f"{' and '.join(map(str, self.sizes))} samples. Join them into one batch for a single call, or run a "
                "backward pass for each."
            )

    def derived(self, make: Callable[["Plan"], T]) -> T:
        """Return `make(plan)`, which is worked out once."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    def all_uses(self) -> Iterator[Use]:
        return (use for uses in self.uses.values() for use in uses)

    def parameter_behind(self, use: Use) -> int | None:
        """Return the parameter that a use reads as it is, or through transposes, views and casts alone."""
        op = use.edge.op
        while kept_order(op) is not None:
            op = op.input(0).op
        return self.leaves.get(op)

    @cached_property
    def sole_uses(self) -> dict[int, Use]:
        """For each parameter that one use reads, as it is stored or transposed, that use."""
        found = {}
        for use in self.all_uses():
            *way, last = _on_the_way(use.edge.op)
            index = self.leaves.get(last)
            if index is not None and index not in self.reused and sum(op.kind == kinds.T for op in way) < 2:
                found[index] = use
        return found

    @cached_property
    def shortcuts(self) -> dict[tuple[Op, int], tuple[int, bool]]:
        """For each of those uses, by operation and slot: its parameter, and whether it is transposed."""
        return {(use.op, use.slot): (index, use.is_transposed) for index, use in self.sole_uses.items()}

    @cached_property
    def slow_uses(self) -> list[Use]:
        return [use for use in self.all_uses() if use.rule is None]

    @cached_property
    def calling_nodes(self) -> set[Op]:
        """The operations whose forms may come from calling a node."""

        def calls_node(use: Use) -> bool:
            is_written_out = use.op.kind not in kinds.POINTWISE | {kinds.BADDBMM} or use.op.kind in VJPS
            return use.rule is None or self.parameter_behind(use) is None or not is_written_out

        return {use.op for use in self.all_uses() if calls_node(use)}

    @cached_property
    def indirect(self) -> ParameterSet:
        """The parameters with a use that is not simply that of a layer's weight."""
        uses = (
            use
            for use in self.all_uses()
            if not (use.rule and use.rule.factored and self.parameter_behind(use) is not None)
        )
        return reach_of(use.edge for use in uses)

    @cached_property
    def penalized(self) -> ParameterSet:
        return reach_of(self.cut.penalties)


def make_plan(graph: ModelGraph, allow_coupling: bool = False) -> Plan:
    """Return the plan of an earlier graph if it still holds, or else a new one."""

    def make(graph: ModelGraph) -> tuple[Plan, list[Guard], int]:
        planner = _Planner(graph, allow_coupling)
        arrays = {*planner.layout.owners.values(), *(use.rows for use in planner.plan.all_uses())}
        return planner.plan, planner.guards.checks + planner.layout.checks, bytes_in(list(arrays))

    return recalled(graph, allow_coupling, make)


class _Planner:
    """Makes one plan, or refuses."""

    def __init__(self, graph: ModelGraph, allow_coupling: bool) -> None:
        self._communicating, self.guards = audit(graph), GuardRecorder(graph)
        self.evidence = read_evidence(graph, self.guards)
        self.graph, self.n = graph, self.evidence.n
        self.cut = Cut(graph, self.guards)
        self.steps: list[Step] = []
        self.uses: dict[Op, list[Use]] = {}
        self.arrivals: Counter[Op] = Counter()
        self.reused = self.used = NONE
        self.tapped: dict[Op, ParameterSet] = defaultdict(ParameterSet)
        self._interiors = self._closed_interiors()
        self.layout = self._find_layout(allow_coupling) if self.n and self.cut.predictions else Layout()
        onward = {}
        for op in self.cut.model:
            if op.reach and op in self.layout.owned:
                self._plan_owned(op)
            elif op in self.arrivals and op.kind != kinds.LEAF:
                onward[op] = op.live_slots[:1] if op.kind == TAP else op.live_slots
                self.arrivals.update(op.input(slot).op for slot in onward[op])
        self.plan = Plan(
            tuple(self.evidence.offsets), graph.marks.leaves, self.cut, self.layout, self.steps, self.uses, onward,
            dict(self.arrivals), self.used, self.reused, dict(self.tapped), self.evidence.doubts + self.layout.doubts,
            judge_loss(self.cut, self.layout, self.n, self.guards) if self.n > 1 else Verdict.SEPARATE,
        )  # fmt: skip

    def _closed_interiors(self) -> dict[Op, set[Op]]:
        """Return the inside of each tapped layer, unless gradients can also enter it past the tap."""
        found = {op: interior(self.graph, op) for op in self.cut.model if op.kind == TAP}
        return {
            tap: inside
            for tap, inside in found.items()
            if all(
                op is tap or op in inside or inside.isdisjoint(s for s in op.sources if s.has_data)
                for op in self.graph.ops
            )
        }

    def _find_layout(self, allow_coupling: bool) -> Layout:
        penalized, rowwise = below(edge.op for edge in self.cut.penalties), set().union(*self._interiors.values())
        search = Search(self.graph, self.cut.model, self.evidence, penalized, rowwise)
        try:
            return search.find(self.cut.predictions, allow_coupling)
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
        if op.kind == TAP:
            own = [use for use in uses if use.slot and use.rule and op in self._interiors]
            if own:
                self.guards.ask(rehearse, op)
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
        owners, rule = self.layout.owners.get(Edge(op, 0)), find_rule(op, slot)
        if not any(edge in self.layout.owners for edge in op.outputs):
            raise UnsupportedError(
                f"The output of {op} in {self.graph.locate(op)} has no sample axis, so not even allow_coupling can "
                f"share out the gradient of {', '.join(self.graph.names_in(op.input(slot).op.reach))}. Freeze it."
            )
        if op.kind == kinds.RECURRENCE:
            known = [self.layout.owners.get(edge) for edge in op.outputs]
            owners = found[0] if (found := across_sequences(op, known)) else owners
        if owners and rule and (axes := self._row_axes(rule, op, slot)) is not None:
            shape = rule.view(op)
            owners = owners if shape == op.shape else reshaped(owners, op.shape, shape)
            if not set(owners.axes) <= set(axes):  # Elements that nobody reads may make it seem so.
                owners = moved(owners, tuple(axis if axis in axes else None for axis in range(len(shape))))
            if owners:
                return Use(op, slot, rule, OwnedRows(self.n, shape, axes, owners))
        if op in self._communicating:
            raise Communicates(op)
        return Use(op, slot)

    def _row_axes(self, rule: Rule, op: Op, slot: int) -> Shape | None:
        return self.guards.ask(_row_axes, rule, op, slot) if rule.reads_node else _row_axes(self.graph, rule, op, slot)


def _row_axes(graph: ModelGraph, rule: Rule, op: Op, slot: int) -> Shape | None:
    with KeepRecomputed():
        return rule.row_axes(graph[op], slot)
