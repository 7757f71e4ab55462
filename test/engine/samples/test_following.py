"""The input is followed through any torch code. Where it cannot be, a warning says what was assumed."""

import pytest
import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from curvext import AssumptionWarning, SlowPathWarning, explain, extend, extract, samples
from curvext.extensions import BatchGrad
from test.problems.base import Net, parameter
from test.support import assert_grad_batch_is_right, assert_refused, by_owner, refused, silent

pytestmark = [pytest.mark.usefixtures("float64"), silent, pytest.mark.filterwarnings("ignore:Sparse CSR")]

N = 4  # Every axis has this size, so no shape gives the samples away.
LENGTHS = [2, 4, 1, 3]


def written(target, index, values):
    target[index] = values
    return target


def rows():
    return torch.arange(N)


# Each takes `[N, N, N]` and a length for each sample, and keeps the samples on the first axis.
BEFORE_THE_GRAPH = {
    "joined with another input": lambda x, n: torch.cat([x[..., 1:], x[..., :1] * n[:, None, None]], -1),
    "joined with zeros": lambda x, n: torch.cat([torch.zeros(N, N, 1), x[..., 1:]], -1),
    "stacked as features": lambda x, n: torch.stack([x[:, 0, 0], x[:, 1, 1], n, torch.ones(N)], 1),
    "the second input alone": lambda x, n: (rows() < n[:, None]).to(x.dtype),
    "a mean": lambda x, n: x.mean(1),
    "einsum": lambda x, n: torch.einsum("ntc,nsc->nts", x, x),
    "einops": lambda x, n: rearrange(x, "n t c -> n c t"),
    "argmax into a table": lambda x, n: torch.randn(N, N)[x.argmax(1)],
    "one-hot by scatter": lambda x, n: torch.zeros(N, N, N).scatter_(2, x.argmax(2, keepdim=True), 1.0),
    "the last step": lambda x, n: x[range(N), n - 1],
    "a slice up to a tensor": lambda x, n: x[:, : n.max() - 1],
    "sorted within a sample": lambda x, n: x.sort(1).values,
    "nearest neighbours": lambda x, n: x[rows()[:, None, None], torch.cdist(x, x).topk(2, largest=False).indices],
    "a spectrum": lambda x, n: torch.fft.fft2(x).abs(),
    "an inverse": lambda x, n: torch.linalg.inv(x @ x.mT + torch.eye(N)),
    "cut and padded again": lambda x, n: pad_sequence([row[:k] for row, k in zip(x, LENGTHS)], batch_first=True),
    "transposed in place": lambda x, n: x.transpose(0, 1).clone().transpose_(0, 1),
    "written through out=": lambda x, n: torch.add(x, 1, out=torch.empty(N, N, N)),
    "written into a buffer": lambda x, n: written(torch.zeros(N, N, N), (slice(None), slice(2)), x[:, 2:]),
    "standardized over the batch": lambda x, n: (x - x.mean(0)) / x.std(0),
    "mixup": lambda x, n: 0.3 * x + 0.7 * x.roll(1, 0),
    "CutMix of positions": lambda x, n: written(x.clone(), (slice(None), slice(2)), x.roll(1, 0)[:, :2]),
    "CutMix of features": lambda x, n: written(x.clone(), (..., slice(1)), x.flip(0)[..., :1]),
    "joined with another sample": lambda x, n: torch.cat([x[..., :2], x.roll(1, 0)[..., :2]], -1),
    "one-hot by assignment": lambda x, n: written(torch.zeros(N, N), (rows(), n - 1), 1.0),
    "a table for each sample": lambda x, n: torch.randn(N, N, N)[range(N), n - 1],
    "the input as a keyword": lambda x, n: torch.index_select(index=torch.arange(2), dim=1, input=x),
    "the other as a keyword": lambda x, n: torch.max(x, other=torch.zeros(N, N, N)),
    "a draw around it": lambda x, n: torch.distributions.Normal(x, 1).sample(),
}


@pytest.mark.parametrize("name", BEFORE_THE_GRAPH)
def test_the_input_is_followed_to_the_first_layer(name):
    """The layer sees the samples on its second axis, where nobody would guess them."""
    model = extend(Net(lambda m, *inputs: m.a(BEFORE_THE_GRAPH[name](*inputs)[None]), a=nn.Linear(N, N)))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N), torch.tensor(LENGTHS))[0]))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("cut", [torch.clone, torch.detach])
def test_tokens_folded_time_first_after_a_prefix(cut, frozen, requires_grad):
    prefix = nn.Sequential(nn.Linear(N, N), nn.GroupNorm(1, N)).requires_grad_(not frozen)
    model = Net(
        lambda m, x: m.head(cut(m.prefix(x)).transpose(0, 1).flatten(0, 1)), prefix=prefix, head=nn.Linear(N, N)
    )
    output = extend(model)(torch.randn(N, N, N, requires_grad=requires_grad))
    assert_grad_batch_is_right(model, by_owner(output, rows().repeat(N)))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("packed_by", ["caller", "model"])
