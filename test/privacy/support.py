"""An engine in one line, and clipping by plain autograd."""

import torch

from curvext.privacy import PrivacyEngine
from test.support import gradients_by_loop, trainable

CLIPPINGS = ["flat", "per_layer", "automatic"]
MAX_NORM = 0.7
SETTINGS = {"max_norm": MAX_NORM, "noise_multiplier": 0.0, "batch_size": 1, "dataset_size": 100}


def private(model, optimizer=None, **options):
    """Return an engine whose `.grad` is the plain clipped sum, and an optimizer that moves nothing."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.0)
    return PrivacyEngine(model, optimizer, **SETTINGS | options), optimizer


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def flat_grad(model):
    return torch.cat([p.grad.flatten() for p in trainable(model)])


def released(model, optimizer):
    optimizer.step()
    return flat_grad(model)


def clipped(gradients, clipping="flat", max_norm=MAX_NORM):
    """Return the flat sum, given `[N, *p]` for each parameter."""
    parts = [g.reshape(len(g), -1) for g in gradients]
    if clipping == "per_layer":
        return torch.cat([clipped([part], max_norm=max_norm / len(parts) ** 0.5) for part in parts])
    rows = torch.cat(parts, 1)
    norms = rows.norm(dim=1)
    return (max_norm / (norms + 0.01) if clipping == "automatic" else (max_norm / norms).clamp(max=1)) @ rows


def clipped_by_loop(model, losses, clipping="flat", max_norm=MAX_NORM):
    return clipped(gradients_by_loop(losses, trainable(model)), clipping, max_norm)
