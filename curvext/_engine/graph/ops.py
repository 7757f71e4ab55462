"""Operations: what autograd's nodes are, apart from the values that they saved."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvext._engine.base.parameter_set import NONE, ParameterSet
from curvext._engine.base.torch import kinds, nodes
from curvext._engine.base.torch.checkpoints import make_rereadable
from curvext._engine.base.torch.functions import is_written_in_python
from curvext._engine.base.torch.nodes import Node

Shape = tuple[int, ...]


class Edge(NamedTuple):
    """A tensor of the forward pass: one output of an operation."""

    op: "Op"
    output: int

    @property
    def shape(self) -> Shape:
        return self.op.shapes[self.output]

    @property
    def dtype(self) -> torch.dtype:
        return self.op.dtypes[self.output]

    def zeros(self, columns: int) -> Tensor:
        """Return a cotangent that takes no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.op.device).expand(columns, *self.shape)


class Op:
    """One operation of the forward pass. It holds no node and no tensor, so it serves every pass with such a graph.

    Attributes:
        number: The place of its node in a walk of the graph.
        inputs: By *slot*. A constant's slot holds None.
        sources: The operations that made the inputs.
        options: Its arguments that are no tensors, by torch's names.
        is_foreign: Whether its derivative is code that torch does not know, of which nothing can be taken for granted.
        read: The outputs that anything reads.
        reach: The parameters that its output depends on.
        live_slots: The slots that lead to one of them.
        has_data: Whether its output depends on the model's input.
    """

    def __init__(self, number: int, node: Node, inputs: list[Edge | None]) -> None:
        node_type: type = type(node)
        self.number, self.kind, self.device = number, node_type.__name__, nodes.output_device(node)
        self.options, (self.shapes, self.dtypes) = nodes.options_of(node), nodes.outputs_of(node)
        self.shape, self.outputs = self.shapes[0], [Edge(self, i) for i in range(len(self.shapes))]
        self.inputs, self.sources = inputs, [edge.op for edge in inputs if edge]
        self.read: set[int] = set()
        for edge in filter(None, inputs):
            edge.op.read.add(edge.output)
        self.in_python = is_written_in_python(node_type)
        self.is_foreign = not nodes.is_built_in(node_type) and self.kind not in (*kinds.PASS_THROUGH, *kinds.OURS)
        hides_state = self.in_python or self.is_foreign or self.kind in (kinds.IN_PLACE_ON_VIEW, *kinds.NO_DERIVATIVE)
        self.ignores_values = not hides_state and not nodes.tensor_names(node_type)  # Its derivative does.
        self.reach, self.has_data = NONE, False
        self.live_slots: list[int] = []

    def __repr__(self) -> str:
        return self.kind.partition("Backward")[0] or self.kind

    @property
    def reads_complex(self) -> bool:
        return any(edge.dtype.is_complex for edge in self.inputs if edge)

    def input(self, slot: int) -> Edge:
        edge = self.inputs[slot]
        assert edge is not None
        return edge

    def axes(self, option: str, ndim: int) -> Shape:
        """Return the axis or axes that an option names, counted from the front. None stands for all."""
        value = self.options[option]
        axes = (value,) if isinstance(value, int) else value or range(ndim)
        return tuple(nodes.signed(axis) % max(ndim, 1) for axis in axes)

    def permutation(self) -> Shape:
        """For a transposition: the input axis that each output axis is."""
        ndim = len(self.shape)
        if self.kind == kinds.PERMUTE:
            return self.axes("dims", ndim)
        order = list(range(ndim))
        if ndim > 1:
            i, j = (0, 1) if self.kind == kinds.T else self.axes("dim0", ndim) + self.axes("dim1", ndim)
            order[i], order[j] = j, i
        return tuple(order)

    def nonlinearity(self) -> tuple[list[int], list[int]]:
        """Return the live slots in which the output is not affine, and those that multiply each other."""
        if self.kind in kinds.AFFINE or self.kind in kinds.PASS_THROUGH or self.ignores_values:
            return [], []
        live = self.live_slots
        if self.kind not in kinds.FACTORS:
            return live, live
        frozen_statistics = self.kind in kinds.BATCH_NORM and not self.options["training"]
        curved = () if frozen_statistics else kinds.CURVED_IN.get(self.kind, ())
        return [s for s in live if s in curved], [s for s in live if s in kinds.FACTORS[self.kind]]

    @property
    def is_affine(self) -> bool:
        curved, factors = self.nonlinearity()
        return not curved and len(factors) < 2


class LiveOp(Op):
    """An operation with its node in one pass, which can be read and called. As a key, use `op`."""

    op: Op
    node: Node
    checkpointed: list[dict]

    def gather(self) -> None:
        """Make sure that the parameters which it saved are in memory. Only sharded ones may not be."""

    def __init__(self, op: Op, node: Node) -> None:
        checkpointed = () if op.ignores_values else make_rereadable(node)
        self.__dict__ = {**op.__dict__, "op": op, "node": node, "checkpointed": checkpointed}

    def saved(self, name: str, *default: Any) -> Any:
        self.gather()
        return nodes.saved(self.node, name, *default)


def reach_of(edges: Iterable[Edge]) -> ParameterSet:
    """Return the parameters that any of the tensors depends on."""
    return ParameterSet.union(edge.op.reach for edge in edges)


def below(tops: Iterable[Op], found: set[Op] | None = None) -> set[Op]:
    """Add the operations, and all that they depend on, to `found`, which must be closed in that sense."""
    found = set() if found is None else found
    stack = list(tops)
    while stack:
        if (op := stack.pop()) not in found:
            found.add(op)
            stack += op.sources
    return found
