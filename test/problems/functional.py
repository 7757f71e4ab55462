"""Layers written with tensor operations, in place, or as autograd Functions."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from test.problems.base import N, Net, chain, classify, has_second_derivative, headed, mlp, parameter, problem


@problem
def einsum_linear():
    class Einsum(nn.Linear):
        def forward(self, x):
            return torch.einsum("bti,oi->bto", x, self.weight) + self.bias

    return chain(Einsum(5, 4), nn.Tanh(), Einsum(4, 2), x=torch.randn(N, 3, 5))


@problem
def einsum_with_a_weight_per_head():
    def body(m, x):
        heads = torch.einsum("btd,hdk->bhtk", x, m.split).tanh()
        return torch.einsum("bhtk,hkd->btd", torch.einsum("bhtk,hkj->bhtj", heads, m.mix), m.join)

    parts = {"split": parameter(2, 3, 2), "mix": parameter(2, 2, 2), "join": parameter(2, 2, 3)}
    return headed(body, torch.randn(N, 2, 3), parts=parts)


@problem
def ensemble_by_batched_products():
    def body(m, x):
        return torch.baddbmm(m.bias, (x @ m.first).tanh(), m.second).mean(0)

    model = Net(body, first=parameter(N, 3, 2), second=parameter(N, 2, 3), bias=parameter(N, 1, 3))
    return classify(model, torch.randn(N, 3))


@problem
def products_with_vectors_and_scaled_addmm():
    def body(m, x):
        pooled = ((x @ m.query).softmax(1)[..., None] * x).sum(1)
        return torch.addmm(m.bias, pooled, m.weight, beta=0.5, alpha=2)

    return classify(Net(body, query=parameter(2), weight=parameter(2, 3), bias=parameter(3)), torch.randn(N, 3, 2))


@problem
def quadratic_form():
    return headed(
        lambda m, x: torch.einsum("bi,kij,bj->bk", x, m.form, x), torch.randn(N, 3), parts={"form": parameter(2, 3, 3)}
    )


@problem
def radial_basis_functions():
    def body(m, x):
        return (-(m.a(x)[:, None] - m.centres).square().sum(2) / m.widths.exp()).exp()

    return headed(
        body, torch.randn(N, 3), parts={"a": nn.Linear(3, 2), "centres": parameter(N, 2), "widths": parameter(N)}
    )


@problem
def prototypes_by_cdist():
    model = Net(lambda m, x: -torch.cdist(m.a(x), m.prototypes), a=nn.Linear(5, 2), prototypes=parameter(3, 2))
    is_smooth = has_second_derivative(torch.cdist, (N, 2), (3, 2))
    return classify(model, torch.randn(N, 5), by_rule=False, twice_differentiable=is_smooth)


@problem
def handwritten_norm_and_learned_activation():
    def body(m, x):
        x = m.a(x)
        x = torch.addcmul(m.shift, (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 0.1), m.scale)
        return torch.lerp(x, (m.frequency * x).sin() ** 2 / m.frequency.exp(), m.blend)

    vectors = {name: parameter(3) for name in ("shift", "scale", "frequency", "blend")}
    return headed(body, torch.randn(N, 2, 5), parts={"a": nn.Linear(5, 3), **vectors})


@problem
def generalized_mean_pooling():
    def body(m, x):
        power = 2 + m.power
        return F.softplus(m.a(x)).pow(power).mean(2).pow(1 / power)

    return headed(body, torch.randn(N, 2, 4), parts={"a": nn.Conv1d(2, 3, 2), "power": parameter(1)})


@problem
def swiglu():
    parts = {"gate": nn.Linear(3, 4), "up": nn.Linear(3, 4)}
    return headed(lambda m, x: F.silu(m.gate(x)) * m.up(x), torch.randn(N, 2, 3), parts=parts)


@problem
def fourier_layer_with_weights_viewed_as_complex():
    def body(m, x):
        modes = torch.fft.rfft(m.lift(x))[..., :2]
        return torch.fft.irfft(torch.einsum("bix,iox->box", modes, torch.view_as_complex(m.modes)), n=4)

    parts = {"lift": nn.Conv1d(1, 2, 1), "modes": parameter(2, 2, 2, 2)}
    return headed(body, torch.randn(N, 1, 4), parts=parts, by_rule=False)


@problem
def long_convolution_by_fft():
    def body(m, x):
        return torch.fft.irfft(torch.fft.rfft(m.a(x), 8) * torch.fft.rfft(m.kernel, 8))[..., :4]

    return headed(body, torch.randn(N, 2, 4), parts={"a": nn.Conv1d(2, 2, 1), "kernel": parameter(2, 4)}, by_rule=False)


@problem
def fourier_mixing_between_layers():
    def body(m, x):
        spectrum = torch.fft.fft2(m.a(x))
        return spectrum.real + spectrum.abs()

    return headed(body, torch.randn(N, 3, 2), parts={"a": nn.Linear(2, 3)})


@problem
def linear_solve_for_each_sample():
    def body(m, x):
        root = m.a(x).view(-1, 2, 2)
        matrix = root @ root.mT + torch.eye(2)
        return torch.linalg.solve(matrix, m.b(x)[..., None])[..., 0] + matrix.slogdet()[1][:, None]

    return headed(body, torch.randn(N, 3), parts={"a": nn.Linear(3, 4), "b": nn.Linear(3, 2)})


@problem
def residual_in_place():
    def body(m, x):
        x = F.relu(m.a(x), inplace=True)
        y = m.b(x)
        y += x
        return m.c(y.tanh_())

    return classify(Net(body, a=nn.Linear(5, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 3)), torch.randn(N, 5))


@problem
def activation_in_place_on_a_sequence():
    return chain(nn.Linear(5, 4), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.ELU(inplace=True), x=torch.randn(N, 3, 5))


@problem
def in_place_on_views():
    def body(m, x):
        y = m.a(x)
        y[:, :2].mul_(2)
        y[:, 2] = m.b(x)[:, 0]
        y[:, 3:].sigmoid_()
        return y

    return headed(body, torch.randn(N, 5), parts={"a": nn.Linear(5, 4), "b": nn.Linear(5, 1)})


@problem
def parameter_added_in_place_to_a_view():
    def body(m, x):
        y = m.a(x)
        y += m.position
        y[:, 0] -= m.first
        y[:, 1:] *= m.first
        return y

    parts = {"a": nn.Linear(3, 2), "position": parameter(3, 2), "first": parameter(2)}
    return headed(body, torch.randn(N, 3, 3), parts=parts)


@problem
def outputs_written_into_a_buffer():
    def body(m, x):
        states, state = x.new_zeros(len(x), 3, 2), m.initial.expand(len(x), 2)
        for step in range(3):
            states[:, step] = state = (m.decay * state + m.a(x[:, step])).tanh()
        return states

    parts = {"a": nn.Linear(2, 2), "initial": parameter(2), "decay": parameter(2)}
    return headed(body, torch.randn(N, 3, 2), parts=parts)


@problem
def activation_checkpointing():
    model = Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False), a=nn.Linear(5, 5), b=mlp())
    return classify(model, torch.randn(N, 5))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return cotangent.new_tensor(cotangent.numpy(force=True) * ctx.saved_tensors[0].cos().numpy(force=True))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, cotangent):
        x, weight = ctx.saved_tensors
        return cotangent @ weight if ctx.needs_input_grad[0] else None, cotangent.T @ x


@problem
def custom_function_as_activation():
    return headed(lambda m, x: Cube.apply(m.a(x)), torch.randn(N, 5), parts={"a": nn.Linear(5, 4)})


@problem
def custom_function_through_numpy():
    parts = {"a": nn.Linear(5, 4)}
    return headed(lambda m, x: NumpySine.apply(m.a(x)), torch.randn(N, 5), parts=parts, twice_differentiable=False)


@problem
def custom_function_reads_a_weight():
    parts = {"a": nn.Linear(5, 4), "weight": parameter(2, 4)}
    return headed(lambda m, x: Product.apply(m.a(x).tanh(), m.weight), torch.randn(N, 5), parts=parts, by_rule=False)
