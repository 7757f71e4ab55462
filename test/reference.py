"""Every quantity from its definition, by plain autograd and dense Jacobians. Nothing here uses curvext.

With predictions f, J = df/dθ, g = dL/df and H = d²L/df², sample n owns some rows of each. Its gradient is Jₙᵀgₙ and
its Gauss-Newton matrix is JₙᵀHₙJₙ.
"""

import hashlib
import math
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import _WeightNorm

from test.sides import Product, Sides, paired_uses


def gradient(value, tensors, **options):
    """Return the gradient of a number as one vector, with zeros for what it does not depend on."""
    if not value.requires_grad:
        return torch.cat([torch.zeros_like(x).flatten() for x in tensors])
    parts = torch.autograd.grad(value, tensors, retain_graph=True, materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in parts])


def jacobian(vector, tensors):
    return torch.stack([gradient(entry, tensors) for entry in vector]).double()


def jacobians(vector, edges, shapes):
    """Return `[len(vector), *shape]` for each tensor or edge of the graph."""
    rows = [torch.autograd.grad(entry, edges, retain_graph=True, allow_unused=True) for entry in vector]
    return [
        torch.stack([torch.zeros(shape) if part is None else part for part in column]).double()
        for column, shape in zip(zip(*rows), shapes)
    ]


def layer_jacobian(output, tensor):
    """Return `[outputs, entries]` in one batched pass, which not every model would allow."""
    units = torch.eye(output.numel(), dtype=output.dtype).view(-1, *output.shape)
    return torch.autograd.grad(output, tensor, units, retain_graph=True, is_grads_batched=True)[0].flatten(1)


