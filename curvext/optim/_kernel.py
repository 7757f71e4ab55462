"""Gauss-Newton steps through the kernel."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from curvext._engine import (
    ALWAYS_FITS,
    Group,
    UnsupportedError,
    available_bytes,
    fraction,
    gather,
    non_negative_number,
    outside_inference,
    trainable,
    without_autocast,
)
from curvext.kronecker._decomposition import in_float64
from curvext.optim._rows import OutputRows
from curvext.optim._setup import extended_replica, require_state

_KERNELS_HELD = 3  # The kernel, its damped copy and the Cholesky factor.
_STATE_VERSION = 1
_LONGEST = 5  # The most that the default damping lets φ differ from momentum·φ_previous.
_ROUNDING = 5  # Entry (i, j) of a kernel is off by a few eps·√(KᵢᵢKⱼⱼ). This many keep it definite.


class KernelNaturalGradient:
    """Gauss-Newton steps, at a cost that is cubic in the number of outputs and linear in that of the parameters.

    `backward(outputs, residuals)` takes the place of `loss.backward()`. With J the Jacobian of all M entries of the
    outputs and r the residuals, it adds to `.grad`

    φ = argmin ‖Jφ − r‖² + M·damping·‖φ − momentum·φ_previous‖².

    It solves with the M × M kernel JJᵀ, in float64. Where rounding leaves that indefinite, the damping is raised.

    Args:
        model: It is extended, unless it has been. Make this object before the first forward pass.
        damping: A number, or None for a hundredth of the mean squared residual, which also bounds
            ‖φ − momentum·φ_previous‖ by 5. It may be changed between steps, as an attribute.
        momentum: In [0, 1). The share of the previous φ that is kept where J says nothing. It is an attribute too.
        centre: First take their mean from the rows of J and from r, as variational Monte Carlo needs. That is minSR,
            or SPRING with momentum.
        group: A process group whose ranks each hold some of the outputs. They share one kernel, and all get the same
            φ. It defaults to the model's own group, if that is a `DistributedDataParallel`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        damping: float | None = None,
        momentum: float = 0.0,
        centre: bool = False,
        group: Group = None,
    ) -> None:
        self.damping, self.momentum, self._centre = damping, momentum, centre
        self._settings()
        self._model, self._group = extended_replica(self, model, group)
        self._previous: dict[str, Tensor] = {}

    @outside_inference()
    def backward(self, outputs: Tensor | Sequence[Tensor], residuals: Tensor | Sequence[Tensor] | None = None) -> None:
        """Add φ to `.grad`. After an error, nothing has changed.

        Args:
            outputs: A tensor with a row for each sample, or a list of them, from calls of any sizes. A complex entry
                counts as two.
            residuals: What the step is to take from the outputs, in their form. By default the outputs themselves.
        """
        (damping, momentum), parameters = self._settings(), trainable(self._model)
        outputs, residuals = _paired(outputs, outputs if residuals is None else residuals)
        previous = self._previous if momentum else {}
        carried = {p: momentum * previous[name].to(p) for name, p in parameters.items() if name in previous}
        with torch.enable_grad(), without_autocast():
            rows = OutputRows([_real(output) for output in outputs], list(parameters.values()), self._group)
            if not rows.count:
                return
            _require_room(rows.count, outputs[0].device, self._group)
            kernel, image = rows.products(carried)
        residual = rows.joined(torch.cat([in_float64(_real(part.detach())).flatten().to(image) for part in residuals]))
        _require_finite(residual, kernel.sum() + image.sum())
        noise = _ROUNDING * max(map(_eps, parameters.values())) * math.sqrt(rows.count) * kernel.diagonal()
        means = self._means(outputs, rows, image)
        kernel = _centred(_centred(kernel, means).T, means)
        residual, image = _centred(residual, means), _centred(image, means)

        remainder = residual - image
        if damping is None:  # The step is at most ‖r‖ / 2√shift long.
            shift = torch.maximum(residual @ residual, remainder @ remainder) / (2 * _LONGEST) ** 2 + noise
        else:
            shift = torch.full_like(noise, rows.count * damping)
        with without_autocast():
            steps = rows.transposed_times(_centred(_solve(kernel, remainder, shift, noise), means))
        if not steps:
            raise ValueError(
                "`outputs` depend on no trainable parameter of the model. Check that nothing detaches them, and that "
                "they were not computed under no_grad()."
            )
        for parameter, part in carried.items():
            steps[parameter] = part + steps.get(parameter, 0)
        self._previous = {name: steps[p] for name, p in parameters.items() if p in steps}
        for parameter, step in steps.items():
            gradient = torch.empty_like(parameter).copy_(step)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.to_dense().add_(gradient)

    def state_dict(self) -> dict[str, Any]:
        """Return the previous φ, in a form that `torch.load(weights_only=True)` reads."""
        return {"version": _STATE_VERSION, "previous": dict(self._previous)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. The constructor's arguments stay in force."""
        require_state(self, state, "previous", _STATE_VERSION)
        parameters, previous = dict(self._model.named_parameters()), {}
        for name, step in state["previous"].items():
            if name not in parameters or step.shape != parameters[name].shape:
                raise ValueError(f"The model has no parameter {name} of the stored size. Load it into the same model.")
            previous[name] = step.to(parameters[name], copy=True)
        self._previous = previous

    def _settings(self) -> tuple[float | None, float]:
        damping = None if self.damping is None else non_negative_number("damping", self.damping)
        return damping, fraction("momentum", self.momentum)

    def _means(self, outputs: list[Tensor], rows: OutputRows, like: Tensor) -> Tensor | None:
        """Return unit columns `[M, 2]` that take the mean of the real parts, and that of the imaginary parts."""
        if not self._centre:
            return None
        kinds = torch.eye(2, dtype=like.dtype, device=like.device)
        flags = torch.cat([kinds[: 1 + output.is_complex()].repeat(output.numel(), 1) for output in outputs])
        return nn.functional.normalize(rows.joined(flags), dim=0)


def _solve(kernel: Tensor, residual: Tensor, shift: Tensor, noise: Tensor) -> Tensor:
    """Return (K + diag(shift))⁻¹r. Multiples of `noise` are added for as long as rounding outweighs the shift."""
    is_idle = kernel.diagonal() <= 0  # No parameter moves these outputs, so they have no part in the step.
    residual, shift = residual.masked_fill(is_idle, 0), shift.masked_fill(is_idle, 1)
    noise = torch.where(noise > 0, noise, noise.mean())
    while True:
        root, failed = torch.linalg.cholesky_ex(kernel.diagonal_scatter(kernel.diagonal() + shift))
        weights = torch.cholesky_solve(residual[:, None], root)[:, 0]
        # A semi-definite K keeps the left side below half the right. One that only just factors gives a wild step.
        if (failed == 0) & (weights.square() @ shift <= 2 * (weights @ residual)):
            return weights
        shift, noise = shift + noise, 4 * noise


def _centred(values: Tensor, means: Tensor | None) -> Tensor:
    return values if means is None else values - means @ (means.T @ values)


def _paired(outputs: Any, residuals: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return both as lists, with each residual complex where its output is."""
    outputs, residuals = _listed("outputs", outputs), _listed("residuals", residuals)
    shapes = [[list(part.shape) for part in parts] for parts in (outputs, residuals)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"residuals must have the shapes of outputs, {shapes[0]}, but have {shapes[1]}.")
    if not all(shapes[0]):
        raise ValueError("outputs need a row for each sample, but one is a scalar. Pass the residuals, not their loss.")
    if any(residual.is_complex() and not output.is_complex() for output, residual in zip(outputs, residuals)):
        raise ValueError("A real output has a complex residual. Pass its real part.")
    return outputs, [residual + 0j if output.is_complex() else residual for output, residual in zip(outputs, residuals)]


def _listed(name: str, parts: Any) -> list[Tensor]:
    listed = list(parts) if isinstance(parts, Sequence) else [parts]
    if not listed or not all(isinstance(part, Tensor) for part in listed):
        kinds = ", ".join(dict.fromkeys(type(part).__name__ for part in listed)) or "an empty list"
        raise TypeError(f"{name} must be a tensor or a list of tensors, but got {kinds}.")
    return listed


def _real(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def _eps(parameter: Tensor) -> float:
    """That of its part of the kernel."""
    return torch.finfo(torch.promote_types(parameter.dtype, torch.float32)).eps


def _require_room(count: int, device: torch.device, group: Group) -> None:
    size = _KERNELS_HELD * 8 * count**2
    if size > ALWAYS_FITS and size > (free := min(gather(available_bytes(device), group))):
        raise UnsupportedError(
            f"The kernel of {count:,} outputs would take {size / 1e9:,.1f} GB to solve with, and {free / 1e9:,.1f} GB "
            f"are free on {device}. Use fewer points in a step, or KFACPreconditioner."
        )


def _require_finite(residual: Tensor, products: Tensor) -> None:
    if not (products + residual @ residual).isfinite():
        culprit = "Jacobian" if (residual @ residual).isfinite() else "residuals"
        raise ValueError(f"There is NaN or infinity in the {culprit}. Check the data, or lower the learning rate.")
