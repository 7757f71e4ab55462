"""A user's rule serves every extension, and a faulty one is refused."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from curvext import (
    explain,
    extend,
    extract,
    register_rule,
)
from curvext.extensions import (
    BatchGrad,
)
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
    table_rows,
    with_rule,
)

pytestmark = pytest.mark.usefixtures("float64")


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


def test_register_rule_needs_a_class():
    with pytest.raises(TypeError, match="takes a class of module"):
        register_rule(as_pair)
