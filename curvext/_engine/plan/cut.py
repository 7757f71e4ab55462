"""Cutting the graph in two at the predictions."""

from collections.abc import Collection, Iterable, Mapping
from math import prod

from curvext._engine.base.errors import InputError
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.guards import GuardRecorder
from curvext._engine.graph.ops import Op, Shape, below
from curvext._engine.graph.sweep import Step
from curvext._engine.plan.model_graph import ModelGraph

_NAMED_LOSSES = kinds.ELEMENTWISE_LOSS | kinds.NEGATIVE_LOG_LIKELIHOOD | {kinds.HEAD_LOSS}


class Cut:
    """Where the model ends and the loss begins.

    Attributes:
    model: The operations that the predictions depend on, each before its inputs.
    predictions: The tensors that the loss reads from those.
    steps: The way through the loss, from its roots to the predictions.
    softmaxes: Each `log_softmax` in which the loss is linear, that is, each cross-entropy.
    curved: The other operations of the loss that are not affine.
    penalties: The terms that depend on parameters alone.
    late: An operation that uses a parameter after the last place where the loss bends.
    """

    def __init__(self, graph: ModelGraph, guards: GuardRecorder | None = None) -> None:
        roots, ops = graph.roots, graph.ops
        self._ops = [op for op in ops if op.reach and op.has_data]
        self._scored: list[Op] = []
        self._inside: set[Op] = set()
        self.late: Op | None = None
        self.bent: set[Op] = set()  # The loss is not affine in these.
        self._stop_at_predictions(graph.marks.outputs, graph.marks.scored)
        self._stop_above_parameters()
        self.model = [op for op in ops if op in self._inside]
        self.steps: list[Step] = []
        self.penalties = [edge for edge in roots if edge.op.reach and not edge.op.has_data]
        self.softmaxes: list[Op] = []
        self.curved: list[Op] = []
        read = [edge for edge in roots if edge.op.has_data and edge.op.reach]
        bent = self.bent
        for op in self._loss():
            slots = [s for s in op.live_slots if op.input(s).op.has_data or not self._adds_terms(op)]
            self.steps.append((op, slots))
            self.penalties += [op.input(slot) for slot in op.live_slots if slot not in slots]
            read += [op.input(slot) for slot in slots]
            if op.kind in (kinds.LOG_SOFTMAX, kinds.HEAD_LOSS) and op not in bent and op.input(0).op in self._inside:
                self.softmaxes.append(op)
            elif not op.is_affine:
                self.curved.append(op)
        self.predictions = [edge for edge in dict.fromkeys(read) if edge.op in self._inside]
        self.check_broadcasts(graph, guards or GuardRecorder(graph))

    def check_broadcasts(self, graph: ModelGraph, guards: GuardRecorder) -> None:
        for op in [*self._scored, *(op for op, _ in self.steps)]:
            _check_broadcast(graph, guards, op)

    def _loss(self) -> Iterable[Op]:
        return (op for op in self._ops if op not in self._inside)

    def _stop_at_predictions(self, outputs: Collection[Op], scored: Mapping[Op, list[Op]]) -> None:
        """Stop at the input of a recognised loss, or else at the model's output."""
        bent = self.bent
        for op in self._loss():
            if op.kind in kinds.ELEMENTWISE_LOSS:
                self._stop_at(op.sources)
            elif op.kind == kinds.HEAD_LOSS or (op.kind == kinds.LOG_SOFTMAX and op not in bent):
                below(op.sources, self._inside)
            elif op.kind in kinds.NEGATIVE_LOG_LIKELIHOOD and _logits(op.input(0).op) is not op.input(0).op:
                self._stop_at(op.sources)
            elif op in outputs and not self._ends_in_loss(op, through_softmax=op not in bent):
                below([op], self._inside)
            if op not in self._inside:
                self._stop_at(scored.get(op, ()))
            if op in bent or not op.is_affine:
                bent.update(op.sources)

    def _stop_at(self, arguments: Iterable[Op]) -> None:
        for op in arguments:
            self._scored.append(op)
            below([_logits(op)], self._inside)

    @staticmethod
    def _ends_in_loss(output: Op, through_softmax: bool) -> bool:
        """Tell whether a model's output was made of a recognised loss, with no further parameter."""
        seen, stack = set(), [(output, through_softmax)]
        while stack:
            op, is_linear = item = stack.pop()
            if op.kind in _NAMED_LOSSES or (is_linear and op.kind == kinds.LOG_SOFTMAX):
                return True
            if item not in seen and op.has_data and not _joins_parameter(op):
                seen.add(item)
                stack += [(source, is_linear and op.is_affine) for source in op.sources]
        return False

    def _stop_above_parameters(self) -> None:
        """Move the cut up where the loss itself uses parameters, as a loss on input derivatives does."""
        uses_parameters: set[Op] = set()
        for op in reversed(list(self._loss())):
            if self._strays(op) or not uses_parameters.isdisjoint(op.sources):
                uses_parameters.add(op)
        for op in self._loss():
            if op in uses_parameters and (self._strays(op) or not op.is_affine):
                self._stop_within(op)

    def _strays(self, op: Op) -> bool:
        return _joins_parameter(op) and not self._adds_terms(op) and op.kind not in kinds.ELEMENTWISE_LOSS

    def _adds_terms(self, op: Op) -> bool:
        """Tell whether the inputs that hold no data are single numbers that are added to the loss."""
        numbers = all(prod(edge.shape) == 1 for edge in op.inputs if edge and not edge.op.has_data)
        if op.kind in (kinds.ADD, kinds.SUB):
            return numbers and (prod(op.shape) == 1 or op not in self.bent)
        return op.kind == kinds.STACK and numbers and op not in self.bent

    def _stop_within(self, term: Op) -> None:
        """Take for predictions what the term squares, or else the last tensor that is all that it reads."""
        op = term
        while not self._strays(op) and len(inputs := {op.input(slot).op for slot in op.live_slots}) == 1:
            op, is_square = inputs.pop(), op.kind in (kinds.POWER, kinds.MUL) and not op.is_affine
            if is_square and op.shape:
                break
        if op is not term or self._strays(op):
            self.late = op if op is term else self.late
            below([op], self._inside)
        elif all(source.shape for source in op.sources):
            below(op.sources, self._inside)


