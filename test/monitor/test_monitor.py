"""`Monitor` in a loop of the user's own."""

import copy
import io
import json
import math
import warnings

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import AssumptionWarning, UnsupportedError, extend, extract
from curvext.extensions import BatchL2Grad
from curvext.monitor import Monitor
from curvext.spectrum import top_eigenpairs
from test.engine.drivers.test_compile import Counting
from test.monitor.support import assert_describes, noise_scale, rows_of, terms_of
from test.privacy.support import private
from test.support import OpaqueLinear, batch, gradients_by_loop, hook_counts, mlp, sample_losses

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]


def watching(model, every=1, lr=0.1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return Monitor(model, optimizer, every, **options), optimizer


def take_step(model, monitor, optimizer, sizes=(5,)):
    """Return the samples' gradients."""
    optimizer.zero_grad()
    rows = []
    for x, y in (batch(n=n) for n in sizes):
        rows += [rows_of(sample_losses(model(x), y) / 8, model)] if len(x) else []
        monitor.backward(sample_losses(model(x), y).sum() / 8)
    optimizer.step()
    return torch.cat(rows)


def train(model, steps, watches, called=None, **options):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = Monitor(model, optimizer, **options) if watches else None
    optimizer.register_step_post_hook(lambda *_: None)  # It comes after the monitor's.
    for _ in range(steps):
        optimizer.zero_grad()
        for x, y in (batch(), batch()):
            (monitor.backward if watches else torch.Tensor.backward)(
                F.cross_entropy((model if called is None else called)(x), y)
            )
        optimizer.step()
    return monitor, [*model.state_dict().values(), torch.rand(())]


def is_compiler_on():
    return torch._dynamo.eval_frame._stance.stance == "default"


def test_pieces_layers_and_smoothing():
    model = mlp()
    monitor, optimizer = watching(model, every=2, smoothing=0.5)
    steps = [take_step(model, monitor, optimizer, (4, 0, 1, 3)) for _ in range(3)][::2]
    assert [entry["step"] for entry in monitor.history] == [0, 2]
    for entry, rows in zip(monitor.history, steps):
        assert_describes(entry, rows)
        assert entry["noise_scale/0"] == pytest.approx(noise_scale(rows[:, :25]))
        assert entry["noise_scale/2"] == pytest.approx(noise_scale(rows[:, 25:]))
    trace, signal = 0.5 * terms_of(steps[0]) + terms_of(steps[1])
    assert monitor.history[1]["noise_scale_smoothed"] == pytest.approx((trace / signal).item())
    assert json.loads(json.dumps(monitor.history)) == monitor.history
    assert {type(value) for value in monitor.history[0].values()} == {int, float}
    assert hook_counts(model) == [(0, 0)] * 4 and not vars(model[0].weight)


@pytest.mark.parametrize("disturbance", ["clipping", "an old gradient", "weight decay", "a hook"])
def test_the_mean_gradient_is_that_of_the_samples_alone(disturbance):
    model, (x, y) = mlp(), batch()
    rows, (monitor, optimizer) = rows_of(sample_losses(model(x), y), model), watching(model)
    twin, weight = copy.deepcopy(model), model[0].weight
    if disturbance == "an old gradient":
        weight.grad, twin[0].weight.grad = torch.ones_like(weight), torch.ones_like(weight)
    for each, backward in ((model, monitor.backward), (twin, torch.Tensor.backward)):
        if disturbance == "a hook":
            each[0].weight.register_hook(torch.zeros_like)
        for part in [slice(None)] if disturbance == "clipping" else [slice(2), slice(2, None)]:
            decay = each[0].weight.square().sum() if disturbance == "weight decay" else 0
            backward(sample_losses(each(x[part]), y[part]).sum() + decay)
    assert_close(weight.grad, twin[0].weight.grad)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01 if disturbance == "clipping" else 100)
    optimizer.step()
    assert_describes(monitor.history[0], rows)


def test_tied_sparse_frozen_and_unused_parameters():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight, model.spare = model[1].weight, nn.Parameter(torch.ones(2))
    model[3].requires_grad_(False)
    x, y = torch.randint(5, (6, 2)), torch.randint(3, (6, 2))
    rows, (monitor, optimizer) = rows_of(sample_losses(model(x), y), model), watching(model)
    monitor.backward(sample_losses(model(x), y).sum())
    optimizer.step()
    assert_describes(monitor.history[0], rows)


def test_watching_changes_no_weight_and_no_random_number():
    model, probe = mlp(nn.Dropout()), (F.cross_entropy, torch.utils.data.DataLoader([batch()], batch_size=None))
    _, expected = train(copy.deepcopy(model), 3, False)
    monitor, found = train(model, 3, True, every=2, hessian=probe)
    assert_close(found, expected, rtol=0, atol=0)
    assert len(monitor.history) == 2 and model.training


