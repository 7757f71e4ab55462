"""`mask` and `pairs` of the Kronecker extensions. `join_bias` is in test_problems.py."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import accumulate, extend, extract
from curvext.extensions import KFAC, KFLR, EmpiricalKFAC
from curvext.kronecker import ekfac
from test.engine.drivers.problems import token_loss
from test.problems.base import Net
from test.support import assert_refused, name_of

pytestmark = pytest.mark.usefixtures("float64")


def tagger():
    """Layers that see all positions at once, as a convolution, call by call, and pooled."""

    def body(m, ids, attention_mask):
        h = m.conv(m.mix(m.embed(ids)).tanh().mT).mT
        h = torch.stack([m.cell(each) for each in h.unbind(1)], 1)
        kept = attention_mask[..., None]
        return h + m.pooled((h * kept).sum(1) / kept.sum(1))[:, None]

    class Tagger(Net):
        def forward(self, ids, attention_mask):
            return body(self, ids, attention_mask)

    layers = {"mix": nn.Linear(4, 4), "conv": nn.Conv1d(4, 3, 1), "cell": nn.Linear(3, 3), "pooled": nn.Linear(3, 3)}
    return Tagger(None, embed=nn.Embedding(5, 4), **layers)


def texts():
    """Return unpadded batches of one text each, and the same as one padded batch."""
    alone = [(torch.randint(5, (1, length)), torch.randint(3, (1, length))) for length in (2, 4, 3)]
    ids, y = (
        torch.cat([F.pad(t, (0, 5 - t.shape[1]), value=v) for t in side]) for side, v in zip(zip(*alone), (1, -100))
    )
    return [((x, torch.ones_like(x)), y) for x, y in alone], ids, (y >= 0).long(), y


@pytest.mark.parametrize("options", [{}, {"approx": "reduce"}, {"approx": "backpack"}, {"join_bias": True}], ids=str)
@pytest.mark.parametrize("kind", [KFLR, EmpiricalKFAC], ids=name_of)
def test_with_a_mask_padding_changes_nothing(kind, options):
    model, (alone, ids, mask, y) = tagger(), texts()
    expected = accumulate(model, token_loss, alone, kind(**options))
    by_name = kind(mask="attention_mask", **options)
    halves = [({"attention_mask": mask[i], "ids": ids[i]}, y[i]) for i in (slice(1), slice(1, 3))]
    assert_close(accumulate(model, token_loss, halves, by_name), expected)
    for extension in kind(**options), by_name, kind(mask=mask.bool(), **options):
        assert_close(accumulate(model, token_loss, [((ids, mask), y)], extension), expected)


def test_one_pass_gives_factors_with_and_without_a_mask():
    model, (_, ids, mask, y) = extend(tagger()), texts()
    with extract(KFAC(), KFLR(mask=torch.ones_like(mask))):
        token_loss(model(ids, mask), y).backward()
    inputs = model.embed(ids).detach()
    for factors, rows in (model.mix.weight.kfac, inputs[mask > 0]), (model.mix.weight.kflr, inputs.flatten(0, 1)):
        assert_close(factors[1], rows.T @ rows / len(rows))


def test_ekfac_takes_a_mask():
    model, (alone, ids, mask, y) = tagger(), texts()
    found = ekfac(model, token_loss, [((ids, mask), y)], mask="attention_mask")
    for name, block in ekfac(model, token_loss, alone).items():
        assert_close(found[name].to_dense(), block.to_dense())


def test_bad_masks():
    model, (_, ids, mask, y) = extend(tagger()), texts()
    for given, phrase in ("padding", "no tensor [N, T] as 'padding'"), (mask[:2], "the batch has 3 samples"):
        assert_refused(model, token_loss(model(ids, mask), y), KFAC(mask=given), phrase)
    with pytest.raises(ValueError, match=r"must be a tensor \[N, T\]"):
        KFLR(mask=mask[0])


def pair_of(lefts, rights):
    """The definition, from the vectors along the rows and along the columns at each position."""
    lefts, rights = torch.cat(lefts).detach(), torch.cat(rights).detach()
    of_left, of_right = lefts.square().sum(1, True), rights.square().sum(1, True)
    return [lefts.T @ (of_right * lefts), rights.T @ (of_left * rights) / (of_left * of_right).sum()]


def empirical_pair(model, loss, weight):
    with extract(EmpiricalKFAC(pairs=True)):
        loss.backward()
    return weight.kfac_emp


def test_a_pair_for_a_tied_embedding():
    model = extend(nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 5, bias=False)))
    model[2].weight, ids = model[0].weight, torch.randint(5, (4,))
    looked_up = F.embedding(ids, model[0].weight)
    logits = looked_up.tanh() @ model[0].weight.T
    at_lookup, at_logits = torch.autograd.grad(F.cross_entropy(logits, ids), [looked_up, logits])
    expected = pair_of([torch.eye(5)[ids], at_logits], [at_lookup, looked_up.tanh()])
    assert_close(empirical_pair(model, F.cross_entropy(model(ids), ids), model[0].weight), expected)


def test_a_pair_for_a_loss_on_input_derivatives():
    model, x = extend(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))), torch.randn(6, 2).requires_grad_()
    z = F.linear(x, *model[0].parameters())
    inner = (1 - z.tanh().square()) * model[2].weight
    slope = inner @ model[0].weight
    at_z, at_slope = torch.autograd.grad(slope.square().mean(), [z, slope])
    (found,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert_close(empirical_pair(model, found.square().mean(), model[0].weight), pair_of([at_z, inner], [x, at_slope]))


def test_a_pair_for_a_bag():
    model, ids = extend(nn.Sequential(nn.EmbeddingBag(5, 3), nn.Linear(3, 2))), torch.randint(5, (4, 2))
    rows = F.embedding(ids, model[0].weight)
    (at_rows,) = torch.autograd.grad(F.linear(rows.mean(1), *model[1].parameters()).square().sum(), rows)
    left, right = empirical_pair(model, model(ids).square().sum(), model[0].weight)
    assert_close(
        [left.diag() if left.ndim == 1 else left, right],
        pair_of([torch.eye(5)[ids.flatten()]], [at_rows.flatten(0, 1)]),
    )


def test_a_pair_for_fused_experts():
    def body(m, x):
        return torch.stack([x @ m.experts[0].T, x.cos() @ m.experts[1].T], 1)

    model, x = extend(Net(body, experts=nn.Parameter(torch.randn(2, 3, 4)))), torch.randn(5, 4)
    at_outputs = body(model, x).cos()
    expected = pair_of([F.pad(at_outputs[:, 0], (0, 3)), F.pad(at_outputs[:, 1], (3, 0))], [x, x.cos()])
    assert_close(empirical_pair(model, model(x).sin().sum(), model.experts), expected)


def test_pairs_accumulate_and_leave_other_layers_alone():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    model[3].weight, ids, y = model[0].weight, torch.randint(3, (5, 2)), torch.randint(3, (5, 2))
    whole = accumulate(model, token_loss, [(ids, y)], KFLR(pairs=True))["kflr"]
    assert_close(accumulate(model, token_loss, [(ids[:1], y[:1]), (ids[1:], y[1:])], KFLR(pairs=True))["kflr"], whole)
    plain = accumulate(model, token_loss, [(ids, y)], KFLR())["kflr"]
    assert [len(each.pop("0.weight")) for each in (whole, plain)] == [2, 1]
    assert_close(whole, plain)
