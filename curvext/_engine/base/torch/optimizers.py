"""How a `GradScaler` talks to an optimizer."""

from torch.optim import Optimizer


def invite_scaler(optimizer: Optimizer) -> None:
    """Have a scaler show itself to `step`, and not unscale the gradients first."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def dismiss_scaler(optimizer: Optimizer) -> bool:
    """Inside `step`: tell whether a scaler called it, and remove what that left."""
    found = [vars(optimizer).pop(name, None) for name in ("found_inf", "grad_scale")]
    return found[0] is not None
