"""`samples` says what the samples are: the rows of a tensor, the items of a list, or whatever owners name."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from curvext import accumulate, disable, extend, extract, samples
from curvext import extensions as ext
from curvext._engine.forms import ragged
from curvext.extensions import KFLR, BatchDiagGGNExact, BatchGrad, EmpiricalKFAC, Variance
from test.problems.base import Net
from test.support import (
    assert_grad_batch_is_right,
    assert_nothing_is_left_active,
    assert_refused,
    assert_statistics_are_right,
    by_owner,
    fail_once,
    ggn_diagonals,
    mlp,
    results,
    sample_losses,
    silent,
    trainable,
)

pytestmark = [pytest.mark.usefixtures("float64"), silent]

STATED = []


def stated(case):
    """A case returns the model, the arguments of `samples`, and a function that gives each sample's loss."""
    STATED.append(case)
    return case


def bags():
    return [torch.randn(size, 4) for size in (3, 1, 2)]


@stated
def rows_around_a_training_step():
    model, clips = Net(None, frames=mlp()), torch.randn(4, 2, 4)
    return model, [clips], lambda: by_owner(model.frames(clips.flatten(0, 1) / 2).view(4, -1))


@stated
def rows_of_the_second_input():
    model, prompts, x = Net(lambda m, p, x: m.a(x) @ m.a(p).T, a=mlp()), torch.randn(5, 4), torch.randn(3, 4)
    return model, [x], lambda: by_owner(model(prompts, x))


@stated
def a_list_of_bags():
    model, items = Net(lambda m, xs: m.b(torch.stack([m.a(x).mean(0) for x in xs])), a=mlp(), b=nn.Linear(3, 2)), bags()
    return model, [items], lambda: by_owner(model(items))


@stated
def a_list_of_images_called_one_by_one():
    model, images = nn.Sequential(nn.Conv2d(1, 2, 2), nn.GroupNorm(1, 2)), [torch.randn(1, k, k) for k in (3, 4, 3)]
    return model, [images], lambda: torch.cat([by_owner(model(image[None])) for image in images])


@stated
def a_list_padded_in_the_block():
    model, items = mlp(), bags()
    return model, [items], lambda: by_owner(model(pad_sequence(items)).transpose(0, 1))


@stated
def a_list_packed_in_the_block():
    model, items = nn.GRU(4, 2), bags()

    def losses():
        with torch.device("cpu"):  # It makes the lengths on the default device, and wants them on the CPU.
            packed = pack_sequence(items, enforce_sorted=False)
        return by_owner(model(packed)[1][0])

    return model, [items], losses


def graph_net():
    def body(m, x, edges, graph):
        for layer in m.layers:
            h = layer(x)
            x = h.index_add(0, edges[1], h[edges[0]]).tanh()
        return x.new_zeros(3, 4).index_add(0, graph, x)

    graph, edges = torch.tensor([0, 0, 0, 2, 2, 1, 1]), torch.tensor([[0, 1, 2, 3, 5, 6], [1, 2, 0, 4, 6, 5]])
    return Net(body, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(2))), torch.randn(7, 4), edges, graph


@stated
def graphs():
    model, x, edges, graph = graph_net()
    return model, [x, graph], lambda: by_owner(model(x, edges, graph))


@stated
def preference_pairs_in_a_mapping():
    model = Net(lambda m, ids, mask: (m.table(ids) * mask[..., None]).sum(1), table=nn.Embedding(5, 1))
    inputs = {"ids": torch.randint(5, (6, 3)), "mask": torch.rand(6, 3)}
    return model, [inputs, torch.arange(3).repeat(2)], lambda: F.softplus(torch.sub(*model(**inputs).chunk(2)))[:, 0]


@stated
def ids_with_offsets_and_an_empty_bag():
    model, ids, offsets = nn.EmbeddingBag(9, 2), torch.tensor([1, 4, 1, 7, 4, 0]), torch.tensor([0, 3, 3, 5])
    return model, [ids, torch.tensor([0, 0, 0, 2, 2, 3])], lambda: by_owner(model(ids, offsets))


@stated
def tokens():
    model, x = mlp(nn.LayerNorm(5)), torch.randn(2, 3, 4)
    return model, [x, torch.arange(6).view(2, 3)], lambda: by_owner(model(x).flatten(0, 1))