def _logits(op: Op) -> Op:
    """Return the logits if the operation is a `log_softmax`, however it is viewed, and else itself."""
    viewed = op
    while viewed.kind in kinds.RESHAPE or viewed.kind in kinds.REORDER or viewed.kind == kinds.CAST:
        viewed = viewed.input(0).op
    return viewed.input(0).op if viewed.kind == kinds.LOG_SOFTMAX else op


def _joins_parameter(op: Op) -> bool:
    return any(source.reach and not source.has_data for source in op.sources)


def constant_factor(graph: Graph, op: Op) -> Shape:
    """Return the shape of what a product with one live input multiplies it by. The graph does not show that."""
    name = "self" if op.inputs[0] is None else {kinds.MUL: "other", kinds.MV: "vec", kinds.DOT: "tensor"}[op.kind]
    with KeepRecomputed():
        return tuple(graph[op].saved(name).shape)


def _check_broadcast(graph: ModelGraph, guards: GuardRecorder, op: Op) -> None:
    if op.kind in (kinds.EXPAND, kinds.SUB, kinds.MUL) and len(sources := [edge for edge in op.inputs if edge]) == 1:
        n = op.shape[0] if op.shape else 0
        if n > 1 and op.shape == (n, n) and sources[0].shape in ((n, 1), (n,)) and sources[0].op.has_data:
            if op.kind == kinds.MUL and prod(guards.ask(constant_factor, op)) != n:
                return
            outputs = below([op]) & graph.marks.outputs
            if outputs and all(prod(output.shape) > n for output in outputs):  # N is their width by chance.
                return
            raise InputError(
                f"The loss broadcasts predictions {list(sources[0].shape)} to {[n, n]}, which scores every sample "
                "against every target. [N, 1] against [N] does that: give both the same shape, with squeeze(-1)."
            )
