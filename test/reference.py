"""Every quantity from its definition, by plain autograd and dense Jacobians. Nothing here uses curvext.

With predictions f, J = df/dθ, g = dL/df and H = d²L/df², sample n owns some rows of each. Its gradient is Jₙᵀgₙ and
its Gauss-Newton matrix is JₙᵀHₙJₙ.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import _WeightNorm

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def gradient(value, tensors, **options):
    """Return the gradient of a number as one vector, with zeros for what it does not depend on."""
    if not value.requires_grad:
        return torch.cat([torch.zeros_like(x).flatten() for x in tensors])
    parts = torch.autograd.grad(value, tensors, retain_graph=True, materialize_grads=True, **options)
    return torch.cat([part.flatten() for part in parts])


def jacobian(vector, tensors):
    return torch.stack([gradient(entry, tensors) for entry in vector]).double()


class Call(NamedTuple):
    layer: nn.Module
    input: torch.Tensor
    output: torch.Tensor


class Reference:
    """The exact values for a problem whose model is not extended. Dicts are by parameter name."""

    def __init__(self, problem):
        self.n, self.model, self.parameters = problem.n, problem.model, problem.parameters
        self.calls = []
        with ExitStack() as stack, sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            for layer in problem.model.modules():
                if isinstance(layer, _WeightNorm):  # Its fused operation has a wrong one.
                    layer.forward = lambda g, v, dim=layer.dim: g * v / torch.norm_except_dim(v, 2, dim)
                if type(layer).__module__.startswith("torch.") or has_textbook_factors(layer):
                    stack.enter_context(layer.register_forward_hook(self._record))
            self.predictions, self.loss = problem.forward()

        self.f = torch.cat([prediction.flatten() for prediction in self.predictions])
        rows = torch.arange(self.n) if problem.owners is None else problem.owners
        owners = torch.cat([rows.repeat_interleave(f.numel() // len(rows)) for f in self.predictions])
        self.owns = F.one_hot(owners, self.n).T.double()
        self.g, self.H = self._loss_derivatives(problem)
        self.J = jacobian(self.f, list(self.parameters.values()))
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

    def blocks(self, middle):
        return {name: J.T @ middle @ J for name, J in self.jacobians.items()}

    @cached_property
    def probes(self):
        """Some flat indices into each parameter, since the Hessian's diagonal costs a pass per entry and sample."""
        generator = torch.Generator().manual_seed(0)
        return {name: torch.randperm(p.numel(), generator=generator)[:2] for name, p in self.parameters.items()}

    @cached_property
    def hessian_diagonals(self):
        """`[N, probes]` for each parameter."""
        rows = defaultdict(list)
        for owned in self.owns:
            slopes = gradient((owned * self.g * self.f).sum(), list(self.parameters.values()), create_graph=True)
            for name, slope in self.split(slopes).items():
                bends = [gradient(slope.flatten()[i], [self.parameters[name]])[i] for i in self.probes[name]]
                rows[name].append(torch.stack(bends))
        ggn = self.split(self.ggn_diagonals)
        return {name: ggn[name].reshape(self.n, -1)[:, i] + torch.stack(rows[name]) for name, i in self.probes.items()}

    def hessian_products(self, vectors):
        slopes = self.split(gradient(self.loss, list(self.parameters.values()), create_graph=True))
        return {
            name: torch.stack([gradient((slopes[name] * v).sum(), [p]).view_as(p) for v in vectors[name]])
            for name, p in self.parameters.items()
        }

    @cached_property
    def sides(self):
        """The inputs and output Jacobians of each weight that nothing but its own layer reads."""
        calls = defaultdict(list)
        for call in self.calls:
            if has_textbook_factors(call.layer) and call.output.requires_grad and call.output.numel():
                calls[id(call.layer.weight)].append(call)
        found = {name: Sides(self, calls[id(p)]) for name, p in self.parameters.items() if id(p) in calls}
        return {name: sides for name, sides in found.items() if sides.explain(self.jacobians[name])}

    @cached_property
    def chain(self):
        """For an `nn.Sequential`: each layer, its input, and its Jacobians `[N, outputs, inputs]`."""
        x, links = self.calls[0].input, []
        for layer in (call.layer for call in self.calls):
            y, J = layer(x.clone()), None
            if links:
                J = jacobian(layer(x.requires_grad_().clone()).view_as(y).reshape(self.n, -1).sum(0), [x])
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
                    identity = torch.eye(y.numel(), dtype=y.dtype).view(-1, *y.shape)
                    factors[name] = self.sides[name].factors(middle, "expand", cotangent_rows(layer, x, identity))
                else:
                    by_parameter = jacobian(y.flatten(), [p])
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


def stores_input_first(layer):
    return isinstance(layer, (nn.Embedding, *TRANSPOSED)) or type(layer).__name__ in ("InputFirst", "Conv1D")


