"""Scores over two ranks, against those of a single process. test/datasets/distributed_cases.py runs these."""

from functools import partial

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from curvext.influence import scores, self_scores
from curvext.kronecker import ekfac
from test.engine.drivers.problems import cut
from test.engine.drivers.sharded_cases import averaged, setting, sharded


def equal_those_of_one_process(wrap, border):
    plain, x, y = setting()
    batches, queries = cut(x, y, 3)[:3], [(x[:3], y[:3])]
    own = batches[border:] if dist.get_rank() else batches[:border]

    def both(model, train, group):
        blocks = ekfac(model, averaged, train, empirical=True, join_bias=True, group=group)
        options = {"curvature": blocks, "damping": 0.1, "group": group}
        return scores(model, averaged, train, queries, max_queries=2, **options), self_scores(
            model, averaged, train, **options
        )

    expected = both(plain, batches, None)
    assert_close(both(wrap(plain), own, dist.group.WORLD), expected)


def unlike_queries_are_refused():
    model, x, y = setting()
    with pytest.raises(ValueError, match="different `queries`"):
        scores(model, averaged, [(x, y)], [cut(x, y, 2)[dist.get_rank()]], group=dist.group.WORLD)


CASES = {
    "influence, DDP, an empty shard": partial(equal_those_of_one_process, DistributedDataParallel, 0),
    "influence, fully_shard": partial(equal_those_of_one_process, sharded, 1),
    "influence, unlike queries": unlike_queries_are_refused,
}
