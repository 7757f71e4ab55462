"""Sending cotangents through the graph, V columns at a time, without the autograd engine.

Calling the nodes directly skips weight gradients, fires none of the user's hooks and frees nothing.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from curvext._engine.base.cache import Cache
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.state import is_recording, quiet_vmap
from curvext._engine.graph.calls import Cotangents, call_node
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import Edge, LiveOp, Op
from curvext._engine.graph.recurrence import unrolled
from curvext._engine.graph.vjps import VJPS, relu_in_place

Tensors = dict[int, Tensor]
Step = tuple[Op, Sequence[int]]  # An operation, and the slots to which it passes cotangents on.
_MOST_COLUMNS_IN_A_LOOP = 4  # Past this, vmap's overhead pays.
_ALLOCATE = kinds.CONVOLUTION, kinds.MAX_POOL_2D
_vmap_verdicts = Cache(2**22)


def sweep(
    graph: Graph,
    steps: Iterable[Step],
    cotangents: dict[Edge, Tensor],
    visit: Callable[[Op, Cotangents], None] | None = None,
    overwrites: bool = False,
) -> dict[Edge, Tensor]:
    """Take the steps, using up `cotangents`. What is left in it has passed the last step, and is returned.

    With `overwrites`, `visit` must not keep the cotangent of a ReLU. That saves a CNN a quarter of its memory.
    """
    fresh: set[Edge] = set()  # Nothing else refers to their cotangents.
    with KeepRecomputed() as reading:
        for op, slots in steps:
            if op.kind in kinds.RESHAPE and slots:  # A third of all steps, and never a use.
                if (column := cotangents.pop(op.outputs[0], None)) is not None:
                    add_into(cotangents, edge := op.input(0), column.reshape(column.shape[0], *edge.shape))
                continue
            arrived = [cotangents.pop(edge, None) for edge in op.outputs]
            live = graph[op]
            if visit:
                visit(op, arrived)
            if op.kind == kinds.RELU and slots and op.outputs[0] in fresh and not is_recording():
                pulled: list[Tensor | None] = [relu_in_place(live, arrived[0])]  # type: ignore[arg-type]
            else:
                pulled = vjp(live, arrived, slots)
            for slot, cotangent in zip(slots, pulled):
                if cotangent is not None:
                    add_into(cotangents, edge := op.input(slot), cotangent)
                    if overwrites and op.kind in _ALLOCATE and cotangent.dtype == edge.dtype:
                        fresh.add(edge)
            if live.checkpointed:
                reading.release(live.checkpointed)
    return cotangents


def add_into(totals: dict[Any, Tensor], key: Any, value: Tensor) -> None:
    totals[key] = totals[key] + value if key in totals else value


def vjp(op: LiveOp, cotangents: Cotangents, slots: Sequence[int]) -> list[Tensor | None]:
    """Return the cotangent `[V, *input]` of each slot."""
    pulled = vjp_unsummed(op, cotangents, slots)
    return [None if value is None else _fit(value, op.inputs[slot]) for slot, value in zip(slots, pulled)]  # type: ignore[arg-type]


def vjp_unsummed(op: LiveOp, cotangents: Cotangents, slots: Sequence[int]) -> Cotangents:
    """Like `vjp`, but an input that was broadcast keeps the output's shape."""
    if not slots or (cotangents[0] is None and all(cotangent is None for cotangent in cotangents)):
        return [None] * len(slots)
    if op.kind == kinds.RECURRENCE:
        return list(map(unrolled(op, cotangents).pulled, slots))
    if len(cotangents) > 1 or (cotangents[0] is not None and cotangents[0].dtype != op.dtypes[0]):
        cotangents = [c if c is None else c.to(dtype) for c, dtype in zip(cotangents, op.dtypes)]
    if op.kind in kinds.PASS_THROUGH:
        return [cotangents[slot] if slot < len(cotangents) else None for slot in slots]
    if (transpose := VJPS.get(op.kind)) and cotangents[0] is not None:
        pulled = [transpose(op, slot, cotangents[0]) for slot in slots]
        if pulled[0] is not None and pulled[-1] is not None and (len(pulled) < 3 or pulled[1] is not None):
            return pulled
    if len(cotangents) == 1 and (column := cotangents[0]) is not None and column.shape[0] == 1:
        gradients = call_node(op, [column[0]])
        return [None if (gradient := gradients[slot]) is None else gradient.to_dense()[None] for slot in slots]
    return _call_on_columns(op, cotangents, slots)


