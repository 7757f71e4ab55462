"""Sending cotangents through the graph, V columns at a time, without the autograd engine.

Calling the nodes directly skips weight gradients, fires none of the user's hooks and frees nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curvext._errors import UnsupportedError
from curvext._sweep.graph import Graph
from curvext._sweep.ops import Edge, LiveOp, Op
from curvext._sweep.transposes import TRANSPOSES, relu
from curvext._torch import kinds
from curvext._torch.checkpoints import Reading
from curvext._torch.nodes import call_python_node
from curvext._torch.state import is_recording, quiet_vmap

Cotangents = Sequence[Tensor | None]  # One per output of an operation, each `[V, *shape]`; None is zero.
Bundle = dict[int, Tensor]
Step = tuple[Op, Sequence[int]]  # An operation, and the slots to which it passes cotangents on.
_MOST_COLUMNS_IN_A_LOOP = 4  # Past this, vmap's overhead pays.


def sweep(
    graph: Graph,
    steps: Iterable[Step],
    cotangents: dict[Edge, Tensor],
    visit: Callable[[Op, Cotangents], None] | None = None,
) -> dict[Edge, Tensor]:
    """Take the steps, using up `cotangents`. What is left in it has passed the last step, and is returned."""
    disposable: set[Edge] = set()  # Cotangents that nothing else refers to, which may be written over.
    reuses = not is_recording()
    with Reading() as reading:
        for op, slots in steps:
            arrived = [cotangents.pop(edge, None) for edge in op.outputs]
            live = graph[op]
            if visit:
                visit(op, arrived)
            if op.kind == kinds.RELU and slots and op.outputs[0] in disposable:
                pulled: Cotangents = [relu(live, 0, arrived[0], in_place=True)]  # type: ignore[arg-type]
            else:
                pulled = pull(live, arrived, slots)
            for slot, cotangent in zip(slots, pulled):
                if cotangent is None:
                    continue
                edge = op.input(slot)
                if edge in disposable:
                    cotangents[edge].add_(cotangent)
                elif reuses and _is_fresh(op, slot) and cotangent.dtype == edge.dtype:
                    cotangents[edge] = cotangent.add_(cotangents[edge]) if edge in cotangents else cotangent
                    disposable.add(edge)
                else:
                    add_into(cotangents, edge, cotangent)
            reading.release(live.checkpointed)
    return cotangents


def _is_fresh(op: Op, slot: int) -> bool:
    return op.kind in (kinds.CONVOLUTION, kinds.MM, kinds.MAX_POOL_2D) or (op.kind == kinds.ADDMM and slot > 0)


def add_into(totals: dict[Any, Tensor], key: Any, value: Tensor) -> None:
    totals[key] = totals[key] + value if key in totals else value


def pull(op: LiveOp, cotangents: Cotangents, slots: Sequence[int]) -> list[Tensor | None]:
    """Return the cotangent `[V, *input]` of each slot."""
    pulled = pull_unsummed(op, cotangents, slots)
    return [None if value is None else _fit(value, op.input(slot)) for slot, value in zip(slots, pulled)]


def pull_unsummed(op: LiveOp, cotangents: Cotangents, slots: Sequence[int]) -> Cotangents:
    """Like `pull`, but an input that was broadcast keeps the output's shape."""
    if not slots or all(cotangent is None for cotangent in cotangents):
        return [None] * len(slots)
    cotangents = [c if c is None or c.dtype == dtype else c.to(dtype) for c, dtype in zip(cotangents, op.dtypes)]
    if op.kind in kinds.PASS_THROUGH:
        return [cotangents[slot] if slot < len(cotangents) else None for slot in slots]
    if (transpose := TRANSPOSES.get(op.kind)) and cotangents[0] is not None:
        pulled = [transpose(op, slot, cotangents[0]) for slot in slots]
        if all(value is not None for value in pulled):
            return pulled
    return _call_on_columns(op, cotangents, slots)


