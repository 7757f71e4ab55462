"""Natural gradients for any `torch.optim` optimizer."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curvext._datasets.factors import FactorSum
from curvext._datasets.merging import Parameters, feeding, trainable
from curvext._datasets.terms import read_terms
from curvext._engine.hooks import extend
from curvext._errors import UnsupportedError
from curvext._options import positive_integer
from curvext._ranks import Group, gather, replica, sum_over_ranks
from curvext.extensions import KFAC, KFLR, EmpiricalKFAC
from curvext.kronecker import Kronecker

__all__ = ["KFACPreconditioner"]

_STATE_VERSION = 1


class _Average(NamedTuple):
    """A parameter's running factors, and the block that keeps their decomposition."""

    factors: list[Tensor]
    updates: int
    block: Kronecker


class KFACPreconditioner:
    """Turns each parameter's gradient g into ν (K + damping·I)⁻¹g, with K the product of its running factors.

    Call `preconditioner.backward(loss)` in place of `loss.backward()`. The trust region is
    ν = min(1, √(kl_clip / Σ gᵀ(K + damping·I)⁻¹g)), with the sum over all parameters.

    Args:
        model: It is extended, unless it has been. Make the preconditioner before the first forward pass.
        damping: Added to each block. It may be changed between steps, as an attribute.
        decay: The weight of an update shrinks by this factor with each later one. 0 keeps only the latest.
        update_every: The number of steps for which factors and their decompositions are reused.
        kl_clip: The largest vᵀ(K + damping·I)v of a result v. A plain step of rate η changes the predictions by a
            Kullback-Leibler divergence of at most about η²·kl_clip/2. None switches the trust region off.
        group: A process group whose ranks each hold a part of every batch. Their gradients and factors are combined.
            It defaults to the model's own group, if that is a `DistributedDataParallel`.
        curvature: Where the factors come from: an instance of `KFAC`, the default, `KFLR` or `EmpiricalKFAC`.
        allow_coupling: As for `extract`. Batch norm in training mode needs it.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        damping: float = 1e-2,
        decay: float = 0.95,
        update_every: int = 10,
        kl_clip: float | None = 0.03,
        group: Group = None,
        curvature: KFAC | KFLR | EmpiricalKFAC | None = None,
        allow_coupling: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"KFACPreconditioner takes the model itself, not a {type(model).__name__}.")
        if not isinstance(curvature, KFAC | KFLR | EmpiricalKFAC | None):
            raise TypeError(f"curvature must be an instance of KFAC, KFLR or EmpiricalKFAC, not {curvature!r}.")
        if not isinstance(decay, int | float) or not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and less than 1, not {decay!r}.")
        self.damping = _positive("damping", damping)
        self._kl_clip = None if kl_clip is None else _positive("kl_clip", kl_clip)
        self._decay, self._update_every = decay, positive_integer("update_every", update_every)
        self._curvature, self._allow_coupling = curvature or KFAC(), allow_coupling
        self._wrapper = model if isinstance(model, DistributedDataParallel) else None
        self._model = extend(replica(model))
        self._group = self._wrapper.process_group if self._wrapper is not None and group is None else group
        self._steps = 0
        self._averages: dict[str, _Average] = {}

    def backward(self, loss: Tensor, *, count: float | Literal["sum"] | None = None) -> None:
        """Add the preconditioned gradient of a scalar loss to `.grad`. After an error, nothing has changed.

        Args:
            loss: Of the model's latest forward pass.
            count: With a group, what this rank's loss is a mean over, or `"sum"`. It is read from a loss that ends
                in one mean or in a plain sum.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("The loss must be a scalar tensor. Reduce it by a mean or a sum.")
        parameters, averages = trainable(self._model), self._averages
        # Gradients are averaged over the ranks, as DistributedDataParallel does, so each is scaled up beforehand.
        ranks = 1 if self._group is None else self._group.size()
        scale = torch.full_like(loss, ranks * (share := self._share(loss, count)))
        with _earlier_gradients_aside(parameters):
            if self._steps % self._update_every:
                loss.backward(scale)
            else:
                merger = FactorSum(self._curvature, parameters, self._group)
                with feeding([merger], float(share > 0), self._allow_coupling):
                    loss.backward(scale)
                factors = merger.finish(ranks)
                averages = self._updated({name: factors[name] for name in factors if name in merger.reached})
            with torch.no_grad():
                self._average_gradients(parameters, ranks)
                self._precondition(parameters, averages)
        self._steps, self._averages = self._steps + 1, averages

    def state_dict(self) -> dict[str, Any]:
        """Return the step count and the running factors, in a form that `torch.load(weights_only=True)` reads."""
        return {
            "version": _STATE_VERSION,
            "steps": self._steps,
            "factors": {name: list(average.factors) for name, average in self._averages.items()},
            "updates": {name: average.updates for name, average in self._averages.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict` of this or any earlier release. The constructor's arguments stay in force."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("This is no state of a KFACPreconditioner. Pass what its state_dict() returned.")
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"The state has format version {state['version']!r}, and this release reads up to {_STATE_VERSION}. "
                "Upgrade curvext."
            )
        parameters, averages = dict(self._model.named_parameters()), {}
        for name, factors in state["factors"].items():
            if name not in parameters or parameters[name].numel() != math.prod(map(len, factors)):
                raise ValueError(f"The model has no parameter {name} of the stored size. Load it into the same model.")
            dtype = torch.promote_types(parameters[name].dtype, torch.float32)
            factors = [factor.to(parameters[name].device, dtype, copy=True) for factor in factors]
            averages[name] = _Average(factors, int(state["updates"][name]), Kronecker(factors))
        self._steps, self._averages = int(state["steps"]), averages

    def _share(self, loss: Tensor, count: float | str | None) -> float:
        """Return the factor of this rank's loss in the loss of the whole batch."""
        if self._group is None:
            return 1.0
        counts: list[Any] = gather(_read_count(loss) if count is None else count, self._group)
        if all(each == "sum" for each in counts):
            return 1.0
        if not all(not isinstance(each, str | None) and 0 <= each < math.inf for each in counts):
            raise UnsupportedError(
                f"Cannot tell how the ranks' losses combine, from the counts {counts}. Pass backward(loss, count=...) "
                "with the number of samples or tokens that this rank's loss is a mean over, or with 'sum'."
            )
        return float(counts[self._group.rank()]) / (sum(map(float, counts)) or 1.0)

    def _updated(self, latest: dict[str, list[Tensor]]) -> dict[str, _Average]:
        averages = dict(self._averages)
        for name, factors in latest.items():
            if not all(factor.numel() and factor.isfinite().all() for factor in factors):
                continue  # One bad batch must not spoil all later steps.
            old, updates = averages.get(name), 1
            if old and [factor.shape for factor in old.factors] == [factor.shape for factor in factors]:
                updates += old.updates
                rate = (1 - self._decay) / (1 - self._decay**updates)  # The weights then add up to 1 from the start.
                factors = [before.to(now).lerp(now, rate) for before, now in zip(old.factors, factors)]
            averages[name] = _Average(factors, updates, Kronecker(factors))
        return averages

    def _average_gradients(self, parameters: Parameters, ranks: int) -> None:
        if self._group is None or (
            self._wrapper is not None
            and self._wrapper.require_backward_grad_sync
            and self._wrapper.process_group is self._group
        ):
            return
        reached = set().union(*gather({name for name, p in parameters.items() if p.grad is not None}, self._group))
        for parameter in (parameter for name, parameter in parameters.items() if name in reached):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = gradient.copy_(sum_over_ranks(gradient.contiguous(), self._group)).div_(ranks)

    def _precondition(self, parameters: Parameters, averages: dict[str, _Average]) -> None:
        damping, steps, squared_lengths = _positive("damping", self.damping), [], []
        for name, parameter in parameters.items():
            if parameter.grad is not None and name in averages:
                parameter.grad = gradient = parameter.grad.to_dense()
                step = averages[name].block.solve(gradient.flatten(), damping)
                steps.append((gradient, step))
                squared_lengths.append((step * gradient.flatten()).sum().to(steps[0][1].device))
        shrink: Tensor | None = None
        if steps and self._kl_clip is not None:
            shrink = (torch.stack(squared_lengths).sum() / self._kl_clip).clamp(min=1).rsqrt()
        for gradient, step in steps:
            gradient.copy_((step if shrink is None else step * shrink.to(step.device)).view(gradient.shape))


def _positive(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def _read_count(loss: Tensor) -> float | str | None:
    """Return what the loss is a mean over, or "sum". A factor that was written out may be a count or a constant."""
    terms = read_terms(loss)
    if not any(term.divisors for term in terms):
        return "sum"
    means = ([divisor.value for divisor in term.divisors if not divisor.explicit] for term in terms)
    counts = {math.prod(mean) for mean in means if mean}
    return counts.pop() if len(counts) == 1 else None


@contextmanager
def _earlier_gradients_aside(parameters: Parameters) -> Iterator[None]:
    """Let `.grad` hold one pass alone, so that nothing is preconditioned twice."""
    earlier = {parameter: parameter.grad.clone() for parameter in parameters.values() if parameter.grad is not None}
    for parameter in earlier:
        parameter.grad.zero_()  # type: ignore[union-attr]
    try:
        yield
    except BaseException:
        for parameter in parameters.values():
            parameter.grad = earlier.get(parameter)
        raise
    for parameter, gradient in earlier.items():
        parameter.grad.add_(gradient)  # type: ignore[union-attr]
