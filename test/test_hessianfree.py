"""BackPACK's matrix-free products against dense matrices."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call
from torch.nn import functional as F
from torch.testing import assert_close

from curvext import UnsupportedError, extend, extract
from curvext.extensions import BatchGrad
from curvext.hessianfree.ggnvp import ggn_vector_product, ggn_vector_product_from_plist
from curvext.hessianfree.hvp import hessian_vector_product
from curvext.hessianfree.lop import L_op, transposed_jacobian_vector_product
from curvext.hessianfree.rop import R_op, jacobian_vector_product
from test.problems.functional import NumpySine


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.fixture
def net():
    """A classifier whose first parameter is unused, with its dense derivatives."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    model.unused = nn.Parameter(torch.ones(2))
    model.double()
    x, y = torch.randn(5, 3).double(), torch.randint(3, (5,))
    names, params = zip(*model.named_parameters())

    def predict(theta):
        parts = theta.split([p.numel() for p in params])
        return functional_call(model, {n: part.view_as(p) for n, part, p in zip(names, parts, params)}, x).flatten()

    def criterion(logits):
        return F.cross_entropy(logits.view(5, 3), y)

    theta, output = flat(params).detach(), model(x)
    J = jacobian(predict, theta)
    return SimpleNamespace(
        model=model,
        params=params,
        output=output,
        loss=criterion(output),
        v=[torch.randn_like(p) for p in params],
        jacobian=J,
        hessian=hessian(lambda theta: criterion(predict(theta)), theta),
        ggn=J.T @ hessian(criterion, predict(theta)) @ J,
    )


def assert_product(result, expected, like):
    assert type(result) is tuple
    assert [part.shape for part in result] == [part.shape for part in like]
    assert not any(part.requires_grad for part in result)
    assert_close(flat(result), expected)


def test_products_match_dense_matrices_on_one_graph(net):
    v, w = flat(net.v), torch.randn_like(net.output)
    assert_product(R_op(net.output, net.params, net.v), net.jacobian @ v, [net.output])
    assert_product(L_op(net.output, net.params, w), net.jacobian.T @ w.flatten(), net.params)
    assert_product(jacobian_vector_product(f=net.output, x=net.params, v=net.v), net.jacobian @ v, [net.output])
    assert_product(
        transposed_jacobian_vector_product(net.output, net.params, w), w.flatten() @ net.jacobian, net.params
    )
    assert_product(hessian_vector_product(net.loss, net.model.parameters(), net.v), net.hessian @ v, net.params)
    assert_product(ggn_vector_product(net.loss, net.output, net.model, net.v), net.ggn @ v, net.params)
    assert all(p.grad is None for p in net.params)
    net.loss.backward()


def test_ggn_of_some_parameters(net):
    block = ggn_vector_product_from_plist(net.loss, net.output, net.params[-1:], net.v[-1:])
    assert_product(block, net.ggn[-3:, -3:] @ net.v[-1], net.params[-1:])
    net.model.unused.requires_grad_(False)
    trainable = ggn_vector_product(net.loss, net.output, net.model, net.v[1:])
    assert_product(trainable, net.ggn[2:, 2:] @ flat(net.v[1:]), net.params[1:])


@pytest.mark.parametrize("create_graph", [True, False])
def test_hessian_from_a_given_gradient(net, create_graph):
    params, v = net.params[1:], net.v[1:]
    gradient = torch.autograd.grad(net.loss, params, create_graph=create_graph, retain_graph=True)
    assert_product(hessian_vector_product(net.loss, params, v, gradient), net.hessian[2:, 2:] @ flat(v), params)


def test_unused_parameter_alone_gives_zeros(net):
    unused, v = net.params[:1], net.v[:1]
    zeros = torch.zeros(2).double()
    assert_product(hessian_vector_product(net.loss, unused, v), zeros, unused)
    assert_product(ggn_vector_product_from_plist(net.loss, net.output, unused, v), zeros, unused)
    assert_product(R_op(net.output, unused, v), torch.zeros(15).double(), [net.output])


def test_linear_loss_has_no_curvature():
    x = torch.ones(2, requires_grad=True)
    output = x.exp()
    assert_product(hessian_vector_product(x.sum(), x, torch.ones(2)), torch.zeros(2), [x])
    assert_product(ggn_vector_product_from_plist(output.sum(), output, [x], [torch.ones(2)]), torch.zeros(2), [x])


