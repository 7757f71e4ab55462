"""Values from the model run on each sample alone. They owe nothing to the engine's layout, rules or tables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from curvext._engine import (
    Batch,
    Cut,
    JacobianProducts,
    LocalHessian,
    ModelGraph,
    NoSecondDerivative,
    differentiable_gradients,
    extended,
    pull_back,
    require_twice_differentiable,
    scratch_buffers,
    seed_columns,
    sweep,
    tensors_in,
    tree_map_only,
)


class NotAlone(Exception):
    """The batch's loss is not made of the losses of its samples. The message says how that showed."""


class Alone:
    """The batch's loss is Σ cₙ ℓₙ, with ℓₙ the loss of sample n alone. The weights c follow from its gradient.

    Attributes:
        gradients: For each parameter, `[N, *p]`.
        used_differences: Whether any curvature came from finite differences.
    """

    def __init__(
        self, model: nn.Module, loss_fn: Callable, batch: Batch, graph: ModelGraph, loss: Tensor, tolerance: float
    ) -> None:
        self._model, self._loss_fn, self._parameters = model, loss_fn, graph.parameters
        self.used_differences, calls = False, graph.calls
        if any(call.is_stated or call.container for call in calls) or not (inputs := tensors_in(batch.inputs)):
            raise NotAlone("its samples are not the rows of its first input")
        n = inputs[0].shape[calls[0].batch_dim]
        try:
            self._samples = [_sample(batch, i, n, calls[0].batch_dim, 1) for i in range(n)]
            own = list(map(self._gradient, self._samples))
        except Exception:
            try:  # Many models squeeze away a batch axis of length 1.
                self._samples = [_sample(batch, i, n, calls[0].batch_dim, 2) for i in range(n)]
                own = list(map(self._gradient, self._samples))
            except Exception as error:
                raise NotAlone(f"it fails on one sample ({error!r})") from error
        whole = _flat(pull_back(graph, [loss], self._parameters, [torch.ones_like(loss)]))
        self._weights = _weights(torch.stack(list(map(_flat, own))).nan_to_num(0), whole, tolerance)
        self.gradients = [torch.stack([g.nan_to_num(0) * c for g, c in zip(rows, self._weights)]) for rows in zip(*own)]
        self._curvature = cache(self._at_units)

    def _graph(self, sample: Batch) -> tuple[ModelGraph, Tensor]:
        with extended(self._model), scratch_buffers(self._model):
            loss = sample.loss(self._model, self._loss_fn)
        return ModelGraph([loss]), loss

    def _gradient(self, sample: Batch) -> list[Tensor]:
        _, loss = self._graph(sample)
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return [gradient.to_dense() for gradient in found]

    def ggn(self, units: Sequence[Tensor]) -> list[Tensor]:
        """For each parameter, `[N, 2]`: the diagonal of each sample's Gauss-Newton matrix at the units."""
        return self._curvature(tuple(units), False)

    def hessian(self, units: Sequence[Tensor]) -> list[Tensor]:
        return self._curvature(tuple(units), True)

    def _at_units(self, units: Sequence[Tensor], of_hessian: bool) -> list[Tensor]:
        rows = []
        for sample, weight in zip(self._samples, self._weights):
            try:
                rows.append(
                    weight * self._by_autograd(sample, units, of_hessian)
                    if weight
                    else torch.zeros(len(units), 2, device="cpu").double()
                )
            except NoSecondDerivative:
                self.used_differences = True
                rows.append(weight * self._by_differences(sample, units, of_hessian))
        return list(torch.stack(rows, 1))

    def _by_autograd(self, sample: Batch, units: Sequence[Tensor], of_hessian: bool) -> Tensor:
        graph, loss = self._graph(sample)
        if graph.description.foreign:  # Its second derivative may be missing in silence.
            raise NoSecondDerivative([])
        require_twice_differentiable(graph, (op for op in graph.ops if op.reach))
        cut = Cut(graph)
        jacobian, seeds = (
            JacobianProducts(graph, cut.predictions, self._parameters),
            seed_columns(graph.roots, [torch.ones_like(loss)]),
        )
        if of_hessian:
            with torch.enable_grad():  # From the predictions, so that terms of the parameters alone are left out.
                gradient = {e: g for e, g in sweep(graph, cut.steps, seeds).items() if e in cut.predictions}
            outputs = [graph.for_autograd(edge) for edge in gradient]
            slopes = differentiable_gradients(graph, outputs, self._parameters, [g[0] for g in gradient.values()])
        else:
            hessian = LocalHessian(graph, cut.steps, seeds, cut.predictions)

        def entry(index: int, unit: Tensor) -> float:
            if of_hessian:
                return float((pull_back(graph, [slopes[index]], [self._parameters[index]], [unit])[0] * unit).sum())
            tangents = jacobian.times([unit], slice(index, index + 1))
            return sum(
                float((tangents[edge] * image).sum())
                for edge, image in (hessian @ tangents).items()
                if edge in tangents
            )

        return _table(entry, units)

    def _by_differences(self, sample: Batch, units: Sequence[Tensor], of_hessian: bool) -> Tensor:
        """Along a unit u, the Hessian is the change in uᵀJᵀg, and the Gauss-Newton matrix that with J held still."""

        def at(index: int, move: Tensor) -> tuple[JacobianProducts, dict]:
            with _moved(self._parameters[index], move):
                graph, loss = self._graph(sample)
                cut, seeds = Cut(graph), seed_columns(graph.roots, [torch.ones_like(loss)])
                with torch.no_grad():
                    found = sweep(graph, cut.steps, seeds)
                gradient = {edge: found.get(edge, edge.zeros(1)) for edge in cut.predictions}
                jacobian = JacobianProducts(graph, cut.predictions, self._parameters)
                return jacobian, (
                    {0: jacobian.transposed_times(gradient, slice(index, index + 1))[0]}
                    if of_hessian and move.any()
                    else gradient
                )

        def entry(index: int, unit: Tensor) -> float:
            step = torch.finfo(unit.dtype).eps ** (1 / 3)
            ahead, behind = (at(index, sign * step * unit)[1].values() for sign in (1, -1))
            changes = [(a - b) / (2 * step) for a, b in zip(ahead, behind)]
            if not of_hessian:
                jacobian = at(index, 0 * unit)[0]
                changes = jacobian.transposed_times(dict(zip(jacobian.edges, changes)), slice(index, index + 1))
            return float((changes[0] * unit).sum())

        return _table(entry, units)


