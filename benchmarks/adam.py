"""Test accuracy of private training on scikit-learn's digits, with Adam and with `CorrectedAdam`.

    python -m benchmarks.adam

Each optimizer is tuned by its accuracy on a validation split, and its best setting then runs with other seeds. A seed
fixes the weights, the batches and the noise, so the two are compared in pairs.
"""

import argparse
import itertools
from functools import cache
from statistics import mean, stdev

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.optimizer import MODELS, digits
from curvext.privacy import CorrectedAdam, PrivacyEngine

TRAINING, VALIDATION = 1200, 200  # The other 397 images are the test.
BATCH, STEPS, TUNING_SEEDS = 200, 100, 2
SIZES = {"max_norm": 1.0, "batch_size": BATCH, "dataset_size": TRAINING}
GRIDS = {
    torch.optim.Adam: {"lr": (0.003, 0.006, 0.012, 0.025, 0.05, 0.1)},
    CorrectedAdam: {"lr": (0.001, 0.003, 0.006, 0.012, 0.025, 0.05), "floor": (0.1, 0.5)},
}


@cache
def splits() -> list[tuple[torch.Tensor, torch.Tensor]]:
    x, y = digits()
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [(2 * x[rows] - 1, y[rows]) for rows in order.tensor_split([TRAINING, TRAINING + VALIDATION])]


@cache
def noise_for(epsilon: float) -> float:
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return PrivacyEngine(model, optimizer, **SIZES, epsilon=epsilon, delta=1e-5, steps=STEPS).noise_multiplier


def accuracies(model_name: str, epsilon: float, kind: type, setting: dict, seed: int) -> list[float]:
    """Train once, and return the percentages on the validation and the test split."""
    torch.manual_seed(seed)
    (x, y), *held_out = splits()
    model, generator = MODELS[model_name](), torch.Generator().manual_seed(seed)
    optimizer = kind(model.parameters(), **setting)
    engine = PrivacyEngine(model, optimizer, **SIZES, noise_multiplier=noise_for(epsilon), generator=generator)
    for drawn in torch.rand(STEPS, TRAINING) < BATCH / TRAINING:
        engine.backward(F.cross_entropy(model(x[drawn]), y[drawn], reduction="none"))
        optimizer.step()
    with torch.no_grad():
        return [100 * (model(x).argmax(1) == y).float().mean().item() for x, y in held_out]


def tune(model_name: str, epsilon: float, kind: type) -> dict:
    def validation(setting: dict) -> float:
        return sum(accuracies(model_name, epsilon, kind, setting, seed)[0] for seed in range(TUNING_SEEDS))

    return max((dict(zip(GRIDS[kind], values)) for values in itertools.product(*GRIDS[kind].values())), key=validation)


def summary(values: list[float]) -> str:
    """The mean and its standard error."""
    return f"{mean(values):.1f} ± {stdev(values) / len(values) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments, seeds = parser.parse_args(), range(TUNING_SEEDS, TUNING_SEEDS + 10)
    print("| Model | ε | Adam | `CorrectedAdam` | Gain | Settings |\n|---|---|---|---|---|---|")
    for model_name, epsilon in itertools.product(arguments.models, (1, 8)):
        best = {kind: tune(model_name, epsilon, kind) for kind in GRIDS}
        plain, corrected = (
            [accuracies(model_name, epsilon, *pair, seed)[1] for seed in seeds] for pair in best.items()
        )
        gains = [after - before for before, after in zip(plain, corrected)]
        figures = " | ".join(map(summary, (plain, corrected, gains)))
        print(f"| {model_name} | {epsilon} | {figures} | {list(best.values())} |", flush=True)


if __name__ == "__main__":
    main()
