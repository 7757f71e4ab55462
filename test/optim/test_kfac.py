"""The preconditioner against dense solves with running averages kept by hand."""

import copy
import io
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from curvext import UnsupportedError, extend
from curvext.extensions import KFAC, KFLR, EmpiricalKFAC, Variance
from curvext.optim import KFACPreconditioner
from test.engine.drivers.problems import gradients, mlp, one_batch, plain_gradients, problem
from test.problems.base import Net
from test.support import damped, load_stored
from test.trial import dense

STORED_STATE = "preconditioner_state_v1.pt"


def dense_solves(factors, gradients, damping):
    steps = {}
    for name, gradient in gradients.items():
        block = dense(factors[name])
        steps[name] = torch.linalg.solve(block + damping * torch.eye(len(block)).double(), gradient.flatten())
    return {name: step.view_as(gradients[name]) for name, step in steps.items()}


def factored_solves(factors, gradients, damping):
    """Each factor is shifted by one fraction of its mean eigenvalue, so that the shifts multiply to the damping."""
    shifted = {}
    for name in gradients:
        matrices = [dense([factor.double()]) for factor in factors[name]]
        means = torch.stack([matrix.diagonal().mean() for matrix in matrices])
        shifts = means * (damping / means.prod()) ** (1 / len(means))
        shifted[name] = [damped(m + 1e-4 * m.diagonal().diag(), shift) for m, shift in zip(matrices, shifts)]
    return dense_solves(shifted, gradients, 0)


def train(model, preconditioner, loss_fn, x, y, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        preconditioner.backward(loss_fn(model(x), y))
        optimizer.step()


@pytest.mark.parametrize("curvature", [KFLR(), EmpiricalKFAC(approx="reduce")], ids=repr)
@pytest.mark.parametrize("name", ["classifier", "images", "tokens", "routed"])
def test_solves_with_the_damped_factors(name, curvature):
    model, loss_fn, x, y = problem(name)
    factors = one_batch(model, loss_fn, x, y, curvature)[curvature.savefield]
    expected = dense_solves(factors, plain_gradients(model, loss_fn, x, y), 0.03)
    KFACPreconditioner(model, damping=0.03, kl_clip=None, curvature=curvature).backward(loss_fn(model(x), y))
    assert_close(gradients(model), expected)
    assert not any(vars(p) for p in model.parameters())


@pytest.mark.parametrize("name", ["images", "tokens"])
def test_factor_damping_shifts_each_factor(name):
    model, loss_fn, x, y = problem(name)
    factors = one_batch(model, loss_fn, x, y, KFLR())["kflr"]
    for each in factors.values():
        each[:] = [dense([factor]) for factor in each]
        each[:] = [damped(factor, 0.1 * torch.linalg.eigvalsh(factor)[-1]) for factor in each]
    expected = dense_solves(factors, plain_gradients(model, loss_fn, x, y), 0.03)
    options = {"damping": 0.03, "kl_clip": None, "curvature": KFLR(), "factor_damping": 0.1}
    KFACPreconditioner(model, **options).backward(loss_fn(model(x), y))
    assert_close(gradients(model), expected)


def like_layers():
    """Some blocks have one shape, and one is too large to be stacked."""
    widths = 3, 4, 4, 4, 200, 3
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh()))).double()


@pytest.mark.parametrize("name", ["images", "tokens", "routed", "like layers"])
def test_default_damping_and_trust_region_follow_the_loss(name):
    model, loss_fn, x, y = problem(name) if name != "like layers" else (like_layers(), *problem()[1:])
    factors, plain = one_batch(model, loss_fn, x, y, KFLR())["kflr"], plain_gradients(model, loss_fn, x, y)
    loss = loss_fn(model(x), y).item()
    steps = factored_solves(factors, plain, 0.1 * loss)
    shrink = min(1, (0.1 * loss / sum((plain[key] * steps[key]).sum() for key in plain)) ** 0.5)
    KFACPreconditioner(model, curvature=KFLR()).backward(loss_fn(model(x), y))
    assert_close(gradients(model), {key: shrink * step for key, step in steps.items()})


