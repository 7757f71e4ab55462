"""Experts whose weights are the slices of one parameter."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from curvext import extend
from curvext.extensions import KFLR, BatchDiagGGNExact
from test import devices
from test.problems.base import Net, Problem, labels, parameter
from test.support import assert_statistics_are_right, by_owner, silent
from test.trial import FIRST_ORDER, Trial

pytestmark = [pytest.mark.no_default_device, silent]

WIDTH = 4  # `grouped_mm` wants rows of a multiple of 16 bytes.


def grouped(rows, weights, choices):
    order = choices.argsort(stable=True)
    ends = F.one_hot(choices, len(weights)).sum(0).cumsum(0).int()
    return F.grouped_mm(rows[order], weights, offs=ends)[order.argsort()]


def looped(rows, weights, choices):
    output = torch.zeros_like(rows)
    for expert in range(len(weights)):
        (chosen,) = torch.where(choices == expert)
        output = output.index_add(0, chosen, rows[chosen] @ weights[expert])
    return output


EXPERTS = {
    "grouped": grouped,
    "grouped and stored transposed": lambda rows, weights, choices: grouped(rows, weights.mT, choices),
    "selected": looped,
    "unbound": lambda rows, weights, choices: looped(rows, weights.unbind(), choices),
    "used twice": lambda rows, weights, choices: looped(grouped(rows, weights, choices).tanh(), weights, choices),
}
ROUTES = {
    "all experts": [[0, 1], [2, 2], [1, 0]],
    "the first one idle": [[2, 1], [1, 1], [1, 2]],
    "the last one idle": [[0, 1], [1, 1], [1, 0]],
}


def mixture(name, route):
    if devices.chosen.type != "cpu" and name not in ("selected", "unbound"):
        pytest.skip("Only a CPU has grouped_mm in float32.")

    def body(m, x, choices):
        return m.head(EXPERTS[name](m.first(x).flatten(0, 1), m.experts, choices.flatten()).view(3, -1).tanh())

    parts = {"first": nn.Linear(2, WIDTH), "experts": parameter(3, WIDTH, WIDTH), "head": nn.Linear(2 * WIDTH, 3)}
    inputs = torch.randn(3, 2, 2).float(), torch.tensor(ROUTES[route])
    return Problem(Net(body, **parts).float(), inputs, nn.CrossEntropyLoss(), labels(3), n=3, tolerance=2e-4)


@pytest.mark.parametrize("name", EXPERTS)
def test_experts_go_by_rule_whatever_the_routing(name):
    for route in ROUTES:
        trial = Trial(lambda route=route: mixture(name, route))
        for kind in FIRST_ORDER:
            trial.check_first_order(kind)
        trial.check_clipping()
        trial.check_ggn_diagonal()
        reference = trial.reference
        trial.compare(trial.result(BatchDiagGGNExact()), reference.split(reference.ggn_diagonals))
        trial.compare({"block": trial.result(KFLR())["experts"][0]}, {"block": reference.block("experts", reference.H)})


@pytest.mark.skipif(devices.chosen.type != "cpu", reason="Only a CPU has grouped_mm in float32.")
def test_norms_of_wide_experts_when_the_first_is_idle():
    model = extend(Net(lambda m, x: grouped(x, m.experts, torch.ones(3).long()), experts=parameter(2, 16, 16)))
    x = torch.randn(3, 16)
    assert_statistics_are_right(model, lambda: by_owner(model(x / 8)))
