"""Caches are bounded in bytes."""

import gc
from unittest.mock import patch

import torch
from torch import nn

from curvext import extend, extract
from curvext._engine.base import cache
from curvext._engine.base.cache import Cache
from curvext._engine.plan import reuse
from curvext._engine.samples.owners import Owners
from curvext.extensions import BatchL2Grad
from test.problems.base import Net


def test_a_cache_forgets_what_was_used_longest_ago_but_never_its_only_entry():
    kept = Cache(10)
    for key in "ab":
        kept.put(key, key, 4)
    kept.get("a")
    kept.put("c", "c", 4)
    assert [kept.get(key) for key in "abc"] == ["a", None, "c"]
    kept.put("d", "d", 11)
    assert [kept.get(key) for key in "acd"] == [None, None, "d"]


def bytes_of_layouts():
    gc.collect()
    return sum(item.nbytes for item in gc.get_objects() if type(item) is Owners)


def test_a_mask_that_changes_in_each_step_fills_no_memory():
    model = extend(Net(lambda m, x: m.b(m.a(x)[x > 0][:, None]), a=nn.Conv2d(1, 1, 1), b=nn.Linear(1, 2)))
    bound, before = 2**17, bytes_of_layouts()
    with patch.object(cache, "_results", Cache(bound)), patch.object(reuse, "_plans", Cache(bound)):
        for _ in range(12):  # Each step makes layouts of a quarter of the bound or more.
            with extract(BatchL2Grad()):
                model(torch.randn(8, 1, 32, 32)).square().sum().backward()
        assert bytes_of_layouts() - before <= 2 * bound
