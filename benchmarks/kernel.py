"""The error after equal wall time, with Adam and with `KernelNaturalGradient` at its default damping.

    OMP_NUM_THREADS=1 python -m benchmarks.kernel

Each step draws new points, and the rate falls to zero along a cosine in the time spent. The settings are the best of a
few on seeds that are not among those reported.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from tqdm.auto import tqdm

from benchmarks.tasks import Ising, PenalizedPoisson, Poisson, Task
from curvext.optim import KernelNaturalGradient

Method = Callable[[], tuple[Task, torch.optim.Optimizer, Callable[[], None]]]  # The last fills `.grad`.


def adam(kind: type[Task], width: int, points: int, lr: float, betas: tuple[float, float]) -> tuple:
    task = kind(width, points)
    return task, torch.optim.Adam(task.parameters(), lr, betas, fused=True), lambda: task.loss().backward()


def kernel(kind: type[Task], width: int, points: int, lr: float, momentum: float = 0.0) -> tuple:
    task = kind(width, points)
    method = KernelNaturalGradient(task, momentum=momentum, centre=kind is Ising)

    def backward() -> None:
        if kind is Ising:
            method.backward(*task.draw())
        else:  # Each part counts by its mean, as in Adam's loss.
            method.backward([part / len(part) ** 0.5 for part in task.residuals()])

    return task, torch.optim.SGD(task.parameters(), lr, fused=True), backward


PROBLEMS: dict[str, dict[str, Method]] = {
    "Poisson": {
        "Adam": partial(adam, Poisson, 32, 64, 0.03, (0.9, 0.99)),
        "Kernel": partial(kernel, Poisson, 32, 96, 1.0),
    },
    "Poisson, penalty": {
        "Adam": partial(adam, PenalizedPoisson, 48, 48, 0.02, (0.9, 0.99)),
        "Kernel": partial(kernel, PenalizedPoisson, 48, 96, 1.0),
    },
    "Ising ring": {
        "Adam": partial(adam, Ising, 40, 256, 0.01, (0.9, 0.99)),
        "Kernel": partial(kernel, Ising, 80, 192, 0.1, 0.8),
    },
}


def train(method: Method, seed: int, seconds: float, clock: Callable[[], float]) -> tuple[float, int]:
    """Return the final error and the number of steps."""
    torch.manual_seed(seed)
    (task, optimizer, backward), steps, start = method(), 0, clock()
    while (spent := (clock() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 + math.cos(math.pi * spent)) / 2
        optimizer.zero_grad()
        backward()
        optimizer.step()
        steps += 1
    with torch.no_grad():
        error = task.error()
    return math.inf if math.isnan(error) else error, steps  # A run that diverged must sort last.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seconds", type=float, default=2, help="for each run")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()

    print("| Problem | Method | Steps | Relative error, median | Range |\n|---|---|--:|--:|--:|")
    for problem in arguments.problems:
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in PROBLEMS[problem]}
        turns = list(itertools.product(range(1, arguments.seeds + 1), runs))
        for seed, name in tqdm(turns, problem, leave=False, disable=None):
            runs[name].append(train(PROBLEMS[problem][name], seed, arguments.seconds, time.perf_counter))
        for name, results in runs.items():
            errors, steps = zip(*results)
            spread = f"{min(errors):.1e} to {max(errors):.1e}"
            print(f"| {problem} | {name} | {median(steps):.0f} | {median(errors):.1e} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
