"""Optimizers, schedulers, closures, and gradients from elsewhere."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from curvext import UnsupportedError
from test.privacy.support import clipped_by_loop, private, released
from test.support import batch, mlp, sample_losses

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]
KINDS = [getattr(optim, name) for name in optim.__all__ if name[0].isupper() and name not in ("Optimizer", "LBFGS")]


class Subclass(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("kind", [*KINDS, Subclass], ids=lambda kind: kind.__name__)
def test_an_optimizer_steps_as_on_the_clipped_sum(kind):
    optim.SGD(mlp().parameters())  # Torch now runs hooks in both steps of the subclass.
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 3, bias=False))
    twin = copy.deepcopy(model)
    ours, plain = kind(model.parameters(), lr=0.1), kind(twin.parameters(), lr=0.1)
    engine, _ = private(model, ours)
    for _ in range(2):
        x, y = torch.randint(5, (6,)), torch.randint(3, (6,))
        engine.backward(sample_losses(model(x), y))
        for p, grad in zip(twin.parameters(), clipped_by_loop(twin, sample_losses(twin(x), y)).split([20, 12])):
            p.grad = grad.view_as(p).to_sparse(1) if kind is optim.SparseAdam else grad.view_as(p)
        ours.step(), plain.step()
    assert_close(list(model.parameters()), list(twin.parameters()))
    assert engine.state_dict()["history"][0]["steps"] == 2


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler(scheduler_first):
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=1.0, momentum=0.5, nesterov=True, foreach=True)  # It changes `.grad`.
    makers = [
        lambda: optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        lambda: private(model, optimizer, noise_multiplier=1),
    ]
    made = {maker: maker() for maker in (makers if scheduler_first else makers[::-1])}
    for _ in range(2):
        assert released(model, optimizer).all()
        made[makers[0]].step()
    assert optimizer.param_groups[0]["lr"] == 0.25
    optimizer.load_state_dict(copy.deepcopy(optimizer).state_dict())
    optimizer.zero_grad()
    assert released(model, optimizer).all()


def test_a_closure_is_called_once_and_its_value_returned():
    model, (x, y), calls = mlp(), batch(), []
    engine, optimizer = private(model)

    def closure():
        optimizer.zero_grad()
        engine.backward(losses := sample_losses(model(x), y))
        calls.append(losses.detach().mean())
        return calls[-1]

    with torch.no_grad():
        assert optimizer.step(closure=closure) is calls[0] and len(calls) == 1
    assert_close(model[0].weight.grad.flatten(), clipped_by_loop(model, sample_losses(model(x), y))[:20])


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda closure: float(closure()), "reads the loss"),
        (lambda closure: closure().item(), "reads the loss"),
        (lambda closure: torch.ones(()) / closure(), "reads the loss"),
        (lambda closure: (closure(), closure()), "second time"),
    ],
)
def test_an_optimizer_that_wants_more_of_the_closure_is_refused(use, phrase):
    class Curious(optim.SGD):
        def step(self, closure):
            use(closure)

    model = mlp()
    _, optimizer = private(model, Curious(model.parameters()))
    with pytest.raises(UnsupportedError, match=phrase):
        optimizer.step(lambda: torch.ones(()))


def test_lbfgs_is_refused():
    model = mlp()
    with pytest.raises(UnsupportedError, match="reads the loss"):
        private(model, optim.LBFGS(model.parameters()))


@pytest.mark.no_default_device
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_is_refused(unscales):
    model, (x, y), scaler = mlp().float(), batch(), torch.amp.GradScaler("cpu")
    engine, optimizer = private(model)
    engine.backward(scaler.scale(sample_losses(model(x.float()), y)))
    if unscales:
        scaler.unscale_(optimizer)
    with pytest.raises(UnsupportedError, match="bfloat16"):
        scaler.step(optimizer)
    torch.amp.GradScaler("cpu", enabled=False).step(optimizer)
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("after_a_step", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_another_gradient_makes_the_step_an_error(after_a_step, set_to_none):
    model, (x, y) = mlp(), batch()
    engine, optimizer = private(model, optim.SGD(model.parameters(), lr=1.0))
    if after_a_step:
        optimizer.step()
    expected = clipped_by_loop(model, sample_losses(model(x), y))
    before, state = copy.deepcopy(model.state_dict()), engine.state_dict()
    engine.backward(sample_losses(model(x), y))
    sample_losses(model(x), y).sum().backward()
    with pytest.raises(UnsupportedError, match="0.weight has a .grad"):
        optimizer.step()
    assert_close(model.state_dict(), before)
    assert engine.state_dict() == state
    optimizer.zero_grad(set_to_none)
    assert_close(released(model, optimizer), expected)


def test_a_later_engine_takes_the_optimizer_over():
    model, (x, y) = mlp(), batch()
    first, optimizer = private(model, noise_multiplier=1.0)
    optimizer.step()
    second, _ = private(model, optimizer)
    second.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y)))
    with pytest.raises(UnsupportedError, match="later PrivacyEngine"):
        first.backward(sample_losses(model(x), y))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_model_engine_and_optimizer_works_on_its_own(duplicate):
    original, (x, y) = mlp(), batch()
    model, engine, optimizer = duplicate((original, *private(original)))
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y)))
    assert original[0].weight.grad is None


def test_max_norm_may_change_between_steps():
    engine, optimizer = private(model := mlp())
    x, y = batch()
    engine.backward(sample_losses(model(x), y))
    with pytest.raises(UnsupportedError, match="clipped already"):
        engine.max_norm = 0.01
    engine.discard()
    engine.max_norm = 0.01
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y), max_norm=0.01))


def test_a_piece_that_runs_out_of_memory_adds_nothing_and_says_so():
    def run_out(_):
        raise torch.OutOfMemoryError("out of memory")

    engine, optimizer = private(model := mlp())
    x, y = batch()
    engine.backward(sample_losses(model(x), y))
    (logits := model(x)).register_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError, match="discard") as error:
        engine.backward(sample_losses(logits, y))
    assert "zero_grad" not in str(error.value)
    assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y)))


def test_the_model_inside_a_compiled_one_can_be_called():
    model, (x, y) = mlp(), batch()
    engine, optimizer = private(torch.compile(model, backend="eager"))
    engine.backward(sample_losses(model(x), y))
    assert_close(released(model, optimizer), clipped_by_loop(model, sample_losses(model(x), y)))
