"""Curvature back ends for laplace-torch: `Laplace(model, likelihood, backend=CurvextGGN)`.

They derive from its default back ends, whose arguments they take, since laplace-torch allows some of its options, such
as KFAC-reduce and the functional approximation, to those alone.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from laplace.curvature import CurvatureInterface, CurvlinopsEF, CurvlinopsGGN
from laplace.likelihoods import BernoulliLikelihood, CategoricalLikelihood, GaussianLikelihood
from laplace.utils import Kron
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext._engine import (
    MAX_DIM,
    Extension,
    FactorList,
    Reader,
    Run,
    UnsupportedError,
    compute,
    extended,
    outside_inference,
    samples,
)
from curvext.extensions import KFAC, KFLR, DiagGGNExact, DiagGGNMC, EmpiricalKFAC, Jacobian, SqrtGGNExact, SqrtGGNMC
from curvext.utils.kroneckers import kfacs_to_mat

__all__ = ["CurvextEF", "CurvextGGN"]

_Inputs = Tensor | MutableMapping[str, Any]


class _Backend(CurvatureInterface):
    """What both back ends share. Each names a loss whose Gauss-Newton matrix is its curvature."""

    stochastic = False

    def jacobians(self, x: _Inputs, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """Return the Jacobians `[N, ..., C, P]` of the outputs over the P weights, and the outputs `[N, ..., C]`."""
        if enable_backprop:  # They must be differentiable in the input, which fused attention's are not.
            with sdpa_kernel(SDPBackend.MATH):
                return super().jacobians(x, enable_backprop=True)
        with self._forward(x) as f:
            return self._jacobian_of(f), f.detach()

    def diag(self, x: _Inputs, y: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """Return the batch's negative log-likelihood and the diagonal of its curvature, `[P]`."""
        extension = DiagGGNMC(self._draws(options)) if self.stochastic else DiagGGNExact()
        with self._forward(x) as f:
            loss, (curved, factor) = self._nll(f, y), self._curved_loss(f, y)
            return loss, factor * self._joined(self._results(curved, extension), leading=0)

    def full(self, x: _Inputs, y: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """Return the batch's negative log-likelihood and its curvature, `[P, P]`."""
        extension = SqrtGGNMC(self._draws(options)) if self.stochastic else SqrtGGNExact()
        with self._forward(x) as f:
            loss, (curved, factor) = self._nll(f, y), self._curved_loss(f, y)
            root = self._joined(self._results(curved, extension), leading=2).flatten(0, 1)
        return loss, (root.T @ root).mul_(factor)

    def kron(self, x: _Inputs, y: Tensor, N: int, **options: Any) -> tuple[Tensor, Kron]:
        """Return the batch's negative log-likelihood, and its share of the Kronecker factors of N samples."""
        observed, approx = self._observed(y), options.get("kfac_approx", "expand")
        if observed is not None and isinstance(x, Tensor) and len(x) == len(y):
            x, y, observed = (tensor[observed.any(1)] for tensor in (x, y, observed))
        with self._forward(x) as f:
            loss = self._nll(f, y)
            layout = {
                "approx": getattr(approx, "value", approx),
                "mask": observed,
                "pairs": True,
                "max_dim": self._max_dim,
            }
            found, factor = self._kronecker_factors(f, y, layout, options)
        rows = self.likelihood.n_observations(f, y)
        if approx == "reduce":
            rows = len(y) if observed is None else int(observed.any(1).sum())
        results = dict(zip(self.params, found))
        _share_output_factors(self.model, results)
        return loss, Kron([_summable(factors, p, rows, N) for p, factors in results.items()]) * factor

    def _curved_loss(self, f: Tensor, y: Tensor) -> tuple[Tensor, float]:
        """Return a loss and a factor. Its Gauss-Newton matrix times that factor is the curvature."""
        raise NotImplementedError

    def _kronecker_factors(self, f: Tensor, y: Tensor, layout: dict, options: dict) -> tuple[list[FactorList], float]:
        raise NotImplementedError

    @contextmanager
    def _forward(self, x: _Inputs) -> Iterator[Tensor]:
        """Give the model's outputs. It is extended for this block only."""
        first = x.get(self.dict_key_x) if isinstance(x, Mapping) else None
        with outside_inference(), torch.enable_grad(), extended(self.model):
            with samples(first) if isinstance(first, Tensor) else nullcontext():
                f = self.model(x)
            if not isinstance(f, Tensor):
                raise TypeError(
                    f"The model must return a tensor, not a {type(f).__name__}. Wrap it to return its logits."
                )
            yield f

    def _nll(self, f: Tensor, y: Tensor) -> Tensor:
        return self.factor * self.likelihood.loss(f.detach(), y)

    def _results(self, loss: Tensor, extension: Extension) -> list[Any]:
        """Return the extension's result for each of `params`. Nothing is left on the model."""
        results: dict[Tensor, Any] = {}

        def ask(run: Run) -> Reader:
            read, parameters = extension._request(run), run.parameters
            return lambda index: results.update({parameters[index]: read(index)})

        if not loss.requires_grad or not compute(loss, None, self.params, ask, cheaper=extension._cheaper):
            raise UnsupportedError(
                "The output depends on none of the weights of this Laplace approximation. Check that nothing detaches "
                "it, and that no weight was frozen or replaced since the approximation was made."
            )
        return [results[parameter] for parameter in self.params]

    def _joined(self, results: list[Tensor], leading: int) -> Tensor:
        """Join results `[..., *p]` to `[..., P]`."""
        parts = [result.reshape(*result.shape[:leading], p.numel()) for result, p in zip(results, self.params)]
        joined = torch.cat(parts, -1).to(self.params[0].dtype)
        return joined if self.subnetwork_indices is None else joined[..., self.subnetwork_indices]

    def _jacobian_of(self, outputs: Tensor) -> Tensor:
        if outputs.numel():
            rows = self._results(_half_square(outputs), _JacobianInOutputOrder())
        else:
            rows = [p.new_zeros(0, *p.shape) for p in self.params]
        return self._joined(rows, leading=1).unflatten(0, outputs.shape)

    def _observed(self, y: Tensor) -> Tensor | None:
        """Return flags `[N, T]`, if any label is ignored."""
        if not isinstance(self.likelihood, CategoricalLikelihood) or y.is_floating_point():
            return None
        observed = (y != self.likelihood.ignore_index).reshape(len(y), -1)
        return None if observed.all() else observed

    def _draws(self, options: dict) -> int:
        return options.get("mc_samples", 1)

    @property
    def _max_dim(self) -> int:
        """laplace-torch keeps every factor whole, so capping one would save nothing."""
        return max(MAX_DIM, *(side for p in self.params if p.ndim for side in (len(p), p[0].numel())))


class CurvextGGN(_Backend, CurvlinopsGGN):
    """The Gauss-Newton matrix Σ JᵀHJ, with H the Hessian of the negative log-likelihood in the outputs.

    With `backend_kwargs={"stochastic": True}`, H is estimated from random columns, as in `KFAC`.
    """

    def _curved_loss(self, f: Tensor, y: Tensor) -> tuple[Tensor, float]:
        if type(self.likelihood) is CategoricalLikelihood:
            return self.likelihood.loss(f, y), self.factor
        if type(self.likelihood) in (GaussianLikelihood, BernoulliLikelihood):
            return self.likelihood.loss(_as_predictions(f), y), self.factor
        # Any other states its H, which need not be the Hessian of its loss.
        values, vectors = torch.linalg.eigh(self.likelihood.output_hessian(f.detach(), y))
        return _half_square((f[..., None] * vectors).sum(-2) * values.clamp(min=0).sqrt()), 1.0

    def _kronecker_factors(self, f: Tensor, y: Tensor, layout: dict, options: dict) -> tuple[list[FactorList], float]:
        loss, factor = self._curved_loss(f, y)
        return self._results(loss, KFAC(self._draws(options), **layout) if self.stochastic else KFLR(**layout)), factor


class CurvextEF(_Backend, CurvlinopsEF):
    """The empirical Fisher Σ ggᵀ. As in laplace-torch, each position of an output `[N, ..., C]` has its own g."""

    def gradients(self, x: _Inputs, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of each position's loss, `[positions, P]`, and the sum of those losses."""
        with self._forward(x) as f:
            return self._jacobian_of(self._linearized_losses(f, y).flatten()), self.likelihood.loss(f.detach(), y)

    def _curved_loss(self, f: Tensor, y: Tensor) -> tuple[Tensor, float]:
        return _half_square(self._linearized_losses(f, y)), self.factor**2

    def _kronecker_factors(self, f: Tensor, y: Tensor, layout: dict, options: dict) -> tuple[list[FactorList], float]:
        return self._results(self.likelihood.loss(f, y), EmpiricalKFAC(**layout)), self.factor**2

    def _linearized_losses(self, f: Tensor, y: Tensor) -> Tensor:
        """Return a number for each position that has the gradient of its loss."""
        outputs = f.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self.likelihood.loss(outputs, y), outputs)
        return (slopes * f).sum(-1) if f.ndim > 1 else slopes * f


class _JacobianInOutputOrder(Jacobian):
    """`[outputs, *p]`, with a row for each entry of the one tensor of predictions, wherever its sample lies."""

    _cheaper = "smaller batches"

    def _request(self, run: Run) -> Reader:
        read, (edge,) = super()._request(run), run.plan.cut.predictions
        owners = run.plan.layout.owners[edge].tensor(edge.op.device).expand(edge.shape).flatten()
        ordered, order = owners.sort(stable=True)
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)
        return lambda index: read(index)[owners, places]


