"""What the extensions say about the network, and what they cost."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from timeit import timeit

import torch
import torch.nn.functional as F
from tqdm import trange

from curvext import extend, extract
from curvext import extensions as ext

TIMED = [
    ext.BatchGrad(),
    ext.BatchL2Grad(),
    ext.Variance(),
    ext.ClippedGrad(max_norm=1.0),
    ext.DiagGGNMC(),
    ext.KFAC(),
    ext.KFLR(),
    ext.DiagGGNExact(),
]


@dataclass
class Findings:
    norms: torch.Tensor  # Of each image's own gradient.
    guesses: torch.Tensor
    signal_to_noise: dict[str, float]  # ‖mean gradient‖² over the summed variance, by layer.
    curvature: dict[str, float]  # The trace of the Gauss-Newton matrix of the mean loss, by layer.


def examine(model, x, y):
    model = extend(deepcopy(model))
    logits = model(x)
    with extract(ext.BatchL2Grad(), ext.Variance(), ext.DiagGGNExact()):
        F.cross_entropy(logits, y, reduction="sum").backward()

    weights = {name.removesuffix(".weight"): p for name, p in model.named_parameters() if p.ndim > 1}
    return Findings(
        norms=sum(p.batch_l2 for p in model.parameters()).sqrt(),
        guesses=logits.argmax(1),
        signal_to_noise={
            name: float((p.grad / len(x)).square().sum() / p.variance.sum()) for name, p in weights.items()
        },
        curvature={name: float(p.diag_ggn_exact.sum() / len(x)) for name, p in weights.items()},
    )


def seconds_per_step(model, x, y, rounds):
    """Return the best time of a plain step, then of a step with each extension. They take turns in each round."""

    def step(model, context):
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        with context():
            loss.backward()

    steps = {"plain step": partial(step, model, nullcontext)}
    steps |= {type(e).__name__: partial(step, extend(deepcopy(model)), partial(extract, e)) for e in TIMED}
    times = [[timeit(run, number=1) for run in steps.values()] for _ in trange(rounds, desc="Timing", unit="round")]
    return dict(zip(steps, map(min, zip(*times))))
