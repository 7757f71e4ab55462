"""Sums of per-sample gradients whose weights depend on their norms."""

from collections.abc import Callable
from functools import cache, partial
from math import prod

import torch
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.state import is_tracing
from curvext._engine.curvature.sources import GRADIENT, SweptGradient
from curvext._engine.forms.kernels.memory import chunk_size
from curvext._engine.forms.reductions.clipping import HeldGradients, WeightedTotal
from curvext._engine.forms.reductions.statistics import Norms
from curvext._engine.run.run import Reader, Run


def clipped_sum(
    run: Run, weigh: Callable[[Tensor], Tensor], drops_zeros: bool = False, by_parameter: bool = False
) -> Reader:
    """Return the reader of Σₙ wₙ gₙ, where `weigh` gives the weights from the squared norms over all parameters.

    With `drops_zeros`, a sample of weight zero adds nothing even if its gradient is not finite. With `by_parameter`,
    `weigh` takes and gives a row for each parameter.
    """
    run.results_are_joint, count = True, len(run.parameters)

    def squares_of(read: Reader) -> Tensor:
        parts = [read(index) for index in range(count)]
        device = parts[0].device
        stacked = torch.stack([part if part.device == device else part.to(device) for part in parts])
        return stacked if by_parameter else stacked.sum(0)

    is_held = not run.graph.placement.is_sharded and not _would_undo_checkpoints(run)
    first = run.need(GRADIENT if is_held else SweptGradient(), Norms)
    measured = cache(partial(squares_of, first))
    weights = cache(lambda: weigh(measured()))

    @cache
    def drops() -> bool:
        """Masking all gradients takes longer than asking whether any needs it, unless few would stall a device."""
        if not drops_zeros:
            return False
        device = weights().device
        are_few = device.type != "cpu" and run.n * sum(p.numel() for p in run.parameters) <= chunk_size(device)
        return are_few or is_tracing() or not weights().all()

    def weights_of(index: int) -> Tensor:
        return weights()[index] if by_parameter else weights()

    if is_held:
        kept = run.need(GRADIENT, HeldGradients)
        return lambda index: kept(index).weighted_total(weights(), drops())
    if run.graph.placement.is_sharded:  # Both are sweeps, which no hook can change.
        return run.need(GRADIENT, WeightedTotal, weights_of, drops)
    norms, totals = run.need(GRADIENT, Norms), run.need(GRADIENT, WeightedTotal, weights_of, drops)
    run.may_refuse_late = True

    @cache
    def confirm() -> None:
        if (squares_of(norms) > 1.05 * measured() + 1e-4 * measured().nanmean()).any():
            raise UnsupportedError(
                "Under checkpointing the norms are measured before the backward pass, and that pass then gave larger "
                "gradients, so the clipped sum would not keep its bound. Remove the hook that changes gradients."
            )

    return lambda index: confirm() or totals(index)


def _would_undo_checkpoints(run: Run) -> bool:
    """Tell whether holding all gradients until the norms are known takes more than a checkpointed step does."""
    if not run.is_checkpointed or run.call.create_graph:
        return False
    held = sum(min(run.n * prod(use.edge.shape), 2 * prod(use.op.shape)) for use in run.plan.all_uses())
    activations = sum(prod(op.shape) for op, _ in run.plan.steps)
    return held > sum(parameter.numel() for parameter in run.parameters) + activations / 48
