"""Refusing all that can be seen to let one sample change another's gradient, or reach the model past the noise."""

from collections.abc import Sequence

from torch import nn

from curvext._engine import (
    STATE_THEM,
    BatchNorm,
    InputError,
    Run,
    UnsupportedError,
    assumption_lines,
    buffer_table,
    each_loss_reads_one_sample,
    modules_of,
)

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class MixedLosses(UnsupportedError):
    """A loss reads the predictions of several samples."""


def require_no_side_channel(model: nn.Module, n: int, modules: Sequence[nn.Module] = ()) -> None:
    """Name the layers of torch that are known to use the batch without a gradient."""
    for module in modules or modules_of([model]):
        if not (buffer_table(module) or isinstance(module, _EMBEDDINGS)):  # A norm has entries even for no buffers.
            continue
        keeps_statistics = module.training and vars(module).get("track_running_stats")
        if isinstance(module, BatchNorm) and n > 1 and (module.training or module.running_mean is None):
            cause = "is a batch norm that mixes the samples. Use GroupNorm, or eval() with stored statistics"
        elif keeps_statistics:
            cause = "keeps running statistics of the data, which get no noise. Call eval() on it, or use GroupNorm"
        elif isinstance(module, _EMBEDDINGS) and module.max_norm is not None:
            cause = "rescales the rows that the data looks up, without noise. Set its max_norm to None"
        else:
            continue
        name = next(name for name, part in model.named_modules() if part is module)
        raise UnsupportedError(f"Module '{name}' ({type(module).__name__}) {cause}.")


def require_one_loss_each(run: Run, count: int) -> None:
    run.plan.require_common_samples("A clipped gradient")
    if run.n and run.plan.assumptions:
        raise UnsupportedError(
            "\n".join(["Privacy cannot rest on samples that are only assumed.", *assumption_lines(run.graph, run.plan)])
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
    if count > 1 and not each_loss_reads_one_sample(run.graph, run.plan):
        raise MixedLosses(
            "The losses mix the samples: one of them depends on several samples' predictions, as with a "
            "contrastive or a balancing loss, so one sample could move the sum by more than max_norm. Compute "
            "each loss from its own sample alone."
        )
