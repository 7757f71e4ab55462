"""Adam, without the noise's share of its second moment."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from curvext._engine import UnsupportedError


class CorrectedAdam(Optimizer):
    """AdamW for private gradients: θ ← θ − lr · m / (√max(v − s², floor · s²) + eps).

    m and v are Adam's moments. Noise of deviation s adds s² to v, and where that outweighs the gradients, Adam is only
    SGD with momentum. A `PrivacyEngine` tells this optimizer each step's s, and s² is averaged over the steps as v is.
    It reads nothing but the private gradients, so it costs no privacy. Without noise it is AdamW.

    Args:
        params: As for `torch.optim.AdamW`.
        lr: A step is up to 1 / √floor times as long as Adam's, so begin with a smaller rate.
        betas: As for `torch.optim.AdamW`.
        eps: As for `torch.optim.AdamW`.
        weight_decay: Decoupled, as in `torch.optim.AdamW`.
        floor: The least second moment, as a share of the noise's.

    Attributes:
        noise_deviation: s for the next step, which the engine sets.
    """

    noise_deviation: float | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        floor: float = 0.1,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0):
            raise ValueError(f"lr, eps and weight_decay must be at least 0, not {lr}, {eps} and {weight_decay}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers that are at least 0 and below 1, not {betas}.")
        if not floor > 0:
            raise ValueError(f"floor must be above 0, not {floor}: the corrected moment is often negative.")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "floor": floor})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return what `closure` returns."""
        if self.noise_deviation is None:
            raise UnsupportedError(
                "CorrectedAdam needs the size of the noise. Give it to a PrivacyEngine before its first step, or use "
                "torch.optim.AdamW."
            )
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, self.noise_deviation**2, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, gradient: Tensor, noise: float, group: dict[str, Any]) -> None:
        state, (first, second) = self.state[parameter], group["betas"]
        if not state:
            state.update(step=0, noise=0.0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        state["step"] += 1
        state["noise"] = second * state["noise"] + (1 - second) * noise
        tensors = parameter, gradient, state["exp_avg"], state["exp_avg_sq"]
        parameter, gradient, mean, square = (torch.view_as_real(t) if t.is_complex() else t for t in tensors)
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient.square(), 1 - second)

        corrected = (square - state["noise"]).clamp_(min=group["floor"] * state["noise"])
        scale = corrected.div_(1 - second ** state["step"]).sqrt_().add_(group["eps"])
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.addcdiv_(mean, scale, value=-group["lr"] / (1 - first ** state["step"]))
