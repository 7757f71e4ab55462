"""The K-FAC preconditioner."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curvext._engine.base.arguments import fraction, positive_integer, positive_number
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.parameters import biases_of, trainable
from curvext._engine.base.ranks import Group, gather, sum_over_ranks
from curvext._engine.drivers.datasets.feeding import feeding
from curvext._engine.run.context import require_scaler, scale_of
from curvext._engine.run.factor_sums import FactorSum
from curvext._engine.run.merging import Parameters
from curvext.extensions import KFAC, KFLR, EmpiricalKFAC
from curvext.optim import _blocks as blocks
from curvext.optim._losses import is_scaled, read_count
from curvext.optim._setup import extended_replica, require_state

_STATE_VERSION = 1
_LARGEST_BLOCK = 1024  # Entries of a weight. Up to here an exact block is affordable, and better than a pair.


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
        curvature: Where the factors come from: an instance of `KFAC`, `KFLR` or `EmpiricalKFAC`. The default is `KFAC`,
            with `pairs=True` if a weight has more than 1,024 entries. With `join_bias=True`, a weight and its bias are
            solved for together.
        allow_coupling: As for `extract`. Batch norm in training mode needs it.
        scaler: The `GradScaler` of a mixed-precision loop. `.grad` is then left scaled, for `scaler.step`, and a step
            that overflows leaves the running factors as they were.
        mask: As for `KFAC`: the name of the model's argument that marks padding. It is for the default `curvature`.
        factor_damping: Each factor in K is shifted by this fraction of its largest eigenvalue. That keeps steps stable
            where factors of low rank go stale, as in physics-informed nets. It is an attribute, like `damping`.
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
        scaler: torch.amp.GradScaler | None = None,
        mask: str | None = None,
        factor_damping: float = 0.0,
    ) -> None:
        if not isinstance(curvature, KFAC | KFLR | EmpiricalKFAC | None):
            raise TypeError(f"curvature must be an instance of KFAC, KFLR or EmpiricalKFAC, not {curvature!r}.")
        if curvature is not None and mask is not None:
            raise ValueError(f"mask is for the default curvature. Pass {type(curvature).__name__}(mask=...) instead.")
        require_scaler(scaler)
        self.damping = positive_number("damping", damping)
        self.factor_damping = fraction("factor_damping", factor_damping)
        self._kl_clip = None if kl_clip is None else positive_number("kl_clip", kl_clip)
        self._decay, self._update_every = fraction("decay", decay), positive_integer("update_every", update_every)
        self._model, self._group = extended_replica(self, model, group)
        pairs = any(p.ndim > 1 and p.numel() > _LARGEST_BLOCK for p in model.parameters())
        self._curvature = curvature or KFAC(mask=mask, pairs=pairs)
        self._allow_coupling, self._scaler = allow_coupling, scaler if scaler and scaler.is_enabled() else None
        self._wrapper = model if isinstance(model, DistributedDataParallel) else None
        self._steps = 0
        self._averages: dict[str, blocks.Average] = {}

    def backward(self, loss: Tensor, *, count: float | Literal["sum"] | None = None) -> None:
        """Add the preconditioned gradient of a scalar loss to `.grad`. After an error, nothing has changed.

        Args:
            loss: Of the model's latest forward pass. With a `scaler`, it is scaled here unless it has been.
            count: With a group, what this rank's loss is a mean over, or `"sum"`. It is read from a loss that ends
                in one mean or in a plain sum.
        """
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("The loss must be a scalar tensor. Reduce it by a mean or a sum.")
        if self._scaler and not is_scaled(loss, self._scaler):
            loss = self._scaler.scale(loss)
        parameters, scale = trainable(self._model), scale_of(self._scaler, loss.device)
        # Gradients are averaged over the ranks, as DistributedDataParallel does, so each is scaled up beforehand.
        ranks = 1 if self._group is None else self._group.size()
        cotangent = torch.full_like(loss, ranks * (share := self._share(loss, count, scale)))
        with _earlier_gradients_aside(parameters):
            latest: dict[str, list[Tensor]] = {}
            if self._steps % self._update_every:
                loss.backward(cotangent)
            else:
                merger = FactorSum(self._curvature, parameters, self._group)
                with feeding([merger], float(share > 0), self._allow_coupling, self._scaler):
                    loss.backward(cotangent)
                latest = {name: factors for name, factors in merger.finish(ranks).items() if name in merger.reached}
            with torch.no_grad():
                self._average_gradients(parameters, ranks)
                usable = self._usable(latest, parameters) if latest else {}
                averages = blocks.updated(self._averages, usable or {}, self._decay)
                self._precondition(parameters, averages, scale)
        # An update that overflowed is not counted, so the next step makes up for it.
        self._steps, self._averages = self._steps + (usable is not None), averages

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
        require_state(self, state, "factors", _STATE_VERSION)
        parameters, running = dict(self._model.named_parameters()), {}
        for name, factors in state["factors"].items():
            if name not in parameters or not blocks.fits(factors, parameters[name]):
                raise ValueError(f"The model has no parameter {name} of the stored size. Load it into the same model.")
            dtype = torch.promote_types(parameters[name].dtype, torch.float32)
            factors = [factor.to(parameters[name].device, dtype, copy=True) for factor in factors]
            running[name] = factors, int(state["updates"][name])
        self._steps, self._averages = int(state["steps"]), blocks.decomposed(running)

    def _share(self, loss: Tensor, count: float | str | None, scale: Tensor | None) -> float:
        """Return the factor of this rank's loss in the loss of the whole batch."""
        if self._group is None:
            return 1.0
        counts: list[Any] = gather(read_count(loss, scale) if count is None else count, self._group)
        if all(each == "sum" for each in counts):
            return 1.0
        if not all(not isinstance(each, str | None) and 0 <= each < math.inf for each in counts):
            raise UnsupportedError(
                f"Cannot tell how the ranks' losses combine, from the counts {counts}. Pass backward(loss, count=...) "
                "with the number of samples or tokens that this rank's loss is a mean over, or with 'sum'."
            )
        return float(counts[self._group.rank()]) / (sum(map(float, counts)) or 1.0)

    def _usable(self, latest: dict[str, list[Tensor]], parameters: Parameters) -> dict[str, list[Tensor]] | None:
        """Return the finite factors, since one bad batch must not spoil all later steps, or None on overflow."""
        latest = {name: factors for name, factors in latest.items() if all(map(torch.numel, factors))}
        gradients = [p.grad.to_dense() for p in parameters.values() if p.grad is not None] if self._scaler else []
        finite = blocks.all_true([[t.isfinite().all() for t in tensors] for tensors in (*latest.values(), gradients)])
        if self._scaler and not all(finite):
            return None
        return {name: factors for (name, factors), is_finite in zip(latest.items(), finite) if is_finite}

    def _average_gradients(self, parameters: Parameters, ranks: int) -> None:
        if self._group is None or (
            self._wrapper is not None
            and self._wrapper.require_forward_param_sync  # Whether its last forward pass was outside `no_sync`.
            and self._wrapper.process_group is self._group
        ):
            return
        reached = set().union(*gather({name for name, p in parameters.items() if p.grad is not None}, self._group))
        for parameter in (parameter for name, parameter in parameters.items() if name in reached):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            parameter.grad = gradient.copy_(sum_over_ranks(gradient.contiguous(), self._group)).div_(ranks)

    def _precondition(self, parameters: Parameters, averages: dict[str, blocks.Average], scale: Tensor | None) -> None:
        damping, biases = positive_number("damping", self.damping), dict(biases_of(self._model))
        factor_damping = fraction("factor_damping", self.factor_damping)
        gradients: dict[Tensor, Tensor] = {}
        for name, parameter in parameters.items():
            if parameter.grad is not None and name in averages:
                parameter.grad = gradient = parameter.grad.to_dense()
                gradients[parameter] = gradient if scale is None else gradient / scale.to(gradient.device)
        steps: dict[Tensor, Tensor] = {}
        # Weights come first, since a block that they share with their bias serves that too.
        for name, parameter in sorted(parameters.items(), key=lambda item: item[1] not in biases):
            if parameter in gradients and parameter not in steps:
                bias = biases.get(parameter, parameter)
                of_bias = None if bias is parameter else gradients.get(bias)
                steps[parameter], border = blocks.solve(
                    averages[name], gradients[parameter], of_bias, damping, factor_damping
                )
                if border is not None and of_bias is not None:
                    steps[bias] = border
        factor = scale
        if steps and self._kl_clip is not None:
            lengths = [(step * gradients[parameter]).sum() for parameter, step in steps.items()]
            shrink = (
                (torch.stack([x.to(lengths[0].device) for x in lengths]).sum() / self._kl_clip).clamp(min=1).rsqrt()
            )
            factor = shrink if scale is None else shrink * scale.to(shrink.device)
        for parameter, step in steps.items():
            parameter.grad.copy_(step if factor is None else step * factor.to(step.device))  # type: ignore[union-attr]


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