def attention():
    def body(m, x, mask):
        return m.b(F.scaled_dot_product_attention(*m.a(x)[:, None].chunk(3, -1), mask[:, None])[:, 0])

    documents = torch.tensor([[0, 0, 1, 1, 1], [2, 2, 2, 2, 3]])
    return Net(body, a=nn.Linear(4, 12), b=nn.Linear(4, 2)), torch.randn(2, 5, 4), documents


@stated
def documents_packed_into_rows():
    model, x, documents = attention()
    within = documents[:, None] == documents[..., None]
    return model, [x, documents], lambda: by_owner(model(x, within).flatten(0, 1), documents.flatten())


@pytest.mark.parametrize("case", STATED)
def test_each_form_gives_the_statistics_of_its_samples(case):
    model, arguments, losses = case()
    assert_statistics_are_right(extend(model), samples(*arguments)(losses))


def test_curvature_by_graph():
    model, x, edges, graph = graph_net()
    expected = [ggn_diagonals(logits, trainable(model)) for logits in model(x, edges, graph)]
    with samples(x, graph), extract(BatchDiagGGNExact()):
        sample_losses(extend(model)(x, edges, graph), torch.arange(3)).sum().backward()
    assert_close(results(trainable(model), "diag_ggn_exact_batch"), [torch.stack(rows) for rows in zip(*expected)])


def test_a_samples_rows_are_its_positions_in_kronecker_factors():
    layer, items = extend(nn.Linear(4, 3)), bags()
    with samples(items), extract(KFLR(), EmpiricalKFAC(approx="reduce")):
        layer(x := torch.cat(items)).square().sum().backward()
    means = torch.stack([item.mean(0) for item in items])
    assert_close(layer.weight.kflr[1], x.T @ x / 6)
    assert_close(layer.weight.kfac_emp[1], means.T @ means / 3)


def test_an_edge_between_graphs_is_refused_after_a_step_without_one():
    model, x, edges, graph = graph_net()
    forward = samples(x, graph)(lambda: by_owner(extend(model)(x, edges, graph)))
    assert_grad_batch_is_right(model, forward())
    edges[1, 0] = 6
    assert_refused(model, forward().sum(), BatchGrad(), "mixes the samples")


def test_attention_across_documents_is_refused_after_a_step_without_any():
    model, x, documents = attention()
    mask = documents[:, None] == documents[..., None]
    forward = samples(x, documents)(lambda: by_owner(extend(model)(x, mask).flatten(0, 1), documents.flatten()))
    assert_grad_batch_is_right(model, forward())
    mask[1, 4, 0] = True
    assert_refused(model, forward().sum(), BatchGrad(), "mixes the samples")


def test_with_coupling_each_token_gets_its_share():
    model, x, _ = attention()
    shares = []
    model.a.register_forward_hook(lambda *call: call[2].register_hook(shares.append) and None)
    with samples(x, torch.arange(10).view(2, 5)), extract(BatchGrad(), allow_coupling=True):
        extend(model)(x, torch.ones(2, 5, 5, dtype=torch.bool)).square().sum().backward()
    assert_close(model.a.bias.grad_batch, shares[0].flatten(0, 1))


def test_a_sample_that_owns_nothing_gets_zeros_and_counts():
    model, x, owners = extend(mlp()), torch.randn(3, 4), [2, 0, 2]
    with samples(x, owners, count=5), extract(Variance()):
        by_owner(model(x)).sum().backward()
    with samples(x, owners, count=5):
        assert_grad_batch_is_right(model, by_owner(model(x), torch.tensor(owners), 5))
    assert_close(model[0].bias.variance, model[0].bias.grad_batch.var(0, correction=0))


def test_owners_changed_after_the_forward_pass_do_not_count():
    model, x, owners = extend(mlp()), torch.randn(3, 4), torch.arange(3)
    with samples(x, owners):
        losses = by_owner(model(x))
    owners.zero_()
    assert_grad_batch_is_right(model, losses)


