"""The back ends for laplace-torch, against its default ones."""

import copy
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

from curvext import accumulate
from curvext.extensions import KFLR
from curvext.utils.kroneckers import kfacs_to_mat
from test.problems.base import Net
from test.support import gradients_by_loop, hook_counts, mlp, name_of, trainable

pytest.importorskip("laplace")

from laplace import Laplace  # noqa: E402
from laplace.curvature import CurvlinopsEF, CurvlinopsGGN  # noqa: E402
from laplace.likelihoods import CategoricalLikelihood, HeteroscedasticGaussianLikelihood  # noqa: E402

from curvext.integrations.laplace import CurvextEF, CurvextGGN  # noqa: E402

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.no_default_device]

N = 7
DEFAULT = {CurvextGGN: CurvlinopsGGN, CurvextEF: CurvlinopsEF}
each_backend = pytest.mark.parametrize("backend", DEFAULT, ids=name_of)
each_structure = pytest.mark.parametrize("structure", ["diag", "kron", "full"])


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))


def mean_and_variance():
    return Net(lambda self, x: (self.f(x), x[:, :3].exp()), f=mlp())


def padded(*shape):
    labels = torch.randint(3, shape)
    labels[1], labels.view(-1)[-1] = -100, -100
    return labels


PROBLEMS = {
    "regression": lambda: (mlp(), "regression", torch.randn(N, 4), torch.randn(N, 3)),
    "images": lambda: (convolutional(), "classification", torch.randn(N, 1, 3, 3), padded(N)),
    "tokens": lambda: (mlp(), "classification", torch.randn(N, 2, 4), padded(N, 2)),
    "binary": lambda: (mlp(), nn.BCEWithLogitsLoss(), torch.randn(N, 4), torch.rand(N, 3).round()),
    "log-probabilities": lambda: (mlp().append(nn.LogSoftmax(1)), "regression", torch.randn(N, 4), torch.randn(N, 3)),
    "variances": lambda: (
        mean_and_variance(),
        HeteroscedasticGaussianLikelihood(),
        torch.randn(N, 4),
        torch.randn(N, 3),
    ),
}


def fitted(model, likelihood, x, y, backend, structure, weights="all", **options):
    posterior = Laplace(copy.deepcopy(model), likelihood, weights, structure, backend=backend, **options)
    posterior.fit(DataLoader(TensorDataset(x, y), batch_size=4))
    return posterior


def matrix_of(posterior):
    return posterior.H if torch.is_tensor(posterior.H) else posterior.H_facs.to_matrix()


def assert_same(problem, backend, structure, weights="all", **options):
    ours, theirs = (fitted(*problem, each, structure, weights, **options) for each in (backend, DEFAULT[backend]))
    assert_close(matrix_of(ours), matrix_of(theirs))
    assert_close(ours.log_marginal_likelihood(), theirs.log_marginal_likelihood())
    assert_close(ours(problem[2]), theirs(problem[2]))
    return ours


@each_backend
@each_structure
@pytest.mark.parametrize("name", PROBLEMS)
def test_all_weights(name, structure, backend):
    model = assert_same(PROBLEMS[name](), backend, structure).model
    assert not any(map(any, hook_counts(model)))
    assert all(p.grad is None and not vars(p) for p in model.parameters())


@each_backend
@each_structure
def test_last_layer(structure, backend):
    assert_same(PROBLEMS["images"](), backend, structure, "last_layer")


@each_backend
def test_options_of_laplace(backend):
    assert_same(PROBLEMS["regression"](), backend, "full", "subnetwork", subnetwork_indices=torch.tensor([30, 2, 21]))
    assert_same(PROBLEMS["regression"](), backend, "kron", damping=True, sigma_noise=0.3)
    assert_same(PROBLEMS["images"](), backend, "kron", asdl_fisher_kwargs={"kfac_approx": "reduce"})
    weighted = CategoricalLikelihood(weight=torch.rand(3), label_smoothing=0.1)
    assert_same((mlp(), weighted, torch.randn(N, 4), padded(N)), backend, "diag")


def test_gradients_of_each_position():
    model, likelihood, x, y = PROBLEMS["tokens"]()
    assert_close(CurvextEF(model, likelihood).gradients(x, y), CurvlinopsEF(model, likelihood).gradients(x, y))


