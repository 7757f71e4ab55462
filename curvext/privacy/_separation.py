"""Refusing all that can be seen to let one sample change another's gradient, or reach the model past the noise."""

from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from curvext._engine.run import Run
from curvext._errors import InputError, UnsupportedError
from curvext._plan.cut import Cut
from curvext._plan.explanation import assumptions
from curvext._plan.reading import STATE_THEM
from curvext._samples.flow import flow
from curvext._samples.inquiry import Check, Inquiry, still_hold
from curvext._samples.owners import NOBODY, Owners, along, merged
from curvext._torch.modules import BatchNorm

_separate: WeakKeyDictionary[Cut, list[Check]] = WeakKeyDictionary()  # Losses that passed, and what that rested on.


def require_no_side_channel(model: nn.Module, n: int) -> None:
    """Some layers use the batch without a gradient, so that the graph does not show it."""
    for name, module in model.named_modules():
        keeps_statistics = module.training and vars(module).get("track_running_stats")
        if isinstance(module, BatchNorm) and n > 1 and (module.training or module.running_mean is None):
            cause = "is a batch norm that mixes the samples. Use GroupNorm, or eval() with stored statistics"
        elif keeps_statistics:
            cause = "keeps running statistics of the data, which get no noise. Call eval() on it, or use GroupNorm"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            cause = "rescales the rows that the data looks up, without noise. Set its max_norm to None"
        else:
            continue
        raise UnsupportedError(f"Module '{name}' ({type(module).__name__}) {cause}.")


def require_one_loss_each(run: Run, count: int) -> None:
    run.plan.require_common_samples("A clipped gradient")
    if run.n and run.plan.doubts:
        raise UnsupportedError(
            "\n".join(["Privacy cannot rest on samples that are only assumed.", *assumptions(run.graph, run.plan)])
        )
    if count != run.n:
        raise InputError(
            f"There are {count} losses for the {run.n} samples that the model was given. Add up the terms of each "
            f"sample, such as its tokens, into one loss. If a sample is not one row of the input, {STATE_THEM}."
        )
    for op in (op for op in run.plan.uses if count > 1 and op.options.get("scale_grad_by_freq")):
        raise UnsupportedError(
            f"scale_grad_by_freq in {run.graph.locate(op)} divides by counts over the whole batch, so one sample "
            "changes the others' gradients. Turn it off."
        )
    checks = _separate.get(run.plan.cut)
    if count > 1 and (checks is None or not still_hold(checks, run.graph)):
        inquiry = Inquiry(run.graph)
        if not _each_reads_one_sample(run, inquiry):
            raise UnsupportedError(
                "The losses mix the samples: one of them depends on several samples' predictions, as with a "
                "contrastive or a balancing loss, so one sample could move the sum by more than max_norm. Compute "
                "each loss from its own sample alone."
            )
        _separate[run.plan.cut] = inquiry.checks


def _each_reads_one_sample(run: Run, inquiry: Inquiry) -> bool:
    """Follow each loss down to the predictions.

    The Hessian would not do: a balancing loss is linear in the predictions, with weights that all samples set.
    """
    plan = run.plan
    readers = {run.graph.roots[0]: along(1, 0, run.n)}
    for op, slots in plan.cut.steps:
        outputs = [readers.get(edge) for edge in op.outputs]
        slots = [slot for slot in slots if op.input(slot).op.has_data and 0 not in op.input(slot).shape]
        for slot, found in (flow(inquiry, op, outputs, slots, run.n) if any(outputs) else {}).items():
            edge = op.input(slot)
            if found is None or (joint := merged([found, readers.get(edge, found)])) is None:
                return False
            if joint.present:
                readers[edge] = joint
    read = (edge for edge in plan.cut.predictions if edge in readers and edge in plan.layout.owners)
    pairs = set().union(*(_pairs(readers[edge], plan.layout.owners[edge], run.n) for edge in read))
    return len(pairs) == len({loss for loss, _ in pairs})


def _pairs(losses: Owners, samples: Owners, n: int) -> set[tuple[int, int]]:
    """Return which loss reads which sample. The losses may come in any order."""
    codes = (losses.ids.astype(np.int64) * n + samples.ids)[(losses.ids != NOBODY) & (samples.ids != NOBODY)]
    return {divmod(code, n) for code in np.unique(codes).tolist()}
