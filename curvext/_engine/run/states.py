"""The states of an extension, merged over batches and ranks."""

from copy import copy
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from curvext._engine.base.arguments import chosen_samples
from curvext._engine.base.placement import Scattered, ShardedPlacement
from curvext._engine.base.ranks import Group, gather, sum_over_ranks
from curvext._engine.base.torch.tensors import tree_map, tree_map_only
from curvext._engine.forms.reductions.custom import called
from curvext._engine.run.merging import Adder, Merger, Parameters
from curvext._engine.run.run import Run


class States(Merger):
    """Without a degree, values must have their final scale when they are reduced. So a mean takes a second pass.

    So does `subsampling` with negative indices or several ranks, since it counts over the whole data set.
    """

    def __init__(self, extension: Any, parameters: Parameters, group: Group, divisor: float | None = None) -> None:
        super().__init__(extension, parameters, group)
        self._divisor, self._is_stale = divisor, False
        self._states: dict[str, list] = {name: [] for name in parameters}
        self._wanted: list[int] | None = self.extension._subsampling
        self._samples = 0
        self._places: list[int] = []  # In `subsampling`, of the rows so far.
        self._is_sum = not self.extension.per_sample and not self.extension._merges_ranks  # One of our sums.

    def request(self, run: Run, weight: float) -> Adder | None:
        extension = self._for_batch(run.n)
        factor = (weight / (self._divisor or 1)) ** extension._degree_of_values
        if not extension._can_be_scaled and self._divisor is None and factor not in (0, 1):
            self._is_stale = True
            return None
        if not factor and self._is_sum:  # Our own sums over samples, to which zeros add nothing.
            return None
        scale = factor if factor and extension._can_be_scaled else 1.0
        read = extension._states(run, factor / scale, is_merged=True)
        if isinstance(read, Scattered):
            read.key, read.factor = self.key, scale ** (extension.degree or 0)
            return None
        return lambda name, index: self._add(name, read(index), scale)

    def _for_batch(self, n: int) -> Any:
        span = range(self._samples, self._samples + n)
        self._samples = span.stop
        if self._wanted is None:
            return self.extension
        extension, places = copy(self.extension), [i for i, sample in enumerate(self._wanted) if sample in span]
        extension.subsampling = [self._wanted[place] - span.start for place in places]
        self._places += places
        return extension

    def _add(self, name: str, state: Any, scale: float) -> None:
        states = self._states[name]
        if states and self._is_sum:
            states[0].add_(state, alpha=scale ** (self.extension.degree or 0))
            return
        if scale != 1 or self._is_sum:  # A sum of ours gets a copy, since others may hold the same tensor.
            state = self.extension._scaled(state, scale)
        merges = states and not self.extension.per_sample
        states.append(called(self.extension, "merge", name, states.pop(), state) if merges else state)

    def second_try(self, divisor: float) -> Merger | None:
        is_scaled = self.extension._can_be_scaled or not self.extension._degree_of_values
        if not is_scaled and (divisor != 1 or any(gather(self._is_stale, self.group))):
            return States(self.extension, self.parameters, self.group, divisor)
        if self._wanted is None:
            return None
        counts = gather(self._samples, self.group)
        chosen = list(chosen_samples(self._wanted, sum(counts)) or ())
        if self.group is None and chosen == self._wanted:
            return None
        merger, first = (
            States(self.extension, self.parameters, self.group),
            sum(counts[: self.group.rank()] if self.group else ()),
        )
        merger._wanted = [sample - first for sample in chosen]
        return merger

    def finish(self, divisor: float) -> dict[str, Any]:
        extension, results = self.extension, {}
        order = None if self._wanted is None else np.argsort(sum(gather(self._places, self.group), [])).tolist()
        for name in self.parameters:
            state = self._sum(name) if self._is_sum else self._merged(name)
            if order is not None:
                state = tree_map(itemgetter(order), state)
            if extension._can_be_scaled and divisor != 1:
                state = extension._scaled(state, divisor**-extension._degree_of_values)
            results[name] = extension._finished(state, partial(str, name))
        return results

    def _sum(self, name: str) -> Tensor:
        states, parameter = self._states.pop(name), self.parameters[name]
        (total,) = states or [
            self.placement.take(self.key, parameter)
            if isinstance(self.placement, ShardedPlacement)
            else self.zeros(name)
        ]
        total = total.real.contiguous() if self.extension.degree == 2 and total.is_complex() else total
        return total if self.placement.is_sharded else sum_over_ranks(total, self.group)

    def _merged(self, name: str) -> Any:
        states = self._states.pop(name)
        if self.group is not None:
            ranks, device = gather(tree_map_only(Tensor, Tensor.cpu, states), self.group), self.zeros(name, ()).device
            states = tree_map_only(Tensor, lambda part: part.to(device), sum(ranks, []))
        if self.extension.per_sample:
            return self.extension._joined(states)
        return reduce(partial(called, self.extension, "merge", name), states)
