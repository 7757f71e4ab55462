"""`scores` and `self_scores` against a backward pass for each sample."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from curvext import UnsupportedError, accumulate
from curvext.extensions import KFLR, DiagGGNExact
from curvext.influence import _queries, scores, self_scores
from curvext.kronecker import Kronecker, ekfac
from test.engine.drivers.problems import cut, problem
from test.influence.reference import gradients, products, with_biases
from test.kronecker.test_ekfac import other_convolutions, tied
from test.support import live_tensors

pytestmark = pytest.mark.usefixtures("float64")


def summed(loss_fn):
    if isinstance(loss_fn, nn.Module):
        (loss_fn := copy.deepcopy(loss_fn)).reduction = "sum"
        return loss_fn
    return lambda out, y: F.cross_entropy(out.flatten(0, -2), y.flatten(), reduction="sum")


def rows_of(model, loss_fn, x, y, names=None):
    return gradients(model, lambda pair: summed(loss_fn)(model(pair[0]), pair[1]), cut(x, y, 1), names)


@pytest.mark.parametrize("options", [None, {}, {"join_bias": True, "pairs": True}], ids=["identity", "ekfac", "joined"])
@pytest.mark.parametrize(
    "make", ["classifier", "flat", "masked", "images", "tokens", "routed", "checkpointed", tied, other_convolutions]
)
def test_equal_the_definition(make, options):
    """The losses are means, and one batch has only ignored labels."""
    model, loss_fn, x, y = make() if callable(make) else problem(make)
    blocks = None if options is None else ekfac(model, loss_fn, cut(x, y), **options)
    rows = rows_of(model, loss_fn, x, y)
    rows = with_biases(rows, model, blocks) if blocks else rows
    expected, given = products(rows, rows, blocks, 0.1), {"curvature": blocks, "damping": 0.1}
    assert_close(scores(model, loss_fn, cut(x, y), [(x[3:], y[3:])], **given), expected[3:])
    assert_close(self_scores(model, loss_fn, cut(x, y), **given), expected.diagonal())
    assert all(p.grad is None and not vars(p) for p in model.parameters())


@pytest.fixture
def case():
    model, loss_fn, x, y = problem()
    rows = rows_of(model, loss_fn, x, y)
    return model, loss_fn, x, y, products(rows, rows)


@pytest.mark.parametrize("most", [1, 3, 4, 7, 10])
def test_groups_of_queries_cut_across_batches(case, most):
    model, loss_fn, x, y, expected = case
    assert_close(scores(model, loss_fn, [(x, y)], iter(cut(x, y)), max_queries=most), expected)


def test_groups_follow_the_free_memory(case, monkeypatch):
    model, loss_fn, x, y, expected = case
    one, passes = sum(p.nbytes for p in model.parameters()), []
    monkeypatch.setattr(_queries, "available_bytes", lambda device: 3 * 4.5 * one)

    class Counted:
        def __iter__(self):
            passes.append(1)
            return iter(cut(x, y))

    assert_close(scores(model, loss_fn, Counted(), [(x, y)]), expected)
    assert len(passes) == 3


@pytest.mark.no_default_device
def test_loaders_generators_empty_batches_and_progress(capsys):
    model, loss_fn, x, y = problem()
    rows = rows_of(model, loss_fn, x, y)
    expected, batches = products(rows, rows), cut(x, y, (0, 9, 0, 1))
    with torch.no_grad():
        assert_close(scores(model, loss_fn, iter(batches), DataLoader(TensorDataset(x, y), 3)), expected)
    assert not capsys.readouterr().err
    assert_close(self_scores(model, loss_fn, (each for each in batches), progress=True), expected.diagonal())
    assert "Scoring" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="`train` shuffles"):
        self_scores(model, loss_fn, DataLoader(TensorDataset(x, y), 5, shuffle=True))


def test_several_groups_need_the_same_training_set_again(case):
    model, loss_fn, x, y, _ = case
    unread = iter(cut(x, y))
    with pytest.raises(TypeError, match="groups of 2.*iterator"):
        scores(model, loss_fn, unread, [(x, y)], max_queries=2)
    assert len(list(unread)) == 4

    class Shuffled:
        def __iter__(self):
            order = torch.randperm(10)
            yield x[order], y[order]

    with pytest.raises(ValueError, match="order changed"):
        scores(model, loss_fn, Shuffled(), [(x, y)], max_queries=5)


def test_the_model_is_evaluated_and_left_as_it_was():
    _, loss_fn, x, y = problem()
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh().eval(), nn.Linear(4, 3))
    loss_fn(model(x), y).backward()
    before = copy.deepcopy((model.state_dict(), [p.grad for p in model.parameters()]))
    model[0].weight.register_hook(lambda _: pytest.fail("A weight's gradient was computed."))
    found = scores(model, loss_fn, cut(x, y), cut(x, y)), self_scores(model, loss_fn, cut(x, y))
    assert [layer.training for layer in model] == [True, True, True, False, True]
    assert_close((model.state_dict(), [p.grad for p in model.parameters()]), before)
    rows = rows_of(copy.deepcopy(model).eval(), loss_fn, x, y)
    assert_close(found, (expected := products(rows, rows), expected.diagonal()))


def test_params_pick_layers():
    model, loss_fn, x, y = problem("images")
    blocks, rows = ekfac(model, loss_fn, cut(x, y)), rows_of(model, loss_fn, x, y, ["0.weight", "0.bias"])
    found = scores(model, loss_fn, cut(x, y), [(x, y)], curvature=blocks, damping=1, params=model[0].parameters())
    assert_close(found, products(rows, rows, blocks, 1))


def test_factors_and_diagonals_serve_as_curvature():
    model, loss_fn, x, y = problem("tokens")
    results, rows = accumulate(model, loss_fn, cut(x, y), KFLR(), DiagGGNExact()), rows_of(model, loss_fn, x, y)
    for factors in results["kflr"], {name: [d.flatten()] for name, d in results["diag_ggn_exact"].items()}:
        blocks = {name: Kronecker(each) for name, each in factors.items()}
        expected = products(rows, rows, blocks, 0.1)
        assert_close(scores(model, loss_fn, cut(x, y), [(x, y)], curvature=factors, damping=0.1), expected)
        assert_close(self_scores(model, loss_fn, cut(x, y), curvature=blocks, damping=0.1), expected.diagonal())


def test_automatic_damping_is_a_tenth_of_each_blocks_mean_eigenvalue(case):
    model, loss_fn, x, y, _ = case
    blocks, rows = ekfac(model, loss_fn, cut(x, y)), rows_of(model, loss_fn, x, y)
    blocks["2.bias"], counted = [torch.zeros(3)], [name for name in rows if name != "2.bias"]
    expected = sum(products(rows, {name: rows[name]}, blocks, 0.1 * blocks[name].diagonal().mean()) for name in counted)
    assert_close(scores(model, loss_fn, cut(x, y), [(x, y)], curvature=blocks, damping="auto"), expected)
    assert_close(self_scores(model, loss_fn, cut(x, y), curvature=blocks, damping="auto"), expected.diagonal())


def test_queries_may_have_a_function_of_their_own(case):
    model, loss_fn, x, y, _ = case

    def margin(out, _):
        return (out[:, 0] - out[:, 1]).mean()

    asked = gradients(model, lambda row: margin(model(row[None]), None), x)
    found = scores(model, summed(loss_fn), cut(x, y), [(x, y)], query_loss_fn=margin, reduction="sum")
    assert_close(found, products(asked, rows_of(model, loss_fn, x, y)))


def test_only_the_scores_grow_with_the_training_set(case):
    model, loss_fn, x, y, _ = case
    counts = []

    def train():
        for step in range(12):
            counts.extend([live_tensors()] if step in (2, 11) else [])
            yield x, y

    scores(model, loss_fn, train(), [(x, y)])
    assert counts[1] - counts[0] <= 9


def test_refusals(case):
    model, loss_fn, x, y, _ = case
    blocks, score = ekfac(model, loss_fn, cut(x, y)), partial(scores, model, loss_fn, cut(x, y), cut(x, y))
    for error, phrase, options in [
        (ValueError, "no block for '0.bias' and 2 more", {"curvature": {"0.weight": blocks["0.weight"]}}),
        (
            ValueError,
            r"'0.weight'.*do not fit the shape \[4, 3\]",
            {"curvature": blocks | {"0.weight": blocks["2.weight"]}},
        ),
        (ValueError, "'2.bias'.*singular", {"curvature": blocks | {"2.bias": [torch.zeros(3)]}}),
        (TypeError, "'2.bias'.*A diagonal d", {"curvature": blocks | {"2.bias": torch.ones(3)}}),
        (TypeError, "must map parameter names", {"curvature": list(blocks.values())}),
        (ValueError, "damping", {"damping": -1}),
        (ValueError, "a number or 'auto'", {"damping": "relative"}),
        (ValueError, "needs token ids", {"per_token": True}),
        (ValueError, "max_queries", {"max_queries": 0}),
        (ValueError, "no parameter of the model", {"params": [x]}),
    ]:
        with pytest.raises(error, match=phrase):
            score(**options)
    with pytest.raises(ValueError, match="empty"):
        scores(model, loss_fn, cut(x, y), [])
    with pytest.raises(UnsupportedError, match="reduction="):
        self_scores(model, lambda out, y: loss_fn(out, y).sqrt(), [(x, y)])


@pytest.mark.no_default_device
@pytest.mark.filterwarnings("error")
def test_a_language_model_with_its_own_loss_does_not_depend_on_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=7, n_positions=8, n_embd=4, n_layer=1, n_head=2, n_inner=4)
    model, texts = transformers.GPT2LMHeadModel(config), [torch.randint(7, (length,)) for length in (5, 2, 4, 3)]

    def padded(texts, extra):
        labels = F.pad(nn.utils.rnn.pad_sequence(texts, True, -100), (0, extra), value=-100)
        return transformers.BatchEncoding(
            {"labels": labels, "attention_mask": (labels >= 0).long(), "input_ids": labels.clamp(min=0)}
        )

    def loss_fn(output, _):
        return output.loss

    close = partial(assert_close, rtol=1e-4, atol=1e-4)  # The model takes its loss in float32.
    tight, loose = [padded(texts[:2], 0), padded(texts[2:], 0)], [padded(texts, 3)]
    fit = partial(ekfac, model.eval(), loss_fn, empirical=True, mask="attention_mask", pairs=True, join_bias=True)
    blocks = fit(loose)
    rows = gradients(model, lambda text: model(text[None], labels=text[None]).loss * (len(text) - 1), texts)
    rows = with_biases(rows, model, blocks)
    expected, given = products(rows, rows, blocks, 1.0), {"curvature": fit(tight), "damping": 1.0}
    close(scores(model.train(), loss_fn, tight, loose[0], **given), expected)
    close(self_scores(model, loss_fn, loose, **given), expected.diagonal())
