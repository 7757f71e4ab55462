"""What takes more than two ranks, with threads for ranks."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch import distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.testing._internal.distributed import multi_threaded_pg

from curvext import extend, extract
from curvext.extensions import SumGradSquared
from test.support import batch, gradients_by_loop, mlp, sample_losses

pytestmark = pytest.mark.no_default_device


@pytest.fixture
def threaded_ranks():
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    yield
    multi_threaded_pg._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)


def test_a_unit_that_is_resharded_to_fewer_ranks(threaded_ranks):
    plain, (x, y), store = mlp(), batch(n=8), dist.HashStore()
    plain[0] = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 5))

    def work(rank):
        dist.init_process_group("threaded", rank=rank, world_size=4, store=store)
        model, mesh = deepcopy(plain), dist.init_device_mesh("cpu", (4,))
        fully_shard(model[0][0], mesh=mesh, reshard_after_forward=2)
        parameters = list(extend(fully_shard(model, mesh=mesh)).parameters())
        with extract(SumGradSquared()):
            sample_losses(model(x[rank::4]), y[rank::4]).sum().backward()
        return [p.sum_grad_squared.full_tensor() for p in parameters]

    expected = [g.square().sum(0) for g in gradients_by_loop(sample_losses(plain(x), y), list(plain.parameters()))]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(4))), [expected] * 4)
