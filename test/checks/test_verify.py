"""`verify` passes right results and catches wrong ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import AssumptionWarning, extend, samples, verify
from curvext.extensions import KFRA, PCHMP, BatchGrad, DiagGGNExact, Variance
from test.problems.base import Net
from test.support import batch, every_extension, mlp, name_of, with_rule

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("extension", [e for e in every_extension() if not isinstance(e, KFRA | PCHMP)], ids=name_of)
def test_verify_agrees_and_leaves_the_model_as_it_was(extension):
    model, (x, y) = mlp().float(), batch()
    report = verify(model, nn.CrossEntropyLoss(), x.float(), y, extension)
    assert report, report
    assert name_of(extension) in str(report) or extension.savefield in str(report)
    assert all(p.grad is None and not vars(p) and p.dtype == torch.float32 for p in model.parameters())
    assert not model._forward_hooks


def test_verify_takes_dropout_and_keyword_inputs():
    model, (x, y) = extend(Net(lambda self, data: self.net(data), net=mlp(nn.Dropout()))), batch()
    assert verify(model, F.cross_entropy, {"data": x}, y, BatchGrad(), Variance(), DiagGGNExact())


@pytest.mark.parametrize("extension", [BatchGrad, Variance, DiagGGNExact], ids=name_of)
@pytest.mark.parametrize("spoil", [lambda s: 1.1 * s, lambda s: s.flip(1)], ids=["scaled", "reordered"])
def test_verify_catches_a_wrong_rule(spoil, extension):
    layer = with_rule(lambda layer, inputs, s: {"weight": (spoil(s), inputs[0]), "bias": s})(5, 5)
    report = verify(mlp(layer), F.cross_entropy, *batch(), extension())
    assert not report
    assert "1.weight" in str(report)


def test_verify_does_not_share_a_wrong_guess_at_the_samples():
    model = Net(lambda m, x: m.net(torch.tensor(x.cpu().numpy()[::-1].copy())), net=mlp())
    with pytest.warns(AssumptionWarning):
        report = verify(model, lambda f, y: F.cross_entropy(f, y.flip(0)), *batch())
    assert not report
    assert "DIFFERS" in str(report)


def stating(m, x):
    with samples(x):
        return m.net(x)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: mlp(nn.Dropout()), "dropout"), (lambda: Net(stating, net=mlp()), "not the rows"), (mlp, None)],
    ids=["dropout", "stated samples", "neither"],
)
def test_verify_says_when_it_could_not_check_the_layout(make, cause):
    report = verify(make(), F.cross_entropy, *batch())
    text = " ".join(str(report).split())
    assert report
    assert ("Not checked: which rows belong to which sample" in text) == bool(cause)
    assert (cause or "") in text


def test_verify_weights_the_samples_as_the_loss_does():
    x, y = batch()
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]))
    report = verify(mlp(), loss_fn, x, y, BatchGrad(), DiagGGNExact())
    assert report
    assert "Not checked" not in str(report)


class Square(torch.autograd.Function):
    """With `hides`, the slope is computed in the forward pass, so autograd sees no curvature."""

    @staticmethod
    def forward(ctx, x, hides):
        ctx.save_for_backward(x.clone() if hides else x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0], None


@pytest.mark.filterwarnings("ignore::curvext.AssumptionWarning")
@pytest.mark.parametrize("hides", [False, True])
def test_finite_differences_see_curvature_that_autograd_misses(hides):
    report = verify(mlp(), lambda f, y: Square.apply(f, hides).sum(), *batch(n=2), DiagGGNExact())
    assert bool(report) != hides
    assert "finite differences" in str(report)


def test_verify_reports_a_refusal_and_what_has_no_reference():
    refusal = verify(mlp(nn.BatchNorm1d(5)), F.cross_entropy, *batch())
    assert not refusal
    assert "REFUSED" in str(refusal)
    assert "not compared" in str(verify(mlp(), F.cross_entropy, *batch(), KFRA()))


def test_verify_at_a_minimum_and_on_an_empty_batch():
    model, x = mlp(), batch()[0]
    assert verify(model, F.mse_loss, x, model(x).detach(), BatchGrad(), DiagGGNExact())
    with pytest.raises(ValueError, match="empty"):
        verify(model, F.cross_entropy, *batch(n=0))
