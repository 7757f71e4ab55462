"""Autograd's nodes, wrapped so that they can be sorted, annotated and asked about their shapes."""

from collections.abc import Iterable
from functools import cache, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curvext._graph import kinds

Shape = tuple[int, ...]
Node = Any  # Each kind of node is a class of its own, made at run time.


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

    def for_autograd(self) -> GradientEdge:
        return GradientEdge(self.op.node, self.output)


class Op:
    """One operation of the forward pass. Its inputs are numbered by *slot*; a constant's slot holds None."""

    def __init__(self, node: Node) -> None:
        self.node, self.kind = node, type(node).__name__
        outputs = node._input_metadata
        self.shapes: list[Shape] = [tuple(output.shape) for output in outputs]
        self.shape = self.shapes[0]
        self.dtypes: list[torch.dtype] = [output.dtype for output in outputs]
        self.inputs: list[Edge | None] = []
        self.sources: list[Op] = []  # The operations that made the inputs.
        self.device: torch.device  # Of the first leaf below: nodes do not tell their own.
        self.reach = 0  # Bit i is set if the output depends on parameter i.
        self.has_data = False  # Whether it depends on the model's input.
        self.checkpointed: list[dict] = []

    def __repr__(self) -> str:
        return self.kind.partition("Backward")[0] or self.kind

    @property
    def outputs(self) -> list[Edge]:
        return [Edge(self, 0)] if len(self.shapes) == 1 else [Edge(self, i) for i in range(len(self.shapes))]

    @property
    def live_slots(self) -> list[int]:
        """The slots that lead to a parameter."""
        return [slot for slot, edge in enumerate(self.inputs) if edge and edge.op.reach]

    @property
    def in_python(self) -> bool:
        return isinstance(self.node, BackwardCFunction)

    @property
    def reads_complex(self) -> bool:
        return any(edge.dtype.is_complex for edge in self.inputs if edge)

    @property
    def sequence_number(self) -> int:
        return self.node._sequence_nr()

    def input(self, slot: int) -> Edge:
        edge = self.inputs[slot]
        assert edge is not None
        return edge

    def saved(self, name: str) -> Any:
        return getattr(self.node, f"_saved_{name}")

    def attribute_names(self, prefix: str) -> tuple[str, ...]:
        return _attribute_names(self.node.__class__, prefix)

    def saved_axes(self, name: str, ndim: int) -> Shape:
        """Return the axis or axes saved under a name, counted from the front. None stands for all."""
        value = self.saved(name)
        axes = (value,) if isinstance(value, int) else value or range(ndim)
        return tuple(signed(axis) % max(ndim, 1) for axis in axes)

    def permutation(self) -> Shape:
        """For a transposition: the input axis that each output axis is."""
        ndim = len(self.shape)
        if self.kind == kinds.PERMUTE:
            return self.saved_axes("dims", ndim)
        order = list(range(ndim))
        if ndim > 1:
            i, j = (0, 1) if self.kind == kinds.T else self.saved_axes("dim0", ndim) + self.saved_axes("dim1", ndim)
            order[i], order[j] = j, i
        return tuple(order)

    @property
    def ignores_values(self) -> bool:
        """Whether the derivative is the same whatever the inputs hold."""
        hides_state = self.in_python or self.kind in (kinds.IN_PLACE_ON_VIEW, *kinds.NO_DERIVATIVE)
        return not hides_state and not self.attribute_names("_raw_saved_")

    def nonlinearity(self) -> tuple[list[int], list[int]]:
        """Return the live slots in which the output is not affine, and those that multiply each other."""
        if self.kind in kinds.AFFINE or self.kind in kinds.PASS_THROUGH or self.ignores_values:
            return [], []
        live = self.live_slots
        if self.kind not in kinds.FACTORS:
            return live, live
        frozen_statistics = self.kind in kinds.BATCH_NORM and not self.saved("training")
        curved = () if frozen_statistics else kinds.CURVED_IN.get(self.kind, ())
        return [s for s in live if s in curved], [s for s in live if s in kinds.FACTORS[self.kind]]

    @property
    def is_affine(self) -> bool:
        curved, factors = self.nonlinearity()
        return not curved and len(factors) < 2


def signed(value: int) -> int:
    """Undo torch's habit of reporting saved negative integers modulo 2⁶⁴."""
    return (value + 2**63) % 2**64 - 2**63


@cache
def _attribute_names(node_type: Any, prefix: str) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith(prefix))


def next_sequence_number() -> int:
    """Return the number that the next node made by this thread will carry."""
    return torch._C._autograd._get_sequence_nr()


def walk(roots: Iterable[Tensor | GradientEdge], known: dict[Node, Op]) -> tuple[list[Edge], list[Op]]:
    """Add what lies below the roots to `known`. Return the roots' edges, and the new operations, outputs first."""
    starts = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots]
    finished: list[Op] = []
    stack: list[tuple[Node, tuple | None]] = [(start.node, None) for start in starts]
    while stack:
        node, links = stack.pop()
        if links is not None:
            op = known[node]
            op.inputs = [None if source is None else Edge(known[source], output) for source, output in links]
            op.sources = sources = [edge.op for edge in op.inputs if edge]
            op.device = sources[0].device if sources else _leaf_device(op)
            finished.append(op)
        elif node not in known:
            known[node], links = Op(node), node.next_functions
            stack.append((node, links))
            stack += [(source, None) for source, _ in links if source is not None and source not in known]
    return [Edge(known[start.node], start.output_nr) for start in starts], finished[::-1]


def _leaf_device(op: Op) -> torch.device:
    return op.node.variable.device if op.kind == kinds.LEAF else torch.get_default_device()


def reach_of(edges: Iterable[Edge]) -> int:
    """Return the parameters that any of the tensors depends on, as bits."""
    return reduce(or_, (edge.op.reach for edge in edges), 0)


def below(tops: Iterable[Op], found: set[Op] | None = None) -> set[Op]:
    """Add the operations, and all that they depend on, to `found`, which must be closed in that sense."""
    found = set() if found is None else found
    stack = list(tops)
    while stack:
        if (op := stack.pop()) not in found:
            found.add(op)
            stack += op.sources
    return found
