"""Print the cost of a step under a monitor, watched and not, as a multiple of a plain step with SGD."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.options import common_parser
from benchmarks.workloads import WORKLOADS, Task
from curvext import extend, extract, unextend
from curvext.extensions import BatchL2Grad
from curvext.monitor import Monitor

Step = Callable[[], None]


def step_of(task: Task, backward: Callable = torch.Tensor.backward) -> Step:
    def step() -> None:
        task.zero_grad()
        backward(task.loss())
        task.optimizer.step()

    return step


def with_norms(loss: torch.Tensor) -> None:
    with extract(BatchL2Grad()):
        loss.backward()


def seconds_of(step: Step, count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def unwatched(task: Task, count: int) -> tuple[float, float]:
    """Return two times, the plain one first. They share a model, since places in memory are worth some percent."""
    before = seconds_of(step_of(task), count)
    with Monitor(task.model, task.optimizer, every=10**9, start=1) as monitor:
        own = seconds_of(step_of(task, monitor.backward), count)
    return (before + seconds_of(step_of(task), count)) / 2, own


def watched(task: Task, count: int) -> tuple[float, float, float]:
    """Return the times of a plain step, of a watched one with extending and unextending, and of `BatchL2Grad`."""
    plain = seconds_of(step_of(task), count)
    with Monitor(task.model, task.optimizer, every=1) as monitor:
        own = seconds_of(step_of(task, monitor.backward), count)
    extend(task.model)
    with torch.compiler.set_stance("force_eager"):
        norms = seconds_of(step_of(task, with_norms), count)
    unextend(task.model)
    return plain, own, norms


def medians(measure: Callable[[], tuple[float, ...]], seconds: float) -> list[float]:
    """Return the plain time, and the others' ratios to it within a round."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < end:
        plain, *others = measure()
        rounds.append([plain, *(other / plain for other in others)])
    return list(map(statistics.median, zip(*rounds)))


def main() -> None:
    parser = common_parser("monitor", __doc__, ["small_mlp", "mlp", "deep_lora", "lora"], seconds=20)
    parser.add_argument("--compiled", action="store_true", help="put the model through torch.compile")
    arguments = parser.parse_args()
    print("| Workload | Plain step | Not watched | Watched | `BatchL2Grad` |\n|---|--:|--:|--:|--:|")
    for name in arguments.workload:
        task = WORKLOADS[name].build(arguments.scale, arguments.device)
        task.model = torch.compile(task.model) if arguments.compiled else task.model
        count = max(1, round(0.005 / seconds_of(step_of(task), 3)))
        plain, *ratios = medians(partial(unwatched, task, count), arguments.seconds / 2)
        ratios += medians(partial(watched, task, max(count, 3)), arguments.seconds / 2)[1:]
        print(f"| `{name}` | {plain * 1e3:.3g} ms | {' | '.join(f'{ratio:.2f}×' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
