"""Planning once: a plan serves every later graph with the same structure, whatever its sizes and stated owners.

Sizes matter where they are 0 or 1 and where they coincide, so that pattern is part of the key.
"""

import threading
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakSet

from curvext._engine.base.cache import Cache, bytes_in
from curvext._engine.graph.guards import still_hold
from curvext._engine.plan.fitting import Fitter
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.plan.planner import Planner
from curvext._engine.samples.record.marks import watch_again
from curvext._engine.samples.resizing import Misfit

_plans = Cache(2**26)
_lock = threading.Lock()


def make_plan(graph: ModelGraph, allow_coupling: bool = False) -> Plan:
    """Return the plan of an earlier graph if it holds or can be fitted, or else a new one."""
    structure, sizes = graph.signature()
    key = _Key((allow_coupling, structure, _pattern(sizes)))
    if (known := _plans.get(key)) is None:
        for model in graph.models:
            watch_again(model)
    elif known.serves(graph, sizes):
        return known.plan
    known = _Cached(Planner(graph, allow_coupling), graph, sizes)
    arrays = {*known.plan.layout.owners.values(), *(use.rows for use in known.plan.all_uses())}
    # Large arrays come from masks and routing, which seldom repeat, so they count several times.
    _plans.put(key, known, 4 * bytes_in(list(arrays)) + graph.nbytes)
    return known.plan


class _Key:
    """A signature that is hashed once."""

    def __init__(self, signature: Hashable) -> None:
        self._signature, self._hash = signature, hash(signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._signature == other._signature


def _pattern(sizes: list) -> tuple:
    """Give each size, and each tuple of options, a number in the order of first appearance."""
    numbers = {each: number for number, each in enumerate(dict.fromkeys(sizes))}
    fixed = (None if type(each) is tuple or (type(each) is int and each > 1) else (each,) for each in numbers)
    return tuple(map(numbers.__getitem__, sizes)), tuple(fixed)


class _Cached:
    """A plan with what it rests on. Fitting changes it in place, so no other graph may be using it then."""

    def __init__(self, planner: Planner, graph: ModelGraph, sizes: list) -> None:
        self.plan, self._sizes = planner.plan, sizes
        self._described, self._users = (graph.description, graph.marks), WeakSet([graph])
        self._lasting = planner.lasting.checks
        self._checks = [*planner.guards.checks, *planner.layout.checks]
        self._fitter = Fitter(planner) if planner.layout.is_followed and len(self.plan.sizes) == 1 else None

    def serves(self, graph: ModelGraph, sizes: list) -> bool:
        with _lock:
            self._users.add(graph)
            is_alone, is_same = len(self._users) == 1, sizes == self._sizes
        if is_same and self._holds(graph):
            return True
        with _lock:
            fitter = self._fitter if is_alone and len(self._users) == 1 and not self.plan.assumptions else None
            if fitter:
                old, self._sizes, self._fitter = self._sizes, [], None  # Until it fits, it serves nobody.
        if fitter:
            graph.adopt(*self._described)
            with suppress(Misfit):
                self._checks = fitter.fit(graph, dict(zip(old, sizes)))
                if still_hold(self._lasting, graph):
                    self._sizes, self._fitter = sizes, fitter
                    return True
        graph.forget()
        self._users.discard(graph)
        return False

    def _holds(self, graph: ModelGraph) -> bool:
        graph.adopt(*self._described)
        return still_hold([*self._lasting, *self._checks], graph)
