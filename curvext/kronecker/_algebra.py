"""Products, solves and samples that never build the block.

Inside this module a batch of vectors is `[K, D]`, one to a row, as per-sample gradients are.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from curvext.kronecker._decomposition import decompose
from curvext.kronecker._factors import diagonal, kron, multiply, outer

_VERSION = 2  # Of a saved block. Those of release 0.1 have none. All have the same fields.


class _Saved:
    """A block whose state is tensors and plain values, so that a default `torch.load` may read it."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"version": _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (version := vars(self).pop("version", 0)) > _VERSION:
            raise ValueError(f"The block was saved in format {version}, by a later release. Upgrade curvext.")
        if version < 2:  # The decomposition of a `Kronecker` may have lost small eigenvalues, so it is made anew.
            vars(self).pop("_eigen", None)


class Kronecker(_Saved):
    """The block K = F₁ ⊗ F₂ ⊗ … of size D = ∏ nᵢ, which acts on a row-major flattened parameter.

    `@` and `solve` return the shape that they are given, and read it by the first rule that fits:

    1. `[D]` is a flat vector.
    2. `[D, M]` is M vectors, as columns.
    3. Any other shape is one vector shaped like the parameter. Its axes must group, in order, into the
       sizes nᵢ: a convolution weight `[out, in, h, w]` fits factors of sizes `out` and `in·h·w`.

    `solve`, `logdet` and `sample` need symmetric positive semi-definite factors. The first such call
    decomposes each matrix factor; later calls reuse that, whatever their damping.

    Args:
        factors: Square matrices `[nᵢ, nᵢ]`, or `[nᵢ]` for a diagonal one, such as `parameter.kfac`. They are
            detached but not copied: after changing one, build a new block. Arithmetic is in at least float32.
    """

    def __init__(self, factors: Iterable[Tensor]) -> None:
        factors = _validated(factors)
        dtype = reduce(torch.promote_types, (factor.dtype for factor in factors), torch.float32)
        self._factors = [factor.detach().to(dtype) for factor in factors]
        self._sizes = [len(factor) for factor in factors]
        # How far rounding can take a factor from symmetric semi-definite, relative to its norm.
        self._slack = max(torch.finfo(d).eps for d in (torch.float32, *(f.dtype for f in factors))) ** 0.5

    def __repr__(self) -> str:
        return f"Kronecker({' ⊗ '.join(str(list(factor.shape)) for factor in self._factors)})"

    def __matmul__(self, v: Tensor) -> Tensor:
        """Compute Kv, in the shape of `v`."""
        return _map_vectors(lambda rows: multiply(self._factors, self._sizes, rows), v, self._sizes)

    def solve(self, v: Tensor, damping: float | Tensor = 0.0, *, stacked: bool = False) -> Tensor:
        """Compute (K + damping·I)⁻¹v, in the shape of `v`. A singular block needs positive damping.

        With `stacked`, `v` is `[Q, *p]` or `[Q, D]`: Q vectors along its first axis, as in `grad_batch`.
        """
        return self._eigen.solve(v, damping, stacked=stacked)

    def logdet(self, damping: float | Tensor = 0.0) -> Tensor:
        """Compute log det(K + damping·I): a scalar, differentiable in `damping`, and -inf for a singular matrix."""
        return self._eigen.logdet(damping)

    def sample(self, n: int, damping: float | Tensor = 0.0) -> Tensor:
        """Draw `[n, D]` from the normal with mean 0 and precision K + damping·I, with torch's global generator."""
        return self._eigen.sample(n, damping)

    def trace(self) -> Tensor:
        """Compute tr K = ∏ tr Fᵢ, a scalar."""
        return torch.stack([diagonal(factor).sum() for factor in self._factors]).prod()

    def diagonal(self) -> Tensor:
        """Compute the diagonal of K, `[D]`."""
        return outer([diagonal(factor) for factor in self._factors]).flatten()

    def to_dense(self) -> Tensor:
        """Build K, `[D, D]`. Only this method expands a diagonal factor."""
        return kron(self._factors)

    @cached_property
    def _eigen(self) -> "EigenBlock":
        values, bases = zip(*decompose(self._factors, self._slack))
        return EigenBlock(bases, outer(values))