def test_like_layers_are_solved_exactly_as_a_stack():
    model, (_, loss_fn, x, y) = like_layers(), problem()
    expected = dense_solves(one_batch(model, loss_fn, x, y, KFLR())["kflr"], plain_gradients(model, loss_fn, x, y), 0.5)
    options = {"damping": np.float32(0.5), "decay": np.float64(0.9), "update_every": np.int64(3)}
    KFACPreconditioner(model, kl_clip=None, curvature=KFLR(), **options).backward(loss_fn(model(x), y))
    assert_close(gradients(model), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"curvature": EmpiricalKFAC()}, {"factor_damping": 0.01}, {"curvature": KFLR(join_bias=True)}],
    ids=str,
)
def test_a_factor_on_the_loss_changes_no_default_step(options):
    found = []
    for factor in 1, 1e-6, 1e6:
        model, loss_fn, x, y = problem("routed")
        preconditioner = KFACPreconditioner(model, update_every=2, **options)
        for rows in slice(4), slice(None):  # The second step meets an expert that has no factors yet.
            train(model, preconditioner, lambda *args, c=factor, f=loss_fn: c * f(*args), x[rows], y[rows], steps=1)
        train(model, preconditioner, lambda *args, c=factor, f=loss_fn: c * f(*args), x, y, steps=3)
        found.append(model.state_dict())
    assert_close(found[1:], found[:1] * 2)


def test_a_jump_of_the_loss_raises_the_damping_but_not_the_trust_region():
    model, loss_fn, x, y = problem("summed")
    preconditioner = KFACPreconditioner(model, update_every=1)
    preconditioner.backward(loss_fn(model(x), y))
    before = preconditioner.state_dict()["levels"]
    preconditioner.backward(loss_fn(model(x), 100 * y))
    after = preconditioner.state_dict()["levels"]
    assert after["damping"] > 100 * before["damping"] and after["lowest"] < 1.2 * before["lowest"]


@pytest.mark.parametrize("shift", [lambda loss: loss - 3, lambda loss: loss - loss.detach()], ids=["crosses", "is"])
def test_a_loss_that_crosses_zero_or_is_zero_is_minimized(shift):
    model, x = nn.Linear(3, 1), torch.randn(20, 3)
    y = x.sum(1, keepdim=True) + 1
    train(model, KFACPreconditioner(model), lambda *args: shift(F.mse_loss(*args)), x, y, steps=150)
    assert F.mse_loss(model(x), y) < 0.01


def test_layers_below_a_zero_head_are_not_lost():
    model, loss_fn, x, y = problem("summed")
    nn.init.zeros_(model[2].weight)
    before = model[0].weight.clone()
    train(model, KFACPreconditioner(model), loss_fn, x, y, steps=4)
    assert 0 < (model[0].weight - before).norm() < 1


def test_default_updates_thin_out():
    model, loss_fn, x, y = problem()
    preconditioner, counts = KFACPreconditioner(model), [0]
    for _ in range(42):
        train(model, preconditioner, loss_fn, x, y, steps=1)
        counts.append(preconditioner.state_dict()["updates"]["0.weight"])
    assert np.diff(counts).nonzero()[0].tolist() == [0, 1, 2, 4, 8, 16, 20, 40]


def test_features_in_unequal_units():
    model, x = nn.Linear(12, 3, bias=False), torch.randn(400, 12) * torch.logspace(-1, 3, 12)[torch.randperm(12)]
    y, preconditioner = torch.randn(400, 3), KFACPreconditioner(model, damping=1e-4, kl_clip=None, curvature=KFLR())
    plain = plain_gradients(model, F.mse_loss, x, y)["weight"].double()
    preconditioner.backward(F.mse_loss(model(x), y))
    expected = torch.linalg.solve(damped(x.double().T @ x.double() / 600, 1e-4), plain.T).T
    assert (model.weight.grad - expected).norm() < 1e-2 * expected.norm()


def test_running_average_and_update_interval():
    model, loss_fn, _, y = problem()
    preconditioner = KFACPreconditioner(model, damping=1, decay=0.5, update_every=2, kl_clip=None, curvature=KFLR())
    history = []
    for step in range(6):
        x, preconditioner.damping = torch.randn(10, 3).double(), 1 / (step + 1)
        if step % 2 == 0:
            history.insert(0, one_batch(model, loss_fn, x, y, KFLR())["kflr"])
        weights = torch.tensor([0.5**age for age in range(len(history))]).double()
        averages = {
            name: [torch.stack(f, -1) @ weights / weights.sum() for f in zip(*(past[name] for past in history))]
            for name in history[0]
        }
        expected = dense_solves(averages, plain_gradients(model, loss_fn, x, y), preconditioner.damping)
        train(model, preconditioner, loss_fn, x, y, steps=1)
        assert_close(gradients(model), expected)


