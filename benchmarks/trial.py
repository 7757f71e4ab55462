"""What happens inside one fresh process: a step is weighed, then checked, then timed."""

import copy
from dataclasses import dataclass

from benchmarks import meters
from benchmarks.agreement import require_agreement
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import time_limit
from benchmarks.quantities import QUANTITIES
from benchmarks.reference import Reference
from benchmarks.workloads import WORKLOADS, Task


@dataclass(frozen=True)
class Trial:
    workload: str
    scale: float
    budget: float  # Seconds of timed rounds. With none, only memory is measured.
    limit: float | None = None  # Seconds allowed for a contender's first step.

    def plain(self) -> dict[str, float]:
        task = self._start()
        figures = {"peak_bytes": meters.peak_bytes(task.plain_step)[0]}
        if self.budget:
            meters.reuse_memory()
            [figures["seconds"]] = meters.best_seconds([task.plain_step], self.budget)
        return figures

    def contender(self, name: str, quantity: str, reference: Reference | None = None) -> dict[str, float]:
        task = self._start()
        untouched = copy.deepcopy(task)
        step = CONTENDERS[name].prepare(task, quantity)
        with time_limit(self.limit):
            peak, results = meters.peak_bytes(step)
        if reference is not None:
            require_agreement(QUANTITIES[quantity].digest(untouched, results), reference)
        del results
        figures = {"peak_bytes": peak}
        if self.budget:
            meters.reuse_memory()
            seconds, plain_seconds = meters.best_seconds([step, untouched.plain_step], self.budget)
            figures |= {"seconds": seconds, "ratio": seconds / plain_seconds}
        return figures

    def references(self, quantity: str) -> dict[str, Reference]:
        meters.reuse_memory()
        return QUANTITIES[quantity].references(WORKLOADS[self.workload].build(self.scale))

    def _start(self) -> Task:
        meters.release_memory_eagerly()
        meters.load_torch_lazy_parts()
        return WORKLOADS[self.workload].build(self.scale)


def modules_needed(workloads: list[str], contenders: list[str]) -> list[str]:
    """The slow imports of these trials."""
    pretrained = ["transformers.models.gpt2.modeling_gpt2"] if "distilgpt2" in workloads else []
    return [__name__, "torch._dynamo", *pretrained, *(CONTENDERS[name].module for name in contenders)]