def projection(name, shape, dim, seed=0):
    """Return the R of `ProjectedGrad`, `[k, entries]`, as the manual defines it."""
    size = math.prod(shape)
    if size <= dim:
        return torch.eye(size, dtype=torch.float64)
    columns = math.prod(shape[1:]) if len(shape) > 1 else math.ceil(size**0.5)
    rows = math.ceil(size / columns)
    down = min(rows, max(math.isqrt(dim), dim // columns))

    def side(word, long, short):
        if short >= long:
            return torch.eye(long, dtype=torch.float64)
        digest = hashlib.shake_256(f"{seed}|{name}|{'x'.join(map(str, shape))}|{word}".encode()).digest(long * short)
        signs = [1 if digest[i // 8] >> 7 - i % 8 & 1 else -1 for i in range(long * short)]
        return torch.tensor(signs, dtype=torch.float64).view(long, short) / short**0.5

    return torch.kron(side("left", rows, down), side("right", columns, dim // down))[:size].T


class Call(NamedTuple):
    layer: nn.Module
    input: torch.Tensor
    output: torch.Tensor


class Reference:
    """The exact values for a problem whose model is not extended. Dicts are by parameter name."""

    def __init__(self, problem):
        self.mask_of = problem.mask_of
        self.n, self.model, self.parameters = problem.n, problem.model, problem.parameters
        self.calls = []
        with ExitStack() as stack, sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))  # Its LSTM hides the products.
            for layer in problem.model.modules():
                if isinstance(layer, _WeightNorm):  # Its fused operation has a wrong one.
                    layer.forward = lambda g, v, dim=layer.dim: g * v / torch.norm_except_dim(v, 2, dim)
                if isinstance(problem.model, nn.Sequential):
                    stack.enter_context(layer.register_forward_hook(self._record))
            self.predictions, self.loss = problem.forward()

        self.f = torch.cat([prediction.flatten() for prediction in self.predictions])
        rows = torch.arange(self.n) if problem.owners is None else problem.owners
        owners = torch.cat([rows.repeat_interleave(f.numel() // len(rows)) for f in self.predictions])
        self.owns = F.one_hot(owners, self.n).T.double()
        self.g, self.H = self._loss_derivatives(problem)
        self.uses = paired_uses(self.f.grad_fn, self.parameters)
        self.J, self._by_output = self._model_derivatives()
        assert not self.H[owners[:, None] != owners].any(), "The loss does not separate over the stated owners."

    def _record(self, layer, inputs, output):
        is_leaf = not list(layer.children())
        if is_leaf and inputs and torch.is_tensor(inputs[0]) and torch.is_tensor(output):
            kept = output.clone()  # Operations in place must reach neither this tensor nor the input.
            self.calls.append(Call(layer, inputs[0].detach().clone(), kept))
            return kept.clone()
        return None

    def _loss_derivatives(self, problem):
        """Differentiate the loss with each prediction held apart from those that were computed from it."""
        predictions, loss = self.predictions, self.loss
        if problem.loss_of_predictions:
            predictions = [prediction.detach().requires_grad_() for prediction in predictions]
            loss = problem.loss_of_predictions(*predictions)
        g = gradient(loss, predictions, create_graph=True)
        return g.detach().double(), jacobian(g, predictions)

    def _model_derivatives(self):
        """Return J, and the Jacobian of the predictions by the output of each use."""
        parameters, uses = list(self.parameters.values()), [use for uses in self.uses.values() for use in uses]
        found = jacobians(self.f, parameters + [use.output for use in uses], [x.shape for x in parameters + uses])
        J = torch.cat([part.reshape(len(part), -1) for part in found[: len(parameters)]], 1)
        return J, dict(zip(uses, found[len(parameters) :]))

    def split(self, flat):
        """Turn `[..., all entries]` into `[..., *p]` for each parameter."""
        parts = flat.split([p.numel() for p in self.parameters.values()], -1)
        return {name: x.reshape((*x.shape[:-1], *p.shape)) for (name, p), x in zip(self.parameters.items(), parts)}

    @cached_property
    def jacobians(self):
        return {name: J.reshape(len(J), -1) for name, J in self.split(self.J).items()}

    @cached_property
    def gradients(self):
        return (self.owns * self.g) @ self.J

    @cached_property
    def sample_jacobians(self):
        """`[N, V, all entries]`: the predictions as they were computed, then zeros for a sample that has fewer."""
        ages = [f.grad_fn._sequence_nr() for f in self.predictions for _ in range(f.numel())]
        order = torch.tensor(ages).argsort(stable=True)
        return nn.utils.rnn.pad_sequence([self.J[order[own[order] > 0]] for own in self.owns], batch_first=True)

    @cached_property
    def empirical(self):
        """What takes the place of H in Σ gₙgₙᵀ."""
        return (self.owns * self.g).T @ (self.owns * self.g)

    @cached_property
    def is_convex(self):
        return bool(torch.linalg.eigvalsh(self.H)[0] >= -1e-6 * self.H.abs().max())

    @cached_property
    def ggn_diagonals(self):
        return self.owns @ (self.J * (self.H @ self.J))

    def ggn(self, sample):
        return self.J.T @ (self.owns[sample, :, None] * self.H) @ self.J

    def block(self, name, middle):
        return self.jacobians[name].T @ middle @ self.jacobians[name]

    def blocks(self, middle):
        return {name: self.block(name, middle) for name in self.parameters}

    @cached_property
    def probes(self):
        """Some flat indices into each parameter, since the Hessian's diagonal costs a pass per entry."""
        generator = torch.Generator().manual_seed(0)
        return {name: torch.randperm(p.numel(), generator=generator)[:2] for name, p in self.parameters.items()}

    def hessian_diagonals(self, weights):
        """Return Σₙ wₙ diag Hₙ at the probes. With random weights, one pass judges the diagonals of all samples."""
        weighted = (weights @ self.owns * self.g * self.f).sum()
        slopes = self.split(gradient(weighted, list(self.parameters.values()), create_graph=True))
        ggn, found = self.split(weights @ self.ggn_diagonals), {}
        for name, p in self.parameters.items():
            bends = [gradient(slopes[name].flatten()[i], [p])[i] for i in self.probes[name]]
            found[name] = ggn[name].flatten()[self.probes[name]] + torch.stack(bends)
        return found

    def hessian_products(self, vectors):
        slopes = self.split(gradient(self.loss, list(self.parameters.values()), create_graph=True))
        return {
            name: torch.stack([gradient((slopes[name] * v).sum(), [p]).view_as(p) for v in vectors[name]])
            for name, p in self.parameters.items()
        }

    @cached_property
    def sides(self):
        """The rows of each weight that has a pair of factors and that the loss reaches."""
        found = {}
        for name, uses in self.uses.items():
            if uses:
                found[name], J = (
                    Sides(uses, [self._by_output[use] for use in uses], self.owns, self.mask_of(name)),
                    self.jacobians[name],
                )
                error = (found[name].jacobian() - J).norm()
                assert error <= 1e-5 * self.J.norm(), f"The outer products of {name} do not add up to its Jacobian."
        return found

    def factors(self, name, middle, approx, as_block=False, with_bias=False):
        """Return a parameter's pair of Kronecker factors, or else its exact block alone.

        `as_block` counts only for a tensor that a product regroups into a matrix, which may have either.
        """
        if as_block and self.parameters[name].ndim > 2 and Product in map(type, self.uses.get(name, ())):
            return [self.block(name, middle)]
        if name in self.sides:
            return self.sides[name].factors(middle, approx, with_bias=with_bias)
        if name in self.uses:
            return [self.J.new_zeros(side, side) for side in self.parameters[name].flatten(1).shape]
        return [self.block(name, middle)]

    @cached_property
    def chain(self):
        """For an `nn.Sequential`: each layer, its input, and its Jacobians `[N, outputs, inputs]`."""
        x, links = self.calls[0].input, []
        for layer in (call.layer for call in self.calls):
            y, J = layer(x.clone()), None
            if links:
                J = layer_jacobian(layer(x.requires_grad_().clone()).reshape(self.n, -1).sum(0), x)
                J = J.unflatten(1, (self.n, -1)).transpose(0, 1)
            links.append((layer, x.detach(), J))
            x = y.detach()
        return links

    def kfra_factors(self):
        """Send G = Σ Hₙ down the chain as G ← Σ JₙᵀGJₙ / N, and let every sample have G / N at each layer."""
        names = {id(p): name for name, p in self.parameters.items()}
        G = torch.einsum("ninj->ij", self.H.view(self.n, len(self.H) // self.n, self.n, -1))
        factors = {}
        for layer, x, J in reversed(self.chain):
            y, middle = layer(x.clone()), torch.block_diag(*[G / self.n] * self.n)
            for p in (p for p in layer.parameters() if p.requires_grad):
                if (name := names[id(p)]) in self.sides:
                    identity = torch.eye(y.numel(), dtype=y.dtype).view(-1, *self.uses[name][0].shape)
                    factors[name] = self.sides[name].factors(middle, "expand", [identity])
                else:
                    by_parameter = layer_jacobian(y, p)
                    factors[name] = [by_parameter.T @ middle @ by_parameter]
            G = G if J is None else (J.mT @ G @ J).mean(0)
        return factors

    def positive_curvature_blocks(self, modify):
        """For a chain: JᵀHJ + Σₖ Jₖᵀ modify(Rₖ) Jₖ, with Rₖ the diagonal curvature that activation k adds."""
        blocks = self.blocks(self.H)
        for before, call in zip(self.calls, self.calls[1:]):
            if before.output.requires_grad and not list(call.layer.parameters()):
                x = before.output.detach().requires_grad_()
                weighted = gradient(self.loss, [call.output]) @ call.layer(x.clone()).flatten()
                bend = modify(gradient(gradient(weighted, [x], create_graph=True).sum(), [x]))
                if bend.any():
                    for name, J in self.split(
                        jacobian(before.output.flatten(), list(self.parameters.values()))
                    ).items():
                        blocks[name] = blocks[name] + J.flatten(1).T @ (bend[:, None] * J.flatten(1))
        return blocks
