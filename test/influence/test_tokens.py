"""Each token's share of a score, against a copy of the parameters for each position."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import UnsupportedError, extend
from curvext.influence import scores
from curvext.kronecker import ekfac
from test.influence.reference import gradients, products
from test.problems.base import Net

pytestmark = pytest.mark.usefixtures("float64")

POOLINGS = {"mean": lambda h: h.mean(1), "first token": lambda h: h[:, 0], "none": lambda h: h}


def attend(hidden):
    return F.scaled_dot_product_attention(*[hidden[:, None]] * 3, is_causal=True)[:, 0]


def token_loss(out, y):
    return F.cross_entropy(out.flatten(0, -2), y.flatten())


def network(pooling):
    def forward(self, ids):
        hidden = checkpoint(self.layers, attend(self.table(ids)), use_reentrant=False)
        return self.head(POOLINGS[pooling](attend(hidden)))

    layers = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    return Net(forward, table=nn.Embedding(6, 4), layers=layers, head=nn.Linear(4, 3))


def gradients_by_token(model, pooling, ids, y):
    """Return `{name: [T, D]}` for one sample."""
    copies = {name: p.detach().expand(len(ids), *p.shape).requires_grad_() for name, p in model.named_parameters()}

    def call(part, inputs):
        own = {name.removeprefix(f"{part}."): copy for name, copy in copies.items() if name.startswith(part)}
        calls = (({name: copy[t] for name, copy in own.items()}, each) for t, each in enumerate(inputs))
        return torch.stack([functional_call(model.get_submodule(part), *each) for each in calls])[None]

    hidden = attend(call("layers", attend(call("table", ids))[0]))
    out = call("head", hidden[0]) if pooling == "none" else model.head(POOLINGS[pooling](hidden))
    loss = F.cross_entropy(out.flatten(0, -2), y.flatten(), reduction="sum")
    found = torch.autograd.grad(loss, list(copies.values()), materialize_grads=True)
    return {name: gradient.flatten(1) for name, gradient in zip(copies, found)}


@pytest.mark.parametrize("pooling", POOLINGS)
def test_shares_equal_the_definition(pooling):
    """T is also the width, and one batch has only ignored labels."""
    model, ids = network(pooling), torch.randint(6, (4, 4))
    y = torch.randint(3, ids.shape if pooling == "none" else (4,)).index_fill(0, torch.tensor(2), -100)
    train = list(zip(ids.split([2, 1, 1]), y.split([2, 1, 1])))
    blocks = ekfac(model, token_loss, train, empirical=True)
    asked = gradients(model, lambda n: token_loss(model(ids[n, None]), y[n]) * y[n].numel(), range(2))
    expected = [products(asked, gradients_by_token(model, pooling, *pair), blocks, 0.1) for pair in zip(ids, y)]
    for each in model, extend(model):
        found = scores(each, token_loss, train, train[:1], curvature=blocks, damping=0.1, per_token=True, max_queries=1)
        assert_close(found, expected)
    assert all(p.grad is None for p in model.parameters())


def test_time_may_come_first():
    model, x = nn.Linear(3, 2), torch.randn(2, 4, 3)

    def shares(x):
        return scores(model, lambda out, _: out.sin().sum(), [(x, None)], [(x, None)], per_token=True, reduction="sum")

    expected = shares(x)
    extend(model, batch_dim=1)
    assert_close(shares(x.transpose(0, 1)), expected)


def test_layers_that_see_no_tokens_are_named():
    model, data = network("mean"), [(torch.randint(6, (2, 3)), torch.tensor([0, 1]))]
    with pytest.raises(UnsupportedError, match="before the pooling"):
        scores(model, token_loss, data, data, params=model.head.parameters(), per_token=True)

    def gated(self, ids):
        return self.head((hidden := self.table(ids)) * self.layers(hidden.mean(1, keepdim=True))).mean(1)

    model.body = gated
    with pytest.warns(UserWarning, match="layers.0.weight.*leave those uses out"):
        scores(model, token_loss, data, data, per_token=True)


@pytest.mark.no_default_device
@pytest.mark.filterwarnings("error")
def test_the_shares_of_a_language_model_with_experts_add_up():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=9, num_hidden_layers=1, num_local_experts=3, **sizes)
    model, ids = transformers.MixtralForCausalLM(config).float(), torch.randint(9, (2, 5))
    mask = (torch.arange(5) < torch.tensor([[5], [3]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    arguments = model, lambda output, _: output.loss, [batch], [batch]
    shares = torch.stack(scores(*arguments, per_token=True), 1)
    assert_close(shares.sum(2), scores(*arguments), rtol=1e-4, atol=1e-4)
    assert not shares[:, 1, 3:].any()
