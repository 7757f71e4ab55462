"""An extended problem beside its reference, and the comparisons that the parametrized and property tests share."""

import warnings
from contextlib import nullcontext
from functools import cache, reduce

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext import SlowPathWarning, extend, extensions, extract
from test import devices
from test.problems import PROBLEMS, build
from test.reference import Reference

SECOND_ORDER = (extensions.DiagHessian, extensions.BatchDiagHessian, extensions.HMP, extensions.PCHMP)
FIRST_ORDER = {
    extensions.BatchGrad: lambda g: g,
    extensions.BatchL2Grad: lambda g: rows(g).square().sum(1),
    extensions.SumGradSquared: lambda g: g.square().sum(0),
    extensions.Variance: lambda g: g.var(0, correction=0),
    extensions.BatchDotGrad: lambda g: rows(g) @ rows(g).T,
}


def rows(tensor):
    return tensor.reshape(len(tensor), -1)


def dense(factors):
    return reduce(torch.kron, [f.diag() if f.ndim == 1 else f.contiguous() for f in factors])


def each_factor(lists):
    return {(name, i): factor for name, factors in lists.items() for i, factor in enumerate(factors)}


def join(root):
    """Turn `[V, N, *p]` for each parameter into `[V, N, all entries]`."""
    return torch.cat([part.reshape(*part.shape[:2], -1) for part in root.values()], 2).double()


def on_cpu(result, device):
    """Return a result for the CPU, if it is on the given device."""
    if callable(result):
        return lambda vectors: on_cpu(result(vectors.to(device)), device)
    if isinstance(result, list):
        return [on_cpu(factor, device) for factor in result]
    assert result.device == device
    return result.cpu()


class Trial:
    """The problem is on the chosen device. The reference stays on the CPU in float64, and the results come to it.

    Tests that use one are marked `no_default_device`, so that curvext gets no help in placing its tensors.
    """

    def __init__(self, make, seed=0, float32=False):
        plain, self.problem = build(make, seed), build(make, seed)
        self.reference, self.problem.draws = Reference(plain), plain.draws
        self.problem.move(devices.chosen.type, float32 or not devices.chosen.has_float64)
        extend(self.problem.model, batch_dim=self.problem.batch_dim)
        if isinstance(self.problem.criterion, nn.Module):
            extend(self.problem.criterion)
        self.parameters, self.subset = self.problem.parameters, [self.problem.n - 1, 0, self.problem.n - 1]

    def results(self, *wanted, **options):
        """Run one pass, check `.grad`, and take each extension's results off the parameters."""
        is_second_order = any(isinstance(extension, SECOND_ORDER) for extension in wanted)
        self.problem.model.zero_grad()
        with sdpa_kernel(SDPBackend.MATH) if is_second_order else nullcontext(), devices.as_default():
            _, loss = self.problem.forward()
        with warnings.catch_warnings(), extract(*wanted, **options):
            by_rule = self.problem.by_rule and not is_second_order
            warnings.simplefilter("error" if by_rule else "ignore", SlowPathWarning)
            loss.backward()
        grads = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()}
        self.compare(
            {name: grad.cpu() for name, grad in grads.items()}, self.reference.split(self.reference.gradients.sum(0))
        )
        return [
            {name: on_cpu(vars(p).pop(e.savefield), p.device) for name, p in self.parameters.items()} for e in wanted
        ]

    def result(self, extension):
        return self.results(extension)[0]

    def compare(self, found, expected, tolerance=None):
        """Compare by norms. Some true values are zero, so the largest value sets a floor."""
        floor = 1e-3 * max((value.norm() for value in expected.values()), default=0) + 1e-7
        for name, value in expected.items():
            assert found[name].shape == value.shape, name
            error = float((found[name] - value).norm() / (value.norm() + floor))
            assert error <= (tolerance or self.problem.tolerance), f"{name} is off by {error:.1e} of its norm"

    def check_first_order(self, kind):
        gradients = self.reference.split(self.reference.gradients)
        self.compare(self.result(kind()), {name: FIRST_ORDER[kind](g) for name, g in gradients.items()})

    def check_clipping(self):
        gradients = self.reference.gradients
        norms = gradients.norm(dim=1)
        limit = 0.9 * float(norms.mean()) or 1.0
        expected = self.reference.split((limit / norms).clamp(max=1) @ gradients)
        self.compare(self.result(extensions.ClippedGrad(limit)), expected)

    def check_ggn_diagonal(self):
        self.compare(self.result(extensions.DiagGGNExact()), self.reference.split(self.reference.ggn_diagonals.sum(0)))

    def check_factors(self, found, middle, approx="expand", max_dim=16384):
        expected = {name: self.reference.factors(name, middle, approx, len(found[name]) == 1) for name in found}
        for factors in expected.values():
            factors[:] = [f.diagonal() if f.ndim == 2 and len(f) > max_dim else f for f in factors]
        self.compare_factors(found, expected)

    def compare_factors(self, found, expected):
        """Compare each factor on its own. A pair in place of a block fails, and so does the reverse."""
        found, expected = each_factor(found), each_factor(expected)
        assert set(found) == set(expected), "Some parameters have the wrong number of factors."
        self.compare(found, expected)

    def check_kronecker(self, approx):
        exact, empirical = self.results(extensions.KFLR(approx=approx), extensions.EmpiricalKFAC(approx=approx))
        self.check_factors(exact, self.reference.H, approx)
        self.check_factors(empirical, self.reference.empirical, approx)

    def check_kfra(self):
        self.compare_factors(self.result(extensions.KFRA()), self.reference.kfra_factors())


@cache
def trial_of(name):
    return Trial(PROBLEMS[name])
