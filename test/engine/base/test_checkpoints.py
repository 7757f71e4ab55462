"""A checkpointed region can be read any number of times for one recomputation."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from curvext._engine.base.torch.checkpoints import KeepRecomputed, is_checkpointing, is_recomputing, make_rereadable

SELECTIVE = {"context_fn": partial(create_selective_checkpoint_contexts, [torch.ops.aten.exp.default])}


@pytest.mark.parametrize("options", [{}, SELECTIVE], ids=["whole", "selective"])
def test_tensors_last_until_they_are_released_and_the_graph_still_serves(options):
    x, calls = torch.randn(3, requires_grad=True), []
    output = checkpoint(lambda x: calls.append(is_recomputing()) or x.exp().sin(), x, use_reentrant=False, **options)
    (slot,) = make_rereadable(output.grad_fn)
    for _ in range(2):
        with KeepRecomputed():
            assert_close([output.grad_fn._saved_self for _ in range(3)], [x.exp()] * 3)
            assert slot
        assert not slot
    assert_close(torch.autograd.grad(output.sum(), x)[0], x.exp() * x.exp().cos())
    assert calls == [False, True, True, True]


def test_a_node_outside_any_checkpoint_has_no_slots():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        hooked = torch.randn(3, requires_grad=True).sin()
    assert make_rereadable(hooked.grad_fn) == make_rereadable(hooked.cos().grad_fn) == []


def test_a_region_knows_that_it_is_checkpointed():
    answers = [is_checkpointing()]
    checkpoint(lambda: answers.append(is_checkpointing()), use_reentrant=False)
    assert answers == [False, True]
