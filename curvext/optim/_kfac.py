"""The K-FAC preconditioner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curvext._engine import (
    Adder,
    FactorSum,
    Group,
    Parameters,
    Run,
    UnsupportedError,
    at_least_float32,
    feeding,
    fraction,
    gather,
    positive_integer,
    positive_number,
    require_scaler,
    scale_of,
    sum_over_ranks,
    trainable,
)
from curvext.extensions import KFAC, KFLR, EmpiricalKFAC
from curvext.optim._averages import Averages, Factors, restored
from curvext.optim._levels import Levels
from curvext.optim._losses import is_scaled, read_count
from curvext.optim._setup import extended_replica, require_state
from curvext.optim._solver import Solver

_STATE_VERSION = 2
_LARGEST_BLOCK = 256  # Entries of a weight. Up to here an exact block is affordable, and better than a pair.
_UPDATE_EVERY = 20
_FIXED_KL_CLIP = 0.03


class KFACPreconditioner:
    """Turns each parameter's gradient g into ν (K + damping·I)⁻¹g, with K the product of its running factors.

    Call `preconditioner.backward(loss)` in place of `loss.backward()`. The trust region is
    ν = min(1, √(kl_clip / Σ gᵀ(K + damping·I)⁻¹g)), with the sum over all parameters.

    Args:
        model: It is extended, unless it has been. Make the preconditioner before the first forward pass.
        damping: None follows the loss, and is shared out among the factors. A number is added exactly to each block.
            It may be changed between steps, as an attribute.
        decay: The weight of an update shrinks by this factor with each later one. 0 keeps only the latest.
        update_every: The number of steps for which factors and their inverses are reused. None is 20, with further
            updates after 1, 2, 4, 8 and 16 steps, while the curvature changes fast.
        kl_clip: The largest vᵀ(K + damping·I)v of a result v. A plain step of rate η changes the predictions by a
            Kullback-Leibler divergence of at most about η²·kl_clip/2. None switches the trust region off. `"auto"`
            follows the loss if the damping does, and is 0.03 otherwise.
        group: A process group whose ranks each hold a part of every batch. Their gradients and factors are combined.
            It defaults to the model's own group, if that is a `DistributedDataParallel`.
        curvature: Where the factors come from: an instance of `KFAC`, `KFLR` or `EmpiricalKFAC`. The default is `KFAC`,
            with `pairs=True` if a weight has more than 256 entries. With `join_bias=True`, a weight and its bias are
            solved for together.
        allow_coupling: As for `extract`. Batch norm in training mode needs it.
        scaler: The `GradScaler` of a mixed-precision loop. `.grad` is then left scaled, for `scaler.step`, and a step
            that overflows leaves the running factors as they were.
        mask: As for `KFAC`: the name of the model's argument that marks padding. It is for the default `curvature`.
        factor_damping: Each factor in K is shifted by this fraction of its largest eigenvalue. Beside a small fixed
            `damping`, that keeps steps stable where factors of low rank go stale. It is an attribute too.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        damping: float | None = None,
        decay: float = 0.8,
        update_every: int | None = None,
        kl_clip: float | Literal["auto"] | None = "auto",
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
        self.damping, self.factor_damping, self._decay = damping, factor_damping, fraction("decay", decay)
        self._dampings()
        self._kl_clip = kl_clip if kl_clip is None or kl_clip == "auto" else positive_number("kl_clip", kl_clip)
        self._update_every = None if update_every is None else positive_integer("update_every", update_every)
        self._model, self._group = extended_replica(self, model, group)
        pairs = any(p.ndim > 1 and p.numel() > _LARGEST_BLOCK for p in model.parameters())
        self._curvature = curvature or KFAC(mask=mask, pairs=pairs)
        self._allow_coupling, self._scaler = allow_coupling, scaler if scaler and scaler.is_enabled() else None
        self._wrapper = model if isinstance(model, DistributedDataParallel) else None
        self._steps = 0
        self._averages = Averages({}, {})
        self._levels: Levels | None = None  # While the damping follows the loss.
        self._solver: Solver | None = None
        self._solved_for: tuple = ()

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
        share, adapts = self._share(loss, count, scale), self._dampings()[0] is None
        is_update = self._is_due() or (adapts and self._levels is None)
        with _earlier_gradients_aside(parameters):
            latest, samples = self._backward(loss, share, parameters, is_update)
            with torch.no_grad():
                usable = self._usable(latest, parameters) if latest else {}
                averages = self._averages.updated(usable, self._decay) if usable else self._averages
                levels = self._levels_after(loss, share, scale, samples) if adapts else None
                self._precondition(parameters, averages, levels, scale, is_update)
        if usable is not None:  # An update that overflowed is not counted, so the next step makes up for it.
            self._steps, self._averages, self._levels = self._steps + 1, averages, levels

    def state_dict(self) -> dict[str, Any]:
        """Return the step count and the running averages, in a form that `torch.load(weights_only=True)` reads."""
        return {
            "version": _STATE_VERSION,
            "steps": self._steps,
            "factors": {name: list(factors) for name, factors in self._averages.factors.items()},
            "updates": dict(self._averages.updates),
            "levels": {} if self._levels is None else self._levels._asdict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict` of this or any earlier release. The constructor's arguments stay in force."""
        require_state(self, state, "factors", _STATE_VERSION)
        averages = restored(state, self._model)
        levels = Levels(**state["levels"]) if state.get("levels") else None  # Format 1 has none.
        self._steps, self._averages, self._levels, self._solver = int(state["steps"]), averages, levels, None

    def _dampings(self) -> tuple[float | None, float]:
        damping = None if self.damping is None else positive_number("damping", self.damping)
        return damping, fraction("factor_damping", self.factor_damping)

    def _is_due(self) -> bool:
        if self._update_every is not None:
            return self._steps % self._update_every == 0
        return self._steps % _UPDATE_EVERY == 0 or (self._steps < _UPDATE_EVERY and self._steps.bit_count() == 1)

    def _backward(
        self, loss: Tensor, share: float, parameters: Parameters, is_update: bool
    ) -> tuple[Factors, int | None]:
        """Fill `.grad`. For an update, return the factors and the number of samples, of all ranks."""
        # Gradients are averaged over the ranks, as DistributedDataParallel does, so each is scaled up beforehand.
        ranks = 1 if self._group is None else self._group.size()
        cotangent, latest, samples = torch.full_like(loss, ranks * share), {}, None
        if is_update:
            merger = _CountedSum(self._curvature, parameters, self._group)
            with feeding([merger], float(share > 0), self._allow_coupling, self._scaler):
                loss.backward(cotangent)
            latest = {name: factors for name, factors in merger.finish(ranks).items() if name in merger.reached}
            samples = sum(gather(merger.samples, self._group))
        else:
            loss.backward(cotangent)
        self._average_gradients(parameters, ranks)
        return latest, samples

    def _levels_after(self, loss: Tensor, share: float, scale: Tensor | None, samples: int | None) -> Levels:
        value = at_least_float32(loss.detach()).reshape(())
        if self._group is not None:
            value = sum_over_ranks(share * value if share else torch.zeros_like(value), self._group)
        levels = Levels.unknown(value) if self._levels is None else Levels(*(each.to(value) for each in self._levels))
        levels = levels.after(value if scale is None else value / scale)
        if samples is None:
            return levels
        return levels.at_update(self._steps, samples if isinstance(self._curvature, EmpiricalKFAC) else None)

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

    def _usable(self, latest: Factors, parameters: Parameters) -> Factors | None:
        """Return the finite factors, since one bad batch must not spoil all later steps, or None on overflow."""
        latest = {name: factors for name, factors in latest.items() if all(map(torch.numel, factors))}
        gradients = [p.grad.to_dense() for p in parameters.values() if p.grad is not None] if self._scaler else []
        finite = _all_true([[t.isfinite().all() for t in tensors] for tensors in (*latest.values(), gradients)])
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

    def _precondition(
        self, parameters: Parameters, averages: Averages, levels: Levels | None, scale: Tensor | None, is_update: bool
    ) -> None:
        solver = self._solver_for(parameters, averages, levels, is_update)
        automatic = _FIXED_KL_CLIP if levels is None else levels.kl_clip
        solver.precondition(automatic if isinstance(self._kl_clip, str) else self._kl_clip, scale)
        for parameter in parameters.values():
            if levels is not None and parameter not in solver.parameters and parameter.grad is not None:
                parameter.grad.div_(levels.scale.to(parameter.device))

    def _solver_for(self, parameters: Parameters, averages: Averages, levels: Levels | None, is_update: bool) -> Solver:
        """Return the solver of the last step, if nothing has changed that it depends on."""
        damping, factor_damping = self._dampings()
        is_factored = damping is None and not factor_damping
        layout = (damping is None, is_factored, [(id(p), p.device, p.dtype) for p in parameters.values()])
        solver, solved_for = self._solver, self._solved_for
        if solver is None or is_update or layout != solved_for[0]:
            factors = averages.factors
            if levels is not None and isinstance(self._curvature, EmpiricalKFAC):
                factors = {name: [first * levels.gain.to(first), *rest] for name, (first, *rest) in factors.items()}
            solver = Solver(self._model, parameters, factors, levels.damping if levels and is_factored else None)
            solved_for = ()
        if solved_for != (layout, damping, factor_damping):
            solver.damp(levels.damping if levels else damping or 0, factor_damping)
        self._solver, self._solved_for = solver, (layout, damping, factor_damping)
        return solver


class _CountedSum(FactorSum):
    samples = 0

    def request(self, run: Run, weight: float) -> Adder:
        self.samples += run.n
        return super().request(run, weight)


def _all_true(groups: Sequence[Sequence[Tensor]]) -> list[bool]:
    """Tell for each group of flags whether all are set, in one read."""
    flags = [flag for group in groups for flag in group]
    read = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else ())
    return [sum(next(read) for _ in group) == len(group) for group in groups]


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
