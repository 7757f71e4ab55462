"""Handing a layer's node the weight gradient that was summed from per-sample ones, so that it skips that product.

The node still runs in autograd's one pass, so every hook and callback fires as it would.
"""

from typing import Any

import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.modes import OperatorMode
from curvext._engine.graph.ops import LiveOp
from curvext._engine.graph.vjps import matrix_operands
from curvext._engine.plan.plan import Use

aten = torch.ops.aten


class ReuseGradient(OperatorMode):
    """Active while one node runs. A call that it does not recognise is left to torch."""

    def __init__(self, op: LiveOp, slot: int, gradient: Tensor) -> None:
        self._gradient: Tensor | None = gradient.to(op.input(slot).dtype)
        if op.kind != kinds.CONVOLUTION:
            names = matrix_operands(op)[0]
            (other,) = names.keys() - {slot}
            self._activations, self._place = op.saved(names[other]).data_ptr(), int(other > slot)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        gradient = self._gradient
        if gradient is not None and func is aten.convolution_backward.default:
            self._gradient, (for_input, _, for_bias) = None, args[-1]
            inputs = func(*args[:-1], (True, False, False))[0] if for_input else None
            return inputs, gradient, args[0].sum([0, *range(2, args[0].ndim)]) if for_bias else None
        if gradient is not None and func is aten.mm.default:
            places = [place for place in (0, 1) if args[place].data_ptr() == self._activations]
            if len(places) == 1:  # For a weight that is stored transposed, torch computes the transposed product.
                self._gradient = None
                return gradient if places[0] == self._place else gradient.T
        return func(*args, **(kwargs or {}))


def can_supply(use: Use) -> bool:
    is_plain = use.op.kind in (kinds.CONVOLUTION, kinds.MM, kinds.RECURRENCE) or (
        use.op.kind == kinds.ADDMM and use.op.options["alpha"] == 1
    )
    return is_plain and use.rule is not None and use.rule.factored
