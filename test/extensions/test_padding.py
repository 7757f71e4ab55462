"""Padding that a model is told of changes no Kronecker factor."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import accumulate, extend, extract, samples
from curvext.extensions import EmpiricalKFAC
from test.problems.base import Net

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("float64")
SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_hidden_layers": 2}


def flags(*lengths):
    return torch.arange(5) < torch.tensor(lengths)[:, None]


def assert_padding_changes_nothing(model, loss_of, padded, alone):
    """Compare with batches of one sample that have no padding."""
    found = [accumulate(model.eval(), loss_of, data, EmpiricalKFAC(), reduction="sum") for data in ([padded], alone)]
    assert_close(*found, rtol=1e-4, atol=1e-5)


def summed(output, labels):
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), labels.flatten(), reduction="sum")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("is_frozen_below", [False, True])
@pytest.mark.parametrize("targets", [(5, 5, 5), (2, 5, 4)])
def test_an_encoder_and_a_decoder_of_equal_length(targets, is_frozen_below, attention):
    sizes = {"d_model": 8, "encoder_ffn_dim": 6, "decoder_ffn_dim": 6, "encoder_layers": 1, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "attn_implementation": attention}
    config = transformers.BartConfig(vocab_size=9, tie_word_embeddings=False, init_std=0.3, **sizes, **heads)
    model, sources = transformers.BartForConditionalGeneration(config), (5, 2, 3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not is_frozen_below or "v_proj" in name or "fc2" in name)
    ids, decoded, labels = torch.randint(3, 9, (3, 3, 5))
    batch = {"input_ids": ids, "attention_mask": flags(*sources).long(), "decoder_input_ids": decoded}
    batch |= {"decoder_attention_mask": flags(*targets).long()} if min(targets) < 5 else {}
    alone = [
        ({"input_ids": ids[None, n, :s], "decoder_input_ids": decoded[None, n, :t]}, labels[None, n, :t])
        for n, (s, t) in enumerate(zip(sources, targets))
    ]
    assert_padding_changes_nothing(model, summed, (batch, labels.where(flags(*targets), -100)), alone)


def test_tables_that_are_added_to_the_stream():
    model = transformers.BertForTokenClassification(transformers.BertConfig(**SIZES, num_labels=9))
    (ids, labels), lengths = torch.randint(1, 9, (2, 3, 5)), (5, 2, 3)
    batch = {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": flags(*lengths)}
    alone = [({k: v[None, n, :t] for k, v in batch.items()}, labels[None, n, :t]) for n, t in enumerate(lengths)]
    assert_padding_changes_nothing(model, summed, (batch, labels.where(flags(*lengths), -100)), alone)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_causal_convolution(side, groups):
    class Causal(nn.Conv1d):
        def forward(self, x, attention_mask):
            return super().forward((x * attention_mask[..., None]).mT)[..., : x.shape[1]].mT

    model, lengths = Causal(4, 4, 3, padding=4, dilation=2, groups=groups), (5, 1, 3)
    x, labels, kept = (
        torch.randn(3, 5, 4),
        torch.randint(4, (3, 5)),
        flags(*lengths).flip([1] if side == "left" else []),
    )
    alone = [({"x": a[None, k], "attention_mask": k[None, k]}, b[None, k]) for a, b, k in zip(x, labels, kept)]
    assert_padding_changes_nothing(model, summed, ({"x": x, "attention_mask": kept}, labels.where(kept, -100)), alone)


def test_a_key_padding_mask_that_the_model_makes_itself():
    def body(m, ids):
        return m.head(m.layer(m.embed(ids), src_key_padding_mask=ids == 0))

    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    model, lengths = Net(body, embed=nn.Embedding(9, 4), layer=layer, head=nn.Linear(4, 9)), (5, 2, 3)
    ids = torch.randint(1, 9, (3, 5)) * flags(*lengths)
    alone = [(ids[None, n, :t], ids[None, n, :t]) for n, t in enumerate(lengths)]
    assert_padding_changes_nothing(model, summed, (ids, ids.where(ids > 0, -100)), alone)


@pytest.mark.parametrize("is_frozen_below", [False, True])
def test_routed_experts(is_frozen_below):
    def body(m, input_ids, attention_mask=None):
        tokens = m.embed(input_ids).flatten(0, 1)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(m.experts):
            rows = (input_ids.flatten() % 2 == number).nonzero()[:, 0].flip(0)
            out.index_add_(0, rows, expert(tokens[rows]).tanh())
        return out.view(*input_ids.shape, 9)

    model = Net(body, embed=nn.Embedding(9, 9), experts=nn.ModuleList([nn.Linear(9, 9), nn.Linear(9, 9)]))
    model.embed.requires_grad_(not is_frozen_below)
    ids, lengths = torch.tensor([[1, 2, 3, 5, 4], [2, 3, 0, 1, 0], [4, 7, 6, 0, 0]]), (5, 2, 3)
    alone = [(ids[None, n, :t], ids[None, n, :t]) for n, t in enumerate(lengths)]
    batch = {"input_ids": ids, "attention_mask": flags(*lengths)}
    assert_padding_changes_nothing(model, summed, (batch, ids.where(flags(*lengths), -100)), alone)


@pytest.mark.parametrize("lengths", [(5, 3), (5, 5)])
@pytest.mark.parametrize("name", ["attention_mask", "key_padding_mask"])
def test_a_mask_that_is_added_to_the_scores(name, lengths):
    model, x, kept = extend(Net(lambda m, x, **_: m.a(x), a=nn.Linear(3, 2))), torch.randn(2, 5, 3), flags(*lengths)
    with extract(EmpiricalKFAC()):
        model(x, **{name: torch.where(kept, 0, -1e4)})[kept].square().sum().backward()
    assert_close(model.a.weight.kfac_emp[1], x[kept].T @ x[kept] / sum(lengths))


def test_packed_rows_with_padding_at_their_ends():
    model, x, mask = (
        extend(Net(lambda m, x, attention_mask: m.a(x), a=nn.Linear(3, 2))),
        torch.randn(2, 5, 3),
        flags(5, 3),
    )
    with samples(x, torch.tensor([[0, 0, 1, 1, 1], [2] * 5])):
        loss = model(x, attention_mask=mask)[mask].square().sum()
    with extract(EmpiricalKFAC()):
        loss.backward()
    assert_close(model.a.weight.kfac_emp[1], x[mask].T @ x[mask] / 8)
