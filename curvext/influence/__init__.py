"""Which training samples a prediction rests on: inner products of gradients, through the inverse curvature."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from curvext._engine.base.ranks import Group, gather
from curvext._engine.drivers.datasets.batch import evaluation_mode
from curvext._engine.drivers.datasets.merging import Parameters, feed_data, trainable
from curvext._engine.drivers.datasets.passes import Data
from curvext._engine.drivers.datasets.weights import LossReduction
from curvext.influence._batches import Batches
from curvext.influence._queries import Queries
from curvext.influence._training import Products, SelfProducts
from curvext.kronecker._inverse import Inverse

__all__ = ["scores", "self_scores"]

_Data = partial(Data, takes_shards=True, weighs_alone=True)


def scores(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    train: Iterable[Any],
    queries: Iterable[Any],
    *,
    curvature: Mapping[str, Any] | None = None,
    damping: float = 0.0,
    params: Iterable[Tensor] | None = None,
    max_queries: int | None = None,
    allow_coupling: bool = False,
    reduction: LossReduction = None,
    progress: bool = False,
    group: Group = None,
) -> Tensor:
    """Compute g_qᵀ(K + damping·I)⁻¹gₙ for each query q and each training sample n.

    Each g is a sample's gradient of the summed loss: a mean is multiplied by its count. A positive score says that
    more weight on the training sample would lower the query's loss. No training sample's gradient is stored.

    Args:
        model: Extended or not. It runs in evaluation mode. Its mode, `.grad`, buffers and results stay as they are.
        loss_fn: As for `accumulate`.
        train: Batches, as for `accumulate`. They are read once for each group of queries.
        queries: Batches, read once. They are taken in as many groups as their gradients need to fit in memory.
        curvature: K, as a block for each parameter's name: the result of `ekfac`, `Kronecker` blocks, or lists of
            factors. By default the identity.
        damping: Added to the diagonal of K.
        params: The parameters that count. By default all that are trainable.
        max_queries: The most queries in one group. By default their gradients take up to a third of the free memory.
        allow_coupling: As for `extract`.
        reduction: As for `accumulate`.
        progress: Whether to show progress bars.
        group: A process group whose ranks each hold a shard of `train`, and all the queries. All get the scores of
            the shards in rank order.

    Returns:
        `[Q, N]`, in the order of the batches, on the model's device, in at least float32.
    """
    read = partial(_Data, model, loss_fn, reduction=reduction, progress=progress)
    training = read(batches := Batches(train, "train"), group=group)
    parameters = trainable(training.model, params)
    inverse = _inverse(training, parameters, curvature, damping)
    asked = Queries(Batches(queries, "queries"), inverse, max_queries, training.group)
    found: list[tuple[list[int], Tensor]] = []
    with evaluation_mode(training.model):
        while not asked.are_done:
            feed_data(read(asked), [asked], "Queries", allow_coupling)
            places, directions = asked.take()
            if not asked.are_done and not found:
                _require_another_pass(train, len(places), training.group)
                batches.is_checked = True
            products = Products(parameters, directions, training.group)
            feed_data(training, [products], "Scoring", allow_coupling)
            batches.require_same_as_before(training.group)
            found.append((places, products.joined()))
            del directions, products  # The next group takes their room.
    result = found[0][1].new_zeros(asked.count, len(found[0][1]))
    for places, columns in found:
        result[places] = columns.T
    return result


def self_scores(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    train: Iterable[Any],
    *,
    curvature: Mapping[str, Any] | None = None,
    damping: float = 0.0,
    params: Iterable[Tensor] | None = None,
    allow_coupling: bool = False,
    reduction: LossReduction = None,
    progress: bool = False,
    group: Group = None,
) -> Tensor:
    """Compute gₙᵀ(K + damping·I)⁻¹gₙ for each training sample, in one pass. The arguments are those of `scores`.

    Returns:
        `[N]`, the diagonal of `scores(model, loss_fn, train, train)`.
    """
    training = _Data(model, loss_fn, Batches(train, "train"), reduction=reduction, progress=progress, group=group)
    parameters = trainable(training.model, params)
    products = SelfProducts(_inverse(training, parameters, curvature, damping), training.group)
    with evaluation_mode(training.model):
        feed_data(training, [products], "Scoring", allow_coupling)
    return products.joined()


def _inverse(data: Data, parameters: Parameters, curvature: Mapping[str, Any] | None, damping: float) -> Inverse:
    return Inverse(data.model, parameters, curvature, damping, data.device if data.lockstep else None)


def _require_another_pass(train: Iterable[Any], fitting: int, group: Group) -> None:
    if any(gather(isinstance(train, Iterator), group)):
        raise TypeError(
            f"The queries go in groups of {fitting}, and each group reads `train`, but an iterator can be read once. "
            "Pass a list or a DataLoader, or fewer queries."
        )