def test_several_outputs():
    x, v = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([1.0, -1.0])
    ys = [x**2, 3 * x, torch.ones(2)]
    assert_product(R_op(ys, x, v), torch.tensor([2.0, -4, 3, -3, 0, 0]), ys)
    assert_product(L_op(ys, x, [v, v, v]), torch.tensor([5.0, -7]), [x])
    assert_product(ggn_vector_product_from_plist(ys[0] @ ys[1], ys, x, v), torch.tensor([12.0, -24]), [x])


@pytest.mark.parametrize(
    "product",
    [
        lambda x, v: R_op(x**3, x, v, detach=False),
        lambda x, v: L_op(x**3, x, v, detach=False),
        lambda x, v: hessian_vector_product((x**4).sum() / 4, x, v, detach=False),
    ],
)
def test_undetached_products_are_differentiable(product):
    x, v = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([3.0, -1.0])
    assert_close(torch.autograd.grad(product(x, v)[0].sum(), x)[0], 6 * x * v)


@pytest.mark.parametrize("product", [R_op, L_op])
def test_graph_can_be_freed(product):
    x = torch.ones(2, requires_grad=True)
    y = x.exp()
    assert_product(product(y, x, torch.ones(2), retain_graph=False), y.detach(), [x])
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n: hessian_vector_product(n.loss, n.params, flat(n.v)), "vector_to_parameter_list"),
        (lambda n: hessian_vector_product(n.output, n.params, n.v), "needs a scalar"),
        (lambda n: hessian_vector_product(n.loss.detach(), n.params, n.v), "has no graph"),
        (lambda n: R_op(n.output, n.v, n.v), "does not require grad"),
        (lambda n: L_op(n.output, [], n.output), "nothing to differentiate by"),
        (lambda n: ggn_vector_product(n.loss, n.output + 0, n.model, n.v), "not computed from this output"),
    ],
)
def test_bad_values(net, call, message):
    with pytest.raises(ValueError, match=message):
        call(net)


def test_products_inside_extract_leave_its_results_alone():
    model, x = extend(nn.Linear(3, 1, bias=False)), torch.randn(4, 3)
    output, v = model(x), [torch.ones(1, 3)]
    loss = output.square().sum()
    with extract(BatchGrad()):
        loss.backward(retain_graph=True)
        result = model.weight.grad_batch
        products = hessian_vector_product(loss, [model.weight], v), ggn_vector_product(loss, output, model, v)
    assert model.weight.grad_batch is result
    assert_close(products, ((2 * v[0] @ x.T @ x,),) * 2)


@pytest.mark.parametrize(
    "product",
    [
        lambda loss, y, x, v: hessian_vector_product(loss, x, v),
        lambda loss, y, x, v: hessian_vector_product(loss, x, v, detach=False),
        lambda loss, y, x, v: hessian_vector_product(loss, x, v, torch.autograd.grad(loss, x, create_graph=True)),
        lambda loss, y, x, v: ggn_vector_product_from_plist(loss, y, x, v),
        lambda loss, y, x, v: R_op(y, x, v),
        lambda loss, y, x, v: L_op(y, x, v, detach=False),
    ],
)
def test_a_function_without_second_derivative_is_refused_where_it_is_in_the_way(product):
    def run(sine, by):
        first, second = (torch.tensor([1.0, 2.0], requires_grad=True) for _ in range(2))
        y = sine(first) * second.exp() + first
        return product(y.square().sum(), y, (first, second)[by], torch.tensor([3.0, -1.0]))

    with pytest.raises(UnsupportedError, match="no second derivative for NumpySine"):
        run(NumpySine.apply, by=0)
    assert_close(run(NumpySine.apply, by=1), run(torch.sin, by=1))


def test_hessian_product_through_weight_norm():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2, bias=False)).double(), torch.randn(4, 3).double()
    length, direction = parameters = list(layer.parameters())
    v = [torch.randn_like(p) for p in parameters]
    plain = x @ (length * direction / direction.norm(dim=1, keepdim=True)).T
    found, expected = (hessian_vector_product(y.sin().sum(), parameters, v) for y in (layer(x), plain))
    assert_close(found, expected)