@pytest.mark.parametrize("ratio", [0.25, 4])
def test_trust_region_only_shrinks(ratio):
    model, loss_fn, x, y = problem()
    plain = plain_gradients(model, loss_fn, x, y)
    steps = dense_solves(one_batch(model, loss_fn, x, y, KFLR())["kflr"], plain, 0.1)
    squared_length = sum((plain[name] * steps[name]).sum().item() for name in plain)
    preconditioner = KFACPreconditioner(model, damping=0.1, kl_clip=ratio * squared_length, curvature=KFLR())
    preconditioner.backward(loss_fn(model(x), y))
    assert_close(gradients(model), {name: min(ratio, 1) ** 0.5 * step for name, step in steps.items()})


def test_adds_to_earlier_gradients_without_preconditioning_them_again():
    model, loss_fn, x, y = problem()
    preconditioner = KFACPreconditioner(model, update_every=2)
    preconditioner.backward(loss_fn(model(x), y))
    once = gradients(model)
    preconditioner.backward(loss_fn(model(x), y))
    assert_close(gradients(model), {name: 2 * gradient for name, gradient in once.items()})


def test_defaults_fit_faster_than_plain_steps():
    model, loss_fn, x, y = problem()
    plain = copy.deepcopy(model)
    train(model, KFACPreconditioner(model), loss_fn, x, y, steps=60)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        loss_fn(plain(x), y).backward()
        optimizer.step()
    assert loss_fn(model(x), y) < 0.5 * loss_fn(plain(x), y)


def test_a_parameter_without_factors_keeps_its_gradient_until_the_next_update():
    model, loss_fn, x, y = problem("routed")
    preconditioner = KFACPreconditioner(model, damping=0.01, update_every=2)
    train(model, preconditioner, loss_fn, x[:4], y[:4], steps=1)  # The expert is not called.
    expected = plain_gradients(model, loss_fn, x, y)["expert.weight"]
    train(model, preconditioner, loss_fn, x, y, steps=1)
    assert_close(model.expert.weight.grad, expected)
    train(model, preconditioner, loss_fn, x, y, steps=1)
    updates = preconditioner.state_dict()["updates"]
    assert (updates["expert.weight"], updates["head.weight"]) == (1, 2) and "unused.weight" not in updates


def test_a_batch_with_nan_does_not_spoil_the_factors():
    model, loss_fn, x, y = problem("summed")
    preconditioner = KFACPreconditioner(model, update_every=1)
    preconditioner.backward(loss_fn(model(x), y))
    preconditioner.backward(loss_fn(model(x * torch.nan), y))
    assert model[0].weight.grad.isnan().all()
    train(model, preconditioner, loss_fn, x, y, steps=1)
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("damping", [None, 0.01])
def test_an_error_changes_nothing(damping):
    model, loss_fn, x, y = problem("summed")
    preconditioner = KFACPreconditioner(model, damping=damping, update_every=1, decay=0)
    preconditioner.backward(loss_fn(model(x), y))
    before = gradients(model), copy.deepcopy(preconditioner.state_dict())
    with pytest.raises(ValueError, match="convex"):
        preconditioner.backward(-loss_fn(model(x), y))
    assert_close((gradients(model), preconditioner.state_dict()), before, rtol=0, atol=0)


def test_batch_norm_needs_allow_coupling():
    model, loss_fn, x, y = problem()
    model.insert(1, nn.BatchNorm1d(4).double())
    with pytest.raises(UnsupportedError, match="allow_coupling"):
        train(model, KFACPreconditioner(model), loss_fn, x, y, steps=1)
    assert not gradients(model)
    before = loss_fn(model(x), y).item()
    train(model, KFACPreconditioner(model, allow_coupling=True), loss_fn, x, y, steps=20)
    assert loss_fn(model(x), y) < 0.7 * before


def test_keeps_the_batch_dim_of_an_extended_model():
    model, loss_fn, x, y = problem("tokens")
    expected = one_batch(model, loss_fn, x, y, EmpiricalKFAC())["kfac_emp"]
    preconditioner = KFACPreconditioner(extend(model, batch_dim=1), curvature=EmpiricalKFAC())
    preconditioner.backward(loss_fn(model(x.T), y.T))
    assert_close(preconditioner.state_dict()["factors"], expected)


def test_half_precision_and_sparse_gradients():
    model, loss_fn, x, y = problem("tokens")
    narrow = copy.deepcopy(model).bfloat16()
    narrow[0].sparse = True
    for each in (model, narrow):
        KFACPreconditioner(each, damping=0.1, curvature=KFLR()).backward(loss_fn(each(x), y))
    assert_close(gradients(narrow), gradients(model), check_dtype=False, rtol=0.05, atol=0.01)