def has_textbook_factors(layer):
    return isinstance(layer, (nn.Linear, *CONVOLUTIONS)) or stores_input_first(layer)


def pixels(maps, groups=1):
    """Turn `[B, C, *size]` into `[B · pixels, groups, C / groups]`."""
    return maps.movedim(1, -1).reshape(-1, groups, maps.shape[1] // groups)


def patch_reader(layer):
    """Return the kernel whose output channels are the entries of each group's patch."""
    identity = torch.eye(layer.weight[0].numel(), dtype=torch.float64)
    return identity.repeat(layer.groups, 1).view(-1, *layer.weight.shape[1:])


def input_rows(layer, x):
    """Return the inputs a, `[positions, groups, width]`."""
    if isinstance(layer, nn.Embedding):
        read = torch.arange(layer.num_embeddings) != (-1 if layer.padding_idx is None else layer.padding_idx)
        return (F.one_hot(x.long().flatten(), layer.num_embeddings) * read).double()[:, None]
    if isinstance(layer, CONVOLUTIONS):
        images = x.reshape(-1, *x.shape[1 - layer.weight.ndim :]).double()
        return pixels(layer._conv_forward(images, patch_reader(layer), None), layer.groups)
    return pixels(x.double()) if isinstance(layer, TRANSPOSED) else x.double().reshape(-1, 1, x.shape[-1])


def cotangent_rows(layer, x, J):
    """Turn `[F, *output]` into the cotangents s, `[F, positions, groups, width]`."""
    if isinstance(layer, CONVOLUTIONS):
        return pixels(J.reshape(-1, *J.shape[1 - layer.weight.ndim :])).unflatten(0, (len(J), -1))
    if isinstance(layer, TRANSPOSED):
        convolve = getattr(F, f"conv{x.ndim - 2}d")
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        patches = convolve(J.flatten(0, 1), patch_reader(layer), None, *options)[..., *map(slice, x.shape[2:])]
        return pixels(patches, layer.groups).unflatten(0, (len(J), -1))
    if isinstance(layer, nn.Embedding):
        J = J * input_rows(layer, x).sum((1, 2)).view(*x.shape, 1)  # A padding token reads no row.
    return J.reshape(len(J), -1, 1, J.shape[-1])


class Sides:
    """The two sides of a weight's outer products, over all calls of its layer."""

    def __init__(self, reference, calls):
        self.n, self.input_first = reference.n, stores_input_first(calls[0].layer)
        self.is_table = isinstance(calls[0].layer, nn.Embedding)
        self.is_uniform = len({type(call.layer) for call in calls}) == 1
        if self.is_uniform:
            a = [input_rows(layer, x) for layer, x, _ in calls]
            s = [cotangent_rows(layer, x, jacobian(reference.f, [y]).view(-1, *y.shape)) for layer, x, y in calls]
            self.a, self.s = torch.cat(a), torch.cat(s, 1)
            self.members = torch.cat([self._members(reference.owns, part) for part in s], 1)

    def _members(self, owns, s):
        """Tell which samples each position serves, `[N, positions]`. A position that nobody reads gives no clue."""
        seen = (owns @ s.abs().sum((2, 3)) > 0).double()
        if s.shape[1] % self.n == 0:
            sample_major = torch.eye(self.n, dtype=torch.float64).repeat_interleave(s.shape[1] // self.n, 1)
            if (seen <= sample_major).all():
                return sample_major
        return seen

    def explain(self, J):
        """Tell whether these outer products add up to the weight's whole Jacobian."""
        if not self.is_uniform:
            return False
        a = self.a.expand(len(self.s), -1, -1, -1)
        left, right = (a, self.s) if self.input_first else (self.s, a)
        total = torch.einsum("frgi,frgj->fgij", left.flatten(2).unflatten(2, (right.shape[2], -1)), right)
        return bool(J.any()) and torch.allclose(total.flatten(1), J, rtol=1e-4, atol=1e-5 * float(J.abs().max()))

    @property
    def is_shared(self):
        return bool((self.members.sum(0) > 1).any())

    @property
    def has_known_means(self):
        """Whether each position has one known sample, and all samples have equally many."""
        return bool((self.members.sum(0) == 1).all()) and len(self.members.sum(1).unique()) == 1

    def factors(self, middle, approx, s=None):
        s = self.s if s is None else s
        s = s if approx == "expand" else s.sum(1, keepdim=True)
        B = torch.einsum("frgi,frgj->ij", s, torch.tensordot(middle, s, 1)) / s.shape[2]
        a = torch.tensordot(self.members, self.a, 1) * self.n / len(self.a) if approx == "reduce" else self.a
        A = torch.einsum("rgi,rgj->ij", a, a) / a.shape[1] / (len(a) if approx == "expand" else self.n)
        A = A.diagonal() if self.is_table else A
        return [A, B] if self.input_first else [B, A]
