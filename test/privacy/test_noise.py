"""The noise has the stated size, and never repeats."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from curvext.privacy._randomness import torch_generator
from test.privacy.support import MAX_NORM, private, released, seeded
from test.problems.base import Net


def wide():
    return Net(lambda m, x: m.used(x), used=nn.Linear(50, 100), unused=nn.Linear(50, 100))


def assert_uncorrelated(*vectors):
    correlations = torch.corrcoef(torch.stack(vectors)) - torch.eye(len(vectors))
    assert correlations.abs().max() < 6 / len(vectors[0]) ** 0.5


@pytest.mark.parametrize("pieces", [0, 3])
def test_noise_is_added_once_to_every_parameter(pieces):
    engine, optimizer = private(model := wide(), noise_multiplier=2.0, batch_size=8, generator=seeded())
    for _ in range(pieces):
        engine.backward(0 * model(torch.randn(2, 50)).sum(1))
    halves = (released(model, optimizer) * 8 / (2.0 * MAX_NORM)).chunk(2)
    assert all(stats.kstest(half.cpu().numpy(), "norm").pvalue > 1e-3 for half in halves)
    assert_uncorrelated(*halves)


def run(steps, generator=None, state=None):
    torch.manual_seed(0)
    engine, optimizer = private(model := wide(), noise_multiplier=1.0, generator=generator)
    if state:
        engine.load_state_dict(state)
    return [released(model, optimizer) for _ in range(steps)], engine.state_dict()


def test_only_a_generator_makes_the_noise_repeatable():
    assert torch.equal(run(1, seeded())[0][0], run(1, seeded())[0][0])
    assert_uncorrelated(*run(2)[0], *run(2)[0], *run(1, seeded(1))[0], *run(1, seeded(2))[0])


def test_resuming_with_the_same_seed_gives_new_noise():
    before, state = run(3, seeded())
    assert_uncorrelated(*before, *run(3, seeded(), state)[0])


def test_the_global_generator_is_left_alone():
    _, optimizer = private(wide(), noise_multiplier=1.0)
    state = torch.get_rng_state()
    optimizer.step()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.no_default_device
def test_the_whole_state_of_the_cpu_generator_is_drawn():
    """It must then give what NumPy's Mersenne Twister gives from the same words."""
    source, twister = np.random.default_rng(0), np.random.MT19937()
    source.integers(2**63)
    words = source.integers(2**32, size=624, dtype=np.uint64).astype(np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    drawn = torch.rand(700, generator=torch_generator(np.random.default_rng(0), torch.device("cpu")))
    assert (drawn * 2**24).long().tolist() == (twister.random_raw(700) % 2**24).tolist()


def test_parameters_of_any_size_and_type_get_their_own_noise():
    kinds = [(3000, torch.float32), (3000, torch.float32), (2**20, torch.float32), (3000, torch.complex64)]
    model = nn.ParameterList(torch.zeros(size, dtype=dtype) for size, dtype in [*kinds, (3000, torch.bfloat16)])
    _, optimizer = private(model, noise_multiplier=1 / MAX_NORM, generator=seeded())
    optimizer.step()
    parts = [part for p in model for part in ((p.grad.real, p.grad.imag) if p.is_complex() else (p.grad,))]
    ends = [part[-3000:].float() for part in parts]
    assert all(stats.kstest(end.cpu().numpy(), "norm").pvalue > 1e-3 for end in ends)
    assert_uncorrelated(*ends)
