"""The weight of a batch: what a mean loss divides by on it, or 1 for a sum.

Most losses end in one of torch's kernels, whose node holds the count. For any other, the graph shows what it is divided
by, but not whether a divisor counts the batch or is a constant. So some samples are repeated, and the count is the
divisor that doubles. Then the batch is cut into parts, to check that their losses combine to the whole one by these
weights.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.drivers.datasets.batch import Batch, evaluation_mode, scratch_buffers
from curvext._engine.drivers.datasets.terms import (
    Term,
    count_of,
    graph_epsilon,
    is_one_kernel,
    read_terms,
    scores_samples_apart,
    term_sizes,
)
from curvext._engine.samples.record.inputs import tensors_in

LossReduction = Literal["mean", "sum"] | Callable[[Any, Any], float | Tensor] | None

# The index of the divisor that counts the batch, if the term is a mean.
_Role = int | Literal["sum", "constant"]


@dataclass(frozen=True)
class Formula:
    """What must be the same in all batches for their losses to combine."""

    is_mean: bool
    coefficients: tuple[float, ...] = ()  # of each term's numerator in the weighted loss; empty if unknown


class BatchLoss(NamedTuple):
    """What is kept of a batch's loss once its graph is gone."""

    value: Tensor
    terms: list[Term]
    is_plain: bool  # The graph tells all: the loss adds up or averages one term for each prediction.


def _coarsest_epsilon(model: nn.Module) -> float:
    """The epsilon of the coarsest dtype that the model computes in."""
    dtypes = {param.dtype for param in model.parameters() if param.is_floating_point()}
    devices = filter(torch.amp.is_autocast_available, {param.device.type for param in model.parameters()})
    dtypes |= {torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}
    return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def rounding(loss: Tensor, epsilon: float) -> float:
    """By how much a loss may change when its samples are batched differently."""
    epsilon = max(epsilon, torch.finfo(loss.dtype).eps)
    # A loss near zero is a difference of larger numbers, so its error does not shrink with it.
    return epsilon ** (2 / 3) * abs(loss.item()) + epsilon


