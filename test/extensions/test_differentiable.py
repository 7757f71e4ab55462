"""With `create_graph=True`, first-order results have the derivatives of a loop over samples."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import (
    SlowPathWarning,
    extend,
    extract,
)
from curvext.extensions import (
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
)
from test.problems.base import Net
from test.support import (
    N,
    Step,
    Trilinear,
    as_tensor,
    batch,
    every_extension,
    gradients_by_loop,
    live_tensors,
    mlp,
    results,
    sample_losses,
    trainable,
    without_garbage_collector,
)
from test.trial import FIRST_ORDER

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("error", "ignore:Using backward.. with create_graph=True"),
]


def tied():
    def forward(self, ids):
        return self.table(ids).tanh() @ self.table.weight.T

    return Net(forward, table=nn.Embedding(5, 3))


def eval_batch_norm():
    norm = nn.BatchNorm1d(4)
    norm(torch.randn(8, 4))
    return norm.eval()


# Each layer, and the shape of one sample. No shape stands for token numbers.
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), (4,)),
    "Linear on sequences": (lambda: nn.Linear(4, 3), (5, 4)),
    "wide Linear on pairs": (lambda: nn.Linear(24, 20), (2, 24)),
    "Conv1d": (lambda: nn.Conv1d(4, 2, 2, padding=1, padding_mode="circular"), (4, 5)),
    "Conv2d": (lambda: nn.Conv2d(4, 2, 2, stride=2, groups=2), (4, 4, 4)),
    "depthwise Conv2d": (lambda: nn.Conv2d(2, 2, 3, padding=1, groups=2), (2, 4, 4)),
    "Conv3d": (lambda: nn.Conv3d(1, 2, 2), (1, 3, 3, 3)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(2, 2, 2, stride=2), (2, 2, 2)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (2, 4)),
    "RMSNorm": (lambda: nn.RMSNorm(4), (2, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (4, 3)),
    "InstanceNorm": (lambda: nn.InstanceNorm1d(4, affine=True), (4, 3)),
    "BatchNorm": (eval_batch_norm, (4, 3)),
    "PReLU": (lambda: nn.PReLU(4), (4, 3)),
    "GRU": (lambda: Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(2, 2, batch_first=True)), (3, 2)),
    "called twice": (lambda: Net(lambda self, x: self.f(self.f(x).tanh()), f=nn.Linear(4, 4)), (4,)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)).eval(), (4,)),
    "Trilinear": (lambda: Net(lambda self, x: self.f(x, x.sin()), f=Trilinear(3, 3, 2)), (3,)),
    "Embedding": (lambda: nn.Embedding(5, 3, padding_idx=0), None),
    "tied Embedding": (tied, None),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_first_order_results_have_the_right_derivatives(layer):
    make, shape = LAYERS[layer]
    x = torch.randn(3, *shape) if shape else torch.randint(5, (3, 4))
    before = [nn.Linear(shape[-1], shape[-1]), nn.Tanh()] if shape else []
    model = extend(nn.Sequential(*before, make()))
    parameters, output = trainable(model), model(x)
    losses = (output + torch.randn_like(output)).sin().flatten(1).sum(1)
    gradients = gradients_by_loop(losses, parameters, create_graph=True)
    norms = sum(map(FIRST_ORDER[BatchL2Grad], gradients)).sqrt()
    max_norm = norms.detach().mean().item()
    expected = {kind(): list(map(statistic, gradients)) for kind, statistic in FIRST_ORDER.items()}
    expected[ClippedGrad(max_norm)] = [
        torch.einsum("n,n...->...", (max_norm / norms).clamp(max=1), g) for g in gradients
    ]
    for extension, references in expected.items():
        with pytest.warns(SlowPathWarning) if layer == "Trilinear" else nullcontext(), extract(extension):
            torch.autograd.grad(losses.sum(), parameters, create_graph=True)
        values, directions = results(parameters, extension.savefield), list(map(torch.randn_like, references))
        assert_close(values, references)
        derivatives = [
            torch.autograd.grad(outputs, parameters, directions, retain_graph=True) for outputs in (values, references)
        ]
        assert_close(*derivatives, msg=lambda text, extension=extension: f"{extension}: {text}")


def test_per_sample_gradients_can_be_differentiated_by_the_input(step):
    losses = sample_losses(step.model(step.x.requires_grad_()), step.y)
    references = gradients_by_loop(losses, step.parameters, create_graph=True)
    with extract(BatchL2Grad()):
        losses.sum().backward(create_graph=True)
    (expected,) = torch.autograd.grad(sum(g.square().sum() for g in references), step.x, retain_graph=True)
    assert_close(torch.autograd.grad(sum(p.batch_l2.sum() for p in step.parameters), step.x)[0], expected)


def test_without_create_graph_no_result_holds_a_graph():
    step, chosen = Step(), every_extension()
    with extract(*chosen):
        step.loss().backward()
    assert not any(as_tensor(p, extension).requires_grad for p in step.parameters for extension in chosen)


def test_a_variance_penalty_trains_as_with_a_loop_and_in_flat_memory():
    model, (x, y) = extend(mlp()), batch()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.05) for net in (model, twin)]

    def train():
        loss = F.cross_entropy(model(x), y)
        with extract(BatchGrad()):
            loss.backward(inputs=list(model[2].parameters()), create_graph=True)
        model.zero_grad()
        (loss + 10 * model[2].weight.grad_batch.var(0).sum()).backward()
        optimizers[0].step()

    for _ in range(5):
        train()
        losses = sample_losses(twin(x), y) / N
        (gradients,) = gradients_by_loop(losses, [twin[2].weight], create_graph=True)
        twin.zero_grad()
        (losses.sum() + 10 * gradients.var(0).sum()).backward()
        optimizers[1].step()
    assert_close(model.state_dict(), twin.state_dict())
    with without_garbage_collector():
        before = live_tensors()
        for _ in range(100):
            train()
        assert live_tensors() == before
