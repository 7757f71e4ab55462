"""The Hessian, the GGN and the empirical Fisher, as sums over the batches of a data set."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext._engine import (
    Cut,
    Data,
    Dropout,
    Forward,
    Group,
    LocalHessian,
    LossReduction,
    ModelGraph,
    Objective,
    Product,
    UnsupportedError,
    as_real,
    audit,
    extended,
    gather,
    make_plan,
    outside_inference,
    products,
    require_predictions,
    scratch_buffers,
    seed_columns,
    sum_over_ranks,
    warn_of_assumptions,
)
from curvext.operators._operator import SymmetricOperator


class _OverData(SymmetricOperator):
    """A matrix that is a weighted sum of one for each batch."""

    _degree_in_loss = 1

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        data: Iterable[Any],
        params: Iterable[Tensor] | None = None,
        *,
        reduction: LossReduction = None,
        progress: bool = False,
        group: Group = None,
    ) -> None:
        """Check the arguments, in one forward pass over the data. `.grad` and buffers are never changed.

        Args:
            model: Extended or not. It must be deterministic, and must not change while the operator is in use.
            loss_fn: `loss_fn(output, targets)` is a batch's scalar loss. A mean gives the mean over all the data,
                whatever the batch sizes, and a sum gives the sum.
            data: `(inputs, targets)` pairs, in a list or a `DataLoader`, which may shuffle. A dict reaches the model
                as `**inputs`, a tuple or list as `*inputs`. A mapping alone stands for `(mapping, None)`.
                The graph of a single batch is built once and reused.
            params: Defaults to all that are trainable. Unused and frozen ones get rows and columns of zeros.
            reduction: How batches combine, where that cannot be told from the loss: `"sum"`, `"mean"` (by numbers
                of samples), or a function of `(inputs, targets)` that returns what the loss divides by.
            progress: Whether to show a progress bar for each pass over the data.
            group: A process group whose ranks each hold a shard of the data. All must make the same calls, with the
                same vectors, and all get the result for the whole data.

        Raises:
            UnsupportedError: If the batches' losses do not combine into one, or the model has active dropout.
        """
        if isinstance(data, Iterator):
            raise TypeError("Each product reads `data` again, but an iterator can be read once. Pass `list(data)`.")
        self._data = Data(model, loss_fn, data, reduction=reduction, progress=progress, group=group)
        model, chosen = self._data.model, _select(self._data.model, params)
        self._trainable = [param for param in chosen if param.requires_grad]
        _refuse_dropout(model)

        weights: list[float] = []
        self._totals = self._data.run(lambda forward: _plain(forward).item(), lambda _, w: weights.append(w), "Loss")
        super().__init__(model, chosen, self._totals.epsilon, group)
        self._fingerprint = _fingerprint(model)
        # The decision is shared, since a pass over the data needs all ranks.
        self._keeps_graph = max(gather(len(weights), group)) == 1
        self._kept: list[tuple[Product | None, float]] | None = None

    @abstractmethod
    def _product(self, graph: ModelGraph, loss: Tensor) -> Product:
        """Return the product with one batch's matrix over the trainable parameters."""

    def _batch_product(self, forward: Forward) -> Product | None:
        """Return the product for stacks of vectors, or None if it is zero."""
        with torch.enable_grad(), extended(self._model):
            loss = _plain(forward)
        if not loss.requires_grad:
            return None
        graph = ModelGraph([loss], self._trainable)
        audit(graph)
        products.require_second_derivatives(graph, self._trainable)
        return products.batched(graph, self._product(graph, loss), type(self).__name__)

    @outside_inference()
    def _multiply(self, rows: Tensor) -> Tensor:
        if _fingerprint(self._model) != self._fingerprint:
            raise UnsupportedError("The model's parameters have changed since the operator was made. Make a new one.")
        total = torch.zeros(rows.shape, dtype=self._working_dtype, device=self.device)
        if not self._trainable or not len(rows):
            return total
        stacks, sums = self._trainable_only(self._stacks(rows)), self._trainable_only(total.split(self._sizes, 1))

        def apply(product: Product | None) -> list[Tensor]:
            return product(stacks) if product else []

        def add(images: list[Tensor], weight: float) -> None:
            share = (weight / self._totals.divisor) ** self._degree_in_loss
            for part, image in zip(sums, images):
                part.add_(as_real(image.detach()).reshape(part.shape).to(self.device), alpha=share)

        if self._keeps_graph:
            with scratch_buffers(self._model):  # Checkpointed layers run again in each product.
                for product, weight in self._kept_products():
                    add(apply(product), weight)
        else:
            self._run(lambda forward: apply(self._batch_product(forward)), add)
        return sum_over_ranks(total, self._group)

    def _kept_products(self) -> list[tuple[Product | None, float]]:
        if self._kept is None:
            kept: list[tuple[Product | None, float]] = []
            self._run(self._batch_product, lambda product, weight: kept.append((product, weight)))
            self._kept = kept
        return self._kept

    def _run(self, compute: Callable[[Forward], Any], collect: Callable[[Any, float], None]) -> None:
        first, now = self._totals, self._data.run(compute, collect, type(self).__name__)
        if abs(now.loss - first.loss) > first.loss_rounding:
            raise UnsupportedError(
                f"The data or the model differs between passes, so the products are not those of one matrix: the"
                f" loss was {first.loss:.8g} and is now {now.loss:.8g}. Call `model.eval()` against dropout, and"
                " freeze random augmentation or sampling with `list(data)`, so that each pass is deterministic."
            )

    def _trainable_only(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [part for part, param in zip(parts, self._params) if param.requires_grad]


class Hessian(_OverData):
    """The Hessian d²L/dθ² of the loss L over all the data, `[D, D]`."""

    def _product(self, graph: ModelGraph, loss: Tensor) -> Product:
        Cut(graph)  # It refuses a loss that broadcasts predictions against targets.
        return products.hessian_product(graph, [loss], [torch.ones_like(loss)], self._trainable)


class GGN(_OverData):
    """The generalized Gauss-Newton matrix JᵀHJ over all the data, `[D, D]`.

    J = df/dθ and H = d²L/df² for the predictions f and the loss L. Its diagonal is that of `DiagGGNExact`.
    """

    def _product(self, graph: ModelGraph, loss: Tensor) -> Product:
        cut = Cut(graph)
        require_predictions(graph, cut)
        hessian = LocalHessian(graph, cut.steps, seed_columns(graph.roots, [torch.ones_like(loss)]), cut.predictions)
        return products.ggn_product(graph, hessian, self._trainable)


class EmpiricalFisher(_OverData):
    """The sum Σ gₙgₙᵀ over all samples, `[D, D]`, where gₙ is sample n's share of the gradient of one big batch.

    gₙ carries the loss's reduction factor, as in `BatchGrad`, so the diagonal is that of `SumGradSquared`. For a mean
    over N samples the factor 1/N enters squared: multiply by N for the mean outer product of unscaled gradients.
    """

    _degree_in_loss = 2

    def _product(self, graph: ModelGraph, loss: Tensor) -> Product:
        plan = make_plan(graph)
        plan.require_common_samples("EmpiricalFisher")
        warn_of_assumptions(graph, plan)
        return products.fisher_product(Objective(graph, plan, [torch.ones_like(loss)]), self._trainable)


def _plain(forward: Forward) -> Tensor:
    """Return the loss without fused attention, which has no second derivative and rounds in its own way."""
    with sdpa_kernel(SDPBackend.MATH):
        return forward()


def _select(model: nn.Module, params: Iterable[Tensor] | None) -> list[Tensor]:
    if params is None:
        params = (param for param in model.parameters() if param.requires_grad)
    selected = [params] if isinstance(params, Tensor) else list(params)
    if not selected:
        raise ValueError("There are no parameters: `params` is empty, or the whole model is frozen.")
    known = set(map(id, model.parameters()))
    if strangers := [index for index, param in enumerate(selected) if id(param) not in known]:
        raise ValueError(f"`params[{strangers[0]}]` is no parameter of the model. Pick from `model.parameters()`.")
    if len(set(map(id, selected))) < len(selected):
        raise ValueError("`params` holds a parameter twice. List each once, also if it is tied.")
    return selected


def _refuse_dropout(model: nn.Module) -> None:
    # The loss alone may not show it: behind a zero weight, as in a fresh LoRA, dropout changes only the curvature.
    for name, module in model.named_modules():
        if isinstance(module, Dropout) and module.training and module.p > 0:
            raise UnsupportedError(
                f"Module '{name}' applies dropout, so the model is not deterministic and differs between products."
                " Call `model.eval()`."
            )


def _fingerprint(model: nn.Module) -> list[tuple[bool, str]]:
    """Changes with the parameters, also by writes to `.data`. Norms are compared as text, where NaN equals itself."""
    params = list(model.parameters())
    norms = torch.stack([param.detach().norm().to(params[0].device) for param in params]).tolist()
    return [(param.requires_grad, norm.hex()) for param, norm in zip(params, norms)]
