"""The nodes of one pass, beside the operations that describe them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curvext._sweep.ops import Edge, LiveOp, Op
from curvext._torch import kinds
from curvext._torch.nodes import Node, start_of, walk


class Description(NamedTuple):
    """A graph without its nodes."""

    roots: list[Edge]
    ops: list[Op]  # Each before its inputs.
    by_number: dict[int, Op]


class Graph:
    """What lies below some tensors. On top of a `base`, its `ops` are those that the base lacks."""

    def __init__(self, roots: Iterable[Tensor | GradientEdge], base: "Graph | None" = None) -> None:
        self._keep_alive, self._base = list(roots), base
        starts = [start_of(root) for root in self._keep_alive]
        self.numbers: dict[Node, int] = dict(base.numbers) if base else {}
        added, self.outlines = walk((start.node for start in starts), self.numbers)
        self.nodes: list[Node] = base.nodes + added if base else added
        self.starts = tuple((self.numbers[start.node], start.output_nr) for start in starts)
        self._live: dict[Op, LiveOp] = {}

    def __getitem__(self, op: Op) -> LiveOp:
        if (live := self._live.get(op)) is None:
            live = self._live[op] = LiveOp(op, self.nodes[op.number])
        return live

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

    def _describe(self) -> Description:
        known = dict(self._base.description.by_number) if self._base else {}
        first, finished = len(known), []
        stack = [(number, False) for number, _ in self.starts]
        while stack:
            number, has_inputs = stack.pop()
            if number in known:
                continue
            links = (outline := self.outlines[number - first])[2]
            if has_inputs:
                inputs = [None if i < 0 else known[i].outputs[output] for i, output in zip(links[::2], links[1::2])]
                known[number] = Op(number, outline, inputs, self._device(number, inputs))
                finished.append(known[number])
            else:
                stack += [(number, True), *((i, False) for i in links[::2] if i >= 0 and i not in known)]
        return Description([known[number].outputs[output] for number, output in self.starts], finished[::-1], known)

    def _device(self, number: int, inputs: list[Edge | None]) -> torch.device:
        if type(node := self.nodes[number]).__name__ == kinds.LEAF:
            return node.variable.device
        return next((edge.op.device for edge in inputs if edge), torch.get_default_device())