def test_the_top_eigenvalue_starts_from_the_last_vector(monkeypatch):
    model, (x, y), calls = mlp(), batch(), []

    def noting(operator, start, **options):
        calls.append((start, top_eigenpairs(operator, start=start, **options)))
        return calls[-1][1]

    monkeypatch.setattr("curvext.monitor._sharpness.top_eigenpairs", noting)
    monitor, _ = train(model, 2, True, every=1, hessian=(F.cross_entropy, iter([(x, y)])))
    gradient = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()), create_graph=True)
    top = torch.linalg.eigvalsh(rows_of(torch.cat([g.flatten() for g in gradient]), model))[-1].item()
    assert monitor.history[-1]["top_eigenvalue"] == pytest.approx(top, rel=1e-3)
    assert calls[0][0] is None and calls[1][0] is calls[0][1][1]


def test_samples_that_stand_out_are_named():
    model, x = nn.Linear(4, 1), torch.ones(12, 4)
    x[9], x[2] = 50, 30
    monitor, optimizer = watching(model)
    for ids in torch.arange(12).split(6):
        monitor.backward(model(x[ids]).sum(), ids + 100)
    optimizer.step()
    assert [(each.position, each.id, round(each.norm)) for each in monitor.outliers[0]] == [(9, 109, 100), (2, 102, 60)]
    assert monitor.history[0]["outliers"] == 2


def test_a_sample_that_is_not_finite_is_named_and_spoils_no_average():
    model, (x, y) = mlp(), batch()
    monitor, optimizer = watching(model)
    x[3] = torch.nan
    monitor.backward(F.cross_entropy(model(x), y))
    optimizer.zero_grad()
    optimizer.step()
    rows = take_step(model, monitor, optimizer)
    assert math.isnan(monitor.history[0]["noise_scale"]) and monitor.outliers[0][0].position == 3
    assert monitor.history[1]["noise_scale_smoothed"] == pytest.approx(noise_scale(rows))


def test_one_sample_has_no_noise_scale_and_none_has_no_entry():
    model = mlp()
    monitor, optimizer = watching(model)
    rows = take_step(model, monitor, optimizer, (1,))
    monitor.backward(model(torch.empty(0, 4)).sum())
    optimizer.step()
    (entry,) = monitor.history
    assert math.isnan(entry["noise_scale"]) and entry["norm_max"] == pytest.approx(rows.norm().item())
    monitor.plot().canvas.draw()
    plt.close()


@pytest.mark.parametrize("kind", ["weights", "autocast"])
def test_bfloat16(kind):
    model, (x, _) = mlp().to(torch.bfloat16 if kind == "weights" else torch.float32), batch(n=12)
    x, y = x.to(model[0].weight), torch.zeros(12, dtype=torch.long)
    monitor, optimizer = watching(model)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=kind == "autocast"):
        rows = rows_of(sample_losses(model(x).float(), y), model)
        losses = [sample_losses(model(part).float(), y[:6]).sum() for part in x.split(6)]
    for loss in losses:
        monitor.backward(loss)
    optimizer.step()
    assert_describes(monitor.history[0], rows, rel=0.03)


