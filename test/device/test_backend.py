"""The stand-in behaves like a GPU where the other tests count on that, and its kernels are right."""

import copy
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from test import standin
from test.problems.base import Net
from test.sides import readers_in

pytestmark = [pytest.mark.no_default_device, pytest.mark.usefixtures("sim", "float64")]


def test_operands_and_generators_of_the_cpu_are_refused():
    x = torch.ones(2, device="sim")
    assert (x[torch.tensor([1])] * torch.tensor(3.0)).item() == 3
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="device type for generator"):
        x.normal_(generator=torch.Generator())


def test_it_has_a_generator_of_its_own():
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        state = torch.get_rng_state()
        draws.append(F.dropout(torch.randn(20, device="sim")).tolist())
        assert torch.equal(torch.get_rng_state(), state)
    assert draws[0] == draws[1] != draws[2]


def test_it_has_a_backward_thread():
    x, threads = torch.ones(2, device="sim", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_a_moved_model_keeps_its_parameters():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to("sim").weight is weight and weight.device.type == "sim"


def test_transfers_are_counted(transfers):
    with transfers() as counted:
        x = torch.ones(3).to("sim").exp()
        x.cpu(), x.sum().item()
    x.cpu()
    assert counted.calls == {("to device", None): 1, ("to host", None): 2}
    assert counted.bytes == {("to device", None): 24, ("to host", None): 32}


def test_float64_can_be_taken_away():
    x = torch.ones(2, dtype=torch.float32, device="sim")
    with standin.without_float64(), pytest.raises(TypeError, match="float64"):
        x.double()
    assert x.double().dtype == torch.float64


def packed(layer, x):
    return layer(pack_padded_sequence(x, [3, 3, 2, 1], batch_first=True))[0].data


LAYERS = {
    "LSTM": ("CudnnRnn", partial(nn.LSTM, 2, 2, 2, bidirectional=True), lambda f, x: f(x)[0]),
    "packed GRU": ("CudnnRnn", partial(nn.GRU, 2, 2), packed),
    "LSTMCell": ("ThnnFusedLstmCell", partial(nn.LSTMCell, 2, 2), lambda f, x: sum(f(x[0], (x[1], x[2])))),
    "GRUCell": ("ThnnFusedGruCell", partial(nn.GRUCell, 2, 2), lambda f, x: f(x[0], x[1])),
    "BatchNorm": ("CudnnBatchNorm", partial(nn.BatchNorm1d, 3), lambda f, x: f(x)),
    "RMSNorm": ("FusedRmsNorm", partial(nn.RMSNorm, 2), lambda f, x: f(x)),
    "attention": (
        "ScaledDotProductEfficientAttention",
        partial(nn.MultiheadAttention, 2, 2),
        lambda f, x: f(x, x, x, need_weights=False)[0],
    ),
}


def node_names(model, x):
    """Return those of a pass on the stand-in, which must give the values and gradients that the CPU gives."""
    found = []
    for device in ("cpu", "sim"):
        twin, inputs = copy.deepcopy(model).to(device), x.to(device).requires_grad_()
        output = twin(inputs)
        found.append([output, *torch.autograd.grad(output.sin().sum(), [inputs, *twin.parameters()])])
    assert_close(*found, check_device=False)
    return {node.name() for node in readers_in(output.sum().grad_fn)}


@pytest.mark.parametrize("layer", LAYERS)
def test_it_makes_the_nodes_of_cuda(layer):
    node, make, call = LAYERS[layer]
    assert f"{node}Backward0" in node_names(Net(lambda m, x: call(m.f, x), f=make()), torch.randn(4, 3, 2))


def test_it_makes_the_node_of_mps_for_a_while():
    layer, x = nn.Linear(2, 3), torch.randn(4, 3, 2)
    with standin.like_mps():
        assert "LinearBackward0" in node_names(layer, x)
    assert "AddmmBackward0" in node_names(layer, x)
