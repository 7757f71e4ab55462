"""What a pass over the training set keeps of each sample: numbers that are summed over the parameters."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from curvext._engine import (
    GRADIENT,
    Accumulator,
    Adder,
    ColumnRange,
    Extension,
    Form,
    Group,
    Indexed,
    Merger,
    Norms,
    Outer,
    Parameters,
    Reduction,
    Run,
    gather,
    matmul,
    sum_over_ranks,
)
from curvext.extensions import DirectionalGrad
from curvext.kronecker._inverse import Inverse
from curvext.kronecker._rotation import Rotation


class _SampleNumbers(Merger):
    """`[N, *shape]`. A batch's weight turns its mean into a sum."""

    def __init__(
        self, extension: Extension | None, parameters: Parameters, shape: tuple[int, ...], group: Group
    ) -> None:
        super().__init__(extension, parameters, group)
        self._shape, self._widest = shape, max(parameters, key=lambda name: parameters[name].itemsize)
        self._pieces: list[Tensor] = []

    def request(self, run: Run, weight: float) -> Adder | None:
        run.plan.require_common_samples("An influence score")
        self._pieces.append(self.zeros(self._widest, (run.n, *self._shape)))
        return self._adder(run, weight, self._pieces[-1]) if weight else None

    def _adder(self, run: Run, weight: float, rows: Tensor) -> Adder:
        raise NotImplementedError

    def joined(self) -> Tensor:
        """Return the rows of all batches of all ranks."""
        counts = gather(sum(map(len, self._pieces)), self.group)
        rows = self.zeros(self._widest, (sum(counts), *self._shape))
        start = sum(counts[: self.group.rank()]) if self.group else 0
        if self._pieces:
            torch.cat(self._pieces, out=rows[start : start + sum(map(len, self._pieces))])
        return sum_over_ranks(rows, self.group)


class Products(_SampleNumbers):
    """gₙ·d for each direction, `[N, Q]`."""

    def __init__(self, parameters: Parameters, directions: Mapping[Tensor, Tensor], group: Group) -> None:
        super().__init__(DirectionalGrad(directions), parameters, (len(next(iter(directions.values()))),), group)

    def _adder(self, run: Run, weight: float, rows: Tensor) -> Adder:
        read = self.extension._request(run)

        def add(name: str, index: int) -> None:
            rows.add_(read(index).to(rows.device), alpha=weight)

        return add


class SelfProducts(_SampleNumbers):
    """gₙᵀ(K + damping·I)⁻¹gₙ, `[N]`."""

    def __init__(self, inverse: Inverse, group: Group) -> None:
        super().__init__(None, inverse.parameters, (), group)
        self._scopes, self._factor = inverse.scopes, inverse.of_identity if inverse.is_identity else 1
        self._weights = {id(s.weight): inverse.eigenvalues(s).reciprocal_() for s in inverse.scopes if s.block}

    def _adder(self, run: Run, weight: float, rows: Tensor) -> Adder:
        request = (_WeightedNorms, self._weights.__getitem__) if self._weights else (Norms,)
        rotation = Rotation(run, GRADIENT, self._scopes, *request)

        def add(name: str, index: int) -> None:
            for _, norms in rotation.finished(index):
                rows.add_(norms.to(rows.device), alpha=self._factor * weight**2)

        return add


class _WeightedNorms(Reduction):
    """Σᵢ wᵢ gₙᵢ², with flat weights that are looked up by the `id` of the parameter."""

    def __init__(self, accumulator: Accumulator, weights_of: Callable[[int], Tensor]) -> None:
        super().__init__(accumulator)
        self._weights, self.result_shape = weights_of(id(self.parameter)).to(self.dtype), (self.n,)

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        if isinstance(form, Outer) and form.positions == 1:
            left, right = (
                side.square().to(self.dtype) for side in form.ordered(form.outputs[0, :, 0], form.inputs[:, 0])
            )
            self.value = (matmul(left, self._weights.view(form.matrix)) * right).sum(1)
        elif isinstance(form, Indexed):
            squared = form.squared()
            self.value = (self._weights.view(form.matrix)[squared.ids] * squared.outputs[0]).sum((1, 2))
        return self.value is not None

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        self.value = self.zeros(self.n) if self.value is None else self.value
        rows = block.reshape(samples.stop - samples.start, len(self._weights))
        self.value[samples] = rows.square().to(self.dtype) @ self._weights