class Weigher:
    """Weighs the batches of one data set, and refuses a loss that no weights would make right."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Tensor], reduction: LossReduction) -> None:
        if not (reduction in (None, "mean", "sum") or callable(reduction)):
            raise ValueError(
                f"`reduction` must be 'mean', 'sum' or a function of (inputs, targets), not {reduction!r}."
            )
        self._model, self._loss_fn, self._reduction = model, loss_fn, reduction
        self._loss_is_torchs = str(getattr(loss_fn, "__module__", "")).startswith("torch.nn.")
        self.epsilon = 0.0  # Of the coarsest dtype that the model computes in, once a loss has shown it.
        # Counts and class weights are often float32 in a float64 model.
        self._count_epsilon = max(_coarsest_epsilon(model), torch.finfo(torch.float32).eps)
        self._roles: dict[tuple, list[_Role]] = {}
        self._checked_parts = False
        self.formula = None if reduction is None else Formula(is_mean=reduction != "sum")

    @torch.enable_grad()
    def forward(self, batch: Batch) -> tuple[Tensor, BatchLoss]:
        """Call the model. Return the loss with its graph, and what that graph tells."""
        output = batch.output(self._model)
        loss = batch.score(output, self._loss_fn)
        if not self.epsilon:
            self.epsilon = max(_coarsest_epsilon(self._model), graph_epsilon(loss))
        given = tensors_in([batch.inputs, batch.targets])
        is_plain = is_one_kernel(loss) and (
            self._loss_is_torchs or scores_samples_apart(loss, tensors_in(output), given, batch.samples or 0)
        )
        return loss, BatchLoss(loss.detach(), read_terms(loss), is_plain)

    def can_weigh(self, loss: BatchLoss) -> bool:
        """Tell whether `weight` knows this kind of loss, or would have to experiment with the model."""
        return self._reduction is not None or loss.is_plain or _form(loss.terms) in self._roles

    def weight(self, batch: Batch, loss: BatchLoss) -> float:
        if self._reduction is not None:
            return self._declared_weight(batch)
        if not loss.is_plain:
            return self._read_weight(batch, loss.terms)
        count = count_of(loss.terms)
        self.adopt(Formula(is_mean=count != "sum", coefficients=(1.0,)))
        return 1.0 if count == "sum" else count or 0.0

    def check(self, batch: Batch, loss: BatchLoss) -> None:
        """Refuse a loss that is not the sum or the mean of its values on parts of the batch. It may call the model."""
        if self._reduction is not None or loss.is_plain or (batch.samples or 0) < 2:
            return
        # A hand-written loss can hide a normalization that only some batches reveal.
        once_is_enough = self._loss_is_torchs or all(term.builtin for term in loss.terms)
        if not (once_is_enough and self._checked_parts):
            self._check_parts(batch)

    def adopt(self, formula: Formula) -> None:
        """Check that a batch, or another rank, has the formula of all before it."""
        known = self.formula or formula
        term_counts = {len(known.coefficients), len(formula.coefficients)} - {0}
        if known.is_mean != formula.is_mean or len(term_counts) > 1:
            _refuse("its formula differs from batch to batch")
        if not all(map(self._close, known.coefficients, formula.coefficients)):
            _refuse("a factor in it differs from batch to batch, or its terms are means over different counts")
        self.formula = known if known.coefficients else formula

    def _declared_weight(self, batch: Batch) -> float:
        if self._reduction == "sum":
            return 1.0
        count = self._reduction(batch.inputs, batch.targets) if callable(self._reduction) else batch.samples
        if count is None or not 0 <= count < math.inf:
            raise ValueError(
                f"A batch's count must be a finite number and not negative, got {count}. Pass as `reduction` a"
                " function of (inputs, targets) that returns what the loss divides by."
            )
        return float(count)

    def _read_weight(self, batch: Batch, terms: list[Term]) -> float:
        if _form(terms) not in self._roles and (half := (batch.samples or 0) // 2) > 1:
            with suppress(UnsupportedError):  # Half of the batch, doubled, takes no more memory than the batch.
                self._find_roles(batch.select(slice(half)), _form(terms))
        if _form(terms) not in self._roles:
            self._find_roles(batch, _form(terms))
        if (roles := self._roles.get(_form(terms))) is None:
            self.adopt(Formula(is_mean=True))
            return 0.0
        counts = [term.divisors[role] for term, role in zip(terms, roles) if isinstance(role, int)]
        if counts and not any(count.value for count in counts):
            return 0.0
        if not all(count.value for count in counts):
            _refuse("its terms are means over different counts")
        weight = counts[0].value if counts else 1.0
        if weight == 1 and counts and counts[0].explicit and read_terms(self._loss(batch, copies=2)) == terms:
            return 0.0  # The count does not double, so it is `mask.sum().clamp(min=1)` of an empty mask.
        self.adopt(Formula(bool(counts), tuple(_coefficient(*pair, weight) for pair in zip(terms, roles))))
        return weight

    def _find_roles(self, batch: Batch, form: tuple) -> None:
        """Record the role of each term, unless the batch looks like a guarded mean over nothing, which tells none."""
        (terms, sizes), (doubled_terms, doubled_sizes) = self._measure(batch, 1), self._measure(batch, 2)
        if not form == _form(terms) == _form(doubled_terms):
            _refuse("its formula depends on the size of the batch, or on chance")
        roles: list[_Role] = []
        for term, doubled, size, doubled_size in zip(terms, doubled_terms, sizes, doubled_sizes):
            pairs = enumerate(zip(term.divisors, doubled.divisors))
            counts = [i for i, (one, two) in pairs if one.value < math.inf and self._close(2 * one.value, two.value)]
            roles.append(counts[0] if counts else "constant" if size == doubled_size else "sum")

        if set(roles) <= {"constant"}:
            _refuse("it does not respond to the number of samples")
        if "sum" in roles:
            if "constant" in roles:
                _refuse("it adds a term of the parameters alone to a sum, which would count once for each batch")
            if set(roles) != {"sum"}:
                _refuse("it adds a mean to a term that is not one")
            with evaluation_mode(self._model):
                once, twice = self._loss(batch).item(), self._loss(batch, copies=2).item()
            if once == 0 and any(each.explicit and 0 < each.value <= 1 for term in terms for each in term.divisors):
                return
            tolerance = max(self.epsilon, self._count_epsilon) ** (2 / 3)
            if math.isfinite(once) and not math.isclose(twice, 2 * once, rel_tol=tolerance):
                _refuse("it is neither a sum over the batch, nor a sum divided by a count")
        self._roles[form] = roles

    def _measure(self, batch: Batch, copies: int) -> tuple[list[Term], list[int]]:
        loss = self._loss(batch, copies)
        return read_terms(loss), term_sizes(loss)

    def _check_parts(self, batch: Batch) -> None:
        # A lone sample differs from the batch also where two halves happen to be alike.
        middle = (batch.samples or 0) // 2
        cuts = (slice(None), slice(1), slice(1, middle), slice(middle, None))
        with evaluation_mode(self._model):
            (whole, *parts), allowances = zip(*(self._weighted_loss(batch.select(rows)) for rows in cuts))
        if math.isfinite(whole) and not abs(whole - sum(parts)) <= sum(allowances):
            _refuse("on a batch it is not the mean or the sum of its values on the batch's parts")
        self._checked_parts = True

    def _weighted_loss(self, batch: Batch) -> tuple[float, float]:
        """The loss times the weight, and its rounding."""
        if not batch.samples:
            return 0.0, 0.0
        copies = 2 if batch.samples == 1 else 1  # Many models squeeze away a batch axis of length 1.
        batch = batch.select(copies=copies)
        loss = self._loss(batch)
        terms, loss = read_terms(loss), loss.detach()
        weight, epsilon = self._read_weight(batch, terms) / copies, max(self.epsilon, self._count_epsilon)
        return (weight * loss.item(), weight * rounding(loss, epsilon)) if weight else (0.0, 0.0)

    def _loss(self, batch: Batch, copies: int = 1) -> Tensor:
        try:
            with scratch_buffers(self._model):
                return batch.select(copies=copies).loss(self._model, self._loss_fn)
        except Exception as error:
            _refuse(f"it fails on a batch whose samples were repeated or left out ({error!r})")

    def _close(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self._count_epsilon ** (2 / 3))


def _form(terms: list[Term]) -> tuple:
    """The terms without their numbers."""
    return tuple((term.builtin, *(divisor.explicit for divisor in term.divisors)) for term in terms)


def _coefficient(term: Term, role: _Role, weight: float) -> float:
    # A mean along another axis, such as time, belongs to each sample's own loss and may vary.
    divisor = math.prod(each.value for i, each in enumerate(term.divisors) if each.explicit or i == role)
    return (1 if role == "constant" else weight) / divisor if divisor else math.inf


def _refuse(cause: str) -> NoReturn:
    raise UnsupportedError(
        f"Cannot tell how to combine the loss over batches: {cause}. Pass the data as one batch, or say how batches"
        " combine: `reduction='sum'` adds them, `reduction='mean'` averages them by their numbers of samples, and"
        " `reduction=lambda inputs, targets: count` by that count."
    )