@pytest.mark.parametrize("readout", ["tokens", "last", "padded"])
def test_packed_sequences_keep_the_order_of_the_input(readout, packed_by, frozen):
    def pack(padded):
        return pack_padded_sequence(padded, LENGTHS, batch_first=True, enforce_sorted=False)

    def body(m, x):
        steps, last = m.rnn(x if packed_by == "caller" else pack(x))
        return m.head({"tokens": steps.data, "last": last[0], "padded": pad_packed_sequence(steps, True)[0]}[readout])

    model = extend(Net(body, rnn=nn.GRU(N, N).requires_grad_(not frozen), head=nn.Linear(N, 3)))
    x, owners = torch.randn(N, N, N), pack(rows()[:, None].expand(N, N)).data if readout == "tokens" else None
    assert_grad_batch_is_right(model, by_owner(model(pack(x) if packed_by == "caller" else x), owners))


def test_rows_that_the_first_input_picks_from_the_second():
    model, mask = extend(Net(lambda m, mask, x: m.a(x[mask]), a=nn.Linear(N, N))), torch.ones(N, N).tril() > 0
    assert_grad_batch_is_right(model, by_owner(model(mask, torch.randn(N, N, N)), mask.nonzero()[:, 0]))


def test_sequences_of_length_zero():
    table = extend(nn.Embedding(5, 3))
    assert_grad_batch_is_right(table, table(torch.zeros(N, 0, dtype=torch.long)).sum((1, 2)))


# Each takes the model, activations `[N, N, N]`, and a constant with the given number of rows.
SHARED = {
    "positions": lambda m, h, shared: h + m.b(shared)[:N],
    "keys": lambda m, h, shared: F.scaled_dot_product_attention(h, m.b(shared), m.b(shared)),
    "normalized prototypes": lambda m, h, shared: h @ F.normalize(m.b(shared)).T,
    "a softmax": lambda m, h, shared: h @ m.b(shared).softmax(1).T,
    "attention among prompts": lambda m, h, shared: (
        h @ F.scaled_dot_product_attention(*[m.b(shared)[None, None]] * 3).mT[0]
    ),
    "batch norm in evaluation mode": lambda m, h, shared: h @ m.c(m.b(shared)).T,
}


@pytest.mark.parametrize(("given", "count"), [(False, 2 * N), (True, N + 1)], ids=["constant", "argument"])
@pytest.mark.parametrize("name", SHARED)
def test_a_branch_on_data_that_all_samples_share(name, given, count):
    shared, parts = torch.randn(count, N), {"a": nn.Linear(N, N), "b": nn.Linear(N, N), "c": nn.BatchNorm1d(N).eval()}
    model = extend(Net(lambda m, x, shared=shared: SHARED[name](m, m.a(x), shared), **parts))
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N), *[shared] * given)))


def by_sorted_ids(m, x):
    """As fused experts with biases do."""
    ids, order = (h := m.a(x).flatten(0, 1)).argmax(1).sort()
    return (h[order] + m.table[ids])[order.argsort()].view(x.shape)


def by_distinct_ids(m, x):
    ids, places = x[:, 0, 0].argsort().unique(return_inverse=True)
    return m.a(m.table[ids])[places] + x


def by_sparse_blocks(m, x):
    return (torch.block_diag(*x).to_sparse_csr() @ m.a(x).flatten(0, 1)).view(x.shape)


@pytest.mark.parametrize("body", [by_sorted_ids, by_distinct_ids, by_sparse_blocks])
def test_rows_that_move_by_value_inside_the_model(body):
    model = extend(Net(body, a=nn.Linear(N, N), table=parameter(N, N)))
    for _ in range(2):
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, N, N))))


def test_a_class_token_read_from_a_row_that_is_otherwise_another_samples():
    """TimeSformer does this."""

    def body(m, x):
        h = torch.cat([m.token.expand(2 * N, 1, 3), m.a(x.flatten(0, 1))], 1) + m.positions
        return torch.cat([h[:N, 0, None], h[:, 1:].reshape(N, -1, 3)], 1)

    model = extend(Net(body, a=nn.Linear(3, 3), token=parameter(3), positions=parameter(6, 3)))
    with pytest.warns(SlowPathWarning, match="positions"):
        assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, 2, 5, 3))))


def test_a_permutation_matrix_among_the_arguments():
    model, order = extend(Net(lambda m, x, matrix: m.a(matrix @ x), a=nn.Linear(3, 2))), torch.tensor([2, 0, 3, 1])
    assert_grad_batch_is_right(model, by_owner(model(torch.randn(N, 3), torch.eye(N)[order]), order))


