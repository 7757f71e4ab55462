"""Losses that mix the samples where no Hessian shows it, beside those that only look so."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import extend, extract, samples
from curvext._engine.plan.losses import each_loss_reads_one_sample
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.reuse import make_plan
from curvext.extensions import BatchGrad
from test.support import N, assert_grad_batch_is_right, assert_refused, batch, mlp, sample_losses, silent

pytestmark = [pytest.mark.usefixtures("float64"), silent]


def load(f):
    return F.one_hot(f.argmax(1), 3).to(f.dtype).mean(0)


MIXING = {
    "hinge over pairs": lambda f, y: (f[:, None, 0] - f[None, :, 1]).relu().sum(),
    "hinge over picked pairs": lambda f, y: (f[torch.tensor([0, 1])] - f[torch.tensor([3, 2])]).relu().sum(),
    "worst sample": lambda f, y: sample_losses(f, y).max(),
    "hardest samples": lambda f, y: sample_losses(f, y).topk(2).values.sum(),
    "flooding": lambda f, y: (F.cross_entropy(f, y) - 0.5).abs(),
    "balancing": lambda f, y: (load(f) * f.softmax(1).mean(0)).sum(),
    "balancing by a dot": lambda f, y: load(f) @ f.sigmoid().mean(0),
    "balancing before the mean": lambda f, y: (load(f) * f.softmax(1)).mean(),
}
SEPARATE = {
    "hinge": lambda f, y: (1 - f[torch.arange(N), y]).relu(),
    "best class": lambda f, y: f.amax(1),
    "weighted tasks": lambda f, y: (f.square() * torch.arange(3.0)).sum(1),
    "own rewards": lambda f, y: (f.softmax(1) * F.one_hot(y, 3)).sum(1),
}


@pytest.mark.parametrize("loss", MIXING)
def test_mixing_is_told_of_with_the_remedy(loss):
    model, (x, y) = extend(mlp()), batch()
    with pytest.warns(UserWarning, match="mix.* the samples.*allow_coupling"), extract(BatchGrad()):
        MIXING[loss](model(x), y).backward()
    with extract(BatchGrad(), allow_coupling=True):
        MIXING[loss](model(x), y).backward()


@pytest.mark.parametrize("loss", SEPARATE)
def test_terms_of_one_sample_each_get_no_warning(loss):
    model, (x, y) = extend(mlp()), batch()
    assert_grad_batch_is_right(model, SEPARATE[loss](model(x), y))


def test_the_guard_against_broadcasting_holds_on_a_reused_plan():
    model, x = extend(nn.Linear(4, 1)), batch()[0]
    assert_grad_batch_is_right(model, (model(x) * torch.randn(N, N)).sum(1))
    assert_refused(model, (model(x) * torch.randn(N)).sum(1).sum(), BatchGrad(), "[N, 1] against [N]")


@pytest.mark.parametrize("by_mask", [False, True])
def test_a_shifted_label_at_the_boundary_of_two_documents_mixes_unless_it_is_ignored(by_mask):
    model, ids, owners = extend(nn.Embedding(5, 5)), torch.randint(5, (1, 7)), torch.tensor([0, 0, 0, 1, 1, 2, 2])
    for ignored, is_separate in ([2, 4], True), ([1, 4], False), ([2, 4], True):
        with samples(ids, owners[None]):
            logits = model(ids)[0, :-1]
        labels = ids[0, 1:].index_fill(0, torch.tensor(ignored), -100)
        terms = F.cross_entropy(logits, labels.clamp(min=0) if by_mask else labels, reduction="none")
        losses = torch.zeros(3).index_add(0, owners[1:], terms * (labels >= 0) if by_mask else terms)
        graph = ModelGraph([losses])
        assert each_loss_reads_one_sample(graph, make_plan(graph)) == is_separate
