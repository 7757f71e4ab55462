"""Bad options are rejected with what is expected."""

import pytest
import torch
from torch.nn import functional as F

from curvext import extend, extract
from curvext.extensions import (
    KFAC,
    KFLR,
    PCHMP,
    BatchGrad,
    ClippedGrad,
    DiagGGNMC,
    EmpiricalKFAC,
    SqrtGGNExact,
    SqrtGGNMC,
)
from test.support import N, assert_refused, batch, mlp, name_of

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("index", [N, -N - 1])
@pytest.mark.parametrize("extension", [BatchGrad, SqrtGGNExact, SqrtGGNMC], ids=name_of)
def test_a_subsampling_index_out_of_range_is_refused(extension, index):
    model, (x, y) = extend(mlp()), batch()
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, extension(subsampling=[0, index]), f"index {index} is out of range", "6 samples")


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: extract(BatchGrad), TypeError, r"BatchGrad\(\), not the class"),
        (lambda: extract([BatchGrad()]), TypeError, "each as an argument"),
        (lambda: extract("grad_batch"), TypeError, "curvext.extensions"),
        (lambda: extract(KFAC(), KFAC(2)), ValueError, "both write 'kfac'"),
        (lambda: extract(extension_hook=True), TypeError, "extension_hook must be a function"),
        (lambda: extend(F.mse_loss), TypeError, "needs no extending"),
        (lambda: extend(mlp(), batch_dim="1"), TypeError, "batch_dim must be an integer"),
        (lambda: BatchGrad(subsampling=2), TypeError, "list of sample indices"),
        (lambda: BatchGrad(subsampling=[0.5]), TypeError, "list of sample indices"),
        (lambda: BatchGrad(subsampling=torch.tensor([True, False])), TypeError, "list of sample indices"),
        (lambda: DiagGGNMC(mc_samples=0), ValueError, "mc_samples must be a positive integer"),
        (lambda: KFAC(mc_samples=1.5), ValueError, "mc_samples must be a positive integer"),
        (lambda: KFLR(approx="exact"), ValueError, "'expand', 'reduce', 'backpack'"),
        (lambda: EmpiricalKFAC(max_dim=0), ValueError, "max_dim must be a positive integer"),
        (lambda: ClippedGrad(0), ValueError, "max_norm must be a positive number"),
        (lambda: ClippedGrad(float("nan")), ValueError, "max_norm must be a positive number"),
        (lambda: PCHMP(modify="square"), ValueError, "'clip' or 'abs'"),
    ],
)
def test_a_bad_option_is_rejected_where_it_is_given(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