def test_a_constant_changed_after_the_forward_pass_is_no_evidence():
    matrix = torch.eye(N).flip(0)
    loss = extend(Net(lambda m, x: m.a(matrix @ x), a=nn.Linear(3, 2)))(torch.randn(N, 3)).sum()
    matrix.copy_(torch.eye(N))
    with pytest.warns(AssumptionWarning), extract(BatchGrad()):
        loss.backward()


class Stepper(nn.Linear):
    def forward(self, x, steps):
        return super().forward(x) * steps[:, None]


def test_keywords_in_another_order_and_a_number_in_front_do_not_count_the_samples():
    model, x = extend(Stepper(3, 2)), torch.randn(N, 5, 3)
    assert_grad_batch_is_right(model, by_owner(model(steps=torch.randn(5), x=x)))
    model = extend(Net(lambda m, time, x: time * m.a(x), a=nn.Linear(3, 2)))
    assert_grad_batch_is_right(model, by_owner(model(torch.tensor(0.5), x)))


MIXING = {
    "centring": lambda m, x: (h := m.a(x.mean(1))) - h.mean(0),
    "batch norm": lambda m, x: m.norm(m.a(x.mean(1))),
    "after a loop": lambda m, x: (h := torch.stack([m.a(row) for row in x])) + h.roll(1, 0),
}


@pytest.mark.parametrize("name", MIXING)
def test_no_other_axis_passes_for_the_samples_when_they_mix(name):
    model = extend(Net(MIXING[name], a=nn.Linear(N, N), norm=nn.BatchNorm1d(N)))
    assert_refused(model, by_owner(model(torch.randn(N, N, N))).sum(), BatchGrad(), "mixes the samples")


def through_numpy(x):
    return torch.tensor(x.cpu().numpy())


# Each has the forward pass, the call, and a phrase of the warning.
ASSUMED = {
    "NumPy": (lambda m, x: m.a(through_numpy(x)), lambda m, x: m(x), "could not be followed"),
    "a batch in order sorted by value": (
        lambda m, x: m.a(x.sort(0).values),
        lambda m, x: m(x.sort(0).values),
        "could not be followed",
    ),
    "a part called alone": (None, lambda m, x: m.a(x), "never called"),
    "a list": (lambda m, xs: m.a(xs[0] + xs[1]), lambda m, x: m([x, 2 * x]), "list of tensors"),
    "positions as many as samples": (
        lambda m, x, steps: m.a(x) + m.table[steps],
        lambda m, x: m(x, rows()),
        "as many rows as there are samples",
    ),
}


@pytest.mark.parametrize("name", ASSUMED)
def test_an_assumption_is_stated_with_n_and_the_remedy_in_every_pass(name):
    body, call, phrase = ASSUMED[name]
    model, x = extend(Net(body, a=nn.Linear(N, N), table=parameter(N, N))), torch.randn(N, N, N)
    for _ in range(2):
        with pytest.warns(AssumptionWarning, match=rf"N = {N} .*{phrase}.*samples\(") as caught:
            assert_grad_batch_is_right(model, by_owner(call(model, x)))
        assert [warning.filename for warning in caught] == [assert_grad_batch_is_right.__code__.co_filename]
    assert "assumed" in str(explain(call(model, x).sum()))


def test_a_shared_first_input_is_doubted_and_stating_the_samples_settles_it():
    model = extend(Net(lambda m, t, x: m.a(x + m.time(t)), a=nn.Linear(3, 2), time=nn.Linear(1, 3)))
    t, x = torch.rand(1, 1), torch.randn(N, 3)
    with pytest.warns(AssumptionWarning, match="N = 1"), extract(BatchGrad()):
        model(t, x).sum().backward()
    with samples(x):
        losses = by_owner(model(t, x))
    assert_grad_batch_is_right(model, losses)


def test_the_assumption_warning_as_an_error_changes_nothing():
    model = extend(Net(lambda m, x: m.a(through_numpy(x)), a=nn.Linear(3, 2)))
    with pytest.raises(AssumptionWarning), extract(BatchGrad()):
        model(torch.randn(N, 3)).sum().backward()
    assert model.a.weight.grad is None
    assert not vars(model.a.weight)


@pytest.mark.no_default_device
def test_a_nested_tensor_is_refused_in_words():
    model = extend(Net(lambda m, x: m.a(x).values(), a=nn.Linear(3, 2)))
    x = torch.nested.nested_tensor([torch.randn(k, 3) for k in LENGTHS], layout=torch.jagged)
    with refused(model, "nested tensor", "samples("), extract(BatchGrad()):
        model(x).sum().backward()
