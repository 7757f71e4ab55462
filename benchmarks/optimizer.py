"""Steps and seconds to a fixed training loss on scikit-learn's digits, with and without `KFACPreconditioner`.

    python -m benchmarks.optimizer

Each method is tuned on one seed, and its best setting is then timed on others. The loss of all the data is checked
after every step, outside the timed part.
"""

import argparse
import itertools
import math
import sys
import time
from statistics import median

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm.auto import tqdm

from curvext.optim import KFACPreconditioner

TARGET = 0.01
BATCH = 128
MOST_STEPS = 1000

MODELS = {
    "MLP": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
    ),
    "CNN": lambda: nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    ),
}
GRIDS = {
    "SGD": {"lr": (0.5, 0.3, 0.2, 0.1, 1.0), "momentum": (0.9, 0.8, 0.95)},
    "Adam": {"lr": (0.02, 0.04, 0.01, 0.08), "betas": ((0.9, 0.99), (0.9, 0.999), (0.8, 0.99))},
    "K-FAC": {"lr": (0.1,), "momentum": (0.5, 0.7, 0.9), "damping": (1e-3, 1e-2), "kl_clip": (0.1, 0.03)},
    "K-FAC, defaults": {"lr": (0.1,), "momentum": (0.9,)},
}


def digits() -> tuple[Tensor, Tensor]:
    data = load_digits()
    return torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)


def train(model_name: str, method: str, setting: dict, data: tuple, seed: int, most_steps: int) -> tuple[float, float]:
    """Return the steps and seconds to the target, or infinities. A seed fixes the weights and the batches."""
    torch.manual_seed(seed)
    (x, y), model, order = data, MODELS[model_name](), torch.Generator().manual_seed(seed)
    options, backward = dict(setting), Tensor.backward
    if method.startswith("K-FAC"):
        own = {name: options.pop(name) for name in ("damping", "kl_clip") if name in options}
        backward = KFACPreconditioner(model, **own).backward
    optimizer = (torch.optim.Adam if method == "Adam" else torch.optim.SGD)(model.parameters(), **options)
    epochs = (torch.randperm(len(x), generator=order).split(BATCH)[: len(x) // BATCH] for _ in itertools.count())
    seconds = 0.0
    for step, rows in zip(range(1, most_steps + 1), itertools.chain.from_iterable(epochs)):
        start = time.perf_counter()
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x[rows]), y[rows]))
        optimizer.step()
        seconds += time.perf_counter() - start
        with torch.no_grad():
            loss = F.cross_entropy(model(x), y)
        if loss <= TARGET:
            return step, seconds
        if not loss.isfinite():
            break
    return math.inf, math.inf


def tune(model_name: str, method: str, data: tuple) -> dict:
    settings = [dict(zip(GRIDS[method], values)) for values in itertools.product(*GRIDS[method].values())]
    best, fewest = settings[0], MOST_STEPS
    for setting in tqdm(settings, f"{model_name}, {method}", leave=False, disable=None):
        if (steps := train(model_name, method, setting, data, 0, fewest)[0]) < fewest:
            best, fewest = setting, int(steps)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments, data, wins = parser.parse_args(), digits(), []
    print("| Model | Method | Setting | Steps, median (range) | Seconds, median |\n|---|---|---|---|---|")
    for model_name in arguments.models:
        best = {method: tune(model_name, method, data) for method in GRIDS}
        runs = [
            {method: train(model_name, method, best[method], data, seed, MOST_STEPS) for method in GRIDS}
            for seed in range(1, arguments.seeds + 1)
        ]
        typical = {}
        for method, setting in best.items():
            steps, seconds = zip(*(run[method] for run in runs))
            typical[method], text = median(steps), ", ".join(f"{name} {value}" for name, value in setting.items())
            spread = f"{median(steps):g} ({min(steps):g} to {max(steps):g})"
            print(f"| {model_name} | {method} | {text} | {spread} | {median(seconds):.3f} |")
        wins.append(typical["K-FAC"] < min(typical["SGD"], typical["Adam"]))
    return 0 if all(wins) else 1


if __name__ == "__main__":
    sys.exit(main())
