"""What scripts that were written for BackPACK rely on."""

import importlib
import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import backpack, disable, extend, extract, memory_cleanup
from curvext.custom_module.branching import Parallel
from curvext.custom_module.pad import Pad
from curvext.custom_module.permute import Permute
from curvext.custom_module.reduce_tuple import ReduceTuple
from curvext.custom_module.scale_module import ScaleModule
from curvext.custom_module.slicing import Slicing
from curvext.extensions import BatchGrad
from test.support import assert_grad_batch_is_right, assert_works, batch, gradients_by_loop, mlp, results, sample_losses


def test_the_hook_meets_each_parameter_once_in_containers():
    model, (x, y) = extend(nn.Sequential(Parallel(mlp(), nn.Linear(4, 3)))), batch()
    expected = gradients_by_loop(sample_losses(model(x), y), list(model.parameters()))

    def undo_the_mean(module):
        for parameter in module.parameters():
            parameter.grad_batch = parameter.grad_batch * len(x)

    with backpack(BatchGrad(), extension_hook=undo_the_mean):
        F.cross_entropy(model(x), y).backward()
    assert_close(results(model.parameters(), "grad_batch"), expected)
    seen = []
    with extract(BatchGrad(), extension_hook=seen.append):
        F.cross_entropy(model(x), y).backward()
    assert model in seen


def test_no_extension_is_a_plain_backward_pass():
    model, (x, y) = extend(mlp(nn.BatchNorm1d(5))), batch()
    expected = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    with backpack():
        F.cross_entropy(model(x), y).backward()
    assert_close(results(model.parameters(), "grad"), list(expected))


def test_one_disable_object_serves_again_and_within_itself():
    model, (x, y), context = extend(mlp()), batch(), disable()
    for _ in range(2):
        with context:
            with context:
                pass
            loss = F.cross_entropy(model(x), y)
        with pytest.raises(RuntimeError, match="disable"), backpack(BatchGrad()):
            loss.backward()
        assert_works(model)


def test_custom_modules_do_their_operations():
    rnn, skip = nn.RNN(5, 4, batch_first=True), nn.Linear(4, 4)
    model = nn.Sequential(
        Pad((1, 0), value=2.0),
        rnn,
        ReduceTuple(0),
        Permute(1, 2, init_transpose=True),
        Permute(0, 2, 1),
        Slicing((slice(None), -1)),
        Parallel(OrderedDict(same=ScaleModule(0.5), other=skip)),
    )
    x, y = torch.randn(6, 2, 4), torch.randint(4, (6,))
    last = rnn(F.pad(x, (1, 0), value=2.0))[0][:, -1]
    assert_close(model(x), 0.5 * last + skip(last))
    assert "6.branch.other.weight" in model.state_dict()
    assert_grad_batch_is_right(extend(model), sample_losses(model(x), y))
    assert_close(
        Parallel(skip, nn.Identity(), merge_module=nn.CosineSimilarity())(last), F.cosine_similarity(skip(last), last)
    )


def test_memory_cleanup_drops_only_stored_tensors():
    layer, block = nn.Linear(2, 2), nn.ModuleDict({"output": nn.Linear(2, 2)})
    layer.input0 = layer.input1 = layer.output = layer.input_scale = torch.ones(2)
    memory_cleanup(layer)
    memory_cleanup(block)
    assert [name for name in vars(layer) if "put" in name] == ["input_scale"]
    assert list(block) == ["output"]


@pytest.mark.no_default_device
def test_a_batch_of_mnist_comes_from_torchvision(monkeypatch):
    images = torch.rand(5, 1, 28, 28)
    stand_in = SimpleNamespace(
        datasets=SimpleNamespace(MNIST=lambda root, transform, download: list(zip(transform(images), range(5)))),
        transforms=SimpleNamespace(
            Compose=lambda steps: lambda x: steps[1](steps[0](x)),
            ToTensor=nn.Identity,
            Normalize=lambda mean, std: lambda x: (x - mean[0]) / std[0],
        ),
    )
    monkeypatch.setitem(sys.modules, "torchvision", stand_in)
    examples = importlib.reload(importlib.import_module("curvext.utils.examples"))
    x, y = examples.load_one_batch_mnist(3, shuffle=False, flat=True)
    assert_close((x, y), ((images[:3].flatten(1) - 0.1307) / 0.3081, torch.arange(3)))
    assert examples.load_one_batch_mnist(4)[0].shape == (4, 1, 28, 28)
