"""What the natural gradients ask of their model and of a stored state."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from curvext._engine import Group, extend, replica


def extended_replica(owner: object, model: nn.Module, group: Group) -> tuple[nn.Module, Group]:
    """Extend this rank's model, and return it with the group: the one given, or else that of its wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{type(owner).__name__} takes the model itself, not a {type(model).__name__}.")
    if group is None and isinstance(model, DistributedDataParallel):
        group = model.process_group
    return extend(replica(model)), group


def require_state(owner: object, state: Any, key: str, newest: int) -> None:
    """Refuse what is no state of the owner, which `key` tells, or is of a format that it does not know."""
    is_versioned = isinstance(state, Mapping) and "version" in state
    if is_versioned and state["version"] not in range(1, newest + 1):
        raise ValueError(
            f"The state has format version {state['version']!r}, and this release reads up to {newest}. "
            "Upgrade curvext."
        )
    if not is_versioned or key not in state:
        raise ValueError(f"This is no state of a {type(owner).__name__}. Pass what its state_dict() returned.")
