"""Sampled quantities converge on the exact ones and follow the seed; hooks see each result in time."""

import pytest
import torch

from curvext import extensions
from test.problems import PROBLEMS
from test.trial import FIRST_ORDER, Trial, dense

LOSSES = ["deep_mlp", "class_weights_smoothing_and_ignored_labels", "tied_autoencoder", "binary_cross_entropy"]
SAMPLED = [extensions.DiagGGNMC, extensions.BatchDiagGGNMC, extensions.SqrtGGNMC, extensions.KFAC]
CLOSE = {"atol": 5e-3, "rtol": 5e-3}


@pytest.mark.parametrize("name", [*LOSSES, "segmentation", "log_cosh_loss"])
def test_sampled_ggn_converges(name):
    torch.manual_seed(0)
    trial, chunks = Trial(PROBLEMS[name]), 15
    reference, ggn, diagonal = trial.reference, 0, 0
    for _ in range(chunks):
        root, squares = trial.results(extensions.SqrtGGNMC(10_000), extensions.DiagGGNMC(10_000))
        joined = torch.cat([part.flatten(0, 1).flatten(1) for part in root.values()], 1)
        ggn += joined.T @ joined / chunks
        diagonal += torch.cat([part.flatten() for part in squares.values()]) / chunks
    exact = reference.J.T @ reference.H @ reference.J
    torch.testing.assert_close(ggn, exact, **CLOSE)
    torch.testing.assert_close(diagonal, exact.diagonal(), **CLOSE)


@pytest.mark.parametrize("name", ["batch_of_one", "every_size_is_one"])
def test_kfac_converges_on_the_ggn_block_of_one_sample(name):
    torch.manual_seed(0)
    trial = Trial(PROBLEMS[name])
    found = {name: dense(factors) for name, factors in trial.result(extensions.KFAC(300_000)).items()}
    torch.testing.assert_close(found, trial.reference.blocks(trial.reference.H), **CLOSE)


@pytest.mark.parametrize("kind", SAMPLED)
@pytest.mark.parametrize("name", LOSSES)
def test_the_global_seed_decides_the_draw(name, kind):
    trial = Trial(PROBLEMS[name])

    def draw(seed):
        torch.manual_seed(seed)
        values = trial.result(kind(20)).values()
        return torch.cat([(dense(value) if kind is extensions.KFAC else value).flatten() for value in values])

    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))


@pytest.mark.parametrize("name", ["deep_mlp", "conv2d_pooled", "layer_called_three_times", "tied_embedding_and_head"])
@pytest.mark.parametrize("kind", [extensions.BatchL2Grad, extensions.SumGradSquared])
def test_a_hook_reduces_each_per_sample_gradient(name, kind):
    trial, seen = Trial(PROBLEMS[name]), set()

    def reduce_in_place(module):
        for p in set(module.parameters(recurse=False)) - seen:
            p.grad_batch = FIRST_ORDER[kind](p.grad_batch)
            seen.add(p)

    (found,) = trial.results(extensions.BatchGrad(), extension_hook=reduce_in_place)
    gradients = trial.reference.split(trial.reference.gradients)
    trial.compare(found, {name: FIRST_ORDER[kind](g) for name, g in gradients.items()})
