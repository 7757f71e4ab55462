"""What curvext reads off autograd's nodes, built in or written in Python."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext._engine.base.torch import functions, kinds, nodes


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def outline_of(tensor):
    return tuple(map(tuple, nodes.walk([tensor.grad_fn], {})[1:]))


def test_a_walk_finds_each_node_once_with_its_slots():
    x = leaf(2, 4)
    found, *_ = nodes.walk([torch.addcmul(torch.ones(2), *x.chunk(2, 1)).grad_fn], numbers := {})
    assert [numbers[node] for node in found] == [0, 1, 2]
    assert list(map(nodes.links_of, found)) == [[(None, 0), (found[1], 0), (found[1], 1)], [(found[2], 0)], []]
    assert type(found[2]) is nodes.Leaf
    assert found[2].variable is x
    assert found[2] is nodes.start_of(x).node


def test_a_node_knows_the_shape_type_and_device_of_each_output():
    first, _ = leaf(2, 5).half().split(3, 1)
    assert nodes.outputs_of(first.grad_fn) == ([(2, 3), (2, 2)], [torch.float16] * 2)
    assert nodes.output_shape(first.grad_fn, 1) == [2, 2]
    assert nodes.output_device(first.grad_fn) == first.device


def test_options_are_hashable_and_negative_ones_can_be_read():
    x = leaf(2, 2)
    assert nodes.signed(nodes.options_of(x.softmax(-1).grad_fn)["dim"]) == -1
    assert tuple(map(nodes.signed, nodes.options_of(x.sum((0, -1)).grad_fn)["dim"])) == (0, -1)
    assert len({outline_of(x.softmax(dim)) for dim in (0, 1, 0)}) == 2


def test_saved_tensors_are_told_from_options_and_can_be_read_again():
    x, weight = leaf(2, 3), leaf(4, 3)
    output = F.layer_norm(x, (3,), weight[0])
    assert {"input", "result1", "result2"} <= set(nodes.tensor_names(type(output.grad_fn)))
    assert "input" not in nodes.options_of(output.grad_fn)
    assert_close([nodes.saved(output.grad_fn, "input") for _ in range(2)], [x, x])
    assert nodes.tensor_names(type(x.T.grad_fn)) == ()


def test_sequence_numbers_count_the_nodes_of_this_thread():
    x, start = leaf(2), nodes.next_sequence_number()
    made = [x.sin(), x.cos()]
    assert [nodes.sequence_number(each.grad_fn) for each in made] == [start, start + 1]


def test_metadata_stays_with_the_node():
    output = leaf(2).sin().cos()
    output.grad_fn.next_functions[0][0].metadata["note"] = 1
    assert output.grad_fn.next_functions[0][0].metadata == {"note": 1}


def test_calling_a_node_fires_no_hook_and_frees_nothing():
    x, fired = leaf(3), []
    output = x.sin()
    output.register_hook(fired.append)
    output.grad_fn.register_hook(lambda *_: fired.append(None))
    assert_close([output.grad_fn(torch.ones(3)) for _ in range(2)], [x.cos()] * 2)
    assert not fired


def test_default_cotangents_are_those_of_backward():
    assert nodes.default_cotangents([leaf()], [None])[0] == 1
    with pytest.raises(RuntimeError, match="scalar"):
        nodes.default_cotangents([leaf(2)], [None])


class Spoils(torch.autograd.Function):
    @staticmethod
    def forward(ctx, label, x, constant):
        ctx.save_for_backward(x)
        ctx.extra = [constant]
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        del ctx.extra
        return None, gradient.mul_(x.data.mul_(2)), None


def spoiling():
    x = leaf(3)
    return x, Spoils.apply("label", x.clone(), torch.zeros(3))


def test_built_in_nodes_are_told_from_those_in_python():
    types = [type(tensor.grad_fn) for tensor in (leaf(2).sin(), spoiling()[1])]
    assert list(map(nodes.is_built_in, types)) == [True, False]
    assert list(map(functions.is_written_in_python, types)) == [False, True]


def test_a_rehearsal_answers_by_slot_and_leaves_no_mark():
    (x, output), ones = spoiling(), torch.ones(3)
    for _ in range(2):
        assert_close(functions.rehearse_backward(output.grad_fn, [ones]), [2 * x, None])
    assert_close([ones, *functions.held_tensors(output.grad_fn)], [torch.ones(3), x, torch.zeros(3)])


def test_autograd_calls_the_shield_of_a_node():
    x, output = spoiling()
    with functions.shielded([output.grad_fn], rehearsal=True):
        assert_close(torch.autograd.grad(output.sum(), x, retain_graph=True)[0], 2 * x)
    assert_close(torch.autograd.grad(output, x, torch.ones(3))[0], 2 * x)


def test_reading_does_not_clear_what_a_function_saved():
    x = leaf(3)
    output = type("Clears", (Spoils,), {"clear_saved_tensors_on_access": True}).apply("label", x, x)
    assert_close([functions.saved_tensors(output.grad_fn) for _ in range(2)], [(x,), (x,)])


def test_the_names_of_torchs_own_python_functions():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda *_: None)
    assert type(layer(leaf(2)).grad_fn).__name__ in kinds.PASS_THROUGH
    assert type(checkpoint(torch.sin, leaf(2), use_reentrant=True).grad_fn).__name__ in kinds.OPAQUE
    assert nn.parallel.distributed._DDPSink._backward_cls.__name__ in kinds.PASS_THROUGH
    assert nn.parallel._functions.Broadcast._backward_cls.__name__ in kinds.OPAQUE
