"""The extensions' results over a whole data set."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from curvext import extensions as ext
from curvext._data import Data, Reduction
from curvext._data.ranks import Group, gather
from curvext._engine.context import require_extensions
from curvext._engine.run import Extension
from curvext._errors import UnsupportedError
from curvext._merging.base import Merger, Parameters, feed_data, trainable
from curvext._merging.factors import FactorSum
from curvext._merging.samples import Concatenation
from curvext._merging.sums import ClippedSum, Deviations, Sum

_MERGERS: dict[tuple[type, ...], Callable[..., Merger]] = {
    (ext.DiagGGNExact, ext.DiagGGNMC, ext.DiagHessian): Sum,
    (ext.SumGradSquared,): partial(Sum, degree=2),
    (ext.ClippedGrad,): ClippedSum,
    (ext.Variance,): Deviations,
    (ext.BatchGrad, ext.BatchDiagGGNExact, ext.BatchDiagGGNMC, ext.BatchDiagHessian): Concatenation,
    (ext.BatchL2Grad,): partial(Concatenation, degree=2),
    (ext.SqrtGGNExact, ext.SqrtGGNMC): partial(Concatenation, degree=0.5, has_columns=True),
    (ext.KFAC, ext.KFLR, ext.EmpiricalKFAC): FactorSum,
}
_REFUSALS: dict[tuple[type, ...], str] = {
    (ext.BatchDotGrad,): "it pairs samples of different batches. Accumulate BatchGrad, and multiply those",
    (ext.KFRA,): "it averages over the whole batch at each layer, before the next. Use KFLR or KFAC",
    (ext.HMP, ext.GGNMP, ext.PCHMP): "it would keep the graph of every batch. Use curvext.operators",
}


def accumulate(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    data: Iterable[Any],
    *extensions: Extension,
    reduction: Reduction = None,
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
        *extensions: Any but `BatchDotGrad`, `KFRA`, `HMP`, `GGNMP` and `PCHMP`.
        reduction: As for `curvext.operators.Hessian`, where the loss does not show how batches combine.
        progress: Whether to show a progress bar.
        group: A process group whose ranks each hold a shard. All get the result for the shards in rank order.

    Returns:
        `{savefield: {parameter name: value}}` for the trainable parameters, in plain tensors, lists and dicts.
    """
    require_extensions(extensions)
    if not extensions:
        raise ValueError("accumulate needs at least one extension, such as Variance(), after `data`.")
    batches = Data(model, loss_fn, data, reduction=reduction, progress=progress, group=group)
    parameters = trainable(batches.model)
    mergers = {extension.savefield: _merger(extension, parameters, group) for extension in extensions}
    divisor = feed_data(batches, list(mergers.values()), "Accumulating")
    if again := {field: second for field, merger in mergers.items() if (second := merger.second_try(divisor))}:
        if any(gather(isinstance(data, Iterator), group)):
            raise TypeError(
                f"{next(iter(again.values())).extension!r} needs a count of all the data first, so it takes a second "
                "pass, but an iterator can be read once. Pass `list(data)` or a DataLoader."
            )
        mergers |= again
        feed_data(batches, list(again.values()), "Second pass")
    return {savefield: merger.finish(divisor) for savefield, merger in mergers.items()}


def _merger(extension: Extension, parameters: Parameters, group: Group) -> Merger:
    for kinds, make in _MERGERS.items():
        if isinstance(extension, kinds):
            return make(extension, parameters, group)
    reasons = (reason for kinds, reason in _REFUSALS.items() if isinstance(extension, kinds))
    reason = next(reasons, "it is not known how its batches combine. Use extract")
    raise UnsupportedError(f"{type(extension).__name__} cannot be accumulated over batches: {reason}.")