def _table(entry: Callable[[int, Tensor], float], units: Sequence[Tensor]) -> Tensor:
    values = [[entry(index, unit) for unit in pair] for index, pair in enumerate(units)]
    return torch.tensor(values, dtype=torch.float64, device="cpu")


@contextmanager
def _moved(parameter: Tensor, move: Tensor) -> Iterator[None]:
    before = parameter.data
    parameter.data = before + move
    try:
        yield
    finally:
        parameter.data = before


def _sample(batch: Batch, index: int, n: int, batch_dim: int, copies: int) -> Batch:
    """Cut a sample out of each tensor that has N rows, or a multiple of N as flattened labels do."""

    @cache
    def cut(tensor: Tensor, is_target: bool) -> Tensor:
        axes = [axis for axis in (batch_dim, 0, 1) if axis < tensor.ndim and tensor.shape[axis] == n]
        if not axes and not (is_target and tensor.ndim and len(tensor) % n == 0):
            return tensor
        part = torch.cat([tensor.detach().chunk(n, axis := (*axes, 0)[0])[index]] * copies, axis)
        return part.requires_grad_(tensor.requires_grad)

    given = {id(tensor) for tensor in tensors_in(batch.inputs)}
    parts: Any = tree_map_only(Tensor, lambda t: cut(t, id(t) not in given), [batch.inputs, batch.targets])
    return Batch(*parts)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def _weights(own: Tensor, whole: Tensor, tolerance: float) -> list[float]:
    """Return c with Σ cₙ ∇ℓₙ = ∇L: all equal, as for a sum or a mean, or else the only ones that fit."""
    total, counts = own.sum(0), own.any(1)
    if not whole.any() or total.norm() <= tolerance / 10 * own.abs().sum(0).norm():
        raise NotAlone("the gradient is zero, which leaves each sample's weight in the loss unknown")
    options = [(total @ whole / (total @ total)).expand(len(own))]
    if 2 * counts.sum() <= own.shape[1] and torch.linalg.matrix_rank(own[counts], rtol=tolerance) == counts.sum():
        options.append(
            torch.zeros_like(counts, dtype=own.dtype).index_put_(
                (counts,), torch.linalg.lstsq(own[counts].T, whole).solution
            )
        )
    for weights in options:
        if (weights @ own - whole).norm() <= tolerance / 10 * (weights.abs() @ own.abs()).norm():
            return weights.tolist()
    raise NotAlone(
        "the samples' own gradients do not add up to the batch's, as with dropout, batch statistics or a penalty"
    )
