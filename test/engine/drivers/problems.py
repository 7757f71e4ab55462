"""Small data sets with their models and losses, and what `extract` gives for each as one batch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from curvext import extend, extract
from curvext import extensions as ext

SIZES = (4, 2, 1, 3)  # The labels of the second batch are ignored.


class Routed(nn.Module):
    """Rows with a positive first feature pass an expert, which a batch without any does not call."""

    def __init__(self):
        super().__init__()
        self.first, self.expert, self.head, self.unused = (nn.Linear(3, 3) for _ in range(4))

    def forward(self, x):
        hidden, rows = self.first(x).tanh(), (x[:, 0] > 0).nonzero()[:, 0]
        return self.head(hidden.index_add(0, rows, self.expert(hidden[rows])) if len(rows) else hidden)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def mlp(kind=nn.Sequential):
    return kind(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def cnn():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))


def tagger():
    return nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Linear(4, 3))


def labels(*shape):
    return torch.randint(3, (10, *shape)).index_fill(0, torch.tensor([0, 4, 5]), -100)


def token_loss(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten())


def masked_loss(out, y):
    return (F.cross_entropy(out, y.clamp(min=0), reduction="none") * (y >= 0)).sum() / (y >= 0).sum()


def outliers():
    """The Huber loss has no curvature on the second batch."""
    return torch.randn(10, 3).double().index_fill(0, torch.tensor([4, 5]), 50)


def routed_inputs():
    x = torch.randn(10, 3)
    x[:, 0] = torch.tensor([-1, -1, -1, -1, 1, -1, -1, 1, -1, 2])
    return x


PROBLEMS = {
    "classifier": lambda: (mlp(), nn.CrossEntropyLoss(torch.rand(3).double()), torch.randn(10, 3), labels()),
    "summed": lambda: (mlp(), nn.MSELoss(reduction="sum"), torch.randn(10, 3), torch.randn(10, 3).double()),
    "flat": lambda: (mlp(), nn.HuberLoss(), torch.randn(10, 3), outliers()),
    "masked": lambda: (mlp(), masked_loss, torch.randn(10, 3), labels()),
    "images": lambda: (cnn(), nn.CrossEntropyLoss(label_smoothing=0.1), torch.randn(10, 2, 3, 3), labels()),
    "tokens": lambda: (tagger(), token_loss, torch.randint(5, (10, 2)), labels(2)),
    "routed": lambda: (Routed(), F.cross_entropy, routed_inputs(), labels()),
    "checkpointed": lambda: (mlp(Checkpointed), F.cross_entropy, torch.randn(10, 3), labels()),
}


def problem(name="classifier"):
    torch.manual_seed(0)
    model, loss_fn, x, y = PROBLEMS[name]()
    return model.double(), loss_fn, x.double() if x.is_floating_point() else x, y


def cut(x, y, sizes=SIZES):
    return list(zip(x.split(sizes), y.split(sizes)))


def one_batch(model, loss_fn, x, y, *extensions):
    model = extend(copy.deepcopy(model))
    loss = loss_fn(model(x), y)
    with extract(*extensions):
        loss.backward()
    fields = [extension.savefield for extension in extensions]
    return {field: {name: getattr(p, field) for name, p in model.named_parameters()} for field in fields}


def exact_extensions():
    return [
        *(ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance(), ext.ClippedGrad(0.2)),
        *(ext.DiagGGNExact(), ext.BatchDiagGGNExact(), ext.DiagHessian(), ext.BatchDiagHessian()),
        *(ext.KFLR(), ext.EmpiricalKFAC()),
    ]


def gram(roots):
    """RᵀR for each sample. The root itself is not unique."""
    joined = torch.cat([root.flatten(2) for root in roots.values()], 2)
    return torch.einsum("vni,vnj->nij", joined, joined)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def plain_gradients(model, loss_fn, x, y):
    model = copy.deepcopy(model)
    model.zero_grad()
    loss_fn(model(x), y).backward()
    return gradients(model)
