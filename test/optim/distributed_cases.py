"""The kernel method on two ranks, against dense least squares over the outputs of both."""

from functools import partial
from unittest import mock

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from curvext.optim import KernelNaturalGradient, _rows
from test.engine.drivers.problems import problem
from test.optim.reference import flat_gradient, jacobian, least_squares


def shares_one_kernel(name, border=4, wrap=False, centre=False, bucket=_rows._BUCKET):
    model, _, x, _ = problem(name)
    wrapped, own = DistributedDataParallel(model) if wrap else model, x[border:] if dist.get_rank() else x[:border]
    options = {"damping": 0.03, "momentum": 0.5, "centre": centre, "group": None if wrap else dist.group.WORLD}
    method, previous = KernelNaturalGradient(wrapped, **options), 0
    for _ in range(3):
        whole = model(x)
        previous = least_squares(jacobian(model, [whole]), whole.flatten(), 0.03, 0.5 * previous, centre)
        model.zero_grad()
        with mock.patch.object(_rows, "_BUCKET", bucket):
            method.backward(wrapped(own))
        assert_close(flat_gradient(model), previous)


CASES = {
    "kernel, DDP": partial(shares_one_kernel, "images", wrap=True),
    "kernel, centred, in small buckets": partial(shares_one_kernel, "tokens", centre=True, bucket=900),
    "kernel, a layer that one rank skips": partial(shares_one_kernel, "routed"),
    "kernel, a rank without samples": partial(shares_one_kernel, "summed", border=0),
}
