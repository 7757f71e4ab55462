"""`accumulate` against `extract` on one big batch."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from curvext import UnsupportedError, accumulate, extend
from curvext import extensions as ext
from test.engine.drivers.problems import PROBLEMS, cut, exact_extensions, gram, one_batch, problem
from test.support import live_tensors, without_garbage_collector


@pytest.mark.parametrize("name", PROBLEMS)
def test_equals_one_big_batch(name):
    model, loss_fn, x, y = problem(name)
    extensions = [*exact_extensions(), ext.SqrtGGNExact()]
    found, expected = accumulate(model, loss_fn, cut(x, y), *extensions), one_batch(model, loss_fn, x, y, *extensions)
    assert_close(gram(found.pop("sqrt_ggn_exact")), gram(expected.pop("sqrt_ggn_exact")))
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "approx"),
    [
        ("images", "reduce"),
        ("tokens", "reduce"),
        ("images", "backpack"),
        ("tokens", "backpack"),
        ("routed", "backpack"),
    ],
)
def test_other_kronecker_approximations(name, approx):
    model, loss_fn, x, y = problem(name)
    extension = ext.KFLR(approx=approx)
    assert_close(accumulate(model, loss_fn, cut(x, y), extension), one_batch(model, loss_fn, x, y, extension))


def test_predictions_selected_by_a_mask_in_float32():
    model, _, x, y = problem()
    model, x, extensions = model.float(), x.float(), (ext.BatchGrad(), ext.KFLR())
    found = accumulate(model, lambda out, y: F.cross_entropy(out[y >= 0], y[y >= 0]), cut(x, y), *extensions)
    assert_close(found, one_batch(model, F.cross_entropy, x, y, *extensions))


def test_diagonal_factors():
    model, loss_fn, x, y = problem("images")
    with pytest.warns(UserWarning, match="max_dim"):
        found = accumulate(model, loss_fn, cut(x, y), ext.KFLR(max_dim=2))
        assert_close(found, one_batch(model, loss_fn, x, y, ext.KFLR(max_dim=2)))


def test_sequences_of_different_lengths():
    model, loss_fn, *_ = problem("tokens")
    data = [(torch.randint(5, shape), torch.randint(3, shape)) for shape in [(3, 2), (2, 5)]]
    found = accumulate(model, loss_fn, data, ext.KFLR(), ext.SqrtGGNExact())
    tokens = [torch.cat([part.view(-1, 1) for part in parts]) for parts in zip(*data)]  # each as a sample of its own
    expected = one_batch(model, loss_fn, *tokens, ext.KFLR(), ext.SqrtGGNExact())
    assert_close(found["kflr"], expected["kflr"])
    assert found["sqrt_ggn_exact"]["2.bias"].shape == (15, 5, 3)
    assert_close(gram(found["sqrt_ggn_exact"]).sum(0), gram(expected["sqrt_ggn_exact"]).sum(0))


@pytest.mark.parametrize("subsampling", [[9, 1, 4, 1, 6], [-1, 2], [5], []])
def test_subsampling_counts_over_the_data_set(subsampling):
    model, loss_fn, x, y = problem()
    extensions = ext.BatchGrad(subsampling), ext.SqrtGGNExact(subsampling)
    found, expected = accumulate(model, loss_fn, cut(x, y), *extensions), one_batch(model, loss_fn, x, y, *extensions)
    assert_close(found["grad_batch"], expected["grad_batch"])
    assert_close(gram(found["sqrt_ggn_exact"]), gram(expected["sqrt_ggn_exact"]))


def test_sampled_quantities_converge_on_the_exact_ones():
    model, loss_fn, x, y = problem()
    count = 10_000
    sampled = ext.DiagGGNMC(count), ext.BatchDiagGGNMC(count), ext.KFAC(count), ext.SqrtGGNMC(count)
    exact = ext.DiagGGNExact(), ext.BatchDiagGGNExact(), ext.KFLR(), ext.SqrtGGNExact()
    *found, root = accumulate(model, loss_fn, cut(x, y), *sampled).values()
    *expected, exact_root = one_batch(model, loss_fn, x, y, *exact).values()
    assert_close([*found, gram(root)], [*expected, gram(exact_root)], rtol=0.05, atol=2e-3)


def test_variance_survives_a_large_mean():
    torch.manual_seed(0)
    x = 1000 + 0.1 * torch.randn(200, 4)  # the gradients themselves; E[g²] − E[g]² would keep no digit
    found = accumulate(nn.Linear(4, 1), lambda out, _: out.sum(), cut(x, x, 7), ext.Variance(), reduction="sum")
    assert_close(found["variance"]["weight"][0].double(), x.double().var(0, correction=0), rtol=2e-3, atol=0)


def test_shuffled_loader_with_progress(capsys, device):
    model, loss_fn, x, y = problem()
    loader = DataLoader(TensorDataset(x, y), batch_size=3, shuffle=True, generator=torch.Generator(device))
    extensions = ext.Variance(), ext.ClippedGrad(0.2), ext.KFLR()
    with torch.no_grad():
        found = accumulate(model, loss_fn, loader, *extensions, progress=True)
    assert_close(found, one_batch(model, loss_fn, x, y, *extensions))
    assert "Accumulating" in capsys.readouterr().err


def test_an_iterator_serves_for_one_pass():
    model, loss_fn, x, y = problem("summed")
    extensions = ext.ClippedGrad(0.2), ext.BatchGrad([7, 0])
    assert_close(accumulate(model, loss_fn, iter(cut(x, y)), *extensions), one_batch(model, loss_fn, x, y, *extensions))
    with pytest.raises(TypeError, match="ClippedGrad.*second pass"):
        accumulate(model, nn.MSELoss(), iter(cut(x, y)), *extensions)


def test_weight_decay_is_left_out():
    model, loss_fn, x, y = problem()

    def penalized(out, y):
        return loss_fn(out, y) + 0.1 * model[0].weight.square().sum()

    with pytest.warns(UserWarning, match="weight decay"):
        found = accumulate(model, penalized, cut(x, y), ext.Variance())
    assert_close(found, one_batch(model, loss_fn, x, y, ext.Variance()))


def test_batch_dim_of_an_extended_model():
    model, loss_fn, x, y = problem("tokens")
    expected = one_batch(model, loss_fn, x, y, ext.Variance())
    data = [(inputs.T, targets) for inputs, targets in cut(x, y)]
    found = accumulate(
        extend(model, batch_dim=1),
        lambda out, y: loss_fn(out.transpose(0, 1), y),
        data,
        ext.Variance(),
        reduction=lambda _, y: (y >= 0).sum(),
    )
    assert_close(found, expected)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("prepare", [extend, lambda model: model], ids=["extended", "plain"])
def test_leaves_the_model_alone(prepare):
    model, loss_fn, x, y = problem()
    model = prepare(model.append(Counting()))
    model[0].bias.requires_grad_(False)
    gradient = model[0].weight.grad = torch.ones_like(model[0].weight)
    model[0].weight.variance = model[0].bias.variance = "earlier"

    def state():
        attributes = [dict(vars(p)) for p in model.parameters()]
        return attributes, [(set(vars(m)), len(m._forward_hooks)) for m in model.modules()]

    before = state()
    found = accumulate(model, loss_fn, cut(x, y), ext.Variance())
    assert list(found["variance"]) == ["0.weight", "2.weight", "2.bias"]
    assert state() == before and model[3].calls == 0
    assert model[0].weight.grad is gradient and (gradient == 1).all() and model[2].weight.grad is None


def test_results_are_plain_data():
    model, loss_fn, x, y = problem()
    found, file = accumulate(model, loss_fn, cut(x, y), *exact_extensions()), io.BytesIO()
    torch.save(found, file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), found)
    assert type(found["kflr"]["0.weight"]) is list and not found["variance"]["0.weight"].requires_grad


def test_statistics_keep_nothing_from_a_batch():
    model, loss_fn, x, y = problem()
    alive = []

    def batches():
        for index in range(12):
            if index in (3, 11):
                alive.append(live_tensors())
            yield x, y

    with without_garbage_collector():
        accumulate(model, loss_fn, batches(), ext.Variance(), ext.DiagGGNMC(), ext.KFAC())
    assert alive[0] == alive[1]


@pytest.mark.parametrize(
    ("extensions", "error", "message"),
    [
        ([ext.BatchDotGrad()], UnsupportedError, "pairs samples"),
        ([ext.Variance(), ext.KFRA()], UnsupportedError, "KFRA.*Use KFLR"),
        *(([kind()], UnsupportedError, "curvext.operators") for kind in (ext.HMP, ext.GGNMP, ext.PCHMP)),
        ([ext.BatchGrad([10])], ValueError, "index 10 is out of range"),
        ([ext.Variance], TypeError, "instance"),
        ([], ValueError, "at least one extension"),
    ],
)
def test_refusals(extensions, error, message):
    model, loss_fn, x, y = problem()
    with pytest.raises(error, match=message):
        accumulate(model, loss_fn, cut(x, y), *extensions)


def test_refuses_what_has_no_gradient():
    model, loss_fn, x, y = problem("routed")
    with pytest.raises(ValueError, match="no sample"):
        accumulate(model, loss_fn, [], ext.Variance())
    with pytest.raises(ValueError, match="no trainable"):
        accumulate(model.requires_grad_(False), loss_fn, cut(x, y), ext.Variance())
    model.expert.requires_grad_()
    with pytest.raises(UnsupportedError, match="depends on no trainable"):
        accumulate(model, loss_fn, cut(x, y), ext.Variance(), reduction="mean")


def test_refuses_factors_whose_layout_changes():
    class SometimesTied(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (x @ self.weight if len(x) > 3 else 0)

    _, loss_fn, x, y = problem("summed")
    with pytest.raises(UnsupportedError, match="weight are laid out differently"):
        accumulate(SometimesTied(3, 3).double(), loss_fn, cut(x, y), ext.KFLR())


def test_refuses_a_model_that_replaces_its_parameters():
    class Replacing(nn.Linear):
        def forward(self, x):
            self.weight = nn.Parameter(self.weight.detach())
            return super().forward(x)

    _, loss_fn, x, y = problem("summed")
    with pytest.raises(UnsupportedError, match="replaces them"):
        accumulate(Replacing(3, 3, bias=False).double(), loss_fn, cut(x, y), ext.DiagGGNExact())