def _fit(cotangent: Tensor, edge: Edge) -> Tensor:
    if cotangent.shape[1:] != edge.shape:
        ones = (1,) * (cotangent.ndim - 1 - len(edge.shape))
        cotangent = cotangent.sum_to_size(len(cotangent), *ones, *edge.shape).reshape(len(cotangent), *edge.shape)
    return cotangent.real if cotangent.dtype.is_complex and not edge.dtype.is_complex else cotangent


def _call_on_columns(op: LiveOp, cotangents: Cotangents, slots: Sequence[int]) -> Cotangents:
    def call(column: dict[int, Tensor]) -> dict[int, Tensor]:
        gradients = call_node(op, [column.get(output) for output in range(len(cotangents))])
        return {slot: g.to_dense() if g.is_sparse else g for slot in slots if (g := gradients[slot]) is not None}

    op.gather()  # Not under vmap.
    given = {output: c for output, c in enumerate(cotangents) if c is not None}
    vectorize = not op.is_foreign and op.kind != kinds.IN_PLACE_ON_VIEW
    key = op.kind, op.device, tuple(given), tuple(slots), op.shape, op.dtypes[0], tuple(op.options.values())
    if op.checkpointed and vectorize and len(next(iter(given.values()))) > _MOST_COLUMNS_IN_A_LOOP:
        call({output: column[0] for output, column in given.items()})  # A checkpoint cannot recompute under vmap.
    pulled = map_columns(call, given, vectorize, key)
    return [pulled.get(slot) for slot in slots]


def map_columns(
    function: Callable[[Tensors], Tensors], columns: Tensors, vectorize: bool = True, key: Hashable = None
) -> Tensors:
    """Apply a linear function along the leading axis of some tensors. Functions with one `key` behave alike."""
    count = len(next(iter(columns.values())))
    if vectorize and count > _MOST_COLUMNS_IN_A_LOOP and (verdict := _vmap_verdicts.get(key)) is not False:
        mapped = _vectorized(function, columns) if verdict else _tried(function, columns, count, key)
        if mapped is not None:
            return mapped
    results = [function({name: column[index] for name, column in columns.items()}) for index in range(count)]
    return {
        name: torch.stack([r[name] for r in results]) if count > 1 else one[None] for name, one in results[0].items()
    }


def _vectorized(function: Callable[[Tensors], Tensors], columns: Tensors) -> Tensors | None:
    with suppress(RuntimeError), quiet_vmap():  # Some derivatives write into fresh tensors, which vmap refuses.
        return torch.vmap(function)(columns)
    return None


def _tried(function: Callable[[Tensors], Tensors], columns: Tensors, count: int, key: Hashable) -> Tensors | None:
    """Use vmap, if it agrees with a plain call on a mixture of the columns. For `cdist` it does not."""

    def mixed(column: Tensor) -> Tensor:
        weights = torch.linspace(1 / count, 2 / count, count, dtype=column.real.dtype, device=column.device)
        return torch.tensordot(weights.to(column.dtype), column, 1)

    def agree(found: Tensor, expected: Tensor) -> bool:
        tolerance = torch.finfo(found.dtype).eps ** 0.5 * 1.5 / count**0.5
        return bool((mixed(found) - expected).norm() <= tolerance * found.norm())

    if not (plain := function({name: mixed(column) for name, column in columns.items()})):
        return plain
    mapped = _vectorized(function, columns)
    agrees = mapped is not None and all(agree(mapped[name], value) for name, value in plain.items())
    if key is not None and (not agrees or all(value.any() for value in plain.values())):
        _vmap_verdicts.put(key, agrees, 1000)
    return mapped if agrees else None
