"""The budget spent, the noise for a budget, and resuming."""

import json
import math
import sys
import warnings

import pytest
import torch

from curvext import UnsupportedError
from test.privacy.support import private
from test.support import batch, load_stored, mlp

pytest.importorskip("dp_accounting")
BUDGET = {"noise_multiplier": None, "epsilon": 2.0, "delta": 1e-5, "steps": 10}


def stepped(count, state=None, **options):
    engine, optimizer = private(mlp(), **options)
    if state:
        engine.load_state_dict(state)
    for _ in range(count):
        optimizer.step()
    return engine, optimizer


def by_opacus(*history, kind="rdp"):
    accountant = pytest.importorskip("opacus.accountants").create_accountant(kind)
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"), torch.device("cpu"):
        return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(("ours", "theirs"), [("rdp", "rdp"), ("pld", "prv")])
def test_epsilon_is_that_of_another_library(ours, theirs, caplog):
    engine, _ = stepped(8, noise_multiplier=2.0, batch_size=20, accountant=ours)
    assert engine.epsilon(1e-5) == pytest.approx(by_opacus((2.0, 0.2, 8), kind=theirs), rel=0.01)
    assert not caplog.records


def test_no_step_spends_nothing_and_no_noise_everything():
    assert stepped(0)[0].epsilon(1e-5) == 0
    assert stepped(1)[0].epsilon(1e-5) == math.inf
    with pytest.raises(ValueError, match="Give delta"):
        stepped(0)[0].epsilon()


@pytest.mark.filterwarnings("error")
def test_a_budget_is_met_and_going_beyond_it_warns():
    engine, optimizer = stepped(6, stepped(4, **BUDGET)[0].state_dict(), **BUDGET)
    assert 1.98 < engine.epsilon() <= 2.0
    with pytest.warns(UserWarning, match="budget is used up"):
        optimizer.step()
    optimizer.step()
    assert engine.epsilon() > 2.0


@pytest.mark.filterwarnings("error")
def test_a_budget_allows_for_earlier_steps_with_other_settings():
    engine, _ = stepped(6, stepped(4, noise_multiplier=0.9, batch_size=2)[0].state_dict(), **BUDGET)
    assert 1.98 < engine.epsilon() <= 2.0
    with pytest.warns(UserWarning, match="budget is used up"):
        stepped(1, stepped(1, noise_multiplier=0.3)[0].state_dict(), **BUDGET)


def test_each_step_counts_with_its_own_settings():
    engine, optimizer = stepped(3, noise_multiplier=1.5, batch_size=5)
    engine.noise_multiplier = 2.0
    optimizer.step()
    resumed, _ = stepped(2, json.loads(json.dumps(engine.state_dict())), noise_multiplier=3.0, batch_size=10)
    phases = (1.5, 0.05, 3), (2.0, 0.05, 1), (3.0, 0.1, 2)
    assert resumed.epsilon(1e-5) == pytest.approx(by_opacus(*phases, kind="prv") - 0.01, abs=2e-3)  # Less its margin.


def test_the_stored_state_of_version_1():
    """Users have such files: never write it anew."""
    engine, _ = stepped(1, load_stored("privacy_state_v1.pt"), noise_multiplier=2.0, batch_size=10, accountant="rdp")
    assert engine.epsilon(1e-5) == pytest.approx(by_opacus((1.1, 0.05, 30), (2.0, 0.1, 13)), rel=1e-3)


@pytest.mark.parametrize(
    ("state", "phrase"), [({"version": 2}, "Upgrade"), ({"state": {}}, "no state"), ([1], "no state")]
)
def test_another_state_is_refused(state, phrase):
    with pytest.raises(ValueError, match=phrase):
        stepped(0, state)


@pytest.mark.parametrize(
    "damage", [{"noise_multiplier": math.nan}, {"steps": math.nan}, {"steps": -9}, {"sample_rate": 0}, {"rate": 1}]
)
def test_a_damaged_state_is_refused_and_loses_nothing(damage):
    engine, _ = stepped(2, noise_multiplier=1.0)
    state = engine.state_dict()
    with pytest.raises(ValueError, match="damaged"):
        engine.load_state_dict(state | {"history": [state["history"][0] | damage]})
    assert engine.state_dict() == state


def test_a_later_engine_counts_on():
    engine, optimizer = private(model := mlp(), noise_multiplier=1.0)
    optimizer.step()
    later, _ = private(model, optimizer, noise_multiplier=1.0, max_norm=3.0)
    optimizer.step()
    assert later.state_dict() == stepped(2, noise_multiplier=1.0)[0].state_dict()


def test_a_step_far_above_the_batch_size_is_refused_until_it_is_discarded():
    engine, optimizer = private(model := mlp(), noise_multiplier=1.0, batch_size=2)
    for _ in range(5):
        engine.backward(model(batch()[0]).sum(1))
    with pytest.raises(UnsupportedError, match="far more samples"):
        optimizer.step()
    assert engine.epsilon(1e-5) == 0 and all(p.grad is None for p in model.parameters())
    engine.discard()
    engine.backward(model(batch()[0]).sum(1))
    optimizer.step()


def test_little_noise_is_counted_by_renyi_divergences():
    tight, quick = (stepped(3, noise_multiplier=0.05, accountant=kind)[0].epsilon(1e-5) for kind in ("pld", "rdp"))
    assert tight == quick > 100


def test_only_accounting_needs_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    engine, _ = stepped(1, stepped(1, noise_multiplier=1.0)[0].state_dict(), noise_multiplier=1.0)
    with pytest.raises(ModuleNotFoundError, match=r"curvext\[privacy\]"):
        engine.epsilon(1e-5)
