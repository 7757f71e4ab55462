"""Curvature matrices of the loss over a whole data set, known by their products."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch
import torch.distributed as dist
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from curvext._engine.base.arguments import positive_integer
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.ranks import gather, sum_over_ranks
from curvext._engine.base.torch.modules import Dropout
from curvext._engine.drivers.datasets.batch import scratch_buffers
from curvext._engine.drivers.datasets.passes import Data, Forward
from curvext._engine.drivers.datasets.weights import LossReduction, coarsest_epsilon
from curvext.operators import _minres
from curvext.operators._products import fisher_product, ggn_product, hessian_product

__all__ = ["GGN", "EmpiricalFisher", "Hessian"]

_Product = Callable[[list[Tensor]], list[Tensor]]


class _Curvature(ABC):
    """A symmetric `[D, D]` matrix over the parameters, each flattened row-major, in the order of `params`."""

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
        group: "dist.ProcessGroup | None" = None,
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
        self._model, self._group = self._data.model, group
        self._params = _select(self._model, params)
        self._trainable = [param for param in self._params if param.requires_grad]
        self._sizes = [param.numel() for param in self._params]
        _refuse_dropout(self._model)

        weights: list[float] = []
        self._totals = self._data.run(lambda forward: forward().item(), lambda _, w: weights.append(w), "Loss")
        self._fingerprint = _fingerprint(self._model)
        # The decision is shared, since a pass over the data needs all ranks.
        self._keeps_graph = max(gather(len(weights), group)) == 1
        self._kept: list[tuple[_Product, float]] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """`(D, D)`, where D is the number of entries in all of `params`."""
        return sum(self._sizes), sum(self._sizes)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of flat products: the widest among `params`."""
        return max((param.dtype for param in self._params), key=lambda dtype: dtype.itemsize)

    @property
    def device(self) -> torch.device:
        """The device of flat products: that of the first of `params`."""
        return self._params[0].device

    @property
    def group(self) -> "dist.ProcessGroup | None":
        """The process group whose shards are combined."""
        return self._group

    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...

    @overload
    def __matmul__(self, other: Sequence[Tensor]) -> list[Tensor]: ...

    def __matmul__(self, other: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        """The product, in one pass over the data. It is not differentiable.

        Args:
            other: A vector `[D]`, a matrix `[D, K]`, or a list of tensors shaped like `params`.

        Returns:
            The product, in the same form.

        Raises:
            UnsupportedError: If the data or the model differs from when the operator was made.
        """
        return self._map(lambda rows: self._multiply(rows).to(self.dtype), other)

    @overload
    def solve(
        self, v: Tensor, damping: float | Tensor = ..., *, tol: float | None = ..., max_steps: int = ...
    ) -> Tensor: ...

    @overload
    def solve(
        self, v: Sequence[Tensor], damping: float | Tensor = ..., *, tol: float | None = ..., max_steps: int = ...
    ) -> list[Tensor]: ...

    def solve(
        self,
        v: Tensor | Sequence[Tensor],
        damping: float | Tensor = 0.0,
        *,
        tol: float | None = None,
        max_steps: int = 5000,
    ) -> Tensor | list[Tensor]:
        """Compute x = (A + damping·I)⁻¹v by MINRES, on the device. A may be indefinite. It is not differentiable.

        Args:
            v: As for `@`. The columns of a matrix share each pass over the data.
            damping: Zero or more. A singular matrix, as the GGN mostly is, needs more than zero.
            tol: The largest relative residual ‖(A + damping·I)x − v‖/‖v‖ of a column. By default it aims at ε^⅔, with ε
                the dtype's precision, and accepts up to ε^⅓ if it gets no further.
            max_steps: The most iterations. Each is one pass over the data.

        Returns:
            x, in the form of `v`.

        Raises:
            RuntimeError: If it does not converge.
        """
        if (isinstance(damping, Tensor) and damping.numel() != 1) or not 0 <= damping < math.inf:
            raise ValueError(f"damping must be one finite number, zero or more, but is {damping}.")
        if tol is not None and not 0 < tol < 1:
            raise ValueError(f"`tol` is a relative residual, between 0 and 1, got {tol}.")
        shift, max_steps = float(damping), positive_integer("max_steps", max_steps)
        eps = coarsest_epsilon(self._model)

        def solve_rows(rows: Tensor) -> Tensor:
            rows = rows.detach().to(self.device, torch.promote_types(self.dtype, torch.float32))
            if not rows.isfinite().all():
                raise ValueError("`v` holds NaN or infinity. Check the loss or the gradient that it came from.")
            aim, limit = tol or eps ** (2 / 3), tol or eps ** (1 / 3)
            solved = (
                _minres.solve(lambda x: self._multiply(x).add_(x, alpha=shift), rows, aim, limit, max_steps)
                if rows.numel()
                else rows
            )
            return solved.to(self.dtype)

        return self._map(solve_rows, v)

    def to_scipy(self) -> LinearOperator:
        """The operator for `scipy.sparse.linalg`, on NumPy arrays of at least float32."""
        dtype = torch.promote_types(self.dtype, torch.float32)

        def multiply(array: np.ndarray) -> np.ndarray:
            return (self @ torch.from_numpy(array.copy())).to(dtype).numpy(force=True)

        return LinearOperator(self.shape, multiply, multiply, multiply, f"float{8 * dtype.itemsize}", multiply)

    @abstractmethod
    def _batch_product(self, forward: Forward) -> _Product:
        """Multiplication by one batch's matrix over the trainable parameters."""

    def _map(self, on_rows: Callable[[Tensor], Tensor], other: Tensor | Sequence[Tensor]) -> Any:
        """Apply a function of `[K, D]` to a vector, a matrix or a list of tensors."""
        if isinstance(other, Tensor):
            if other.ndim not in (1, 2) or len(other) != self.shape[1]:
                raise ValueError(f"Expected shape [D] or [D, K] with D = {self.shape[1]}, got {list(other.shape)}.")
            if other.is_complex():
                raise TypeError("The operator is real. Multiply the real and the imaginary part separately.")
            return on_rows(other[None])[0] if other.ndim == 1 else on_rows(other.T).T
        if not isinstance(other, Sequence) or not all(isinstance(part, Tensor) for part in other):
            raise TypeError(f"Expected a tensor or a list of them, got {type(other).__name__}. NumPy needs to_scipy().")
        expected, found = ([list(part.shape) for part in parts] for parts in (self._params, other))
        if found != expected:
            raise ValueError(f"Expected one tensor for each parameter, of shapes {expected}, got {found}.")
        return self._unflatten(self._map(on_rows, torch.cat([part.flatten().to(self.device) for part in other])))

    def _multiply(self, rows: Tensor) -> Tensor:
        """Return the products in at least float32."""
        if _fingerprint(self._model) != self._fingerprint:
            raise UnsupportedError("The model's parameters have changed since the operator was made. Make a new one.")
        total = torch.zeros(rows.shape, dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)
        if not self._trainable:
            return total
        vectors = [self._trainable_only(self._unflatten(row)) for row in rows.detach()]

        def apply(product: _Product) -> list[list[Tensor]]:
            return [product(vector) for vector in vectors]

        def add(images: list[list[Tensor]], weight: float) -> None:
            share = (weight / self._totals.divisor) ** self._degree_in_loss
            for row, image in zip(total, images):
                for part, addend in zip(self._trainable_only(row.split(self._sizes)), image):
                    part.add_(addend.detach().flatten().to(self.device), alpha=share)

        if self._keeps_graph:
            with scratch_buffers(self._model):  # checkpointed layers run again in each product
                for product, weight in self._kept_products():
                    add(apply(product), weight)
        else:
            self._run(lambda forward: apply(self._batch_product(forward)), add)
        return sum_over_ranks(total, self._group)

    def _kept_products(self) -> list[tuple[_Product, float]]:
        if self._kept is None:
            kept: list[tuple[_Product, float]] = []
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

    def _unflatten(self, vector: Tensor) -> list[Tensor]:
        return [part.reshape(param.shape).to(param) for part, param in zip(vector.split(self._sizes), self._params)]

    def _trainable_only(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [part for part, param in zip(parts, self._params) if param.requires_grad]


class Hessian(_Curvature):
    """The Hessian d²L/dθ² of the loss L over all the data, `[D, D]`."""

    def _batch_product(self, forward: Forward) -> _Product:
        return hessian_product(forward, self._model, self._trainable)


class GGN(_Curvature):
    """The generalized Gauss-Newton matrix JᵀHJ over all the data, `[D, D]`.

    J = df/dθ and H = d²L/df² for the predictions f and the loss L. Its diagonal is that of `DiagGGNExact`.
    """

    def _batch_product(self, forward: Forward) -> _Product:
        return ggn_product(forward, self._model, self._trainable)


class EmpiricalFisher(_Curvature):
    """The sum Σ gₙgₙᵀ over all samples, `[D, D]`, where gₙ is sample n's share of the gradient of one big batch.

    gₙ carries the loss's reduction factor, as in `BatchGrad`, so the diagonal is that of `SumGradSquared`. For a mean
    over N samples the factor 1/N enters squared: multiply by N for the mean outer product of unscaled gradients.
    """

    _degree_in_loss = 2

    def _batch_product(self, forward: Forward) -> _Product:
        return fisher_product(forward, self._model, self._trainable)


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
