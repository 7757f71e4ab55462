"""`explain` shows the plan, and changes nothing."""

import re

import pytest
from torch import nn

from curvext import explain, extend
from test.problems.base import Net
from test.support import Trilinear, assert_grad_batch_is_right, batch, mlp, sample_losses, table_rows

pytestmark = pytest.mark.usefixtures("float64")


def test_explain_gives_rule_uses_axis_and_reason_for_each_trainable_parameter():
    def forward(self, x):
        return self.slow(self.twice(self.twice(x)), self.frozen(x))

    frozen = nn.Linear(4, 4).requires_grad_(False)
    parts = {"twice": nn.Linear(4, 4), "slow": Trilinear(4, 4, 3), "idle": nn.Linear(1, 1), "frozen": frozen}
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