def _fit(cotangent: Tensor, edge: Edge) -> Tensor:
    if cotangent.shape[1:] != edge.shape:
        ones = (1,) * (cotangent.ndim - 1 - len(edge.shape))
        cotangent = cotangent.sum_to_size(len(cotangent), *ones, *edge.shape).reshape(len(cotangent), *edge.shape)
    return cotangent.real if cotangent.is_complex() and not edge.dtype.is_complex else cotangent


def _call_on_columns(op: LiveOp, cotangents: Cotangents, slots: Sequence[int]) -> Cotangents:
    def call(column: dict[int, Tensor]) -> dict[int, Tensor]:
        gradients = call_node(op, [column.get(output) for output in range(len(cotangents))])
        return {slot: g.to_dense() if g.is_sparse else g for slot in slots if (g := gradients[slot]) is not None}

    given = {output: c for output, c in enumerate(cotangents) if c is not None}
    pulled = map_columns(call, given, vectorize=not op.in_python and op.kind != kinds.IN_PLACE_ON_VIEW)
    return [pulled.get(slot) for slot in slots]


def map_columns(function: Callable[[Bundle], Bundle], columns: Bundle, vectorize: bool = True) -> Bundle:
    """Apply a linear function along the leading axis of some tensors."""
    count = len(next(iter(columns.values())))
    if vectorize and count > _MOST_COLUMNS_IN_A_LOOP and (mapped := _vectorized(function, columns, count)) is not None:
        return mapped
    results = [function({key: column[index] for key, column in columns.items()}) for index in range(count)]
    return {key: torch.stack([r[key] for r in results]) if count > 1 else one[None] for key, one in results[0].items()}


def _vectorized(function: Callable[[Bundle], Bundle], columns: Bundle, count: int) -> Bundle | None:
    """Use vmap, if it agrees with a plain call on a mixture of the columns. For `cdist` it does not."""
    weights = torch.linspace(1, 2, count) / count

    def mixed(column: Tensor) -> Tensor:
        return torch.tensordot(weights.to(column), column, 1)

    def agree(found: Tensor, expected: Tensor) -> bool:
        scale = found.norm() * weights.norm().item()
        return bool((mixed(found) - expected).norm() <= torch.finfo(found.dtype).eps ** 0.5 * scale)

    # The plain call comes first, since a checkpoint cannot recompute under vmap.
    if not (plain := function({key: mixed(column) for key, column in columns.items()})):
        return plain
    with suppress(RuntimeError), quiet_vmap():  # Some derivatives write into fresh tensors, which vmap refuses.
        mapped = torch.vmap(function)(columns)
        return mapped if all(agree(mapped[key], value) for key, value in plain.items()) else None
    return None


def call_node(op: LiveOp, cotangents: Cotangents) -> Cotangents:
    """Run the node on one column, given without its leading axis. Return a gradient per slot."""
    if not op.in_python:
        # The operation inside an in-place node hides its saved tensors, so they cannot be made to last.
        with Reading() if op.kind == kinds.IN_PLACE_ON_VIEW else nullcontext():
            gradients = op.node(*cotangents)
        return gradients if isinstance(gradients, tuple) else (gradients,)
    # Copies, since a hand-written backward may work in place.
    filled = [
        torch.zeros(shape, dtype=dtype, device=op.device) if c is None else c.clone()
        for c, shape, dtype in zip(cotangents, op.shapes, op.dtypes)
    ]
    with _NoNestedBackward(op):
        return call_python_node(op.node, filled)


class _NoNestedBackward(TorchFunctionMode):
    """Stops a function that runs a backward pass of its own, before that changes a `.grad`."""

    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise UnsupportedError(
                f"The autograd function {self.op} calls backward() itself, which hides its parameters from the "
                "graph. Use checkpoint(..., use_reentrant=False), or pass the parameters to the function and "
                "return their gradients."
            )
        return func(*args, **(kwargs or {}))