@pytest.mark.no_default_device
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_and_the_step_that_it_skips(fused):
    model, scaler = mlp().float(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
    monitor = Monitor(model, optimizer, 1, scaler=scaler)
    for factor in (1e38, 1):
        x, y = torch.randn(8, 4).float(), torch.zeros(8, dtype=torch.long)
        rows = rows_of(sample_losses(model(x), y), model)
        optimizer.zero_grad(set_to_none=fused)
        for part in x.split(4):
            monitor.backward(scaler.scale(factor * sample_losses(model(part), y[:4]).sum()))
        scaler.step(optimizer)
        scaler.update()
    (entry,) = monitor.history
    assert_describes(entry, rows, rel=1e-3)


@pytest.mark.parametrize("how", ["given wrapped", "given plain", "in place", "a part"])
def test_a_compiled_model_runs_eagerly_only_in_watched_steps(how):
    torch.compiler.reset()
    model, backend = Block(Block(mlp())), Counting()
    expected, _ = train(copy.deepcopy(model), 4, True, every=2)
    expected.close()
    called = torch.compile(model, backend=backend) if how.startswith("given") else model
    if called is model:
        (model if how == "in place" else model.inner).compile(backend=backend)
    monitor, _ = train(called if how == "given wrapped" else model, 4, True, called, every=2)
    assert [e["noise_scale"] for e in monitor.history] == pytest.approx([e["noise_scale"] for e in expected.history])
    assert (backend.graphs, backend.calls) == (1, 4)
    assert is_compiler_on() == (how in ("given wrapped", "a part"))
    monitor.close()
    assert is_compiler_on()


class Block(nn.Module):
    """Dynamo passes over torch's own modules at the top."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_optimizers_that_are_compiled_or_call_their_base():
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    model = mlp()
    torch.optim.SGD(model.parameters())  # Its class now runs the hooks too.
    optimizer = Own(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with Monitor(model, optimizer, 2, start=3) as monitor:
        steps = [take_step(model, monitor, optimizer) for _ in range(4)]
    assert [entry["step"] for entry in monitor.history] == [4, 6]
    assert_describes(monitor.history[-1], steps[-1])


def test_the_users_own_extraction_and_copies_are_left_alone():
    model, (x, y) = mlp(), batch()
    monitor, optimizer = watching(model, every=2)
    torch.save(extend(model), io.BytesIO())
    assert len(copy.deepcopy(model)(x)) == len(x)
    for _ in range(2):
        norms = gradients_by_loop(sample_losses(model(x), y), [model[0].bias])[0].square().sum(1)
        with extract(BatchL2Grad()):
            monitor.backward(sample_losses(model(x), y).sum())
        optimizer.step()
        assert_close(model[0].bias.batch_l2, norms)
    assert len(monitor.history) == 1


def test_a_model_that_changes_between_watched_steps():
    model = mlp()
    monitor, optimizer = watching(model, every=2)
    changes = {
        1: lambda: model.register_forward_pre_hook(lambda _, x: 2 * x[0]),
        3: lambda: model.append(nn.Linear(3, 3)),
    }
    for step in range(5):
        changes.get(step, list)()
        rows = take_step(model, monitor, optimizer)
        if step % 2 == 0:
            assert_describes(monitor.history[-1], rows)
    assert sum(map(sum, hook_counts(model))) == 1


def said_in(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function()
    return result, [each for each in caught if issubclass(each.category, UserWarning)]


@pytest.mark.parametrize(("cause", "make"), [("atch norm", lambda: mlp(nn.BatchNorm1d(5))), ("scripted", mlp)])
def test_a_model_that_cannot_be_watched_trains_on_with_one_warning(cause, make):
    model = make()
    _, expected = train(copy.deepcopy(model), 3, False)
    (monitor, found), (warning,) = said_in(
        lambda: train(torch.jit.script(model) if cause == "scripted" else model, 3, True, every=1)
    )
    assert cause in str(warning.message) and not monitor.history
    assert_close(found, expected)
    assert set(hook_counts(model)) == {(0, 0)} and is_compiler_on()


def test_batch_norm_is_watched_on_request():
    monitor, _ = train(mlp(nn.BatchNorm1d(5)), 1, True, allow_coupling=True)
    assert monitor.history[0]["samples"] == 2 * len(batch()[0])


def test_other_warnings_come_once_and_leave_the_monitor_on():
    class Opaque(nn.Linear):
        def forward(self, x):
            return OpaqueLinear.apply(torch.tensor(x.tolist()), self.weight, self.bias)

    probe = F.cross_entropy, []
    (monitor, _), said = said_in(lambda: train(Opaque(4, 3), 3, True, every=1, hessian=probe))
    assert [each.category for each in said] == [AssumptionWarning, UserWarning]
    assert "without the top eigenvalue" in str(said[1].message) and len(monitor.history) == 3


def test_an_error_of_the_users_own_is_raised():
    model = mlp()
    monitor, _ = watching(model)
    with monitor, pytest.raises(RuntimeError, match="scalar"):
        monitor.backward(model(batch()[0]))


def test_bad_arguments_and_private_training_are_refused():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for options, error in [({"every": 0}, ValueError), ({"smoothing": 1}, ValueError), ({"hessian": True}, TypeError)]:
        with pytest.raises(error, match=next(iter(options))):
            Monitor(model, optimizer, **options)
    with pytest.raises(TypeError, match="module and an optimizer"):
        Monitor(optimizer, model)
    with pytest.raises(UnsupportedError, match="without noise"):
        Monitor(model, private(model)[1])
    assert is_compiler_on()


def test_the_dashboard_shows_the_history_and_names_as_text():
    model = nn.Sequential()
    model.add_module(r"$\cost$", nn.Linear(4, 3))
    monitor, optimizer = watching(model)
    with pytest.raises(ValueError, match="No step"):
        monitor.plot()
    for _ in range(2):
        take_step(model, monitor, optimizer)
    figure = monitor.plot()
    figure.savefig(io.BytesIO(), dpi=20)
    plt.close(figure)
    assert figure.axes[1].lines[0].get_ydata().tolist() == [entry["norm_median"] for entry in monitor.history]
    assert [label.get_text() for label in figure.axes[2].get_yticklabels()] == [r"$\cost$"]
