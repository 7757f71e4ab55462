"""Every extension on every problem, against exact references. Each pass also checks `.grad`."""

import pytest
import torch
from torch import nn

from curvext import UnsupportedError, extensions
from test.reference import projection
from test.trial import FIRST_ORDER, join, rows, trial_of

pytestmark = pytest.mark.no_default_device

APPROXIMATIONS = ["expand", "reduce", "backpack"]
ELEMENTWISE_CHAINS = [
    "deep_mlp",
    "piecewise_linear_mlp",
    "smooth_activations",
    "batch_of_one",
    "linear_over_two_position_axes",
    "weight_stored_input_first",
    "conv1d_strided_and_dilated",
    "conv2d_pooled",
    "overlapping_and_adaptive_pools",
    "conv3d_globally_pooled",
    "conv_grouped_and_depthwise",
    "conv_padding_modes",
    "conv_transposed",
    "embedding_with_padding",
    "batch_norm_in_eval_mode",
    "segmentation",
    "partly_frozen",
    "binary_cross_entropy",
    "class_weights_smoothing_and_ignored_labels",
    "cauchy_loss_is_indefinite",
]
OTHER_CHAINS = ["layer_and_rms_norm", "group_and_instance_norm", "softmax_and_glu_between_layers"]
NOT_CHAINS = ["residual_in_place", "layer_called_three_times", "two_heads_two_losses", "swiglu", "gru_without_bias"]


def vectors_for(trial):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(2, *p.shape, dtype=p.dtype, generator=generator) for name, p in trial.parameters.items()}


def applied(products, vectors):
    return {name: products[name](v) for name, v in vectors.items()}


def multiplied(blocks, vectors):
    return {name: (rows(v).double() @ blocks[name]).view_as(v) for name, v in vectors.items()}


def check_root(trial, root, samples):
    joined = join(root)
    assert joined.shape[1] == len(samples)
    found = {i: joined[:, i].T @ joined[:, i] for i in range(len(samples))}
    trial.compare(found, {i: trial.reference.ggn(sample) for i, sample in enumerate(samples)})


@pytest.mark.parametrize("kind", FIRST_ORDER)
def test_gradient_statistics(trial, kind):
    trial.check_first_order(kind)


def test_subsampled_gradients(trial):
    expected = trial.reference.split(trial.reference.gradients[trial.subset])
    trial.compare(trial.result(extensions.BatchGrad(trial.subset)), expected)


def test_clipped_gradient(trial):
    trial.check_clipping()


def test_jacobians_kernel_directions_and_projections(trial):
    reference, vectors = trial.reference, vectors_for(trial)
    directions = extensions.DirectionalGrad({trial.parameters[name]: v for name, v in vectors.items()})
    wanted = extensions.Jacobian(), extensions.TangentKernel(), directions, extensions.ProjectedGrad(4)
    jacobians, kernels, along, projected = trial.results(*wanted)
    trial.compare(jacobians, expected := reference.split(reference.sample_jacobians))
    flat = {name: J.reshape(*J.shape[:2], -1) for name, J in expected.items()}
    trial.compare(kernels, {name: torch.einsum("nvp,mwp->nvmw", J, J) for name, J in flat.items()})
    gradients = reference.split(reference.gradients)
    trial.compare(along, {name: rows(g) @ rows(vectors[name]).double().T for name, g in gradients.items()})
    trial.compare(projected, {name: rows(g) @ projection(name, g.shape[1:], 4).T for name, g in gradients.items()})


def test_ggn_diagonals(trial):
    trial.check_ggn_diagonal()
    trial.compare(trial.result(extensions.BatchDiagGGNExact()), trial.reference.split(trial.reference.ggn_diagonals))


def test_ggn_root(trial):
    if not trial.reference.is_convex:
        with pytest.raises(UnsupportedError, match="indefinite"):
            trial.result(extensions.SqrtGGNExact())
        return
    root = trial.result(extensions.SqrtGGNExact())
    assert {len(part) for part in root.values()} == {trial.reference.owns.sum(1).max().item()}
    check_root(trial, root, range(trial.problem.n))
    flat = {name: part[..., None].flatten(2).double() for name, part in root.items()}
    grams = {name: torch.einsum("vnp,wmp->vnwm", part, part) for name, part in flat.items()}
    trial.compare(trial.result(extensions.GGNGram()), grams)
    check_root(trial, trial.result(extensions.SqrtGGNExact(trial.subset)), trial.subset)


@pytest.mark.parametrize("approx", APPROXIMATIONS)
def test_kronecker_factors(trial, approx):
    trial.check_kronecker(approx)


