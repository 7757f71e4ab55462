"""The units of `fully_shard`: parameters that are gathered and freed together."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(model: nn.Module) -> bool:
    """Tell whether either kind of FSDP manages a part of the model."""
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    return any("_is_fsdp_managed_module" in vars(part) for part in model.modules())


def is_distributed(tensor: Tensor) -> bool:
    return "torch.distributed.tensor" in sys.modules and isinstance(tensor, dist.tensor.DTensor)  # type: ignore[attr-defined]


class Unit:
    """What one call of `fully_shard` manages."""

    def __init__(self, state: Any) -> None:
        self._state, self.modules, self.device = state, state._modules, state._device
        groups = getattr(state, "_fsdp_param_groups", None)  # Before torch 2.12 there is at most one.
        self._groups = list(filter(None, [state._fsdp_param_group]) if groups is None else groups)

    @property
    def is_gathered(self) -> bool:
        return all(group.is_unsharded for group in self._groups)

    @property
    def stays_gathered(self) -> bool:
        """Whether code outside its modules may rely on its parameters."""
        return not any(group._reshard_after_forward for group in self._groups)

    def parameters(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield each parameter as the user holds it, with what stands in for it: gathered, or on fewer ranks."""
        for parameter in (parameter for group in self._groups for parameter in group.fsdp_params):
            for name in "_unsharded_param", "_sharded_post_forward_param":
                yield parameter.sharded_param, getattr(parameter, name, None)

    def gather(self) -> None:
        """All ranks must call this, also those that hold the parameters already."""
        self.free()
        for group in self._groups:
            group.unshard()
            group.wait_for_unshard()

    def free(self) -> None:
        for group in self._groups:
            group._to_sharded()

    def start(self) -> None:
        """Do what the first forward pass would. The outermost unit must come first."""
        self._state._lazy_init()

    def forget_forward(self) -> None:
        """Do what the end of a backward pass would."""
        self.free()
        self._state._comm_ctx.post_forward_order.clear()
        for group in self._groups:
            group._post_forward_indices.clear()

    def without_prefetching(self) -> Any:
        return _replaced([(self._state, f"_states_to_{way}_prefetch", []) for way in ("forward", "backward")])

    def in_backward(self) -> Any:
        """Return a context in which FSDP's hooks take their work for done."""
        backward = type(self._state._training_state).PRE_BACKWARD
        changes = [(holder, "_training_state", backward) for holder in (self._state, *self._groups)]
        return _replaced([*changes, (self._state._state_ctx, "post_backward_final_callback_queued", True)])


@contextmanager
def _replaced(changes: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for holder, name, value in changes:
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield


def units_of(modules: Sequence[nn.Module]) -> list[Unit]:
    """Return the units, each before those inside it."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    kind = dist.fsdp.FSDPModule  # type: ignore[attr-defined]
    if not any(issubclass(each, kind) for each in set(map(type, modules))):
        return []
    states = {part._get_fsdp_state(): None for part in modules if isinstance(part, kind)}  # type: ignore[operator]
    return list(map(Unit, states))


def group_of(mesh: Any) -> Any:
    """Return a process group with all ranks of a device mesh."""
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else mesh._flatten().get_group()
