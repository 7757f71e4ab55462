"""Gradients that can be differentiated again, or a refusal where torch would fail or be wrong."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from curvext._engine.base.errors import AssumptionWarning, UnsupportedError, warn
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.functions import held_tensors
from curvext._engine.base.torch.modes import unintercepted
from curvext._engine.graph.calls import Cotangents, call_node
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.graph.vjps import weight_norm

Target = Tensor | GradientEdge


class NoSecondDerivative(UnsupportedError):
    """An operation's derivative cannot itself be differentiated."""

    def __init__(self, culprits: Iterable[Op]) -> None:
        self.culprits = culprits = list(culprits)
        if any(op.kind in kinds.ATTENTION for op in culprits):
            remedy = "Run the forward pass under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        else:
            remedy = "Write it with plain torch operations, or use a quantity that needs none, such as EmpiricalKFAC."
        names = ", ".join(sorted({repr(op) for op in culprits})) or "an operation of the model"
        super().__init__(f"Torch has no second derivative for {names}. {remedy}")


def require_twice_differentiable(graph: Graph, ops: Iterable[Op]) -> None:
    """Refuse the operations that are known, or can be shown, to have no second derivative."""
    ops = list(ops)
    if culprits := [op for op in ops if op.kind in kinds.ATTENTION or (op.is_foreign and is_cut_off(graph[op]))]:
        raise NoSecondDerivative(culprits)
    if doubtful := {repr(op) for op in ops if op.is_foreign and op.in_python and _holds_constants(graph[op])}:
        warn(
            f"The autograd function {', '.join(sorted(doubtful))} keeps tensors that have no graph, so its curvature "
            "through them is assumed to be zero, as autograd does. If it computed them from its inputs, as a fused "
            "loss does with its gradient, the result lacks a term: write it with plain torch operations, or use "
            "curvext.linear_cross_entropy for a head.",
            AssumptionWarning,
        )


def _holds_constants(op: LiveOp) -> bool:
    with KeepRecomputed():
        tensors = held_tensors(op.node)
    return any(t.is_floating_point() and not t.requires_grad and not isinstance(t, nn.Parameter) for t in tensors)


def is_cut_off(op: LiveOp) -> bool:
    """Tell whether a hand-written backward detaches. Autograd would take that for a zero derivative."""
    with torch.enable_grad(), KeepRecomputed():
        cotangents = [
            torch.ones(shape, dtype=dtype, device=op.device, requires_grad=dtype.is_floating_point or dtype.is_complex)
            for shape, dtype in zip(op.shapes, op.dtypes)
        ]
        gradients = [g for g, edge in zip(call_node(op, cotangents), op.inputs) if edge and g is not None]
    return any(type(g.grad_fn).__name__ in kinds.NO_DERIVATIVE or (not g.requires_grad and g.any()) for g in gradients)


@unintercepted()
def differentiable_gradients(
    graph: Graph, outputs: Sequence[Target], inputs: Sequence[Target], cotangents: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Return `autograd.grad` with a graph. `graph` holds what lies between outputs and inputs."""
    with exact_second_derivatives(graph), graph.shielded(), torch.enable_grad():
        return torch.autograd.grad(outputs, inputs, cotangents, create_graph=True, allow_unused=True)  # type: ignore[arg-type]


@contextmanager
def exact_second_derivatives(graph: Graph) -> Iterator[None]:
    """Replace the gradients that torch would go on to differentiate wrongly."""
    with ExitStack() as hooks:
        for op in graph.ops:
            if op.kind == kinds.WEIGHT_NORM:
                hooks.enter_context(graph[op].node.register_hook(partial(_redo_weight_norm, graph[op])))
        yield


def _redo_weight_norm(op: LiveOp, gradients: Cotangents, cotangents: Cotangents) -> tuple[Tensor | None, ...] | None:
    if (cotangent := cotangents[0]) is None:
        return None
    return tuple(None if g is None else weight_norm(op, slot, cotangent[None])[0] for slot, g in enumerate(gradients))


@unintercepted()
def vector_jacobian_product(
    outputs: Sequence[Target | None], inputs: Sequence[Target], vectors: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Return `autograd.grad` with the graph kept. A constant output adds nothing, and None is zero."""
    pairs = [
        (y, v) for y, v in zip(outputs, vectors) if isinstance(y, GradientEdge) or (y is not None and y.requires_grad)
    ]
    if not pairs:
        return [None] * len(inputs)
    try:
        return torch.autograd.grad(
            [y for y, _ in pairs],  # type: ignore[arg-type]
            inputs,  # type: ignore[arg-type]
            [v for _, v in pairs],
            retain_graph=True,
            allow_unused=True,
        )
    except NotImplementedError as error:
        raise NoSecondDerivative([]) from error
