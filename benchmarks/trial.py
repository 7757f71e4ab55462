"""What happens inside one fresh process: a step is weighed and checked, and then timed whenever its turn comes."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.agreement import require_agreement
from benchmarks.contenders import CONTENDERS
from benchmarks.isolation import time_limit
from benchmarks.meters import METERS
from benchmarks.quantities import QUANTITIES, STATISTICS, Group
from benchmarks.reference import Reference
from benchmarks.rounds import FIRST_TURN, LONG_STEP, PAUSE, TURN
from benchmarks.workloads import WORKLOADS, Task

COMPILE_LIMIT = 600  # Seconds.


@dataclass
class Trial:
    workload: str
    group: Group = STATISTICS
    scale: float = 1
    device: str = "cpu"
    weighs: bool = True

    def references(self, quantity: str) -> dict[str, Reference]:
        return QUANTITIES[quantity].references(self._build("cpu"))

    def start_plain(self) -> tuple[dict[str, int], float]:
        """The figures of the first step, and its length in seconds."""
        task = self._start()
        self._step = task.training_step if self.group.trains else task.plain_step
        start = time.perf_counter()
        return self._first_step()[0], time.perf_counter() - start

    def start(self, name: str, quantity: str, reference: Reference | None, limit: float | None) -> dict[str, int]:
        """The figures of a contender's first step, which may take `limit` seconds."""
        task, contender = self._start(), CONTENDERS[name]
        self._step = contender.prepare(task, quantity)
        if contender.is_compiled:
            with time_limit(COMPILE_LIMIT):
                self._step()
            task.zero_grad()
        with time_limit(limit):
            figures, results = self._first_step()
        if reference is not None:
            is_sampled = any(expected.noise for expected in reference.values())
            draws = WORKLOADS[self.workload].checked_draws if is_sampled else 1
            digest = partial(QUANTITIES[quantity].digest, task)
            digests = [digest(results), *(digest(self._step()) for _ in range(draws - 1))]
            require_agreement({key: sum(each[key] for each in digests) / draws for key in digests[0]}, reference)
        return figures

    def turn(self) -> float:
        """The best time of the step."""
        end, self._turn = time.perf_counter() + self._turn, TURN
        best = self._meter.seconds(self._step)
        again = best < LONG_STEP
        while again:
            best = min(best, self._meter.seconds(self._step))
            again = time.perf_counter() < end
        time.sleep(PAUSE)
        return best

    def _start(self) -> Task:
        self._meter, self._turn = METERS[torch.device(self.device).type](self.device), FIRST_TURN
        if not self.weighs:
            self._meter.settle()
        return self._build(self.device)

    def _build(self, device: str) -> Task:
        workload = WORKLOADS[self.workload]
        return workload.build(self.scale * (self.group.batch_size or workload.batch_size) / workload.batch_size, device)

    def _first_step(self) -> tuple[dict[str, int], object]:
        if not self.weighs:
            return {}, self._step()
        peak, results = self._meter.peak_bytes(self._step)
        self._meter.settle()
        return {"peak_bytes": peak}, results


def modules_needed(workloads: Iterable[str], contenders: Iterable[str]) -> list[str]:
    """The slow imports of these trials."""
    for_models = [module for name in workloads for module in WORKLOADS[name].imports]
    return [__name__, "torch._dynamo", *for_models, *(CONTENDERS[name].module for name in contenders)]
