"""The error of a physics-informed net after equal wall time, with Adam and with `KFACPreconditioner`.

    python -m benchmarks.pinn

The net has two tanh layers of width 256, and solves −Δu = 2π² sin πx sin πy on the unit square with u = 0 on the
boundary. Each step draws new points. Both rates fall to zero along a cosine in the time spent. The settings were tuned
for six seconds on one CPU core, on seed 0, which is not among those that are reported.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from curvext.extensions import KFLR
from curvext.optim import KFACPreconditioner

WIDTH = 256
Backward = Callable[[Tensor, float], None]  # Takes the loss, and the fraction of the time that is spent.


class Solution(nn.Module):
    """A net times a function that vanishes on the boundary."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return 16 * (x * (1 - x)).prod(1) * self.net(2 * x - 1)[:, 0]


def exact(x: Tensor) -> Tensor:
    return torch.sin(torch.pi * x).prod(1)


def residual_loss(model: nn.Module, points: int) -> Tensor:
    x = torch.rand(points, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    laplacian = sum(torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2))
    return F.mse_loss(-laplacian, 2 * torch.pi**2 * exact(x.detach()))


@torch.no_grad()
def relative_error(model: nn.Module) -> float:
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
    error = (model(grid) - exact(grid)).norm() / exact(grid).norm()
    return float(error.nan_to_num(math.inf, math.inf))  # A run that diverged must sort last.


def adam(model: nn.Module, **options) -> tuple[torch.optim.Optimizer, Backward]:
    return torch.optim.Adam(model.parameters(), fused=True, **options), lambda loss, spent: loss.backward()


def kfac(
    model: nn.Module, lr: float, momentum: float, shifts: tuple[float, float], **options
) -> tuple[torch.optim.Optimizer, Backward]:
    """The damping of the factors falls geometrically, from the first of `shifts` to the second."""
    preconditioner = KFACPreconditioner(model, curvature=KFLR(pairs=True), damping=1e-9, **options)

    def backward(loss: Tensor, spent: float) -> None:
        preconditioner.factor_damping = shifts[0] ** (1 - spent) * shifts[1] ** spent
        preconditioner.backward(loss)

    return torch.optim.SGD(model.parameters(), lr, momentum, fused=True), backward


def train(
    method: Callable, seed: int, seconds: float, clock: Callable[[], float], points: int, **options
) -> tuple[float, int]:
    """Return the final error and the number of steps."""
    torch.manual_seed(seed)
    model, steps = Solution(), 0
    optimizer, backward = method(model, **options)
    start = clock()
    while (spent := (clock() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = options["lr"] * (1 + math.cos(math.pi * spent)) / 2
        optimizer.zero_grad()
        backward(residual_loss(model, points), spent)
        optimizer.step()
        steps += 1
    return relative_error(model), steps


METHODS: dict[str, tuple[Callable, dict]] = {
    "Adam": (adam, {"points": 32, "lr": 0.01, "betas": (0.8, 0.9)}),
    "K-FAC": (kfac, {"points": 64, "lr": 0.04, "momentum": 0.7, "shifts": (2e-2, 1e-7), "kl_clip": 30, "decay": 0.7}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=6, help="for each run")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count this process's time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in METHODS}
    for seed, (name, (method, options)) in tqdm(
        list(itertools.product(range(1, arguments.seeds + 1), METHODS.items()))
    ):
        runs[name].append(train(method, seed, arguments.seconds, clock, **options))

    print(f"| Method | Steps in {arguments.seconds:g} s | Relative error, median | Range |\n|---|---|---|---|")
    for name, results in runs.items():
        errors, steps = zip(*results)
        print(f"| {name} | {median(steps):.0f} | {median(errors):.1e} | {min(errors):.1e} to {max(errors):.1e} |")


if __name__ == "__main__":
    main()
