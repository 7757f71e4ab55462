"""`explain`, `verify` and `register_rule`."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import explain, extend, extract, register_rule, verify
from curvext.extensions import KFRA, PCHMP, BatchGrad, DiagGGNExact, Variance
from test.problems.base import Net
from test.support import (
    as_tensor,
    assert_grad_batch_is_right,
    batch,
    every_extension,
    mlp,
    name_of,
    refused,
    sample_losses,
    seeded_float64,  # noqa: F401
)


def table_rows(report):
    return {row[0]: row[1:] for row in (re.split(r"\s{2,}", line) for line in str(report).splitlines())}


def test_explain_gives_rule_uses_axis_and_reason_for_each_trainable_parameter():
    def forward(self, x):
        return self.slow(self.twice(self.twice(x)), self.frozen(x))

    frozen = nn.Linear(4, 4).requires_grad_(False)
    parts = {"twice": nn.Linear(4, 4), "slow": nn.Bilinear(4, 4, 3), "idle": nn.Linear(1, 1), "frozen": frozen}
    model = extend(Net(forward, **parts))
    report = explain(model(batch()[0]).sum())
    rows = table_rows(report)
    assert str(report).startswith("6 samples")
    assert rows["twice.weight"][1:3] == ["2", "axis 0 of [6, 4]"]
    assert rows["slow.weight"][0] == "slow path" and "no rule" in rows["slow.weight"][3]
    assert rows["idle.weight"][1] == "0" and "zeros" in rows["idle.weight"][3]
    assert "frozen.weight" not in rows


@pytest.mark.parametrize(("batch_dim", "order"), [(0, "6 in a row for each sample"), (1, "samples take turns")])
def test_explain_shows_how_samples_are_folded_with_positions(batch_dim, order):
    model = extend(mlp(), batch_dim=batch_dim)
    assert table_rows(explain(model(batch(6)[0]).sum()))["0.weight"][2] == f"axis 0 of [36, 5] ({order})"


def test_explain_changes_nothing():
    model, (x, y) = extend(mlp()), batch()
    losses = sample_losses(model(x), y)
    explain(losses.sum())
    assert all(p.grad is None and not vars(p) for p in model.parameters())
    assert_grad_batch_is_right(model, losses)


def test_explain_tells_of_a_refusal_and_needs_a_graph():
    model = extend(mlp(nn.BatchNorm1d(5)))
    loss = model(batch()[0]).sum()
    assert re.match("Refused.*BatchNorm1d", str(explain(loss)))
    assert "1.weight" in table_rows(explain(loss, allow_coupling=True))
    with pytest.raises(ValueError, match="needs a loss with a graph"):
        explain(loss.detach())


@pytest.mark.parametrize("extension", [e for e in every_extension() if not isinstance(e, KFRA | PCHMP)], ids=name_of)
def test_verify_agrees_and_leaves_the_model_as_it_was(extension):
    model, (x, y) = mlp().float(), batch()
    report = verify(model, nn.CrossEntropyLoss(), x.float(), y, extension)
    assert report, report
    assert name_of(extension) in str(report) or extension.savefield in str(report)
    assert all(p.grad is None and not vars(p) and p.dtype == torch.float32 for p in model.parameters())
    assert not model._forward_hooks


def test_verify_takes_dropout_and_keyword_inputs():
    model, (x, y) = extend(Net(lambda self, data: self.net(data), net=mlp(nn.Dropout()))), batch()
    assert verify(model, F.cross_entropy, {"data": x}, y, BatchGrad(), Variance(), DiagGGNExact())


class OpaqueLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return gradient @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)


def with_rule(rule):
    """Return a new class of linear layer that is fast only by the given rule."""

    class Custom(nn.Linear):
        def forward(self, x):
            return OpaqueLinear.apply(x, self.weight, self.bias)

    assert register_rule(Custom)(rule) is rule
    return Custom


def as_tensors(layer, inputs, s):
    return {"weight": torch.einsum("r...o,r...i->roi", s, inputs[0]), "bias": torch.einsum("r...o->ro", s)}


def as_pair(layer, inputs, s):
    return {"weight": (s, inputs[0]), "bias": torch.einsum("r...o->ro", s)}


USES = {
    "once": lambda self, x: self.last(self.f(x).tanh()),
    "twice": lambda self, x: self.last(self.f(self.f(x).tanh())),
    "on folded rows": lambda self, x: self.last(self.f(x.flatten(0, 1)).view_as(x).tanh()),
}


@pytest.mark.filterwarnings("ignore::curvext.SlowPathWarning")  # A rule says nothing of second derivatives.
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("rule", [as_tensors, as_pair], ids=name_of)
def test_a_rule_serves_every_extension_at_once(rule, use):
    builtin = Net(USES[use], f=nn.Linear(4, 4), last=nn.Linear(4, 3))
    custom, (x, y), found = copy.deepcopy(builtin), batch(2), []
    custom.f = with_rule(rule)(4, 4)
    custom.load_state_dict(builtin.state_dict())
    # Only a pair tells the two Kronecker factors apart.
    left_out = ("KFRA", "PCHMP") + (() if rule is as_pair else ("KFAC", "KFLR", "EmpiricalKFAC"))
    chosen = [extension for extension in every_extension() if name_of(extension) not in left_out]
    for model in (builtin, custom):
        torch.manual_seed(1)
        with extract(*chosen):
            sample_losses(extend(model)(x), y).sum().backward()
        found.append({e.savefield: [as_tensor(p, e) for p in model.parameters()] for e in chosen})
    assert_close(*found)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", [as_tensors, as_pair], ids=name_of)
def test_a_rule_takes_a_layer_off_the_slow_path(rule):
    model, (x, y) = extend(mlp(with_rule(rule)(5, 5))), batch()
    losses = sample_losses(model(x), y)
    assert table_rows(explain(losses.sum()))["1.weight"][0] == "registered rule"
    assert_grad_batch_is_right(model, losses)


@pytest.mark.parametrize(
    "answer",
    [
        lambda s, a: {"weight": s.T @ a, "bias": s},
        lambda s, a: {"weight": (s, a[:, :2]), "bias": s},
        lambda s, a: {"bias": s},
        lambda s, a: None,
    ],
    ids=["summed", "a misshapen pair", "incomplete", "no answer"],
)
def test_a_misshapen_answer_is_refused_before_anything_changes(answer):
    model = extend(mlp(with_rule(lambda layer, inputs, s: answer(s, inputs[0]))(5, 5)))
    loss = model(batch()[0]).sum()
    with refused(model, "The rule for Custom", "Return"), extract(BatchGrad()):
        loss.backward()


@pytest.mark.parametrize("extension", [BatchGrad, Variance, DiagGGNExact], ids=name_of)
@pytest.mark.parametrize("spoil", [lambda s: 1.1 * s, lambda s: s.flip(1)], ids=["scaled", "reordered"])
def test_verify_catches_a_wrong_rule(spoil, extension):
    layer = with_rule(lambda layer, inputs, s: {"weight": (spoil(s), inputs[0]), "bias": s})(5, 5)
    report = verify(mlp(layer), F.cross_entropy, *batch(), extension())
    assert not report
    assert "1.weight" in str(report)


def test_register_rule_needs_a_class():
    with pytest.raises(TypeError, match="takes a class of module"):
        register_rule(as_pair)
