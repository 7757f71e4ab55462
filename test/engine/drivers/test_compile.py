"""`compile_step` against the eager step. Most graphs are run as they were traced, since compiling takes long."""

import copy
import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError, accumulate, compile_step, extend, extract
from curvext import extensions as ext
from test.engine.drivers.problems import cnn, mlp

pytestmark = pytest.mark.filterwarnings("error:The step runs eagerly")


class Counting:
    """A back end that counts the graphs that it is given, and their calls."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        self.graphs += 1
        return run


class Pair:
    """A compiled step, and a copy of its model for the eager one."""

    def __init__(self, model, loss_fn=F.cross_entropy, *extensions, backend=None):
        self.model, self.loss_fn, self.backend = model, loss_fn, backend or Counting()
        self.extensions = extensions or (ext.BatchL2Grad(), ext.ClippedGrad(0.01))
        self.step = compile_step(model, loss_fn, *self.extensions, backend=self.backend)

    def agrees(self, inputs, targets):
        twin = extend(copy.deepcopy(self.model))
        for own, other in zip(self.model.parameters(), twin.parameters()):
            other.grad = None if own.grad is None else own.grad.clone()
        with torch.random.fork_rng():
            loss = self.loss_fn(twin(**inputs) if isinstance(inputs, dict) else twin(inputs), targets)
            with extract(*self.extensions):
                loss.backward()
        found = self.step(inputs, targets)
        assert_close(found, loss.detach())
        assert not found.requires_grad
        for own, other in zip(self.model.parameters(), twin.parameters()):
            for field in ("grad", *(extension.savefield for extension in self.extensions)):
                assert_close(getattr(own, field, None), getattr(other, field, None), rtol=1e-3, atol=1e-6)


def batch(n=6, shape=(3,)):
    return torch.randn(n, *shape), torch.randint(3, (n,))


class Doing(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(3, 4), nn.Linear(4, 3), middle
        self.calls = 0
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.last(self.middle(self, self.first(x), x).tanh())


EXTENSIONS = {
    "statistics": (ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance(), ext.BatchDotGrad()),
    "clipping": (ext.ClippedGrad(0.01), ext.ProjectedGrad(4)),
    "sampled": (ext.DiagGGNMC(6), ext.KFAC()),
    "exact": (ext.KFLR(), ext.EmpiricalKFAC(), ext.DiagGGNExact()),
}


@pytest.mark.parametrize("extensions", EXTENSIONS)
def test_later_steps_run_the_graph_on_new_values(extensions):
    pair = Pair(cnn(), F.cross_entropy, *EXTENSIONS[extensions])
    optimizer = torch.optim.SGD(pair.model.parameters(), lr=0.1)
    for _ in range(3):
        pair.agrees(*batch(shape=(2, 3, 3)))
        optimizer.step()
    assert (pair.backend.graphs, pair.backend.calls) == (1, 3)


@pytest.mark.xdist_group("test.test_docs")  # Its pages have started the C++ compiler.
def test_the_default_compiler_takes_the_graph(device):
    if device == "sim":
        pytest.skip("Inductor has no kernels for the stand-in.")
    pair = Pair(mlp(), backend="inductor")
    for _ in range(2):
        pair.agrees(*batch())


def test_a_language_model_with_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False))
    pair = Pair(model, lambda output, _: output.loss, ext.ClippedGrad(0.01), ext.EmpiricalKFAC(mask="attention_mask"))
    for lengths in ([5, 3, 2], [2, 5, 4], [5, 5, 5], [5, 5, 5], [1, 2, 3]):
        ids, mask = torch.randint(9, (3, 5)), (torch.arange(5) < torch.tensor(lengths)[:, None]).long()
        pair.agrees({"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}, None)
    assert pair.backend.graphs == 2  # The model skips a mask of ones.


def test_a_language_model_that_logs_and_checkpoints():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2))
    model.gradient_checkpointing_enable()
    backend, ids = Counting(), torch.randint(9, (3, 5))
    step = compile_step(model, lambda output, _: output.loss, ext.BatchL2Grad(), backend=backend)
    for _ in range(2):
        step({"input_ids": ids, "labels": ids})
    assert (backend.graphs, backend.calls) == (1, 2)


def test_dropout_is_drawn_anew():
    model = nn.Sequential(nn.Linear(3, 40), nn.Dropout(), nn.Linear(40, 3))
    step, (x, y) = compile_step(model, F.cross_entropy, ext.BatchL2Grad(), backend="eager"), batch()
    assert len({step(x, y).item() for _ in range(4)}) == 4


def test_shapes_and_closures_each_keep_their_graph():
    weight = 1.0
    pair = Pair(mlp(), lambda f, y: weight * F.cross_entropy(f, y))
    for n, weight in [(6, 1.0), (4, 1.0), (6, 2.0)] * 2:  # noqa: B007, B020
        pair.agrees(*batch(n))
    assert pair.backend.graphs == 3


def test_autocast_is_followed():
    model, (x, y) = nn.Linear(3, 3), batch()
    step = compile_step(model, F.cross_entropy, ext.BatchL2Grad(), backend="eager")
    step(x, y)
    for _ in range(2):
        with torch.autocast(x.device.type, torch.bfloat16):
            assert_close(step(x, y), F.cross_entropy(model(x), y).detach(), rtol=1e-6, atol=0)


def count_in_python(self, h, x):
    self.calls += 1
    return h * self.calls


UNTRACEABLE = {
    "reads the values": lambda self, h, x: h * x.mean().item(),
    "reads the values of a tensor": lambda self, h, x: h * torch.tensor(x.numpy(force=True).sum(1, keepdims=True)),
    "depends on values": lambda self, h, x: h.index_fill(0, (x[:, 0] > 0).nonzero()[:, 0], 0),
    "branches on a random number": lambda self, h, x: h * (torch.rand(()) < 0.5).item(),
    "random numbers from Python|cannot follow": lambda self, h, x: h * (random.random() < 2),
    "cannot follow": lambda self, h, x: h.sin() if x.sum() > 0 else h,
    "changes a buffer": lambda self, h, x: h * self.count.add_(1),
    "changes an attribute": count_in_python,
    "integers from a tensor": lambda self, h, x: h * int((100 * x[0, 0]).long()),
}


@pytest.mark.parametrize("cause", UNTRACEABLE)
def test_what_cannot_be_traced_runs_eagerly_with_one_warning(cause):
    pair = Pair(Doing(UNTRACEABLE[cause]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            pair.agrees(*batch())
    (message,) = (str(each.message) for each in caught if "runs eagerly" in str(each.message))
    assert re.search(cause, re.sub("`.*`", "", message))  # It may quote the line above, which names the cause.
    assert max(pair.model.calls, pair.model.count) in (0, 3)


def test_a_refusal_that_depends_on_values_is_kept():
    class Picking(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x, rows):
            h = self.layer(x)
            return h + h[rows]

    pair, (x, y) = Pair(Picking()), batch()
    for _ in range(2):
        pair.agrees({"x": x, "rows": torch.arange(6)}, y)
    pair.model.zero_grad()
    with pytest.raises(UnsupportedError, match="mixes the samples"):
        pair.step({"x": x, "rows": torch.arange(6).flip(0)}, y)
    assert pair.backend.calls == 3 and pair.model.layer.weight.grad is None


def test_too_many_shapes_end_the_compiling(monkeypatch):
    monkeypatch.setattr("curvext._engine.drivers.compile.variants._MOST_VARIANTS", 2)
    pair = Pair(mlp())
    with pytest.warns(UserWarning, match="compiled 2 times"):
        for n in (2, 3, 4, 5, 2):
            pair.agrees(*batch(n))
    assert (pair.backend.graphs, pair.backend.calls) == (2, 3)


def test_a_model_that_the_user_compiled():
    plain, (x, y) = mlp(), batch()
    expected = accumulate(plain, F.cross_entropy, [(x, y)], ext.BatchL2Grad())["batch_l2"]
    model = torch.compile(extend(plain), backend="aot_eager")
    loss = F.cross_entropy(model(x), y)
    with pytest.raises(UnsupportedError, match="^torch.compile has fused.*force_eager"), extract(ext.BatchL2Grad()):
        loss.backward()
    with torch.compiler.set_stance("force_eager"), extract(ext.BatchL2Grad()):
        F.cross_entropy(model(x), y).backward()
    assert_close({name: p.batch_l2 for name, p in plain.named_parameters()}, expected)
    found = accumulate(model, F.cross_entropy, [(x, y)], ext.BatchL2Grad())["batch_l2"]
    assert_close(list(found.values()), list(expected.values()))
