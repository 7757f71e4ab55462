"""What can be done with a symmetric matrix over a model's parameters, given only its products."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, overload

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from curvext._engine import (
    Group,
    UnsupportedError,
    as_real,
    available_bytes,
    gather,
    positive_integer,
    relative_tolerance,
    spans,
)
from curvext.kronecker._algebra import require_damping
from curvext.kronecker._inverse import Inverse
from curvext.operators import _minres

Vectors = Tensor | Sequence[Tensor]

_ENTRIES_IN_A_PASS = 2**25  # Of the columns that `to_dense` multiplies at once.


class SymmetricOperator(ABC):
    """A symmetric `[D, D]` matrix over the parameters, each flattened row-major, in the order of `params`.

    A complex entry counts as two, its real and its imaginary part.

    For operators over the same parameters and a number c, `a + b`, `a - b`, `-a`, `c * a` and `a / c` are operators.
    """

    __array_ufunc__ = None  # So that a NumPy number leaves `c * a` to us.

    def __init__(self, model: nn.Module, params: list[Tensor], epsilon: float, group: Group) -> None:
        self._model, self._params, self._epsilon, self._group = model, params, epsilon, group
        self._sizes = [as_real(param).numel() for param in params]

    @abstractmethod
    def _multiply(self, rows: Tensor) -> Tensor:
        """Return the product with each row of `[K, D]`, in a new tensor of the working dtype."""

    @property
    def shape(self) -> tuple[int, int]:
        """`(D, D)`, where D is the number of entries in all of `params`."""
        return sum(self._sizes), sum(self._sizes)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of flat products: the widest among `params`."""
        return max((param.dtype.to_real() for param in self._params), key=lambda dtype: dtype.itemsize)

    @property
    def device(self) -> torch.device:
        """The device of flat products: that of the first of `params`."""
        return self._params[0].device

    @property
    def group(self) -> Group:
        """The process group whose shards are combined."""
        return self._group

    @property
    def _working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...

    @overload
    def __matmul__(self, other: Sequence[Tensor]) -> list[Tensor]: ...

    def __matmul__(self, other: Vectors) -> Tensor | list[Tensor]:
        """The product, in one pass over the data. It is not differentiable.

        Args:
            other: A vector `[D]`, a matrix `[D, K]`, or a list of tensors shaped like `params`.

        Returns:
            The product, in the same form.

        Raises:
            UnsupportedError: If the data or the model differs from when the operator was made.
        """
        return self._in_form_of(other, self._multiply(self._rows(other)))

    def __add__(self, other: "SymmetricOperator") -> "SymmetricOperator":
        if not isinstance(other, SymmetricOperator):
            raise TypeError(
                f"Only an operator can be added to an operator, not {type(other).__name__}. For a multiple of the "
                "identity, pass `damping` to solve()."
            )
        return _Combination([(1.0, self), (1.0, other)])

    def __radd__(self, other: Any) -> "SymmetricOperator":
        return self if isinstance(other, int) and other == 0 else self + other  # `sum` starts from 0.

    def __sub__(self, other: "SymmetricOperator") -> "SymmetricOperator":
        return self + -other

    def __neg__(self) -> "SymmetricOperator":
        return self * -1

    def __mul__(self, factor: float | Tensor) -> "SymmetricOperator":
        return _Combination([(_number(factor), self)])

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> "SymmetricOperator":
        return self * (1 / _number(divisor))

    def solve(
        self,
        v: Vectors,
        damping: float | Tensor = 0.0,
        x0: Vectors | None = None,
        preconditioner: Mapping[str, Any] | None = None,
        *,
        tol: float | None = None,
        max_steps: int = 5000,
        truncate: bool = False,
    ) -> Any:
        """Compute x = (A + damping·I)⁻¹v by MINRES, on the device. A may be indefinite. It is not differentiable.

        Args:
            v: As for `@`. The columns of a matrix share each pass over the data.
            damping: Zero or more. A singular matrix, as the GGN mostly is, needs more than zero.
            x0: Where to start, in the form of `v`, such as the last training step's solution. By default zero.
            preconditioner: K ≈ A, as a block for each trainable parameter's name: the result of `ekfac`, `Kronecker`
                blocks or lists of factors. Each step applies (K + damping·I)⁻¹. It changes the way, not the solution.
            tol: The largest relative residual ‖(A + damping·I)x − v‖/‖v‖ of a column. By default it aims at ε^⅔, with ε
                the precision that the model computes in, and accepts up to ε^⅓ if it gets no further.
            max_steps: The most iterations. Each is one pass over the data, as are the residuals of `x0` and of x.
            truncate: If it falls short of `tol`, return the best iterate: that with the least residual, in the norm
                of the preconditioner's inverse.

        Returns:
            x, in the form of `v`.

        Raises:
            RuntimeError: If it does not converge, unless `truncate`.
        """
        require_damping(damping)
        shift, tol, max_steps = float(damping), relative_tolerance(tol), positive_integer("max_steps", max_steps)
        rows, start = self._finite_rows("v", v), None if x0 is None else self._finite_rows("x0", x0)
        if start is not None and start.shape != rows.shape:
            raise ValueError(f"`v` has {len(rows)} columns and `x0` has {len(start)}. Pass both in the same form.")
        system = _minres.LinearSystem(
            multiply=lambda x: self._multiply(x).add_(x, alpha=shift),
            precondition=(lambda x: x) if preconditioner is None else self._inverse_of(preconditioner, shift),
        )
        aim, limit = tol or self._epsilon ** (2 / 3), tol or self._epsilon ** (1 / 3)
        if rows.numel():
            rows = _minres.solve(system, rows, start, aim, math.inf if truncate else limit, max_steps)
        return self._in_form_of(v, rows)

    def to_dense(self) -> Tensor:
        """Build the matrix, `[D, D]`, from D products. If it would not fit in memory, raise `UnsupportedError`."""
        dim = self.shape[0]
        if (size := dim**2 * self.dtype.itemsize) > (free := min(gather(available_bytes(self.device), self._group))):
            raise UnsupportedError(
                f"The {dim:,} × {dim:,} matrix would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free on "
                f"{self.device}. Choose fewer `params`, or use solve() and curvext.spectrum, which need no matrix."
            )
        matrix = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for span in spans(dim, _ENTRIES_IN_A_PASS // max(dim, 1)):
            units = matrix[span].zero_()
            units[:, span].fill_diagonal_(1)
            matrix[span] = self._multiply(units)
        return matrix

    def to_scipy(self) -> LinearOperator:
        """The operator for `scipy.sparse.linalg`, on NumPy arrays of at least float32."""
        dtype = self._working_dtype

        def multiply(array: np.ndarray) -> np.ndarray:
            return (self @ torch.from_numpy(array.copy())).to(dtype).numpy(force=True)

        return LinearOperator(self.shape, multiply, multiply, multiply, f"float{8 * dtype.itemsize}", multiply)

    def _inverse_of(self, blocks: Mapping[str, Any], damping: float) -> Callable[[Tensor], Tensor]:
        """Return the product with (K + damping·I)⁻¹, which leaves the entries of frozen parameters as they are."""
        chosen = {id(param) for param in self._params if param.requires_grad}
        named: dict[str, Tensor] = {name: p for name, p in self._model.named_parameters() if id(p) in chosen}
        inverse = Inverse(self._model, named, blocks, damping, argument="preconditioner")

        def precondition(rows: Tensor) -> Tensor:
            stacks = dict(zip(self._params, rows.split(self._sizes, 1)))
            stacks |= inverse.solve(stacks)
            return torch.cat([stack.reshape(len(rows), -1).to(rows) for stack in stacks.values()], 1)

        return precondition

    def _rows(self, vectors: Vectors) -> Tensor:
        """Return a vector, a matrix or a list of tensors as `[K, D]`."""
        if isinstance(vectors, Tensor):
            if vectors.ndim not in (1, 2) or len(vectors) != self.shape[1]:
                raise ValueError(f"Expected shape [D] or [D, K] with D = {self.shape[1]}, got {list(vectors.shape)}.")
            if vectors.is_complex():
                raise TypeError("The operator is real. Multiply the real and the imaginary part separately.")
            return (vectors[None] if vectors.ndim == 1 else vectors.T).detach()
        if not isinstance(vectors, Sequence) or not all(isinstance(part, Tensor) for part in vectors):
            raise TypeError(
                f"Expected a tensor or a list of them, got {type(vectors).__name__}. NumPy needs to_scipy()."
            )
        expected, found = ([list(part.shape) for part in parts] for parts in (self._params, vectors))
        if any(part.is_complex() and not param.is_complex() for part, param in zip(vectors, self._params)):
            raise TypeError("The operator is real. Multiply the real and the imaginary part separately.")
        if found != expected:
            raise ValueError(f"Expected one tensor for each parameter, of shapes {expected}, got {found}.")
        parts = (
            as_real(part.to(param.dtype) if param.is_complex() else part) for part, param in zip(vectors, self._params)
        )
        return self._rows(torch.cat([part.flatten().to(self.device) for part in parts]))

    def _finite_rows(self, name: str, vectors: Vectors) -> Tensor:
        rows = self._rows(vectors).to(self.device, self._working_dtype)
        if not rows.isfinite().all():
            raise ValueError(f"`{name}` holds NaN or infinity. Check the loss or the gradient that it came from.")
        return rows

    def _in_form_of(self, vectors: Vectors, rows: Tensor) -> Tensor | list[Tensor]:
        if isinstance(vectors, Tensor):
            return (rows[0] if vectors.ndim == 1 else rows.T).to(self.dtype)
        return [stack[0] for stack in self._stacks(rows)]

    def _stacks(self, rows: Tensor) -> list[Tensor]:
        """Cut `[K, D]` into `[K, *p]` for each parameter, in its dtype and on its device."""
        stacks = []
        for part, param in zip(rows.split(self._sizes, 1), self._params):
            stack = part.reshape(len(rows), *as_real(param).shape).to(as_real(param)).contiguous()
            stacks.append(torch.complex(*stack.unbind(-1)) if param.is_complex() else stack)
        return stacks


class _Combination(SymmetricOperator):
    """Σ cᵢAᵢ."""

    def __init__(self, terms: list[tuple[float, SymmetricOperator]]) -> None:
        first, *others = operators = [operator for _, operator in terms]
        if any(list(map(id, other._params)) != list(map(id, first._params)) for other in others):
            raise ValueError("The operators are over different parameters. Give both the same `params`, in one order.")
        groups = {operator.group for operator in operators} - {None}
        if len(groups) > 1:
            raise ValueError("The operators have different process groups. Give both the same `group`.")
        epsilon = max(operator._epsilon for operator in operators)
        super().__init__(first._model, first._params, epsilon, next(iter(groups), None))
        self._terms = terms

    def _multiply(self, rows: Tensor) -> Tensor:
        total = torch.zeros(rows.shape, dtype=self._working_dtype, device=self.device)
        for factor, operator in self._terms:
            total.add_(operator._multiply(rows), alpha=factor)
        return total


def _number(value: Any) -> float:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real):
        raise TypeError(f"An operator is scaled by one real number, not by {type(value).__name__}. A product is `@`.")
    if not math.isfinite(number):
        raise ValueError(f"An operator is scaled by a finite number, not by {number}.")
    return float(number)