@each_structure
def test_sampled_curvature_approaches_the_exact(structure):
    problem, options = PROBLEMS["images"](), {"backend_kwargs": {"stochastic": True}}
    exact, rough = (matrix_of(fitted(*problem, CurvextGGN, structure, **each)) for each in ({}, options))
    backend = CurvextGGN(*problem[:2], stochastic=True)
    close = getattr(backend, structure)(*problem[2:], N=5, mc_samples=2000)[1]
    close = close if torch.is_tensor(close) else close.to_matrix()
    assert (close - exact).norm() < 0.05 * exact.norm() < (rough - exact).norm()


def test_jacobians_follow_the_order_of_the_outputs_and_can_be_differentiated():
    model, x = Net(lambda self, x: self.f(x).transpose(0, 1).flatten(0, 1), f=mlp()), torch.randn(3, 2, 4)
    ours, theirs = CurvextGGN(model, "regression"), CurvlinopsGGN(model, "regression")
    assert_close(ours.jacobians(x), theirs.jacobians(x))
    assert ours.jacobians(x[:0])[0].shape == (0, 3, 43)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(each.jacobians(x, True)[0].square().sum(), x) for each in (ours, theirs)))


def test_kronecker_factors_of_layers_that_the_default_lacks():
    model = Net(
        lambda self, x: self.f(self.norm(self.table(x) + self.shift)).mean(1),
        table=nn.Embedding(5, 4),
        norm=nn.LayerNorm(4),
        f=mlp(),
    )
    model.shift = nn.Parameter(torch.randn(1, 2, 4))
    x, y = torch.randint(5, (N, 2)), torch.randint(3, (N,))
    expected = accumulate(model, nn.CrossEntropyLoss(reduction="sum"), [(x, y)], KFLR())["kflr"]
    whole = CurvextGGN(model, "classification").kron(x, y, N)[1].kfacs
    assert_close(kfacs_to_mat(whole[0]), expected["shift"][0])
    found = dict(zip(expected, fitted(model, "classification", x, y, CurvextGGN, "kron").H_facs.kfacs))
    for name in "table.weight", "norm.weight", "f.0.weight":
        assert_close(kfacs_to_mat(found[name]), kfacs_to_mat(expected[name]))


@pytest.fixture(scope="module")
def lora():
    """A classifier with adapters and its default, fused attention, and padded batches with the labels first."""
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, num_labels=3, pad_token_id=0, **sizes)
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="SEQ_CLS")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        inner = peft.get_peft_model(transformers.LlamaForSequenceClassification(config), adapters).double()
        mask = (torch.arange(4) < torch.tensor([4, 2, 3, 4, 1])[:, None]).long()
        data = {
            "labels": torch.randint(3, (5,)),
            "attention_mask": mask,
            "input_ids": torch.randint(1, 11, (5, 4)) * mask,
        }
    return Net(lambda self, b: self.f(b["input_ids"], attention_mask=b["attention_mask"]).logits, f=inner), data


@each_backend
def test_hugging_face_with_lora(lora, backend):
    model, data = lora
    rows = [{key: value[n] for key, value in data.items()} for n in range(5)]
    loader = DataLoader(rows, 3, collate_fn=lambda items: UserDict(default_collate(items)))
    logits, parameters = model.eval()(data), trainable(model)
    jacobians = torch.cat([j.flatten(1) for j in gradients_by_loop(logits.flatten(), parameters)], 1).view(5, 3, -1)
    p = logits.detach().softmax(1)
    slopes = p - F.one_hot(data["labels"], 3)
    middle = (
        p.diag_embed() - p[:, :, None] * p[:, None] if backend is CurvextGGN else slopes[:, :, None] * slopes[:, None]
    )
    expected = torch.einsum("ncp,ncd,ndq->pq", jacobians, middle, jacobians)
    for structure in "diag", "full", "kron":
        posterior = Laplace(model, "classification", "all", structure, backend=backend)
        posterior.fit(loader)
        matrix = matrix_of(posterior)
        if structure != "kron":
            assert_close(matrix, expected if structure == "full" else expected.diagonal())
        precision = (matrix.diag() if structure == "diag" else matrix) + torch.eye(len(matrix))
        variances = torch.einsum("ncp,pq,ncq->nc", jacobians, precision.inverse(), jacobians)
        assert_close(posterior(data), (logits.detach() / (1 + torch.pi / 8 * variances).sqrt()).softmax(1))


def test_an_output_that_is_no_tensor_is_named():
    with pytest.raises(TypeError, match="must return a tensor, not a dict"):
        CurvextGGN(Net(lambda self, x: {"logits": self.f(x)}, f=mlp()), "regression").jacobians(torch.ones(2, 4))