def _as_predictions(f: Tensor) -> Tensor:
    """Keep a final `log_softmax` from being taken for a part of the loss."""
    return f + 0


def _half_square(outputs: Tensor) -> Tensor:
    """Return a loss whose Hessian in `outputs` is the identity."""
    return F.mse_loss(_as_predictions(outputs), outputs.detach(), reduction="sum") / 2


def _share_output_factors(model: nn.Module, results: dict[Tensor, FactorList]) -> None:
    """Give a bias its weight's B in place of its exact block, in the layers for which the default back end does."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            own = dict(layer.named_parameters(recurse=False))
            factors, bias = results.get(own.get("weight")), own.get("bias")  # type: ignore[arg-type]
            if bias in results and factors and factors.input_factor == 1 and not factors.weight_scales:
                results[bias] = FactorList(factors[:1])  # type: ignore[index]


def _summable(factors: FactorList, parameter: Tensor, rows: int, samples: int) -> list[Tensor]:
    """Return a batch's factors as laplace-torch adds them up.

    It takes a dense factor for a parameter's first axis and one for all the others. It sums each over the batches,
    and multiplies the second by `samples` over the sum of all `rows`. That makes A a mean, on whichever side it is.
    """
    dense = [(factor.diag() if factor.ndim == 1 else factor).to(parameter.dtype) for factor in factors]
    if parameter.ndim < 2:
        return [kfacs_to_mat(dense)]
    mean = factors.input_factor
    if len(dense) == 1 or len(dense[0]) != len(parameter):
        # The product of both partial traces, which is exact for a Kronecker product.
        blocks = rearrange(dense[0], "(a i) (b j) -> a i b j", a=len(parameter), b=len(parameter))
        outer, inner = torch.einsum("aibi->ab", blocks), torch.einsum("aiaj->ij", blocks)
        inner = inner / inner.trace().clamp(min=torch.finfo(inner.dtype).tiny)
        dense, mean = [outer, kfacs_to_mat([inner, *dense[1:]])], 1
    return [dense[0] * rows, dense[1] / samples] if mean == 0 else [dense[0], dense[1] * (rows / samples)]
