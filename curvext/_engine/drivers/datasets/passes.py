"""A pass over all batches on all ranks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import length_hint
from typing import Any, TypeVar

from torch import Tensor, nn
from tqdm.auto import tqdm

from curvext._engine.base.errors import UnsupportedError, warn
from curvext._engine.base.placement import LOCAL, placement_of
from curvext._engine.base.ranks import Group, gather, replica
from curvext._engine.base.torch.modules import BatchNorm
from curvext._engine.base.torch.state import outside_inference
from curvext._engine.drivers.datasets.batch import Batch, scratch_buffers
from curvext._engine.drivers.datasets.weights import BatchLoss, LossReduction, Weigher, rounding

T = TypeVar("T")
Forward = Callable[[], Tensor]


@dataclass(frozen=True)
class Totals:
    """The outcome of a pass, over all ranks."""

    divisor: float  # A batch's share of the whole loss is its weight divided by this.
    loss: float
    loss_rounding: float  # by how much `loss` may differ between passes over the same samples
    epsilon: float  # of the coarsest dtype that the model computes in


@dataclass
class _Shard:
    """One rank's running sums."""

    batches: int = 0
    weight: float = 0.0
    loss: float = 0.0
    loss_rounding: float = 0.0
    epsilon: float = 0.0
    error: Exception | None = None


class EmptyData(ValueError):
    """No batch of a pass had any weight."""


class _NothingCounts(Exception):
    """Ends the work on a batch whose loss is 0/0."""


class Data:
    """A model, its loss and its batches.

    The loss of the whole data set is Σ (weight / divisor) · batch loss. So a result that is of degree k in the loss
    combines as Σ weightᵏ · result / divisorᵏ.

    Args:
        takes_shards: Whether the model may be sharded, which it can be if only sweeps run on its graphs.
        weighs_alone: Whether a batch that is the whole data set gets its true weight too, and not just 1.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        batches: Iterable[Any],
        *,
        reduction: LossReduction = None,
        progress: bool = False,
        group: Group = None,
        takes_shards: bool = False,
        weighs_alone: bool = False,
    ) -> None:
        self.placement = placement_of([model]) if takes_shards else LOCAL
        self.model, self._weighs_alone = model if self.placement.is_sharded else replica(model), weighs_alone
        group = self.placement.group if group is None else group
        if (param := next(self.model.parameters(), None)) is None:
            raise ValueError("The model has no parameters.")
        self._loss_fn, self._batches, self._progress, self.group = loss_fn, batches, progress, group
        self.device = self.placement.device or param.device
        self._weigher = Weigher(self.model, loss_fn, reduction)
        self._first_pass = True

    @outside_inference()
    def run(
        self,
        compute: Callable[[Forward], T],
        collect: Callable[[T, float], None],
        description: str,
        uncounted: Callable[[Tensor], None] | None = None,
    ) -> Totals:
        """Make one pass, and call `collect(compute(forward), weight)` for each of this rank's batches.

        `compute` must call `forward` for the batch's loss, and let exceptions through. Batches of weight zero are
        left out, but `uncounted` gets their loss, which may be NaN. The model's buffers stay as they were. All ranks
        must call this, and a refusal is raised on all.
        """
        shard = _Shard()
        try:
            with self.placement.together():
                self._run_shard(compute, collect, description, uncounted, shard)
        except (UnsupportedError, ValueError, TypeError) as error:
            if self.group is None:
                raise
            shard.error = error
        shards, formulas = zip(*gather((shard, self._weigher.formula), self.group))
        for each in (shard, *shards):
            if each.error is not None:
                raise each.error
        for formula in filter(None, formulas):
            self._weigher.adopt(formula)

        if not (weight := sum(each.weight for each in shards)):
            raise EmptyData(
                "`data` has no sample that counts: it is empty, all its labels are ignored, or it is an iterator that"
                " was used up. Pass a list of batches or a DataLoader."
            )
        if self._first_pass and sum(each.batches for each in shards) > 1:
            self._warn_of_batch_statistics()
        self._first_pass = False
        divisor = weight if self._weigher.formula and self._weigher.formula.is_mean else 1.0
        loss, loss_rounding = sum(each.loss for each in shards), sum(each.loss_rounding for each in shards)
        return Totals(divisor, loss / divisor, loss_rounding / divisor, max(each.epsilon for each in shards))

    def _run_shard(
        self,
        compute: Callable[[Forward], T],
        collect: Callable[[T, float], None],
        description: str,
        uncounted: Callable[[Tensor], None] | None,
        shard: _Shard,
    ) -> None:
        # One batch is the whole data set, whatever the loss.
        alone = self.group is None and not self._weighs_alone and length_hint(self._batches) == 1
        for item in tqdm(self._batches, description, leave=None, unit=" batches", disable=not self._progress):
            batch = Batch.load(item, self.device)
            if batch.samples == 0:
                continue
            if alone and shard.batches:
                raise ValueError("`data` has length 1 but yields several batches. Correct its `__len__`.")
            results, loss = self._compute(compute, batch)
            if alone:
                weight = float(bool(results))
            elif self._weigher.can_weigh(loss):
                weight = self._weigher.weight(batch, loss)
            else:  # Experiments need the graph's memory, and a change of mode may write into what it has saved.
                results.clear()
                weight = self._weigher.weight(batch, loss)
                results, loss = self._compute(compute, batch)
            if not weight:
                if uncounted is not None:
                    with scratch_buffers(self.model):
                        uncounted(batch.loss(self.model, self._loss_fn))
                continue
            if not results:
                raise ValueError("The loss divides by zero on a batch. Give such batches a count of 0 in `reduction`.")
            collect(results.pop(), weight)
            if self._first_pass and not alone:
                self._weigher.check(batch, loss)
            shard.epsilon = self._weigher.epsilon
            shard.batches += 1
            shard.weight += weight
            shard.loss += weight * loss.value.item()
            shard.loss_rounding += weight * rounding(loss.value, shard.epsilon)

    def _compute(self, compute: Callable[[Forward], T], batch: Batch) -> tuple[list[T], BatchLoss]:
        """The batch's result in a list, which is empty if its loss is 0/0, and that loss."""
        readings = []

        def forward() -> Tensor:
            loss, reading = self._weigher.forward(batch)
            readings.append(reading)
            if any(divisor.value == 0 for term in reading.terms for divisor in term.divisors):
                raise _NothingCounts
            return loss

        results = []
        with scratch_buffers(self.model), suppress(_NothingCounts):
            results.append(compute(forward))
        return results, readings[0]

    def _warn_of_batch_statistics(self) -> None:
        for name, module in self.model.named_modules():
            if isinstance(module, BatchNorm) and module.training:
                warn(
                    f"Batch norm '{name}' is in training mode, so the result depends on how the data is cut into"
                    " batches. Call `model.eval()` for the result of one big batch."
                )
                return
