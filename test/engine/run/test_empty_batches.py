"""No samples give empty or zero results."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import extend, extract
from curvext.extensions import BatchGrad
from test.support import Apply, as_tensor, every_extension, mlp, name_of, results

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


EMPTY = {
    "mlp": (mlp, lambda n: torch.randn(n, 4)),
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)),
        lambda n: torch.randn(n, 1, 3, 3),
    ),
    "tokens": (
        lambda: nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), mlp(), Apply(lambda h: h.mean(1))),
        lambda n: torch.randint(5, (n, 2)),
    ),
}


@pytest.mark.parametrize(
    ("kind", "extension"),
    [
        pytest.param(kind, extension, id=f"{kind}-{name_of(extension)}")
        for kind in EMPTY
        for extension in every_extension()
        if kind != "tokens" or name_of(extension) not in ("KFRA", "PCHMP")  # Neither is defined for this model.
    ],
)
def test_an_empty_batch_gives_empty_or_zero_results(kind, extension):
    make, inputs = EMPTY[kind]
    model, full, found = extend(make()), 7, {}
    for n in (full, 0):
        with extract(extension):
            F.cross_entropy(model(inputs(n)), torch.randint(3, (n,))).backward()
        found[n] = [as_tensor(p, extension) for p in model.parameters()]
    assert_close(found[0], [torch.zeros([0 if size == full else size for size in v.shape]) for v in found[full]])


def test_an_empty_subsampling_gives_empty_results(step):
    with extract(BatchGrad(subsampling=[])):
        step.loss().backward()
    assert_close(results(step.parameters, "grad_batch"), [g[:0] for g in step.gradients])
    step.assert_grad()
