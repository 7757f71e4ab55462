"""Nodes that torch did not write are not taken to be affine, pure or callable twice."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from curvext import AssumptionWarning, UnsupportedError, extend, extract, samples
from curvext.extensions import GGNMP, KFLR, BatchGrad, ClippedGrad, DiagGGNExact, DiagHessian
from test.problems.base import Net, parameter
from test.support import (
    Apply,
    as_tensor,
    assert_grad_batch_is_right,
    assert_refused,
    batch,
    by_owner,
    gradients_by_loop,
    mlp,
    name_of,
    sample_losses,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*torch.jit")]


def sine(backward, **attributes):
    """Return an autograd function for the sine, with the given way to its derivative."""

    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.slope = x.cos()
        return x.sin()

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Sine", (torch.autograd.Function,), methods | attributes).apply


def over_saved(ctx, gradient):
    (x,) = ctx.saved_tensors
    return x.data.copy_(gradient * x.cos())  # Like a Triton kernel, this leaves the version alone.


def once(ctx, gradient):
    slope = ctx.slope
    del ctx.slope
    return gradient * slope


def selectively(function, h):
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
    return checkpoint(function, h, use_reentrant=False, context_fn=policy)


SINES = {
    "writes over what it saved": sine(over_saved),
    "writes over its cotangent": sine(lambda ctx, gradient: gradient.mul_(ctx.slope)),
    "writes over an attribute": sine(lambda ctx, gradient: ctx.slope.mul_(gradient)),
    "deletes an attribute": sine(once),
    "clears what it saved": sine(lambda ctx, g: g * ctx.saved_tensors[0].cos(), clear_saved_tensors_on_access=True),
    "in a selective checkpoint": partial(selectively, lambda h: (h * 1).sin()),
}


def found_with(activation, extension, loss=lambda f, y: sample_losses(f, y).sum()):
    torch.manual_seed(0)
    model, (x, y) = extend(mlp(Apply(activation))), batch(2)
    with extract(extension):
        loss(model(x), y).backward()
    return [(p.grad, as_tensor(p, extension)) for p in model.parameters()]


@pytest.mark.parametrize("extension", [BatchGrad(), ClippedGrad(0.5), DiagGGNExact(), KFLR()], ids=name_of)
@pytest.mark.parametrize("name", SINES)
def test_a_backward_that_can_run_only_once(name, extension):
    assert_close(found_with(SINES[name], extension), found_with(torch.sin, extension))


@pytest.mark.filterwarnings("ignore::curvext.AssumptionWarning")
def test_products_through_a_backward_that_writes_over_its_cotangent():
    assert_close(found_with(SINES["writes over its cotangent"], GGNMP()), found_with(torch.sin, GGNMP()))


class ScaleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        for_scale = (gradient * x).sum(0)
        return gradient.mul_(scale), for_scale


@pytest.mark.filterwarnings("ignore::curvext.SlowPathWarning")
def test_the_slow_path_through_a_function_that_writes_over_its_cotangent():
    model, x = Net(lambda m, x, f: f(m.a(x), m.scale), a=nn.Linear(4, 3), scale=parameter(3)), batch()[0]
    expected = gradients_by_loop(by_owner(model(x, torch.mul)), list(model.parameters()))
    with extract(BatchGrad()):
        by_owner(extend(model)(x, ScaleInPlace.apply)).sum().backward()
    assert_close([(p.grad_batch, p.grad) for p in model.parameters()], [(g, g.sum(0)) for g in expected])


def test_a_backward_that_draws_leaves_the_random_stream_of_a_plain_pass():
    noisy, drawn = sine(lambda ctx, gradient: gradient * ctx.slope + 0 * torch.rand(())), []
    for extensions in (), (BatchGrad(), DiagGGNExact()):
        torch.manual_seed(0)
        with extract(*extensions):
            extend(mlp(Apply(noisy)))(batch()[0]).square().sum().backward()
        drawn.append(torch.rand(()))
    assert drawn[0] == drawn[1]


def snake(h):
    return h + torch.sin(h) ** 2 * 0.5


def squared_error(f, y):
    return ((f - 1) * (f - 1) * 0.5).sum()


def gate(h):
    return torch.relu(h) * h


@pytest.mark.no_default_device
def test_scripted_functions_keep_their_curvature_once_torch_has_fused_them():
    """From their second call on they are single nodes that show nothing of what they saved."""
    activation, loss = torch.jit.script(snake), torch.jit.script(squared_error)
    for extension in DiagGGNExact(), DiagHessian(), DiagGGNExact():
        assert_close(found_with(activation, extension, loss), found_with(snake, extension, squared_error))


@pytest.mark.no_default_device
@pytest.mark.filterwarnings("ignore::curvext.AssumptionWarning")
def test_a_batch_in_which_a_scripted_function_is_flat_does_not_spoil_the_next():
    scripted = torch.jit.script(gate)
    model = extend(Net(lambda m, x, shift: scripted(m.a(x) + shift), a=nn.Linear(4, 3)))
    for shift in -9.0, -9.0, -9.0, 1.0:
        assert_grad_batch_is_right(model, by_owner(model(batch(2)[0], shift)))


@pytest.mark.no_default_device
def test_a_scripted_part_works_and_a_scripted_model_is_refused_in_words():
    model = extend(nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Tanh()), nn.Linear(4, 3)))
    assert_grad_batch_is_right(model, by_owner(model(batch()[0])))
    with pytest.raises(UnsupportedError, match="scripted from"):
        extend(torch.jit.script(mlp()))


class FusedLoss(torch.autograd.Function):
    """Cross-entropy that makes its gradient in the forward pass, as losses that save memory do."""

    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits.softmax(1) - F.one_hot(labels, 3))
        return sample_losses(logits, labels).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.parametrize("inside", [False, True], ids=["after the model", "inside it"])
def test_a_fused_loss_has_gradients_and_its_missing_curvature_is_said(inside):
    model, (x, y) = Net(lambda m, x, y: FusedLoss.apply(m.net(x), y) if inside else m.net(x), net=mlp()), batch()
    expected = gradients_by_loop(sample_losses(model.net(x), y), list(model.parameters()))

    def loss():
        return extend(model)(x, y) if inside else FusedLoss.apply(extend(model)(x, y), y)

    with extract(BatchGrad()):
        loss().backward()
    assert_close([p.grad_batch for p in model.parameters()], expected)
    with pytest.warns(AssumptionWarning, match="FusedLoss.*assumed to be zero"), extract(DiagGGNExact()):
        loss().backward()


def test_a_model_that_returns_losses_written_by_hand_is_told_that_they_have_no_curvature():
    model = extend(Net(lambda m, x: m.net(x).logsumexp(1), net=mlp()))
    with pytest.warns(UserWarning, match="linear in the predictions"), extract(DiagGGNExact()):
        model(batch()[0]).sum().backward()


@pytest.mark.no_default_device
def test_a_backward_that_communicates_is_never_run_to_look_at_it(tmp_path):
    sent = []

    def summed_over_ranks(ctx, gradient):
        torch.distributed.all_reduce(gradient := gradient * ctx.slope)
        sent.append(gradient)
        return gradient

    model, x = extend(mlp(Apply(sine(summed_over_ranks)))), batch()[0]
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert_refused(model, model(x).sum(), BatchGrad(), "communicates", "allow_coupling")
        assert not sent
        with extract(BatchGrad(), allow_coupling=True):
            model(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close([model[0].bias.grad_batch], sent)


@pytest.mark.parametrize("materializes", [False, True])
def test_outputs_that_nothing_reads_get_what_autograd_gives(materializes):
    class Totals(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            ctx.set_materialize_grads(materializes)
            return rows.sum(1), None, 2 * rows

        @staticmethod
        def backward(ctx, of_totals, of_nothing, of_doubles):
            assert of_nothing is None and (of_doubles is not None) == materializes
            return of_totals[:, None].expand(-1, 3)

    model, x = extend(Net(lambda m, x: Totals.apply(m.a(x))[0], a=nn.Linear(4, 3))), torch.randn(7, 4)
    with samples(x, owners := torch.tensor([0, 0, 1, 1, 1, 1, 2])):
        losses = by_owner(model(x), owners)
    assert_grad_batch_is_right(model, losses)