class EigenBlock(_Saved):
    """The block Q diag(λ) Qᵀ with Q = Q₁ ⊗ Q₂ ⊗ …, and the methods of `Kronecker`.

    The eigenvalues need not be an outer product, so they can be corrected while the basis stays.

    Args:
        bases: Orthogonal matrices `[nᵢ, nᵢ]` with eigenvectors as columns; `None` is the identity.
        eigenvalues: λ, not negative, of shape `[n₁, n₂, …]`.
    """

    def __init__(self, bases: Sequence[Tensor | None], eigenvalues: Tensor) -> None:
        self.bases = bases
        self.eigenvalues = eigenvalues
        self._sizes = eigenvalues.shape

    def to_eigenbasis(self, rows: Tensor) -> Tensor:
        """Compute Qᵀv for each v in `rows`, which is `[K, D]` or `[K, *parameter.shape]`; the shape is kept."""
        transposes = [None if basis is None else basis.T for basis in self.bases]
        return multiply(transposes, self._sizes, rows).reshape(rows.shape)

    def __repr__(self) -> str:
        return f"EigenBlock({' ⊗ '.join(map(str, self._sizes))})"

    def __matmul__(self, v: Tensor) -> Tensor:
        return _map_vectors(partial(self._rescale, torch.mul, self.eigenvalues.flatten()), v, self._sizes)

    def solve(self, v: Tensor, damping: float | Tensor = 0.0, *, stacked: bool = False) -> Tensor:
        on_rows = partial(self._rescale, torch.div, self._invertible(damping))
        return (_map_stack if stacked else _map_vectors)(on_rows, v, self._sizes)

    def logdet(self, damping: float | Tensor = 0.0) -> Tensor:
        return self._damped(damping).log().sum()

    def sample(self, n: int, damping: float | Tensor = 0.0) -> Tensor:
        if n < 0:
            raise ValueError(f"n is the number of samples and cannot be negative, but is {n}.")
        deviations = self._invertible(damping).rsqrt()
        noise = torch.randn(n, len(deviations), dtype=deviations.dtype, device=deviations.device)
        return self._from_eigenbasis(noise * deviations)

    def trace(self) -> Tensor:
        return self.eigenvalues.sum()

    def diagonal(self) -> Tensor:
        squares = [None if basis is None else basis.square() for basis in self.bases]
        return multiply(squares, self._sizes, self.eigenvalues.reshape(1, -1).clone())[0]

    def to_dense(self) -> Tensor:
        values = self.eigenvalues
        return self @ torch.eye(values.numel(), dtype=values.dtype, device=values.device)

    def _from_eigenbasis(self, rows: Tensor) -> Tensor:
        return multiply(self.bases, self._sizes, rows)

    def _rescale(self, operation: Callable[[Tensor, Tensor], Tensor], values: Tensor, rows: Tensor) -> Tensor:
        return self._from_eigenbasis(operation(self.to_eigenbasis(rows), values))

    def _damped(self, damping: float | Tensor) -> Tensor:
        require_damping(damping)
        return (self.eigenvalues + damping).flatten()

    def _invertible(self, damping: float | Tensor) -> Tensor:
        values = self._damped(damping)
        if damping == 0 and not values.all():
            raise ValueError("The block is singular to working precision, so it has no inverse. Pass damping > 0.")
        return values


AnyBlock = Kronecker | EigenBlock
torch.serialization.add_safe_globals([Kronecker, EigenBlock])


def require_damping(damping: float | Tensor) -> None:
    if (isinstance(damping, Tensor) and damping.numel() != 1) or not 0 <= damping < math.inf:
        raise ValueError(f"damping must be one finite number, zero or more, but is {damping}.")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which parameter's block an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the block of '{name}': {error}") from None


def _validated(factors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(factors, Tensor):
        raise TypeError("Kronecker takes a list of factors, but got a tensor. Write a single factor as [factor].")
    factors = list(factors)
    if not factors:
        raise ValueError("Kronecker needs at least one factor, but the list is empty.")
    for position, factor in enumerate(factors):
        if not isinstance(factor, Tensor) or not factor.is_floating_point():
            kind = factor.dtype if isinstance(factor, Tensor) else type(factor).__name__
            raise TypeError(f"Factor {position} is {kind}. Convert it to a real floating-point tensor.")
        if factor.ndim not in (1, 2) or factor.shape[0] != factor.shape[-1] or not factor.numel():
            raise ValueError(
                f"Factor {position} has shape {list(factor.shape)}. Pass [n, n], or [n] for a diagonal, with n > 0."
            )
        if factor.device != factors[0].device:
            raise ValueError(f"The factors are on {factors[0].device} and {factor.device}. Move them to one device.")
    return factors


def _map_vectors(on_rows: Callable[[Tensor], Tensor], v: Tensor, sizes: Sequence[int]) -> Tensor:
    """Apply a function of `[K, D]` to `v`, by the shape rules of `Kronecker`."""
    _require_tensor(v)
    size = math.prod(sizes)
    if v.ndim == 2 and len(v) == size:
        return on_rows(v.T).T
    if is_one_vector(v.shape, sizes):
        return on_rows(v.reshape(1, size)).reshape(v.shape)
    raise ValueError(
        f"Shape {list(v.shape)} does not fit factors of sizes {list(sizes)}. Pass a flat vector [{size}], "
        f"columns [{size}, M], or a tensor whose axes group in order into {list(sizes)}."
    )


def _map_stack(on_rows: Callable[[Tensor], Tensor], v: Tensor, sizes: Sequence[int]) -> Tensor:
    """Apply a function of `[K, D]` to `[K, *p]`."""
    _require_tensor(v)
    if not v.ndim or not is_one_vector(v.shape[1:], sizes):
        raise ValueError(
            f"Shape {list(v.shape)} is no stack of vectors for factors of sizes {list(sizes)}. With stacked=True, pass "
            f"[Q, {math.prod(sizes)}], or [Q, *p] for the parameter's shape p."
        )
    return on_rows(v.reshape(len(v), math.prod(sizes))).reshape(v.shape)


def _require_tensor(v: object) -> None:
    if not isinstance(v, Tensor):
        raise TypeError(f"The vector must be a tensor, not {type(v).__name__}. Convert it with torch.as_tensor.")


def is_one_vector(shape: Sequence[int], sizes: Sequence[int]) -> bool:
    return math.prod(shape) == math.prod(sizes) and (len(shape) == 1 or _cuts(sizes) <= _cuts(shape))


def _cuts(shape: Sequence[int]) -> set[int]:
    """The products of leading axes. A shape that only splits the axes of another has all of its cuts."""
    return set(accumulate(shape, operator.mul, initial=1))
