"""How each parameter gets its per-sample gradients: the uses that it has in the graph, and a rule for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.parameter_set import ParameterSet
from curvext._engine.base.torch import kinds
from curvext._engine.graph.ops import Edge, Op, reach_of
from curvext._engine.graph.sweep import Step
from curvext._engine.graph.vjps import VJPS
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.mixing import Verdict
from curvext._engine.plan.rules.general import kept_order
from curvext._engine.plan.rules.rule import Rule, find_rule
from curvext._engine.samples.evidence import Assumption
from curvext._engine.samples.layout import Layout
from curvext._engine.samples.rows import OwnedRows

T = TypeVar("T")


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


@dataclass(eq=False)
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
        assumptions: What was assumed of the samples.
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
    assumptions: list[Assumption]
    mixing: Verdict
    _derived: dict[Callable, Any] = field(default_factory=dict)
    _lasting: dict[Callable, Any] = field(default_factory=dict)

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

    def derived(self, make: Callable[["Plan"], T], lasts: bool = False) -> T:
        """Return `make(plan)`, which is worked out once for these sizes, or with `lasts` for all."""
        known = self._lasting if lasts else self._derived
        if make not in known:
            known[make] = make(self)
        return known[make]

    def resize(self, n: int, mixing: Verdict) -> None:
        self.sizes, self.mixing, self._derived = (n,), mixing, {}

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
