"""Losses on derivatives of the output by the input, which use each weight more often than its layer was called."""

import torch
import torch.nn.functional as F
from torch import nn

from test.problems.base import N, Net, Problem, parameter, problem, regress


def field(inputs, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, 3), activation(), nn.Linear(3, 3), activation(), nn.Linear(3, 1))


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


@problem
def second_derivative_scored_by_a_module():
    def run(p):
        x = p.inputs[0].clone().requires_grad_()
        first = slope(p.model(x), x)
        residual = slope(first, x) + first
        return [residual], p.criterion(residual, p.target)

    return Problem(field(1), (torch.randn(N, 1),), nn.MSELoss(), torch.randn(N, 1), run)


@problem
def laplacian_squared_by_hand():
    def run(p):
        x = p.inputs[0].clone().requires_grad_()
        gradient = slope(p.model(x), x)
        residual = sum(slope(gradient[:, i], x)[:, i] for i in range(2)) - p.target
        return [residual], (residual**2).mean()

    return Problem(field(2), (torch.randn(N, 2),), None, torch.randn(N), run)


@problem
def burgers_equation_with_data_and_learned_viscosity():
    def run(p):
        x, t = (column.clone().requires_grad_() for column in p.inputs)
        u = p.model(x, t)
        u_x = slope(u, x)
        residual = slope(u, t) + u * u_x - p.model.viscosity * slope(u_x, x)
        return [residual, u], loss(residual, u)

    def loss(residual, u):
        return residual.square().mean() + F.mse_loss(u, measured)

    measured = torch.randn(N, 1)
    model = Net(lambda m, x, t: m.field(torch.cat([x, t], 1)), field=field(2), viscosity=parameter())
    return Problem(model, tuple(torch.randn(2, N, 1)), run=run, loss_of_predictions=loss)


@problem
def forces_computed_inside_the_model():
    def body(m, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            return -slope(m.energy(x), x)

    return regress(Net(body, energy=field(2, nn.SiLU)), torch.randn(N, 2, 2))


@problem
def gradient_penalty_of_a_convolutional_critic():
    def run(p):
        x = p.inputs[0].clone().requires_grad_()
        excess = slope(p.model(x), x).flatten(1).norm(dim=1) - 1
        return [excess], excess.pow(2).mean()

    model = nn.Sequential(
        nn.Conv1d(2, 2, 2), nn.Softplus(), nn.Conv1d(2, 2, 2), nn.LeakyReLU(), nn.Flatten(), nn.Linear(4, 1)
    )
    return Problem(model, (torch.randn(N, 2, 4),), run=run, by_rule=False)
