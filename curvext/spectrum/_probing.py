"""What the estimators share: checked products, a progress bar, and random vectors that all ranks agree on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from curvext.kronecker import AnyBlock


class SymmetricMatrix(Protocol):
    """A symmetric matrix that is known by its products."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def __matmul__(self, other: Any, /) -> Any: ...


Operator = SymmetricMatrix | AnyBlock | Mapping[str, AnyBlock]


class BlockDiagonal:
    """Kronecker blocks along a diagonal."""

    def __init__(self, blocks: Sequence[AnyBlock]) -> None:
        if not blocks or not all(isinstance(block, AnyBlock) for block in blocks):
            raise TypeError("Expected blocks by name, as `ekfac` gives. Wrap each list of factors in `Kronecker`.")
        diagonals = [block.diagonal() for block in blocks]
        self._blocks, self._sizes, self.diagonal = blocks, list(map(len, diagonals)), torch.cat(diagonals)
        self.shape, self.dtype, self.device = (sum(self._sizes),) * 2, self.diagonal.dtype, self.diagonal.device

    def __matmul__(self, columns: Tensor) -> Tensor:
        return torch.cat([block @ part for block, part in zip(self._blocks, columns.split(self._sizes))])


class Prober:
    """Multiplies an operator by vectors, which it keeps in at least float32."""

    def __init__(self, operator: SymmetricMatrix, bar: tqdm) -> None:
        self.operator, self._bar = operator, bar
        self.dim, self.device = operator.shape[0], operator.device
        self.dtype = torch.promote_types(operator.dtype, torch.float32)
        self.eps = torch.finfo(operator.dtype).eps
        seed = [int(torch.randint(2**62, (), device="cpu"))]
        if (group := getattr(operator, "group", None)) is not None:
            dist.broadcast_object_list(seed, group=group, group_src=0)
        self.generator = torch.Generator("cpu").manual_seed(seed[0])

    def __matmul__(self, columns: Tensor) -> Tensor:
        product = (self.operator @ columns.to(self.device, self.operator.dtype)).detach()
        if not product.isfinite().all():
            raise ValueError("A product with the operator is not finite. Check the loss, the data and the parameters.")
        self._bar.update(columns.shape[1])
        return product.to(columns)

    def random_signs(self, count: int) -> Tensor:
        """`[dim, count]` entries of ±1."""
        bits = torch.randint(2, (self.dim, count), generator=self.generator, dtype=torch.int8, device="cpu")
        return (2 * bits - 1).to(self.device, self.dtype)

    def to_dense(self) -> Tensor:
        """The whole matrix, for operators so small that an estimate would take more products."""
        self._bar.total = self.dim
        return self @ torch.eye(self.dim, dtype=self.dtype, device=self.device)


@contextmanager
def probing(operator: Operator, description: str, products: int | None, progress: bool) -> Iterator[Prober]:
    """A prober whose bar counts up to `products`."""
    if isinstance(operator, AnyBlock | Mapping):
        operator = BlockDiagonal(list(operator.values()) if isinstance(operator, Mapping) else [operator])
    if not isinstance(getattr(operator, "dtype", None), torch.dtype) or not operator.dtype.is_floating_point:
        raise TypeError(
            "Expected an operator of curvext.operators, a `Kronecker` block or a real floating-point tensor, got"
            f" {type(operator).__name__} with dtype {getattr(operator, 'dtype', None)}. Pass the operator itself, not"
            " its `to_scipy()`."
        )
    if len(operator.shape) != 2 or operator.shape[0] != operator.shape[1] or operator.shape[0] == 0:
        raise ValueError(f"The operator must be square and not empty, but its shape is {tuple(operator.shape)}.")
    if isinstance(operator, Tensor):
        asymmetry = (operator - operator.T).norm()
        if asymmetry > torch.finfo(operator.dtype).eps ** 0.5 * operator.norm():
            raise ValueError("The matrix must be symmetric. For its symmetric part, pass `(matrix + matrix.T) / 2`.")
    with tqdm(desc=description, total=products, unit=" products", disable=not progress) as bar:
        yield Prober(operator, bar)
