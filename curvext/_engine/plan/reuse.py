"""Planning once: what was worked out for a graph serves every later one with the same signature."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from curvext._engine.base.cache import Cache
from curvext._engine.graph.guards import Guard, still_hold
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.samples.record.marks import watch_again

T = TypeVar("T")
_BYTES_OF_AN_OPERATION = 2500
_plans = Cache(2**26)


class _Key:
    """A signature that is hashed once."""

    def __init__(self, signature: Hashable) -> None:
        self._signature, self._hash = signature, hash(signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._signature == other._signature


def recalled(graph: ModelGraph, purpose: Hashable, make: Callable[[ModelGraph], tuple[T, Sequence[Guard], int]]) -> T:
    """`make` returns a value, the checks on which it rests, and the bytes of its arrays."""
    key = _Key((purpose, graph.signature()))
    if (known := _plans.get(key)) is None:
        for model in graph.models:
            watch_again(model)
    else:
        graph.adopt(*known[2:])
        if still_hold(known[1], graph):
            return known[0]
    value, checks, size = make(graph)
    # Large arrays come from masks and routing, which seldom repeat, so they count several times.
    size = 4 * size + len(graph.nodes) * _BYTES_OF_AN_OPERATION
    _plans.put(key, (value, checks, graph.description, graph.marks), size)
    return value
