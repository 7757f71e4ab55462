"""`linear_cross_entropy` gives what the logits give, and never holds them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from curvext import accumulate, extend, extract, linear_cross_entropy, samples
from curvext import extensions as ext
from curvext._engine.forms import head
from curvext.operators import GGN, Hessian
from curvext.privacy import PrivacyEngine
from test.problems.base import Net
from test.support import as_tensor, every_extension, name_of, silent, trainable

pytestmark = [pytest.mark.usefixtures("float64"), silent]


def with_logits(rows, table, target, linear_bias=None, **options):
    return F.cross_entropy(F.linear(rows, table, linear_bias), target, **options)


@pytest.fixture(autouse=True)
def in_several_pieces(monkeypatch):
    monkeypatch.setattr(head, "_FEWEST_ROWS", 2)


def language_model(kind="own", classes=7):
    def body(m, ids, labels=None, loss=None, **options):
        hidden = m.mix(m.embed(ids)).tanh().flatten(0, 1)
        return (
            hidden
            if loss is None
            else loss(hidden, m.head.weight, labels.flatten(), linear_bias=m.head.bias, **options)
        )

    model = Net(body, embed=nn.Embedding(classes, 4), mix=nn.Linear(4, 4), head=nn.Linear(4, classes, kind != "tied"))
    model.head.weight = model.embed.weight if kind == "tied" else model.head.weight
    model.head.requires_grad_(kind != "frozen")
    for part in (model.embed, model.mix) if kind == "alone" else ():
        part.requires_grad_(False)
    ids = torch.randint(classes, (3, 5))
    return extend(model), ids, ids.roll(1).index_fill(1, torch.tensor([1]), -100)


@pytest.mark.parametrize("kind", ["own", "tied", "frozen", "alone"])
@pytest.mark.parametrize(
    "extension", [*(e for e in every_extension() if name_of(e) != "KFRA"), ext.KFAC(2, pairs=True)], ids=name_of
)
def test_every_extension(kind, extension):
    (model, ids, labels), found = language_model(kind), []
    if name_of(extension) in ("PCHMP", "DiagHessian", "BatchDiagHessian") and kind == "tied":
        model.embed.weight = nn.Parameter(model.embed.weight.detach())  # A weight that meets itself has no rule here.
    for loss in linear_cross_entropy, with_logits:
        torch.manual_seed(1)
        model.zero_grad()
        with extract(extension):
            (value := model(ids, labels, loss, label_smoothing=0.1)).backward()
        found.append([value, *((p.grad, as_tensor(p, extension)) for p in trainable(model))])
    assert_close(*found)


@pytest.mark.parametrize("objective", [torch.sum, lambda each: F.logsigmoid(each.view(3, 5).sum(1) - 8).sum()])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_outside_the_model_on_packed_rows(objective, checkpoints):
    (model, ids, labels), found = language_model("tied"), []
    owners = torch.tensor([[0, 0, 1, 1, 1], [2] * 5, [3, 3, 3, 3, 4]]) if objective is torch.sum else None
    for loss in linear_cross_entropy, with_logits:
        with samples(ids, owners):
            arguments = model(ids), model.head.weight, labels.flatten()
        each = (
            checkpoint(loss, *arguments, reduction="none", use_reentrant=False)
            if checkpoints
            else loss(*arguments, reduction="none")
        )
        with extract(ext.BatchGrad(), ext.DiagGGNExact()):
            objective(each).backward()
        found.append([(p.grad_batch, p.diag_ggn_exact) for p in trainable(model)])
    assert_close(*found)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="This torch has none.")
@pytest.mark.parametrize("kind", ["own", "alone"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_torchs_own_is_served_by_the_same_rule(kind, is_weighted):
    (model, ids, labels), found, weight = language_model(kind), [], torch.rand(7) if is_weighted else None
    for loss, options in (F.linear_cross_entropy, {"options": nn.LinearCrossEntropyOptions()}), (with_logits, {}):
        value = model(ids, labels, loss, weight=weight, **options)
        with extract(ext.BatchGrad(), ext.DiagGGNExact()):
            value.backward()
        found.append([value, *((p.grad_batch, p.diag_ggn_exact) for p in trainable(model))])
    assert_close(*found)


def test_over_a_data_set():
    (model, ids, labels), found = language_model(), []
    labels[0, 2:], vector = -100, torch.randn(sum(p.numel() for p in model.parameters()))
    data = [(ids[:1], labels[:1]), (ids[1:], labels[1:])]
    for loss in linear_cross_entropy, with_logits:

        def loss_fn(hidden, labels, loss=loss):
            return loss(hidden, model.head.weight, labels.flatten(), linear_bias=model.head.bias)

        products = [operator(model, loss_fn, data) @ vector for operator in (Hessian, GGN)]
        found.append([accumulate(model, loss_fn, data, ext.Variance(), ext.KFLR()), products])
    assert_close(*found)


@pytest.mark.parametrize("kind", ["own", "tied"])
def test_a_private_step_and_sampled_curvature_hold_no_logits(kind):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.shape[-1:] == (50,):
                self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
            return result

    (model, ids, labels), found = language_model(kind, classes=50), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    engine = PrivacyEngine(model, optimizer, max_norm=0.1, noise_multiplier=0, batch_size=3, dataset_size=30)
    for loss, fits in (linear_cross_entropy, True), (with_logits, False):
        with Largest() as largest:
            optimizer.zero_grad()
            engine.backward(model(ids, labels, loss, reduction="none").view(3, 5).sum(1))
            optimizer.step()
            found.append([p.grad for p in model.parameters()])
        assert (largest.size <= 15 * 50 / 2) == fits
    assert_close(*found)
    model, ids, labels = language_model(kind, classes=50)
    with Largest() as largest, extract(ext.DiagGGNMC(), ext.BatchL2Grad()):
        model(ids, labels, linear_cross_entropy).backward()
    assert 0 < largest.size <= 15 * 50 / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    rows, weight = (torch.randn(size, 8).to(dtype).requires_grad_() for size in (9, 20))
    target = torch.randint(20, (9,))
    found = linear_cross_entropy(rows, weight, target), F.cross_entropy(F.linear(rows, weight).float(), target)
    assert_close(*found)
    assert_close(*(torch.autograd.grad(loss, (rows, weight)) for loss in found), rtol=0.03, atol=0.004)


def test_no_rows():
    weight = torch.randn(5, 3, requires_grad=True)
    linear_cross_entropy(torch.ones(0, 3, requires_grad=True), weight, torch.arange(0), reduction="sum").backward()
    assert_close(weight.grad, torch.zeros(5, 3))


def test_leading_axes_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"\[2, 3, 4\].*Flatten"):
        linear_cross_entropy(torch.ones(2, 3, 4), torch.ones(5, 4), torch.zeros(2, 3).long())