@pytest.mark.parametrize("approx", APPROXIMATIONS)
@pytest.mark.parametrize("name", ELEMENTWISE_CHAINS + OTHER_CHAINS)
def test_long_kronecker_factors_become_diagonals(name, approx):
    trial = trial_of(name)
    with pytest.warns(UserWarning, match="max_dim"):
        found = trial.result(extensions.KFLR(approx=approx, max_dim=2))
    trial.check_factors(found, trial.reference.H, approx, max_dim=2)


@pytest.mark.parametrize("approx", APPROXIMATIONS)
@pytest.mark.parametrize("name", [name for name in ELEMENTWISE_CHAINS + NOT_CHAINS if name != "conv_transposed"])
def test_a_joined_bias_is_one_more_input(name, approx):
    trial = trial_of(name)
    reference, found = trial.reference, trial.result(extensions.EmpiricalKFAC(approx=approx, join_bias=True))
    joined = {key: key.replace("weight", "bias") in found for key in found}
    expected = {key: reference.factors(key, reference.empirical, approx, with_bias=joined[key]) for key in found}
    trial.compare_factors(found, expected)


@pytest.fixture
def known_fault_of_products(trial, request):
    if "spatial_transformer" in request.node.name and not trial.problem.twice_differentiable:
        fault = "Products let through the RuntimeError by which torch 2.11 says that it has no second derivative."
        request.applymarker(pytest.mark.xfail(reason=fault, raises=RuntimeError))


@pytest.mark.usefixtures("known_fault_of_products")
def test_ggn_products(trial):
    vectors = vectors_for(trial)
    expected = multiplied(trial.reference.blocks(trial.reference.H), vectors)
    trial.compare(applied(trial.result(extensions.GGNMP()), vectors), expected)


@pytest.mark.usefixtures("known_fault_of_products")
def test_hessian_diagonals_and_products(trial):
    reference, vectors = trial.reference, vectors_for(trial)
    if not trial.problem.twice_differentiable:
        with pytest.raises(UnsupportedError, match="second derivative"):
            applied(trial.result(extensions.HMP()), vectors)
        return
    total, each, products = trial.results(extensions.DiagHessian(), extensions.BatchDiagHessian(), extensions.HMP())
    weights = 1 + torch.rand(trial.problem.n, dtype=torch.float64)
    found = {name: weights @ rows(d)[:, reference.probes[name]].double() for name, d in each.items()}
    trial.compare(found, reference.hessian_diagonals(weights))
    trial.compare(total, {name: d.sum(0) for name, d in each.items()})
    trial.compare(applied(products, vectors), reference.hessian_products(vectors))


@pytest.mark.parametrize(("modify", "function"), [("clip", torch.relu), ("abs", torch.abs)])
@pytest.mark.parametrize("name", ELEMENTWISE_CHAINS)
def test_positive_curvature_products(name, modify, function):
    trial = trial_of(name)
    vectors = vectors_for(trial)
    expected = multiplied(trial.reference.positive_curvature_blocks(function), vectors)
    trial.compare(applied(trial.result(extensions.PCHMP(modify)), vectors), expected)


@pytest.mark.parametrize("name", OTHER_CHAINS)
def test_positive_curvature_is_refused_beyond_elementwise_activations(name):
    with pytest.raises(UnsupportedError, match="elementwise"):
        trial_of(name).result(extensions.PCHMP())


@pytest.mark.parametrize("name", ELEMENTWISE_CHAINS + OTHER_CHAINS)
def test_kfra_follows_its_recursion(name):
    trial = trial_of(name)
    assert isinstance(trial.problem.model, nn.Sequential)
    trial.check_kfra()


@pytest.mark.parametrize("name", NOT_CHAINS)
def test_kfra_is_refused_beyond_chains(name):
    with pytest.raises(UnsupportedError, match="chain"):
        trial_of(name).result(extensions.KFRA())


def test_extensions_in_one_context_equal_each_alone(trial):
    """The tests above compare each one alone with the same references."""
    reference = trial.reference
    others = extensions.DiagGGNExact(), extensions.KFLR(), extensions.EmpiricalKFAC(approx="reduce")
    diagonal, exact, empirical, *statistics = trial.results(*others, *(kind() for kind in FIRST_ORDER))
    trial.compare(diagonal, reference.split(reference.ggn_diagonals.sum(0)))
    trial.check_factors(exact, reference.H)
    trial.check_factors(empirical, reference.empirical, "reduce")
    for found, statistic in zip(statistics, FIRST_ORDER.values()):
        trial.compare(found, {name: statistic(g) for name, g in reference.split(reference.gradients).items()})
