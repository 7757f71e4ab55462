"""Seeing whether a sample reaches another in the backward pass alone.

A hook, an autograd function or a straight-through estimator can scale gradients by a statistic of the batch, and leave
all outputs as they are. So the call is made again with its graph, and the unchanged samples' gradients must stay.
"""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from curvext._engine import (
    GRADIENT,
    Dropout,
    Norms,
    Reader,
    Run,
    UnsupportedError,
    afresh,
    compute,
    samples,
    tensors_in,
)
from curvext.privacy._changes import Changes, Holder, changed, without_first_half
from curvext.privacy._rerun import Rerun, WithoutDropout
from curvext.privacy._snapshot import Snapshot


def require_gradients_apart(
    rerun: Rerun, holders: Sequence[Holder], n: int, start: Snapshot, read: Sequence[int], is_half: bool
) -> None:
    def norms(changes: Changes) -> tuple[Tensor, bytes | None] | None:
        start.restore()
        return _squared_norms(rerun, changes, holders, n, read)

    if (plain := norms({})) is None:
        return
    (before, draws), even = plain, np.arange(n) % 2 == 0
    # Each trial has its changes, and the places of the unchanged samples before and after.
    trials = [
        (changed(holders, n, even, is_huge=True), slice(1, None, 2), slice(1, None, 2)),
        (changed(holders, n, ~even, is_huge=False), slice(0, None, 2), slice(0, None, 2)),
    ]
    if draws is None:
        cut, count = without_first_half(holders, n)
        trials.append((cut, slice(count, None), slice(None)))
    for changes, old, new in trials:
        after = norms(changes) if changes else None
        if after and after[1] == draws and _differ(before[:, old], after[0][:, new], 0.3 if is_half else 0.02):
            raise UnsupportedError(
                f"In {type(rerun.module).__name__} a sample's gradient depends on other samples, though its result "
                "does not. A hook, an autograd function or a detached factor that scales gradients by a statistic "
                "of the batch, or by its size, does that. Compute it for each sample on its own, or use pieces of one "
                "sample."
            )


def _squared_norms(
    rerun: Rerun, changes: Changes, holders: Sequence[Holder], n: int, read: Sequence[int]
) -> tuple[Tensor, bytes | None] | None:
    """Return `[parameters, N]` and the random state, or None if the model does not take the changes."""
    found: dict[int, Tensor] = {}

    def ask(run: Run) -> Reader:
        norms = run.need(GRADIENT, Norms)
        return lambda index: found.setdefault(index, norms(index))

    given = set(map(id, tensors_in((rerun.args, rerun.kwargs))))
    first = next((holder for holder in holders if holder.defines and id(holder.tensor) in given), None)
    for part in rerun.module.modules():  # This holds inside checkpoints too. The snapshot undoes it.
        part.training &= not isinstance(part, Dropout)
    try:
        args, kwargs, copies = rerun.arguments(changes)
        with afresh(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            with WithoutDropout(), _stated(copies, first, n):
                output, draws = rerun.call(args, kwargs)
            # A loss that is the same function of every entry needs no knowledge of who owns which.
            loss = sum((tensors_in(output)[place].float() + 0.5).square().sum() for place in read)
            compute(loss, None, list(rerun.module.parameters()), ask)  # type: ignore[arg-type]
        return torch.stack([found[index].cpu() for index in sorted(found)]), draws
    except Exception:
        return None


def _stated(copies: Changes, holder: Holder | None, n: int) -> AbstractContextManager:
    """Say what the samples are, unless they are rows."""
    if holder is None or holder.axis(n) is not None:
        return nullcontext()
    tensor, leading = copies[id(holder.tensor)], max(holder.owners.axes, default=0) + 1
    ids = holder.owners.tensor(tensor.device)
    return samples(tensor, ids.view(ids.shape[:leading]).expand(tensor.shape[:leading]), count=n)


def _differ(old: Tensor, new: Tensor, tolerance: float) -> bool:
    if old.shape != new.shape or not (old.isfinite().all() and new.isfinite().all()):
        return False
    old, new = old.sum(1), new.sum(1)
    return bool(((new - old).abs() > tolerance * (old + 1e-3 * old.sum())).any())
