"""A plug-in that only saves time or memory changes no value."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from curvext import extend, extract
from curvext import extensions as ext
from curvext._engine.run import plugins
from curvext._engine.run.plugins import grouping, reusing
from test.problems import PROBLEMS
from test.problems.base import Net, build
from test.support import assert_refused

OPTIONAL = plugins.defer_for_hook, plugins.reuse_gradient, plugins.group_layers, plugins.closed_form_head


@pytest.mark.no_default_device
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_on_and_off(name, monkeypatch):
    problem, everything, found = build(PROBLEMS[name]), plugins.PLUGINS, {}
    extend(problem.model, batch_dim=problem.batch_dim)
    monkeypatch.setattr(reusing, "_WORTH_SUPPLYING", 1)
    monkeypatch.setattr(grouping, "_FEWEST", 2)
    monkeypatch.setattr("curvext._engine.plan.plan.Plan.derived", lambda plan, make, lasts=False: make(plan))
    for on in None, *OPTIONAL:
        monkeypatch.setattr(plugins, "PLUGINS", [each for each in everything if each is on or each not in OPTIONAL])
        problem.model.zero_grad()
        is_exact = on in (None, plugins.defer_for_hook, plugins.closed_form_head)
        chosen = [ext.SumGradSquared(), ext.BatchL2Grad(), *[ext.DiagGGNExact()] * is_exact]
        loss = problem.forward()[1]
        with extract(*chosen, extension_hook=(lambda module: None) if on is plugins.defer_for_hook else None):
            loss.backward()
        values = {e.savefield: [getattr(p, e.savefield) for p in problem.parameters.values()] for e in chosen}
        values["grad"] = [p.grad if p.grad is None else p.grad.to_dense() for p in problem.parameters.values()]
        found = found or values
        assert_close(values, {key: found[key] for key in values})


def test_a_refusal_after_the_pass_puts_grad_back():
    def body(m, h):
        for block in m.blocks:
            h = checkpoint(block, h, use_reentrant=False)
        h.register_hook(lambda cotangent: 3 * cotangent)
        return h

    model = extend(Net(body, blocks=nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))))
    assert_refused(model, model(torch.randn(16, 32, 8)).square().sum(), ext.ClippedGrad(1.0), "Remove the hook")
