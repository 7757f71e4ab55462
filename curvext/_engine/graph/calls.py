"""Calling a node outside autograd's engine, so that the call leaves no mark."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.base.torch.functions import rehearse_backward
from curvext._engine.base.torch.modes import OperatorMode
from curvext._engine.graph.ops import LiveOp, Op

Cotangents = Sequence[Tensor | None]  # One per output of an operation, each `[V, *shape]`; None is zero.


class Communicates(UnsupportedError):
    """A `backward` talks to other ranks, which would have to call it equally often."""

    def __init__(self, op: Op) -> None:
        super().__init__(
            f"The autograd function {op} communicates with other ranks in its backward pass, as SyncBatchNorm does, "
            "so it mixes the samples and can run only once. Gradient statistics work with allow_coupling=True, if its "
            "own parameters are frozen. For anything else, use a layer that stays on its rank."
        )


def call_node(op: LiveOp, cotangents: Cotangents) -> Cotangents:
    """Run the node on one column, given without its leading axis. Return a gradient per slot."""
    op.gather()
    if op.is_foreign or op.in_python:
        return _call_foreign(op, cotangents)
    # The operation inside an in-place node hides its saved tensors, so they cannot be made to last.
    if op.kind == kinds.IN_PLACE_ON_VIEW:
        with KeepRecomputed():
            gradients = op.node(*cotangents)
    else:
        gradients = op.node(*cotangents)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def with_all_gradients(work: Callable[[], None]) -> None:
    """Within a pass that has `inputs=`, a node gives None for what leads to none of them. So nest a plain one."""
    leaf = torch.empty(0, device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: work())
    leaf.backward(leaf.detach())


def _call_foreign(op: LiveOp, cotangents: Cotangents) -> Cotangents:
    """For an output that nothing reads, autograd passes None or zeros, by a flag that cannot be read. So try in turn.

    An output that is no tensor always gets None, and looks like a single number.
    """

    def filled(outputs: Collection[int]) -> list[Tensor | None]:
        given = {i: c for i, c in enumerate(cotangents) if c is not None and i in op.read}
        zeros = {i: torch.zeros(op.shapes[i], dtype=op.dtypes[i], device=op.device) for i in outputs if i not in given}
        return [given.get(i, zeros.get(i)) for i in range(len(op.shapes))]

    everything = range(len(op.shapes))
    if op.in_python and len(op.read) < len(everything):
        for outputs in op.read, {i for i in everything if i in op.read or op.shapes[i]}:
            with suppress(TypeError, AttributeError, RuntimeError, AssertionError):  # A refusal comes again below.
                return _rehearse(op, filled(outputs))
    return _rehearse(op, filled(everything))


def _rehearse(op: LiveOp, cotangents: Cotangents) -> Cotangents:
    accelerators = [] if op.device.type == "cpu" else [op.device]
    with (
        torch.random.fork_rng(accelerators, device_type=op.device.type),
        _NoNestedBackward(op),
        _NoCommunication(op) if dist.is_available() and dist.is_initialized() else nullcontext(),
        nullcontext() if op.in_python else KeepRecomputed(),
    ):
        if op.in_python:
            return rehearse_backward(op.node, cotangents)
        gradients = op.node(*(cotangent.clone() for cotangent in cotangents if cotangent is not None))
    return gradients if isinstance(gradients, tuple) else (gradients,)


class _NoNestedBackward(TorchFunctionMode):
    """Stops a function that runs a backward pass of its own, before that changes a `.grad`."""

    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise UnsupportedError(
                f"The autograd function {self.op} calls backward() itself, which hides its parameters from the "
                "graph. Use checkpoint(..., use_reentrant=False), or pass the parameters to the function and "
                "return their gradients."
            )
        return func(*args, **(kwargs or {}))


class _NoCommunication(OperatorMode):
    """Stops a collective before it is sent."""

    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if "c10d" in func.namespace:
            raise Communicates(self.op)
        return func(*args, **(kwargs or {}))