def test_a_block_inside_forward_reaches_accumulate():
    def body(m, x, owners):
        with samples(x, owners):
            return x.new_zeros(2, 3).index_add(0, owners, m.net(x))

    model = Net(body, net=mlp())
    data = [((torch.randn(len(ids), 4), torch.tensor(ids)), torch.arange(2)) for ids in ([0, 1, 1], [1, 0, 1, 0])]
    found = accumulate(model, nn.CrossEntropyLoss(reduction="sum"), data, BatchGrad())["grad_batch"]
    assert_grad_batch_is_right(extend(model), sample_losses(model(*data[1][0]), data[1][1]))
    assert_close([value[2:] for value in found.values()], results(trainable(model), "grad_batch"))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "phrase"),
    [
        (lambda x: ["text"], {}, TypeError, "plain tensor"),
        (lambda x: [[x, x + 1, x]], {}, ValueError, "two samples"),
        (lambda x: [x.sum()], {}, ValueError, "single number"),
        (lambda x: [x, torch.zeros(3)], {}, TypeError, "integers"),
        (lambda x: [x, torch.arange(4)], {}, ValueError, r"\[4\].*\[3, 4\]"),
        (lambda x: [x, torch.arange(3) - 1], {}, ValueError, "padding"),
        (lambda x: [x, torch.arange(3)], {"count": 2}, ValueError, "3 samples"),
        (lambda x: [x], {"count": 3.0}, ValueError, "count"),
    ],
)
def test_arguments_that_make_no_sense_are_named(arguments, options, error, phrase):
    with pytest.raises(error, match=phrase), samples(*arguments(torch.randn(3, 4)), **options):
        pass


def test_two_blocks_of_one_pass_must_agree_on_n():
    with pytest.raises(ValueError, match="3 samples and then of 2"), samples(torch.randn(3)), samples(torch.randn(2)):
        pass
    assert_nothing_is_left_active()


def test_a_block_leaves_nothing_behind_after_an_error_or_under_disable():
    x = torch.randn(2, 4)
    with pytest.raises(KeyboardInterrupt), samples(x):
        extend(Net(fail_once(KeyboardInterrupt)))(x)
    with disable(), samples(x):
        assert not extend(mlp())(x).grad_fn.metadata
    assert_nothing_is_left_active()


def test_addends_that_come_in_any_order_are_no_mixing():
    class Shuffled(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.index_add.default:
                order = torch.randperm(len(args[2]), generator=generator, device="cpu")
                args = *args[:2], args[2][order], args[3][order]
            return func(*args, **(kwargs or {}))

    generator, graphs = torch.Generator().manual_seed(0), torch.arange(21) // 7
    model = extend(Net(lambda m, x, i, j: m.a(torch.zeros_like(x).index_add(0, j, x[i])), a=nn.Linear(4, 2)))
    x, sources = torch.randn(21, 4), torch.randint(21, (300,))
    with samples(x, graphs):
        losses = by_owner(model(x, sources, 7 * graphs[sources] + torch.randint(7, (300,))), graphs)
    with Shuffled():
        assert_grad_batch_is_right(model, losses)


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("owners", [[0] * 7 + [1, 3, 3], [2, 0, 2, 2, 2, 1, 2, 2]], ids=["runs", "scattered"])
def test_uneven_samples_without_padding(owners, width, device):
    model = extend(Net(lambda m, x: m.b(m.b(m.a(x).tanh())), a=nn.Linear(width, width), b=nn.Linear(width, width)))
    x, owners, found = torch.randn(len(owners), width), torch.tensor(owners), []

    def forward():
        with samples(x, owners):
            return by_owner(model(x), owners)

    others = [ext.Variance(), ext.EmpiricalKFAC(), ext.EmpiricalKFAC(approx="reduce"), ext.ProjectedGrad(4)]
    for least in 2**40, 0:
        with patch.dict(ragged._WORTH_A_CALL, {device: least}):
            assert_statistics_are_right(model, forward)
            for extension in [*others, ext.BatchDotGrad()]:
                with extract(extension):
                    forward().sum().backward()
                found.append([getattr(p, extension.savefield) for p in model.parameters()])
    torch.testing.assert_close(found[:5], found[5:])


def test_shares_of_tokens_that_the_model_pools():
    model, x = extend(Net(lambda m, x: m.a(x).tanh().mean(1), a=nn.Linear(3, 2))), torch.randn(3, 4, 3)
    with samples(x, torch.arange(12).view(3, 4)):
        loss = model(x).sin().sum()
    assert_refused(model, loss, ext.Jacobian(), "pools its samples", allow_coupling=True)
    with extract(ext.BatchGrad(), allow_coupling=True):
        loss.backward()
    hidden = model.a(x)
    (cotangent,) = torch.autograd.grad(hidden.tanh().mean(1).sin().sum(), hidden)
    torch.testing.assert_close(model.a.weight.grad_batch, torch.einsum("nto,nti->ntoi", cotangent, x).flatten(0, 1))
