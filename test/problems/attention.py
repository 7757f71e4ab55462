"""Attention, fused, from torch's modules and written by hand."""

import torch
import torch.nn.functional as F
from torch import nn

from test.problems.base import N, Net, Problem, classify, headed, labels, parameter, problem


@problem
def fused_attention_with_flattened_logits():
    def body(m, ids):
        x = m.token(ids)
        q, k, v = m.qkv(m.norm(x)).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return m.head(x).flatten(0, 1)

    model = Net(body, token=nn.Embedding(3, 4), norm=nn.LayerNorm(4), qkv=nn.Linear(4, 12), head=nn.Linear(4, 3))
    return Problem(model, (labels(N, 3),), nn.CrossEntropyLoss(), labels(3 * N))


@problem
def heads_folded_into_the_batch_with_relative_bias():
    def body(m, x):
        q, k, v = (layer(x).view(N, 3, 2, 2).transpose(1, 2).reshape(2 * N, 3, 2) for layer in (m.q, m.k, m.v))
        distance = torch.arange(3)[:, None] - torch.arange(3)
        scores = torch.bmm(q, k.mT).view(N, 2, 3, 3) + m.table[distance + 2].permute(2, 0, 1)
        return torch.bmm(scores.masked_fill(distance < 0, -torch.inf).softmax(-1).flatten(0, 1), v).view(N, -1)

    return headed(
        body, torch.randn(N, 3, 2), parts={name: nn.Linear(2, 4) for name in "qkv"} | {"table": parameter(5, 2)}
    )


@problem
def learned_queries_and_bias_in_fused_attention():
    def body(m, x):
        keys = m.a(x)[:, None]
        return F.scaled_dot_product_attention(m.queries.expand(len(x), 1, 2, 2), keys, keys, m.bias)

    parts = {"a": nn.Linear(3, 2), "queries": parameter(2, 2), "bias": parameter(2, 3)}
    return headed(body, torch.randn(N, 3, 3), parts=parts)


@problem
def rotary_positions_as_complex_numbers():
    def body(m, x):
        turns = torch.polar(x.new_ones(3, 1), torch.arange(3.0).to(x)[:, None])
        q, k = (
            torch.view_as_real(torch.view_as_complex(f(x).unflatten(2, (1, 2))) * turns).flatten(2) for f in (m.q, m.k)
        )
        return (q @ k.mT).softmax(-1) @ x

    return headed(body, torch.randn(N, 3, 2), parts={"q": nn.Linear(2, 2), "k": nn.Linear(2, 2)})


@problem
def transformer_encoder_with_dropout():
    layer = nn.TransformerEncoderLayer(4, 2, 3, dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
    layer.dropout.p = 0.2
    return headed(lambda m, x: m.layer(x)[:, 0], torch.randn(N, 3, 4), parts={"layer": layer})


@problem
def cross_attention_with_mask():
    def body(m, x, memory):
        mask = torch.arange(3) > torch.tensor([[0], [1], [2], [2]])
        return m.b(m.attend(x, memory, memory, key_padding_mask=mask)[0].mean(1))

    model = Net(body, attend=nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True), b=nn.Linear(4, 3))
    return classify(model, torch.randn(N, 2, 4), torch.randn(N, 3, 3))


@problem
def attention_with_extra_keys_and_its_weights_used():
    def body(m, x):
        output, weights = m.attend(x, x, x)
        return torch.cat([output.mean(0), weights[:, 0]], 1)

    attend = nn.MultiheadAttention(2, 2, add_bias_kv=True, add_zero_attn=True)
    return headed(body, torch.randn(N, N, 2), parts={"attend": attend}, batch_dim=1)


@problem
def time_major_transformer():
    def body(m, source, target):
        return m.head(m.transformer(source, target, tgt_mask=torch.ones(2, 2).triu(1).bool())).flatten(0, 1)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 2, 0.0), 1, enable_nested_tensor=False)
    model = Net(body, transformer=nn.Transformer(4, 2, 1, 1, 2, 0.0, custom_encoder=encoder), head=nn.Linear(4, 3))
    inputs = torch.randn(3, 3, 4), torch.randn(2, 3, 4)
    return Problem(model, inputs, nn.CrossEntropyLoss(), labels(6), n=3, batch_dim=1, owners=torch.arange(3).repeat(2))
