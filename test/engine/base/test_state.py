"""Torch's modes, the switches of a thread, and what tensors and modules know of themselves."""

import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from curvext._engine.base.torch import modes, modules, state, tensors
from curvext._engine.drivers.compile.tracer import Tracer
from test.support import assert_nothing_is_left_active


class Listener(modes.Interceptor):
    def __init__(self):
        self.heard = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.heard.append(func)
        return func(*args, **(kwargs or {}))


def test_modes_can_be_suspended_and_left_out_of_turn():
    x, (lower, upper) = torch.ones(2), (Listener(), Listener())
    modes.push_mode(lower)
    modes.push_mode(upper)
    with modes.unintercepted() as suspended:
        torch.sin(x)
    torch.cos(x)
    assert not modes.pop_if_on_top(lower)
    modes.leave_mode(lower)
    torch.tan(x)
    assert modes.pop_if_on_top(upper)
    assert (suspended, lower.heard, upper.heard) == ([lower, upper], [torch.cos], [torch.cos, torch.tan])
    assert_nothing_is_left_active()


def test_a_mode_hears_each_way_to_start_a_backward_pass():
    loss = (x := torch.ones((), requires_grad=True)) + 1
    with Listener() as mode:
        loss.backward()
        torch.autograd.backward(loss)
        torch.autograd.grad(loss, x)
    assert mode.heard == [torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad]


def test_an_operator_mode_that_a_hook_pushes_sees_that_node_alone():
    class Watcher(modes.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, watched, hidden = [], [], torch.ones(2, requires_grad=True).cos().sin()
    hidden.grad_fn.register_prehook(lambda _: modes.push_operator_mode(Watcher()))
    hidden.grad_fn.register_hook(lambda *_: watched.append(modes.operators_are_watched()) or modes.pop_operator_mode())
    hidden.sum().backward()
    assert torch.ops.aten.cos.default in seen
    assert torch.ops.aten.sin.default not in seen
    assert (watched, modes.operators_are_watched()) == ([True], False)


def inside_function(function):
    methods = {"forward": staticmethod(lambda ctx, x: function(x))}
    return type("Calls", (torch.autograd.Function,), methods).apply


def traced(function):
    def call(x):
        with Tracer([x]):
            return function(x)

    return call


def with_dual_tensors(function):
    def call(x):
        with forward_ad.dual_level():
            return function(x)

    return call


@pytest.mark.parametrize(
    ("switch", "wrap"),
    [
        (state.is_transforming, torch.vmap),
        (state.is_recording, torch.vmap),
        (state.is_tracing, traced),
        (state.is_inside_function, inside_function),
        (state.has_dual_tensors, with_dual_tensors),
    ],
    ids=["transforming", "recording", "tracing", "inside a function", "dual tensors"],
)
def test_each_switch_is_on_inside_its_context_only(switch, wrap):
    with torch.no_grad():
        answers = [switch()]
        wrap(lambda x: answers.append(switch()) or x + 1)(torch.ones(2))
    assert answers == [False, True]


def test_inference_mode_is_not_taken_for_a_function():
    with torch.inference_mode():
        assert not state.is_inside_function()
        assert tensors.version_of(torch.ones(2)) == 0


def test_autocast_can_be_switched_off_without_naming_the_device(device):
    if device == "sim":
        pytest.skip("The stand-in has no autocast.")
    x = torch.ones(2, 2)
    with torch.autocast(device, torch.float16):
        with state.without_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.float16


def test_vmap_can_be_told_to_loop_in_silence():
    with warnings.catch_warnings(action="error"), state.quiet_vmap():
        assert torch.vmap(lambda x: x.histc(2))(torch.ones(3, 4, device="cpu")).sum() == 12


def test_views_share_their_base_and_version():
    base = torch.ones(2, 3)
    assert tensors.holds_memory_alone(base)
    view = base[0][1:]
    view.add_(1)
    assert (tensors.base_of(base), tensors.version_of(base)) == (None, 1)
    assert tensors.base_of(view) is base
    assert not tensors.holds_memory_alone(base)
    assert tensors.holds_memory_alone(torch.ones(4).view(2, 2))


@pytest.mark.no_default_device
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of torch has no oneDNN.")
def test_onednn_multiplies_plain_tensors_and_can_be_switched_off():
    x, weight = torch.randn(3, 4), torch.randn(2, 4)
    assert_close(tensors.onednn_linear(x, weight), x @ weight.T)
    assert tensors.onednn_is_enabled()
    with torch.backends.mkldnn.flags(False, None, None, None):
        assert not tensors.onednn_is_enabled()


def test_the_tables_and_families_of_modules():
    shared, norm = nn.Linear(2, 2, bias=False), nn.SyncBatchNorm(2)
    model = nn.Sequential(shared, nn.Sequential(norm, shared), nn.Linear(2, 2))
    model[2].weight, model.absent = shared.weight, nn.Identity()
    model.absent = None
    assert list(map(id, modules.parameters_in(modules.modules_of([model])))) == list(map(id, model.parameters()))
    assert modules.parameter_table(shared) == {"weight": shared.weight, "bias": None}
    assert modules.buffer_table(norm)["running_mean"] is norm.running_mean
    assert isinstance(norm, modules.BatchNorm)
    assert isinstance(nn.AlphaDropout(), modules.Dropout)
    assert isinstance(nn.CrossEntropyLoss(), modules.Loss)
