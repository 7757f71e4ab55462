"""Storing results on the parameters, and calling `extension_hook` on each module whose results are final."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.run.results import store

Hook = Callable[[nn.Module], None]


class Publisher:
    """Takes the parameters in the order in which they become `ready`."""

    def __init__(
        self,
        graph: ModelGraph,
        readers: Mapping[str, Callable[[int], Any]],
        hook: Hook | None,
        waits_for_all: Callable[[], bool],
        release: Callable[[int], None],
        stores: bool,
    ) -> None:
        self.parameters, self.readers, self.hook = graph.parameters, readers, hook
        self.waits_for_all, self.release, self.stores = waits_for_all, release, stores
        self.ready: list[int] = []
        self._unpublished = set(range(len(self.parameters)))
        self._awaited: dict[nn.Module, int] = {}
        self._holders: dict[int, list[nn.Module]] = defaultdict(list)  # Children come before their parents.
        if hook:
            position = {id(p): i for i, p in enumerate(self.parameters)}
            held = (p for model in graph.models for p in model.parameters())
            position |= {id(p): position[id(graph.stored(p))] for p in held if id(graph.stored(p)) in position}
            for model in graph.models:
                self._count(model, position)

    def _count(self, module: nn.Module, position: dict[int, int]) -> None:
        if module in self._awaited:
            return
        for child in module.children():
            self._count(child, position)
        indices = [position[id(p)] for p in module.parameters() if id(p) in position]
        self._awaited[module] = len(indices)
        for index in indices or [-1]:
            self._holders[index].append(module)

    def flush(self) -> None:
        """Publish the parameters that are ready."""
        while self.ready and not self.waits_for_all():
            self._publish(self.ready.pop(0))

    def finish(self) -> None:
        for index in sorted(self._unpublished, reverse=True):
            self._publish(index)
        self._call_hook_on_idle_modules()

    def _call_hook_on_idle_modules(self) -> None:
        for module in self._holders.pop(-1, ()):
            self.hook(module)  # type: ignore[misc]

    def _publish(self, index: int) -> None:
        self._unpublished.remove(index)
        for savefield, read in self.readers.items():
            value = read(index)
            if self.stores:
                store(self.parameters[index], savefield, value)
        self.release(index)
        if not self.hook:
            return
        self._call_hook_on_idle_modules()
        for module in self._holders[index]:
            self._awaited[module] -= 1
            if not self._awaited[module]:
                self.hook(module)