def test_resumes_exactly_from_a_saved_state():
    model, loss_fn, x, y = problem()
    preconditioner, file = KFACPreconditioner(model, update_every=2), io.BytesIO()
    train(model, preconditioner, loss_fn, x, y, steps=3)
    torch.save(preconditioner.state_dict(), file)
    twin = copy.deepcopy(model)
    resumed = KFACPreconditioner(twin, update_every=2)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in ((model, preconditioner), (twin, resumed)):
        torch.manual_seed(1)
        train(*pair, loss_fn, x, y, steps=4)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_stored_state_of_format_1_loads():
    """Never regenerate the file: users' checkpoints are like it. It is of `mlp()` after 3 steps, updated every 2."""
    torch.manual_seed(0)
    model, x, y = mlp().double(), torch.randn(10, 3).double(), torch.randint(3, (10,))
    state, preconditioner = load_stored(STORED_STATE), KFACPreconditioner(model, damping=0.01, kl_clip=None)
    preconditioner.load_state_dict(state)
    assert state["version"] == 1 and preconditioner.state_dict()["updates"]["0.weight"] == 2
    factors = {name: [factor.double() for factor in each] for name, each in state["factors"].items()}
    expected = dense_solves(factors, plain_gradients(model, F.cross_entropy, x, y), preconditioner.damping)
    preconditioner.backward(F.cross_entropy(model(x), y))
    assert_close(gradients(model), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("file", [STORED_STATE, "preconditioner_state_v2.pt"])
def test_the_defaults_go_on_from_a_stored_state(file):
    """Format 2 is of the same model and steps. Format 1 lacks the level of the loss, so it is updated at once."""
    model, x, y = mlp().double(), torch.randn(10, 3).double(), torch.randint(3, (10,))
    state, preconditioner = load_stored(file), KFACPreconditioner(model, kl_clip=None)
    preconditioner.load_state_dict(state)
    plain = plain_gradients(model, F.cross_entropy, x, y)
    preconditioner.backward(F.cross_entropy(model(x), y))
    after = preconditioner.state_dict()
    assert (after["steps"], after["updates"]["0.weight"]) == (4, 3 if state["version"] == 1 else 2)
    damping = state.get("levels", after["levels"])["damping"].double()
    assert_close(gradients(model), factored_solves(after["factors"], plain, damping), rtol=1e-4, atol=1e-6)


def tied(width):
    return Net(lambda self, x: self.table(x).tanh() @ self.table.weight.T, table=nn.Embedding(5, width)).double()


@pytest.mark.parametrize(("width", "shapes"), [(4, [(20, 20)]), (205, [(5, 5), (205, 205)])])
def test_a_large_weight_gets_a_pair_also_after_a_state_with_its_block(width, shapes):
    model, (x, y) = tied(width), torch.randint(5, (2, 10))
    preconditioner, before = KFACPreconditioner(model, update_every=2), F.cross_entropy(model(x), y).item()
    diagonal = {"table.weight": [torch.ones(5 * width)]}
    preconditioner.load_state_dict({"version": 1, "steps": 1, "factors": diagonal, "updates": {"table.weight": 1}})
    train(model, preconditioner, F.cross_entropy, x, y, steps=4)
    assert [factor.shape for factor in preconditioner.state_dict()["factors"]["table.weight"]] == shapes
    assert F.cross_entropy(model(x), y) < before


class InputsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.weight = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 3), lambda: nn.Linear(1, 3), InputsFirst])
def test_weight_and_bias_in_one_block_solve_least_squares_in_one_step(make):
    model = make().double()
    x, y = torch.randn(10, model.weight.numel() // 3).double() + 2, torch.randn(10, 3).double()
    options = {"damping": 1e-12, "kl_clip": None, "curvature": KFLR(join_bias=True)}
    first, resumed = KFACPreconditioner(model, **options), KFACPreconditioner(model, **options)
    first.backward(F.mse_loss(model(x), y))
    resumed.load_state_dict(first.state_dict())
    model.zero_grad()
    resumed.backward(F.mse_loss(model(x), y))
    torch.optim.SGD(model.parameters(), lr=1).step()
    inputs = F.pad(x, (0, 1), value=1)
    assert_close(model(x), inputs @ torch.linalg.solve(inputs.T @ inputs, inputs.T @ y))


def test_mask_keeps_padding_out_of_the_factors():
    class Masked(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, x, mask = Masked(3, 2), torch.randn(4, 5, 3), torch.rand(4, 5) < 0.5
    preconditioner = KFACPreconditioner(model, mask="attention_mask")
    preconditioner.backward((model(x, mask).square() * mask[..., None]).sum())
    assert_close(preconditioner.state_dict()["factors"]["weight"][1], x[mask].T @ x[mask] / mask.sum())
    with pytest.raises(ValueError, match=r"KFAC\(mask=...\)"):
        KFACPreconditioner(model, mask="attention_mask", curvature=KFAC())


def scaler_on(device, scale):
    scaler = torch.amp.GradScaler(device, scale, growth_interval=1)
    assert scaler.is_enabled()
    return scaler


@pytest.mark.parametrize(
    "given", [lambda s, loss: s.scale(loss) / 2, lambda s, loss: loss / 2], ids=["scaled", "plain"]
)
def test_a_scaler_changes_no_step(given, device):
    model, loss_fn, x, y = problem("summed")
    (model, x, y), scaler = (model.float(), x.float(), y.float()), scaler_on(device, 2.0**70)
    twin, options = copy.deepcopy(model), {"update_every": 2, "curvature": KFLR()}
    plain, scaled = KFACPreconditioner(twin, **options), KFACPreconditioner(model, scaler=scaler, **options)
    train(twin, plain, lambda *args: loss_fn(*args) / 2, x, y, steps=3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        scaled.backward(given(scaler, loss_fn(model(x), y)))
        scaler.step(optimizer)
        scaler.update()
    assert_close((model.state_dict(), scaled.state_dict()), (twin.state_dict(), plain.state_dict()))


@pytest.mark.no_default_device
def test_an_overflow_leaves_the_averages_and_is_made_up_for():
    model, x, y = mlp(), torch.randn(10, 3), torch.randint(3, (10,))
    scaler, optimizer = scaler_on("cpu", 1.0), torch.optim.SGD(model.parameters(), lr=0.1)
    preconditioner, states = KFACPreconditioner(model, update_every=2, scaler=scaler), []
    for next_scale in 1.0, 2.0**22, 1.0, 1.0:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        preconditioner.backward(scaler.scale(loss))
        scaler.step(optimizer)
        scaler.update(next_scale)
        states.append(copy.deepcopy((model.state_dict(), preconditioner.state_dict())))
    assert_close(states[2], states[1], rtol=0, atol=0)
    assert set(states[3][1]["updates"].values()) == {2}


@pytest.mark.parametrize("scaled", [False, True])
def test_only_an_update_waits_for_the_device(transfers, device, scaled):
    model, x, y = nn.Sequential(*(mlp() for _ in range(3))), torch.randn(10, 3), torch.randint(3, (10,))
    preconditioner = KFACPreconditioner(model, update_every=2, scaler=scaler_on(device, 8.0) if scaled else None)
    counts = []
    for _ in range(4):
        loss = F.cross_entropy(model(x), y)
        with transfers() as counted:
            preconditioner.backward(loss)
        counts.append(sum(counted.calls.values()))
    assert counts[2] <= 3 and counts[3] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"version": 3}, "Upgrade curvext"),
        (lambda state: state["factors"], "no state of a KFACPreconditioner"),
        (lambda state: state | {"factors": {"5.weight": [torch.eye(3)]}}, "no parameter 5.weight"),
        (lambda state: state | {"factors": {"0.bias": [torch.eye(3)]}}, "no parameter 0.bias of the stored size"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    state, preconditioner = load_stored(STORED_STATE), KFACPreconditioner(mlp())
    preconditioner.load_state_dict(state)
    with pytest.raises(ValueError, match=message):
        preconditioner.load_state_dict(change(state))
    assert_close(preconditioner.state_dict(), state | {"version": 2, "levels": {}})


@pytest.mark.parametrize(
    "options",
    [
        {"damping": 0},
        {"decay": 1},
        {"update_every": 0},
        {"kl_clip": -1},
        {"curvature": Variance()},
        {"scaler": 2},
        {"factor_damping": -1},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        KFACPreconditioner(mlp(), **options)


def test_bad_arguments():
    model = mlp()
    with pytest.raises(TypeError, match="the model itself"):
        KFACPreconditioner(model.parameters())
    with pytest.raises(ValueError, match="scalar"):
        KFACPreconditioner(model).backward(model(torch.ones(2, 3)))
