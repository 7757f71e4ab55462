"""Scores over two ranks, against those of a single process."""

import copy
import shutil
import tempfile
from functools import partial

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from curvext.influence import Index, scores, self_scores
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


def ranks_write_one_index(wrap, border):
    plain, x, y = setting()
    batches, queries, folder = cut(x, y, 3)[:3], [(x[:3], y[:3])], [None if dist.get_rank() else tempfile.mkdtemp()]
    dist.broadcast_object_list(folder)
    alone = Index.create(f"{folder[0]}/{dist.get_rank()}", plain, averaged, 4)
    alone.add(batches)
    expected = alone.search(queries, 5)
    model = wrap(copy.deepcopy(plain))
    index = Index.create(folder[0], model, averaged, 4, group=dist.group.WORLD)
    assert index.add(batches[border:] if dist.get_rank() else batches[:border]) == range(len(alone))
    assert_close(index.search(queries, 5), expected)
    assert_close(Index.open(folder[0], plain, averaged).search(queries, 5), expected)
    with pytest.raises(FileExistsError):
        Index.create(folder[0], model, averaged, 4, group=dist.group.WORLD)
    if not dist.get_rank():
        shutil.rmtree(folder[0])


def unlike_queries_are_refused():
    model, x, y = setting()
    with pytest.raises(ValueError, match="different `queries`"):
        scores(model, averaged, [(x, y)], [cut(x, y, 2)[dist.get_rank()]], group=dist.group.WORLD)


CASES = {
    "influence, DDP, an empty shard": partial(equal_those_of_one_process, DistributedDataParallel, 0),
    "influence, fully_shard": partial(equal_those_of_one_process, sharded, 1),
    "index, DDP, an empty shard": partial(ranks_write_one_index, DistributedDataParallel, 0),
    "index, fully_shard": partial(ranks_write_one_index, sharded, 1),
    "influence, unlike queries": unlike_queries_are_refused,
}
