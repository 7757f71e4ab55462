"""The states of an extension that follows the public protocol, merged over batches and ranks."""

from functools import partial, reduce
from operator import mul
from typing import TYPE_CHECKING, Any

from torch import Tensor

from curvext._engine.base.ranks import Group, gather
from curvext._engine.base.torch.tensors import tree_map, tree_map_only
from curvext._engine.drivers.datasets.merging import Adder, Merger, Parameters
from curvext._engine.forms.reductions.custom import called, joined
from curvext._engine.run.run import Run

if TYPE_CHECKING:
    from curvext.extensions._base import Extension


class States(Merger):
    """Without a degree, values must have their final scale when they are reduced. So a mean takes a second pass."""

    extension: "Extension"

    def __init__(
        self, extension: "Extension", parameters: Parameters, group: Group, divisor: float | None = None
    ) -> None:
        super().__init__(extension, parameters, group)
        self._divisor, self._is_stale = divisor, False
        self._states: dict[str, list] = {name: [] for name in parameters}

    def request(self, run: Run, weight: float) -> Adder | None:
        extension = self.extension
        factor = (weight / (self._divisor or 1)) ** extension._degree_of_values if weight else 0.0
        if extension.degree is None and self._divisor is None and factor not in (0, 1):
            self._is_stale = True
            return None
        read = extension._states(run, factor if extension.degree is None or not factor else 1.0)

        def add(name: str, index: int) -> None:
            state, states = read(index), self._states[name]
            if (degree := extension.degree) and factor not in (0, 1):
                state = tree_map(partial(mul, factor**degree), state)
            merges = states and not extension.per_sample
            states.append(called(extension, "merge", name, states.pop(), state) if merges else state)

        return add

    def second_try(self, divisor: float) -> Merger | None:
        is_final = self.extension.degree is not None or not self.extension._degree_of_values
        if is_final or (divisor == 1 and not any(gather(self._is_stale, self.group))):
            return None
        return States(self.extension, self.parameters, self.group, divisor)

    def finish(self, divisor: float) -> dict[str, Any]:
        extension, results = self.extension, {}
        for name, parameter in self.parameters.items():
            states = self._states.pop(name)
            if self.group is not None:
                ranks = gather(tree_map_only(Tensor, Tensor.cpu, states), self.group)
                states = tree_map_only(Tensor, lambda part: part.to(parameter.device), sum(ranks, []))  # noqa: B023
            state = (
                joined(states) if extension.per_sample else reduce(partial(called, extension, "merge", name), states)
            )
            if (degree := extension.degree) and divisor != 1:
                state = tree_map(partial(mul, divisor ** -(extension._degree_of_values * degree)), state)
            results[name] = called(extension, "finish", name, state)
        return results
