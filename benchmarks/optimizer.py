"""Seconds to a target, for `KFACPreconditioner` with its defaults beside tuned AdamW and Muon.

    OMP_NUM_THREADS=1 python -m benchmarks.optimizer

Every rate falls along a cosine to a twentieth over a horizon of steps, and stays there. The rates and horizons
are those that took the fewest steps in a coarse search on seed 0, which is not among those reported. `--tune` searches
anew. K-FAC has only its horizon tuned. Checking the error is not timed.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor
from tqdm.auto import tqdm

from benchmarks.tasks import Autoencoder, Classifier, PenalizedPoisson, Poisson, Sorter, Task
from curvext.optim import KFACPreconditioner

Method = tuple[list[torch.optim.Optimizer], Callable[[Tensor], None]]  # The last fills `.grad`.


def adamw(task: Task, lr: float) -> Method:
    return [torch.optim.AdamW(task.parameters(), lr, (0.9, 0.99), weight_decay=0, fused=True)], Tensor.backward


def muon(task: Task, lr: float) -> Method:
    """torch's Muon takes matrices only. AdamW gets the others, and the embeddings."""
    matrices = {p: None for p in task.net.parameters() if p.ndim == 2}
    others = [p for p in task.parameters() if p not in matrices]
    return [
        torch.optim.Muon(list(matrices), lr, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr, (0.9, 0.99), weight_decay=0, fused=True),
    ], Tensor.backward


def kfac(task: Task, lr: float) -> Method:
    return [torch.optim.SGD(task.parameters(), lr, momentum=0.7, fused=True)], KFACPreconditioner(task).backward


METHODS = {"AdamW": adamw, "Muon": muon, "K-FAC": kfac}
RATES = {"AdamW": (0.02, 0.01, 0.04), "Muon": (0.04, 0.02, 0.08), "K-FAC": (0.3,)}
HORIZONS = 100, 150, 220, 330, 500, 750, 1100, 1700, 2500

TASKS = {
    "Autoencoder": (Autoencoder, 0.012),
    "CNN": (Classifier, 0.01),
    "Transformer": (Sorter, 0.02),
    "Poisson": (Poisson, 3e-4),
    "Poisson, penalty": (PenalizedPoisson, 0.1),
}
TUNED = {  # The rate and the horizon.
    "Autoencoder": {"AdamW": (0.01, 2500), "Muon": (0.08, 220), "K-FAC": (0.3, 500)},
    "CNN": {"AdamW": (0.04, 330), "Muon": (0.08, 150), "K-FAC": (0.3, 220)},
    "Transformer": {"AdamW": (0.01, 500), "Muon": (0.04, 220), "K-FAC": (0.3, 330)},
    "Poisson": {"AdamW": (0.03, 1700), "Muon": (0.02, 1700), "K-FAC": (0.3, 100)},
    "Poisson, penalty": {"AdamW": (0.02, 1100), "Muon": (0.02, 1100), "K-FAC": (0.3, 330)},
}


def train(name: str, method: str, lr: float, horizon: float, seed: int, most_steps: float) -> tuple[float, float]:
    """Return the steps and the seconds to the target, or infinities."""
    torch.manual_seed(seed)
    kind, target = TASKS[name]
    task, seconds = kind(), 0.0
    optimizers, backward = METHODS[method](task, lr)
    for step in range(1, int(most_steps) + 1):
        rate = lr * (0.525 + 0.475 * math.cos(math.pi * min(step / horizon, 1)))
        start = time.perf_counter()
        task.zero_grad()
        backward(task.loss())
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        seconds += time.perf_counter() - start
        if step % math.ceil(horizon / 30) == 0:
            with torch.no_grad():
                if task.error() <= target:
                    return step, seconds
    return math.inf, math.inf


def tune(name: str, method: str) -> tuple[float, float]:
    """Lengthen the horizon until a rate reaches the target, and try one length more."""
    best, fewest = (RATES[method][0], HORIZONS[-1]), math.inf
    for horizon in HORIZONS:
        is_last = fewest < math.inf
        for lr in RATES[method]:
            if (steps := train(name, method, lr, horizon, 0, min(horizon, fewest))[0]) < fewest:
                best, fewest = (lr, horizon), steps
        if is_last:
            break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="search for the settings anew, which takes minutes")
    arguments = parser.parse_args()

    print("| Task | Method | Rate, horizon | Steps | Seconds | Range |\n|---|---|---|--:|--:|--:|")
    for name in arguments.tasks:
        settings = {method: tune(name, method) for method in METHODS} if arguments.tune else TUNED[name]
        runs: dict[str, list[tuple[float, float]]] = {method: [] for method in METHODS}
        turns = list(itertools.product(range(1, arguments.seeds + 1), METHODS))
        for seed, method in tqdm(turns, name, leave=False, disable=None):
            lr, horizon = settings[method]
            runs[method].append(train(name, method, lr, horizon, seed, 2 * horizon))
        for method, results in runs.items():
            (lr, horizon), (steps, seconds) = settings[method], zip(*results)
            figures = f"{median(steps):g} | {median(seconds):.2f} | {min(seconds):.2f} to {max(seconds):.2f}"
            print(f"| {name} | {method} | {lr:g}, {horizon:g} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
