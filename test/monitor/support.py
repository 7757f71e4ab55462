"""The monitor's numbers, from one plain backward pass for each sample."""

import pytest
import torch

from test.support import gradients_by_loop, trainable


def rows_of(losses, model):
    """`[N, D]`."""
    return torch.cat([g.flatten(1) for g in gradients_by_loop(losses, trainable(model))], 1).cpu().double()


def terms_of(rows):
    trace = rows.var(0).sum()
    return torch.stack([trace, rows.mean(0).square().sum() - trace / len(rows)])


def noise_scale(rows):
    return torch.div(*terms_of(rows)).item()


def assert_describes(entry, rows, rel=1e-6):
    norms = rows.norm(dim=1)
    expected = {"samples": len(rows), "noise_scale": noise_scale(rows), "norm_of_mean": rows.mean(0).norm().item()}
    expected |= {"norm_median": norms.quantile(0.5).item(), "norm_max": norms.max().item()}
    assert {key: entry[key] for key in expected} == pytest.approx(expected, rel=rel), (entry, expected)
