"""Small layers that are alike, taken as one layer that has all their samples.

In a deep model the cost of such a layer is that of launching its operations, and a bundle launches them once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvext._engine.base.torch.nodes import saved
from curvext._engine.base.torch.state import without_autocast
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.memory import chunk_size, spans
from curvext._engine.forms.reductions.accumulator import Accumulator
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.plan.plan import Plan, Use
from curvext._engine.samples.rows import OwnedRows

_FEWEST = 4  # Layers that repay bundling.
_ROOM_FOR = 16  # A layer is small if this many fit into one chunk of work.


class Bundle(NamedTuple):
    """Operations with the same uses.

    Attributes:
        names: Of the saved tensors that the rules read.
        parts: For each use: that of the first operation with the rows of all, and the parameter of each operation.
    """

    ops: Sequence[Op]
    names: Sequence[str]
    parts: list[tuple[Use, list[int]]]


def bundles_of(plan: Plan) -> list[Bundle]:
    alike: dict[Hashable, list[Op]] = defaultdict(list)
    for op, uses in plan.uses.items():
        if all(_can_join(use, plan) for use in uses):
            roles = [(u.slot, u.rule, u.edge.shape, u.is_transposed, u.rows and u.rows.owners) for u in uses]
            alike[op.kind, op.device, op.shape, *op.dtypes, *op.options.values(), *roles].append(op)
    found = []
    for ops in (ops for ops in alike.values() if len(ops) >= _FEWEST):
        most = chunk_size(ops[0].device) // max(_footprint(use, plan.n) for use in plan.uses[ops[0]])
        found += [_bundle(ops[span], plan) for span in spans(len(ops), most) if most >= _ROOM_FOR]
    return found


def _can_join(use: Use, plan: Plan) -> bool:
    if not (use.rule and use.rows and 0 in use.rows.axes and (use.op, use.slot) in plan.shortcuts):
        return False
    is_plain = len(use.edge.shape) == 1 + use.rule.factored and prod(use.op.shape) * prod(use.edge.shape) > 0
    return is_plain and use.rule.reads_by_row(use.op, use.slot) is not None


def _footprint(use: Use, n: int) -> int:
    assert use.rows is not None
    return max(n * prod(use.edge.shape), n * int(use.rows.counts.max()) * sum(use.edge.shape), prod(use.op.shape))


def _bundle(ops: Sequence[Op], plan: Plan) -> Bundle:
    names: set[str] = set()
    parts = []
    for use in plan.uses[ops[0]]:
        assert use.rule is not None and use.rows is not None
        names.update(use.rule.reads_by_row(use.op, use.slot) or ())
        rows = use.rows.repeated(len(ops), use.op.shape)
        parts.append((use._replace(rows=rows), [plan.shortcuts[op, use.slot][0] for op in ops]))
    return Bundle(ops, tuple(names), parts)


class _JoinedOp(LiveOp):
    """The operations of a bundle as one, whose rows are those of each in turn."""

    def __init__(self, bundle: Bundle, tensors: dict[str, Tensor]) -> None:
        first = bundle.ops[0]
        shape = len(bundle.ops) * first.shape[0], *first.shape[1:]
        self.__dict__ = {**vars(first), "shape": shape, "tensors": tensors}

    def saved(self, name: str) -> Any:
        return vars(self)["tensors"][name]


class Bundler:
    """Gathers a bundle's tensors in a pass of one column. Then each use's form goes to `finish(indices, form)`."""

    def __init__(self, graph: Graph, bundle: Bundle, finish: Callable[[list[int], Form], None]) -> None:
        self._nodes, self._bundle, self._finish = graph.nodes, bundle, finish
        self._arrived: dict[Op, list[Tensor]] = {}

    def arrive(self, op: Op, cotangents: Cotangents) -> None:
        """The cotangents have no axis for columns."""
        # A hook further down may change the cotangent in place, if a residual connection shares it.
        tensors = [op.outputs[0].zeros(1)[0] if cotangents[0] is None else cotangents[0].clone()]
        for name in self._bundle.names:
            tensors.append(saved(self._nodes[op.number], name).to_dense())
        self._arrived[op] = tensors
        if len(self._arrived) == len(self._bundle.ops):
            with without_autocast():
                self._send()

    def _send(self) -> None:
        bundle = self._bundle
        cotangent, *tensors = map(torch.cat, zip(*map(self._arrived.pop, bundle.ops)))
        op = _JoinedOp(bundle, dict(zip(bundle.names, tensors)))
        for use, indices in bundle.parts:
            assert use.rule is not None and isinstance(use.rows, OwnedRows)
            form = use.rule.form(op, use.slot, cotangent[None], use.rows)
            self._finish(indices, form.transposed() if use.is_transposed else form)


def bundlers(
    graph: Graph, plan: Plan, accumulators: dict[int, Accumulator], finish: Callable[[list[int], Form], None]
) -> dict[Op, Bundler]:
    """Return the bundler of each operation whose reductions can be served so."""
    found: dict[Op, Bundler] = {}
    for bundle in plan.derived(bundles_of):
        reductions = (r for _, indices in bundle.parts for i in indices for r in accumulators[i].reductions.values())
        if all(reduction.takes_bundles for reduction in reductions):
            found |= dict.fromkeys(bundle.ops, Bundler(graph, bundle, finish))
    return found
