"""The nodes of one pass, beside the operations that describe them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.functions import shielded
from curvext._engine.base.torch.nodes import Node, links_of, start_of, walk
from curvext._engine.graph.ops import Edge, LiveOp, Op

_NESTED = (
    "A gradient flows through a nested tensor, whose rows cannot be followed. Pad the batch and mask it, or pass "
    "the values as one plain tensor and say whose they are with curvext.samples(values, owners)."
)


class Description(NamedTuple):
    """A graph without its nodes."""

    roots: list[Edge]
    ops: list[Op]  # Each before its inputs.
    by_number: dict[int, Op]
    foreign: list[Op]


class Graph:
    """What lies below some tensors. On top of a `base`, its `ops` are those that the base lacks."""

    def __init__(self, roots: Iterable[Tensor | GradientEdge], base: "Graph | None" = None) -> None:
        self._keep_alive, self._base = list(roots), base
        starts = [start_of(root) for root in self._keep_alive]
        self.numbers: dict[Node, int] = dict(base.numbers) if base else {}
        try:
            added, self.structure, self.sizes = walk((start.node for start in starts), self.numbers)
        except RuntimeError as error:  # A nested tensor has no shape.
            raise UnsupportedError(_NESTED) from error
        self.nodes: list[Node] = base.nodes + added if base else added
        self.starts = tuple((self.numbers[start.node], start.output_nr) for start in starts)
        self._live: dict[Op, LiveOp] = {}

    def __getitem__(self, op: Op) -> LiveOp:
        if (live := self._live.get(op)) is None:
            live = self._live[op] = self._enliven(op)
        return live

    def _enliven(self, op: Op) -> LiveOp:
        return LiveOp(op, self.nodes[op.number])

    @cached_property
    def description(self) -> Description:
        return self._describe()

    @property
    def roots(self) -> Sequence[Edge]:
        return self.description.roots

    @property
    def ops(self) -> Sequence[Op]:
        return self.description.ops

    def for_autograd(self, edge: Edge) -> GradientEdge:
        return GradientEdge(self.nodes[edge.op.number], edge.output)

    def checkpointed(self) -> list[LiveOp]:
        """Return the operations whose recomputed tensors have been made to last."""
        return [live for live in self._live.values() if live.checkpointed]

    def shielded(self, rehearsal: bool = True) -> AbstractContextManager:
        """Return a context in which autograd may run through the graph without using it up."""
        return shielded([self.nodes[op.number] for op in self.description.foreign if op.in_python], rehearsal)

    def _describe(self) -> Description:
        known = dict(self._base.description.by_number) if self._base else {}
        finished = []
        stack = [(number, False) for number, _ in self.starts]
        while stack:
            number, has_inputs = stack.pop()
            if number in known:
                continue
            links = [(self.numbers.get(source, -1), output) for source, output in links_of(self.nodes[number])]
            if has_inputs:
                inputs = [None if i < 0 else known[i].outputs[output] for i, output in links]
                known[number] = Op(number, self.nodes[number], inputs)
                if not all(isinstance(size, int) for shape in known[number].shapes for size in shape):
                    raise UnsupportedError(_NESTED)
                finished.append(known[number])
            else:
                stack += [(number, True), *((i, False) for i, _ in links if i >= 0 and i not in known)]
        roots = [known[number].outputs[output] for number, output in self.starts]
        for edge in roots:
            edge.op.read.add(edge.output)
        return Description(roots, finished[::-1], known, [op for op in finished if op.is_foreign])
