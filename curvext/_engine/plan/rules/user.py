"""Rules that users write for their own layers."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from curvext._engine.base.errors import InputError
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.outer import Outer
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.plan.rules.rule import rule
from curvext._engine.samples.rows import Rows

LayerRule = Callable[[Any, tuple, Tensor], Mapping[str, Tensor | tuple[Tensor, Tensor]]]
_Function = TypeVar("_Function", bound=LayerRule)
_LAYER_RULES: dict[type, LayerRule] = {}
_REHEARSED: weakref.WeakKeyDictionary[nn.Module, tuple] = weakref.WeakKeyDictionary()


def register_rule(layer_type: type[nn.Module]) -> Callable[[_Function], _Function]:
    """Return a decorator that makes a custom layer fast, for every extension at once.

    The layer must return one tensor `[R, ...]` whose rows do not depend on each other. The rule is called as
    `rule(layer, inputs, grad_output)`, with the layer's positional arguments and a cotangent shaped like its
    output. It returns a dict with an entry for each of the layer's own parameters, by name:

    - a tensor `[R, *p]`, the gradient of each row; or
    - for a matrix `[out, in]`, a pair `(s, a)` shaped `[R, ..., out]` and `[R, ..., in]`, which stands
      for Σ s aᵀ over the middle axes. A pair is never expanded without need, and gives two Kronecker factors.

    Args:
        layer_type: The exact class. A subclass needs its own rule, since it may have another `forward`.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise TypeError(f"register_rule takes a class of module, not {layer_type!r}. Write @register_rule(MyLayer).")

    def register(function: _Function) -> _Function:
        _LAYER_RULES[layer_type] = function
        return function

    return register


def tap(layer: nn.Module, inputs: tuple, output: Any, start: int) -> Any:
    """Pass the output of a layer with a rule through a node that saves what the rule needs."""
    if type(layer) not in _LAYER_RULES or not isinstance(output, Tensor) or not output.requires_grad:
        return output
    parameters = dict(layer.named_parameters(recurse=False))
    return RuleTap.apply((weakref.ref(layer), inputs, list(parameters), start), output, *parameters.values())


class RuleTap(torch.autograd.Function):
    """The identity. The parameters are inputs only so that the graph leads from here to them."""

    @staticmethod
    def forward(ctx: Any, call: tuple, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.layer, inputs, ctx.names, ctx.start = call
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.answers = None
        return output.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, cotangent, *[None] * len(ctx.names)

    @staticmethod
    def jvp(ctx: Any, call: None, tangent: Tensor, *others: Tensor) -> Tensor:
        return tangent


def interior(graph: Graph, op: Op) -> set[Op]:
    """Return the operations that the tapped layer ran."""
    span = range(graph[op].node.start, sequence_number(graph[op].node))
    found, stack = set(), [op.input(0).op]
    while stack:
        inner = stack.pop()
        if inner not in found and sequence_number(graph.nodes[inner.number]) in span:
            found.add(inner)
            stack += inner.sources
    return found


def _ask(op: LiveOp, columns: Tensor) -> list:
    op.gather()
    node, layer = op.node, op.node.layer()
    inputs = tuple(constant if t is None else t for t, constant in zip(node.saved_tensors, node.constants))
    return [_LAYER_RULES[type(layer)](layer, inputs, column) for column in columns]


def rehearse(graph: Graph, tap: Op) -> None:
    """Try a rule on zeros when it first meets a layer, so that a faulty one fails before anything changes."""
    op = graph[tap]
    layer, names = op.node.layer(), {slot: op.node.names[slot - 1] for slot in op.live_slots if slot}
    if layer is None:
        return
    trial = _LAYER_RULES[type(layer)], *names.values()
    if _REHEARSED.get(layer) != trial:
        with torch.no_grad(), KeepRecomputed():
            (answer,) = _ask(op, torch.zeros(1, *op.shape, dtype=op.dtypes[0], device=op.device))
        for slot, name in names.items():
            _check(answer.get(name) if isinstance(answer, Mapping) else None, name, op.input(slot).shape, op)
        _REHEARSED[layer] = trial


def _rows_while_alive(op: LiveOp, slot: int) -> tuple[int, ...] | None:
    return (0,) if op.shape and op.node.layer() is not None else None


@rule("registered rule", [kinds.TAP], row_axes=_rows_while_alive, reads_node=True)
def registered(op: LiveOp, slot: int, cotangent: Tensor, rows: Rows) -> Form:
    node, name, shape = op.node, op.node.names[slot - 1], op.input(slot).shape
    answers, node.answers = node.answers or _ask(op, cotangent), None  # One call answers for all the parameters.
    values = [answer.get(name) for answer in answers]
    _check(values[0], name, shape, op)
    if slot != op.live_slots[-1]:
        node.answers = answers
    if isinstance(values[0], Tensor):
        return Dense(rows.summed(torch.stack(values)))
    outputs = torch.stack([s.reshape(len(s), -1, shape[0]) for s, _ in values])
    inputs_by_row = values[0][1].reshape(op.shape[0], -1, shape[1])
    positions = rows.counts * inputs_by_row.shape[1]
    return Outer(rows.cotangents(outputs).flatten(2, 3), rows.inputs(inputs_by_row).flatten(1, 2), positions)


def _check(value: object, name: str, shape: Sequence[int], op: LiveOp) -> None:
    count = op.shape[0]
    match value:
        case Tensor() if value.shape == (count, *shape):
            return
        case (Tensor() as s, Tensor() as a) if s.ndim > 1 and s.shape[:-1] == a.shape[:-1]:
            if (len(s), s.shape[-1], a.shape[-1]) == (count, *shape):
                return
    got = [list(part.shape) for part in value] if isinstance(value, tuple) else getattr(value, "shape", value)
    raise InputError(
        f"The rule for {type(op.node.layer()).__name__} gave {got} for '{name}'. Return a tensor "
        f"{[count, *shape]}, or for a matrix [out, in] a pair [{count}, ..., out] and [{count}, ..., in]."
    )
