"""The extensions' results over a whole data set."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from curvext._engine.base.parameters import trainable
from curvext._engine.base.ranks import Group, gather
from curvext._engine.drivers.datasets.feeding import feed_data
from curvext._engine.drivers.datasets.passes import Data
from curvext._engine.drivers.datasets.weights import LossReduction
from curvext._engine.run.context import require_extensions
from curvext._engine.run.extension import Extension


def accumulate(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    data: Iterable[Any],
    *extensions: Extension,
    params: Iterable[Tensor] | None = None,
    allow_coupling: bool = False,
    reduction: LossReduction = None,
    progress: bool = False,
    group: Group = None,
) -> dict[str, dict[str, Any]]:
    """Compute the extensions over all of `data`, as if it were one big batch.

    Statistics take constant memory. Per-sample results are joined in the order of the data, over which `subsampling`
    counts. `.grad`, buffers and the results on the parameters stay as they are.

    Args:
        model: Extended or not.
        loss_fn: `loss_fn(output, targets)` is a batch's scalar loss. A mean gives the mean over all the data.
        data: `(inputs, targets)` pairs. A dict reaches the model as `**inputs`, a tuple or list as `*inputs`.
            A mapping alone, as Hugging Face's batches are, stands for `(batch, None)`.
        *extensions: Any but those on pairs of samples, `KFRA`, `HMP`, `GGNMP` and `PCHMP`.
        params: The parameters to compute for. By default all that are trainable.
        allow_coupling: As for `extract`.
        reduction: As for `curvext.operators.Hessian`, where the loss does not show how batches combine.
        progress: Whether to show a progress bar.
        group: A process group whose ranks each hold a shard. All get the result for the shards in rank order.
            For a model under `fully_shard` it is that of its mesh, and sums in a parameter's shape stay sharded.

    Returns:
        `{savefield: {parameter name: value}}` for the trainable parameters, in plain tensors, lists and dicts.
    """
    require_extensions(extensions)
    if not extensions:
        raise ValueError("accumulate needs at least one extension, such as Variance(), after `data`.")
    batches = Data(model, loss_fn, data, reduction=reduction, progress=progress, group=group, takes_shards=True)
    group, parameters = batches.group, trainable(batches.model, params)
    mergers = {extension.savefield: extension._merger(parameters, group) for extension in extensions}
    divisor = feed_data(batches, list(mergers.values()), "Accumulating", allow_coupling)
    if again := {field: second for field, merger in mergers.items() if (second := merger.second_try(divisor))}:
        if any(gather(isinstance(data, Iterator), group)):
            raise TypeError(
                f"{next(iter(again.values())).extension!r} needs a count of all the data first, so it takes a second "
                "pass, but an iterator can be read once. Pass `list(data)` or a DataLoader."
            )
        mergers |= again
        feed_data(batches, list(again.values()), "Second pass", allow_coupling)
    return {savefield: merger.finish(divisor) for savefield, merger in mergers.items()}
