"""Exact scores, from a pass over the training set."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from curvext._engine import Data, Group, LossReduction, evaluation_mode, feed_data, gather, replica, trainable
from curvext.influence._batches import Batches, LossFunction, for_queries, read
from curvext.influence._queries import Queries
from curvext.influence._tokens import ByToken, token_products
from curvext.influence._training import Products, SelfProducts
from curvext.kronecker._inverse import Damping, Inverse


@overload
def scores(*arguments: Any, per_token: Literal[False] = ..., **options: Any) -> Tensor: ...


@overload
def scores(*arguments: Any, per_token: Literal[True], **options: Any) -> list[Tensor]: ...


def scores(  # type: ignore[misc]
    model: nn.Module,
    loss_fn: LossFunction,
    train: Iterable[Any],
    queries: Iterable[Any],
    *,
    curvature: Mapping[str, Any] | None = None,
    damping: Damping = 0.0,
    params: Iterable[Tensor] | None = None,
    query_loss_fn: LossFunction | None = None,
    query_reduction: LossReduction = None,
    per_token: bool = False,
    max_queries: int | None = None,
    allow_coupling: bool = False,
    reduction: LossReduction = None,
    progress: bool = False,
    group: Group = None,
) -> Tensor | list[Tensor]:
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
        damping: Added to the diagonal of K. `"auto"` is a tenth of each block's mean eigenvalue.
        params: The parameters that count. By default all that are trainable.
        query_loss_fn: Another function for the queries' gradients, such as a negative margin.
        query_reduction: As `reduction`, for that function.
        per_token: Split each score among the training sample's tokens, over the layers that see tokens.
        max_queries: The most queries in one group. By default their gradients take up to a third of the free memory.
        allow_coupling: As for `extract`.
        reduction: As for `accumulate`.
        progress: Whether to show progress bars.
        group: A process group whose ranks each hold a shard of `train`, and all the queries. All get the scores of
            the shards in rank order.

    Returns:
        `[Q, N]`, in the order of the batches, on the model's device, in at least float32. With `per_token`, a list of N
        tensors `[Q, T]`, where T is the second axis of that batch's `input_ids`, or else of its first input.
    """
    batches, scored = Batches(train, "train"), ByToken(replica(model)) if per_token else model
    training = read(scored, loss_fn, batches, reduction=reduction, progress=progress, group=group)
    plain = replica(model) if per_token else training.model
    parameters = trainable(plain, params)
    inverse = Inverse(plain, parameters, curvature, damping, _device_of(training))
    asked = Queries(Batches(queries, "queries"), inverse, max_queries, training.group)
    query_loss_fn, query_reduction = for_queries(loss_fn, reduction, query_loss_fn, query_reduction)
    found: list[tuple[list[int], Any]] = []
    with evaluation_mode(training.model):
        while not asked.are_done:
            querying = read(model, query_loss_fn, asked, reduction=query_reduction, progress=progress)
            feed_data(querying, [asked], "Queries", allow_coupling)
            places, directions = asked.take()
            if not asked.are_done and not found:
                _require_another_pass(train, len(places), training.group)
                batches.is_checked = True
            if per_token:
                found.append((places, _of_all_ranks(token_products(training, directions), training)))
            else:
                products = Products(parameters, directions, training.group)
                feed_data(training, [products], "Scoring", allow_coupling)
                found.append((places, [products.joined().T]))
                del products
            batches.require_same_as_before(training.group)
            del directions  # The next group takes their room.
    order = [place for places, _ in found for place in places]
    results = [_in_order(torch.cat(parts), order, asked.count) for parts in zip(*(parts for _, parts in found))]
    return results if per_token else results[0]


def self_scores(
    model: nn.Module,
    loss_fn: LossFunction,
    train: Iterable[Any],
    *,
    curvature: Mapping[str, Any] | None = None,
    damping: Damping = 0.0,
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
    training = read(model, loss_fn, Batches(train, "train"), reduction=reduction, progress=progress, group=group)
    parameters = trainable(training.model, params)
    products = SelfProducts(
        Inverse(training.model, parameters, curvature, damping, _device_of(training)), training.group
    )
    with evaluation_mode(training.model):
        feed_data(training, [products], "Scoring", allow_coupling)
    return products.joined()


def _device_of(data: Data) -> torch.device | None:
    return data.placement.device


def _of_all_ranks(shares: list[Tensor], data: Data) -> list[Tensor]:
    if data.group is None:
        return shares
    return [
        each.to(data.device) for rank in gather([each.cpu().clone() for each in shares], data.group) for each in rank
    ]


def _in_order(rows: Tensor, places: list[int], count: int) -> Tensor:
    """Queries whose labels are all ignored have no row yet."""
    result = rows.new_zeros(count, rows.shape[1])
    result[places] = rows
    return result


def _require_another_pass(train: Iterable[Any], fitting: int, group: Group) -> None:
    if any(gather(isinstance(train, Iterator), group)):
        raise TypeError(
            f"The queries go in groups of {fitting}, and each group reads `train`, but an iterator can be read once. "
            "Pass a list or a DataLoader, or fewer queries."
        )
