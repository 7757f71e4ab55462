"""One pass for each problem. `pytest --device NAME test/extensions` runs every extension on them."""

import pytest

from curvext.extensions import KFLR, BatchGrad, DiagGGNExact

pytestmark = pytest.mark.no_default_device


def test_gradients_curvature_and_factors(trial):
    reference = trial.reference
    gradients, diagonal, factors = trial.results(BatchGrad(), DiagGGNExact(), KFLR())
    trial.compare(gradients, reference.split(reference.gradients))
    trial.compare(diagonal, reference.split(reference.ggn_diagonals.sum(0)))
    trial.check_factors(factors, reference.H)
