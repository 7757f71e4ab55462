"""An extended model stays an ordinary module, and keeps nothing that a plain one would not."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import (
    disable,
    extend,
    extract,
    unextend,
)
from curvext.checks import check_gradient, check_jacobian
from curvext.extensions import (
    GGNMP,
    HMP,
    KFAC,
    PCHMP,
    BatchGrad,
    BatchL2Grad,
    DiagGGNExact,
    Variance,
)
from test.problems.base import Net
from test.support import (
    Apply,
    N,
    as_tensor,
    assert_grad_batch_is_right,
    assert_works,
    batch,
    every_extension,
    ggn_diagonals,
    gradients_by_loop,
    hook_counts,
    mlp,
    name_of,
    results,
    run,
    sample_losses,
    trainable,
    wait_for_backward_thread,
    without_garbage_collector,
)

pytestmark = pytest.mark.usefixtures("float64")


def test_extend_is_in_place_and_idempotent():
    model = extend(mlp(), batch_dim=1)
    counts, (x, y) = hook_counts(model), batch(2)
    assert extend(model, use_converter=True) is model
    assert hook_counts(model) == counts
    assert_grad_batch_is_right(model, sample_losses(model(x.transpose(0, 1)).transpose(0, 1), y))


def test_unextend_leaves_a_plain_model():
    model = extend(mlp())
    run(model, *every_extension())
    assert unextend(model) is model
    assert hook_counts(model) == hook_counts(mlp())
    assert not any(map(vars, model.parameters()))
    assert b"curvext" not in pickle.dumps(model)
    assert_works(extend(model))


def test_disable_records_nothing_and_nests():
    model = extend(mlp())
    with disable():
        with disable():
            pass
        assert not model(batch()[0]).grad_fn.metadata
    assert_works(model)


def test_the_forward_pass_and_the_random_stream_are_those_of_the_plain_model():
    plain, x, found = mlp(nn.Dropout()), batch(2)[0], []
    for model in (plain, extend(copy.deepcopy(plain))):
        torch.manual_seed(1)
        output = model(x)
        with extract(BatchGrad(), DiagGGNExact()) if model is not plain else torch.enable_grad():
            output.square().sum().backward()
        found.append((output, torch.rand(3)))
    assert_close(*found, rtol=0, atol=0)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_extended_on_its_own_and_has_no_products(duplicate):
    model = extend(mlp())
    run(model, *every_extension())
    twin, before = duplicate(model), model[0].weight.grad_batch
    assert not any(hasattr(p, name) for p in twin.parameters() for name in ("hmp", "ggnmp", "pchmp"))
    assert_works(twin)
    assert hook_counts(unextend(twin)) == hook_counts(mlp())
    assert model[0].weight.grad_batch is before and callable(model[0].weight.hmp)
    assert_works(model)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_pass_between_plain_and_extended_models(assign):
    model, plain = extend(mlp()), mlp()
    run(model, BatchGrad(), HMP())
    mlp().load_state_dict(model.state_dict())
    model.load_state_dict(plain.state_dict(), assign=assign)
    assert_close(model.state_dict(), plain.state_dict())
    assert_works(model)


def test_results_follow_a_change_of_dtype():
    model, (x, y) = extend(mlp()), batch()
    assert_works(model)
    assert_grad_batch_is_right(model, sample_losses(model.to(torch.float32)(x.float()), y))


def by_forward_ad(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def by_vmap_of_grad(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).square().sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


@pytest.mark.parametrize("transform", [by_forward_ad, by_vmap_of_grad, lambda model, x: torch.func.hessian(model)(x)])
def test_transforms_see_the_plain_model(transform):
    model, x = mlp(), batch()[0]
    expected = transform(model, x)
    with extract(BatchGrad()):
        assert_close(transform(extend(model), x), expected)
    assert not any(map(vars, model.parameters()))
    assert_works(model)


def test_derivative_checks_leave_an_extended_model_and_its_results_alone():
    model, x = extend(mlp()), batch(n=2)[0]
    run(model, BatchGrad(), HMP())
    before = model[0].weight.grad_batch
    check_gradient(model, x)
    check_jacobian(model, x)
    assert model[0].weight.grad_batch is before
    assert_works(model)


def test_threads_that_meet_in_both_passes_do_not_disturb_each_other(device):
    barrier = threading.Barrier(2, timeout=30)

    def meet(value):
        barrier.wait()
        return value

    def work(model, x, y):
        hook = meet if device == "cpu" else None  # Any other device has one thread for all backward passes.
        assert_grad_batch_is_right(model, sample_losses(model(x), y), extension_hook=hook)

    jobs = [(extend(mlp(Apply(meet))), *batch(2, n=n)) for n in (3, 5)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, *zip(*jobs)))


def test_contexts_hold_for_their_own_thread_only():
    model, other, x = extend(mlp()), extend(mlp()), batch()[0]
    with disable(), extract(Variance()), ThreadPoolExecutor(1) as pool:
        pool.submit(assert_works, model).result()
        pool.submit(lambda: other(x).sum().backward()).result()
    assert not any(map(vars, other.parameters())) and not hasattr(model[0].weight, "variance")


def watched_step():
    """Return a model, a loss, and a function that counts the activations whose memory is still held."""
    storages = []

    def layer(h):
        storages.append(weakref.ref((h := h.tanh()).untyped_storage()))
        return h

    def held():
        wait_for_backward_thread()
        return sum(storage() is not None for storage in storages)

    model, (x, y) = extend(mlp(Apply(layer))), batch()
    storages.append(weakref.ref(x.untyped_storage()))
    return model, nn.functional.cross_entropy(model(x), y), held


def test_nothing_is_kept_from_a_forward_pass_alone():
    with without_garbage_collector():
        _model, loss, held = watched_step()
        assert held() == 2
        del loss
        assert held() == 0


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("extension", every_extension(), ids=name_of)
def test_nothing_outlives_the_graph_but_products_until_deleted(extension, retain_graph):
    with without_garbage_collector():
        model, loss, held = watched_step()
        with extract(extension):
            loss.backward(retain_graph=retain_graph)
        del loss
        for parameter in model.parameters() if isinstance(extension, HMP | GGNMP | PCHMP) else ():
            assert as_tensor(parameter, extension).any()
            delattr(parameter, extension.savefield)
        assert held() == 0


def test_a_model_that_keeps_an_activation_can_still_be_freed():
    def forward(self, x):
        self.last = self.net(x)
        return self.last

    model = extend(Net(forward, net=mlp()))
    run(model, BatchGrad())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("positions", [(), (3,)])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_gives_float32_results_near_the_exact_ones(positions, backward_inside, device):
    model, (x, y) = extend(mlp().float()), batch(*positions)
    parameters, x = trainable(model), x.float()
    gradients = gradients_by_loop(sample_losses(model(x), y), parameters)
    expected = gradients, [g.sum(0) for g in gradients], ggn_diagonals(model(x), parameters)
    with torch.autocast(device, torch.bfloat16):
        loss = sample_losses(model(x), y).sum()
    with (
        torch.autocast(device, torch.bfloat16, backward_inside),
        extract(BatchGrad(), DiagGGNExact(), BatchL2Grad(), KFAC()),
    ):
        loss.backward()
    for savefield, references in zip(("grad_batch", "grad", "diag_ggn_exact"), expected):
        for value, reference in zip(results(parameters, savefield), references):
            assert_close(value, reference, rtol=0, atol=0.03 * reference.abs().max().item())
    assert {t.dtype for p in parameters for t in (p.batch_l2, *p.kfac)} == {torch.float32}


def test_channels_last():
    layers = nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 2)
    model = extend(nn.Sequential(*layers)).to(memory_format=torch.channels_last)
    x = torch.randn(N, 2, 4, 4).to(memory_format=torch.channels_last)
    assert_grad_batch_is_right(model, model(x).sin().sum((1, 2, 3)))
    assert all(p.grad.stride() == p.stride() for p in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_extended_model_can_be_traced():
    model, x = extend(mlp()), batch()[0]
    assert_close(torch.jit.trace(model, x)(x + 1), model(x + 1))
    assert_works(model)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_call_that_returns_its_input_as_it_is_leaves_nothing_behind(checkpoints):
    def step():
        h = model[0](torch.randn(6, 4)).sin()
        with extract(BatchGrad()):
            (checkpoint(part, h, use_reentrant=False) if checkpoints else part(h)).sum().backward(retain_graph=True)
        gc.collect()
        return sum(type(item).__name__ == "Call" for item in gc.get_objects())

    model, part = extend(nn.Sequential(nn.Linear(4, 4))), extend(nn.Sequential(Apply(torch.Tensor.contiguous), mlp()))
    counts = [step() for _ in range(4)]
    assert counts[2] == counts[3]
