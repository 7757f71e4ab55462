"""Handing a layer's node the weight gradient that was summed from per-sample ones, so that it skips that product.

The node still runs in autograd's one pass, so every hook and callback fires as it would.
"""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.modes import OperatorMode, operators_are_watched, pop_operator_mode, push_operator_mode
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.matmul import outruns_autograd
from curvext._engine.forms.outer import LONG_ROWS, Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange
from curvext._engine.forms.reductions.statistics import Total
from curvext._engine.graph.calls import Cotangents
from curvext._engine.graph.ops import LiveOp, Op
from curvext._engine.graph.recurrence import unrolled
from curvext._engine.graph.vjps import matrix_operands
from curvext._engine.plan.plan import Plan, Use
from curvext._engine.run.stages import Finished, SourcePass, Stages, Visit, Visits

aten = torch.ops.aten
_WORTH_SUPPLYING = 2**23  # Multiplications of a weight gradient that outweigh watching its node.


def reuse_gradient(stages: Stages, this: SourcePass) -> Stages:
    """A recurrent layer has been unrolled for its rule, so its fused kernel is spared the backward pass too."""
    call, graph = this.call, this.graph
    supplies = call.wants_gradients and not call.create_graph and not operators_are_watched()
    uses, recurrent = (
        this.plan.derived(_large_uses) if supplies else {},
        this.plan.derived(_recurrent_layers, lasts=True),
    )
    if this.is_swept or not (uses or recurrent):
        return stages
    totals: dict[int, Tensor] = {}  # By slot, for the operation at hand.

    def deliver(finished: Finished) -> None:
        indices, form, _ = finished
        if form is None or (use := uses.get(indices[0])) is None:
            stages.deliver(finished)
        elif (total := _add_with_total(this.accumulators[indices[0]], form)) is not None:
            total = total if call.scale is None else total * call.scale.to(total.device)
            totals[use.slot] = total.T if use.is_transposed else total

    def visit_and_supply(visit: Visit, op: Op, columns: Cotangents) -> None:
        visit(op, columns)
        live = graph[op]
        if op.kind == kinds.RECURRENCE and any(column is not None for column in columns):
            layer = unrolled(live, columns)
            slots = [
                s for s, edge in enumerate(op.inputs) if edge and (call.wants_gradients or s < layer.stack.first_weight)
            ]
            live.node.answer = {slot: totals[slot] if slot in totals else layer.pulled(slot)[0] for slot in slots}
            del live.unrolled  # type: ignore[attr-defined]
        elif totals:
            this.cleanup.enter_context(live.node.register_hook(lambda *_: pop_operator_mode()))
            push_operator_mode(ReuseGradient(live, *totals.popitem()))
        totals.clear()

    def visits(*arguments: Any) -> Visits:
        found = stages.visits(*arguments)
        return found | {
            op: partial(visit_and_supply, found[op]) for op in {*recurrent, *(use.op for use in uses.values())}
        }

    return Stages(stages.columns, visits, deliver)


def _large_uses(plan: Plan) -> dict[int, Use]:
    def work(use: Use) -> int:
        pixels = prod(use.op.shape[2:]) if use.op.kind == kinds.CONVOLUTION else 1
        return use.rows.size * pixels * prod(use.edge.shape) if use.rows and _can_supply(use) else 0

    return {index: use for index, use in plan.sole_uses.items() if work(use) >= _WORTH_SUPPLYING}


def _recurrent_layers(plan: Plan) -> list[Op]:
    return [op for op in plan.uses if op.kind == kinds.RECURRENCE]


def _add_with_total(accumulator: Accumulator, form: Form) -> Tensor | None:
    """Add the gradient's form, and return Σₙ gₙ if that comes cheaper than from autograd."""
    total = accumulator.reductions.get((Total, ())) or Total(accumulator)
    # Tensor cores multiply short rows again in less time than it takes to read their blocks.
    is_worth_reading = not form.is_quick_to_multiply or getattr(form, "positions", 0) >= LONG_ROWS
    accumulator.add(form, ColumnRange(), total if is_worth_reading and not total.users else None)
    if (
        total.value is None
        and isinstance(form, Outer)
        and outruns_autograd(form.inputs, form.n * form.positions * form.size)
    ):
        total.add_form(form, ColumnRange())
    return None if total.value is None else total.result()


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


def _can_supply(use: Use) -> bool:
    is_plain = use.op.kind in (kinds.CONVOLUTION, kinds.MM, kinds.RECURRENCE) or (
        use.op.kind == kinds.ADDMM and use.op.options["alpha"] == 1
    )
    return is_plain and use.rule is not None and use.rule.factored and not use.edge.dtype.is_complex
