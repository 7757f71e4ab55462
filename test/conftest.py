"""The fixtures that several folders share."""

import pytest
import torch

from test.problems import PROBLEMS
from test.support import Step
from test.trial import trial_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture(params=PROBLEMS)
def trial(request):
    """Each problem beside its reference, which is built once."""
    return trial_of(request.param)


@pytest.fixture(params=[(), (2,)], ids=["vectors", "sequences"])
def positions(request):
    return request.param


@pytest.fixture
def step(float64, positions):
    return Step(positions)
