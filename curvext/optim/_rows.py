"""Inner products of the rows of a Jacobian J, which has a row for each entry of some outputs, on all ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine import (
    Accumulator,
    Block,
    ColumnRange,
    Extension,
    Form,
    Group,
    OneHotColumns,
    Outer,
    Outers,
    Reader,
    Reduction,
    Run,
    Scratch,
    UnsupportedError,
    compute,
    gather,
    spans,
    sum_over_ranks,
)
from curvext.extensions import Jacobian, TangentKernel
from curvext.kronecker._decomposition import in_float64

_BUCKET = 2**26  # Entries of J that a rank holds at once, unless one parameter has more.

Vector = Mapping[Tensor, Tensor]  # A value for each parameter.


class OutputRows:
    """The Jacobian of real tensors. Its rows are in the order of the ranks, then the tensors, then their entries.

    Attributes:
        count: The number of rows M, on all ranks together.
    """

    def __init__(self, outputs: Sequence[Tensor], parameters: Sequence[Tensor], group: Group) -> None:
        # The sum makes each a tensor of its own, and keeps a final `log_softmax` from being taken for a loss.
        self._outputs = [output + 0 for output in outputs]
        self._parameters, self._group = parameters, group
        counts = gather(sum(output.numel() for output in outputs), group)
        rank = 0 if group is None else group.rank()
        self._own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        self.count = sum(counts)
        self._held: dict[Tensor, tuple[_Held, Tensor]] = {}  # With `_places`.

    def joined(self, own: Tensor) -> Tensor:
        """Return `[M, ...]` from each rank's own rows."""
        if self._group is None:
            return own
        whole = own.new_zeros(self.count, *own.shape[1:])
        whole[self._own] = own
        return sum_over_ranks(whole, self._group)

    def products(self, vector: Vector) -> tuple[Tensor, Tensor]:
        """Return JJᵀ and J·vector, in float64. A parameter that `vector` lacks counts as zero."""
        kernel = in_float64(self._outputs[0].new_zeros(self._own.stop - self._own.start, self.count))
        image = kernel.new_zeros(len(kernel))
        if self._group is None:
            self._add_products(kernel, image, vector)
        else:
            for bucket in self._buckets():
                self._add_bucket(kernel, image, vector, bucket)
        return self.joined(kernel), self.joined(image)

    @torch.no_grad()
    def transposed_times(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """Return Jᵀ·weights for the parameters that any rank reaches, from the very J that `products` saw.

        A backward pass would round differently, and the large weights of a small damping would magnify that.
        """
        own = weights[self._own]
        found = {parameter: held.weighted_total(own, rows) for parameter, (held, rows) in self._held.items()}
        if self._group is None:
            return found
        reached = gather([parameter in found for parameter in self._parameters], self._group)
        for parameter, flags in zip(self._parameters, zip(*reached)):
            if any(flags):
                part = found[parameter] if parameter in found else torch.zeros_like(parameter)
                found[parameter] = sum_over_ranks(part.contiguous(), self._group)
        return found

    def _add_products(self, kernel: Tensor, image: Tensor, vector: Vector) -> None:
        def add(parameter: Tensor, rows: Tensor, results: list[Tensor]) -> None:
            width = results[0].shape[0] * results[0].shape[1]
            kernel.add_(_picked(_picked(results[0].reshape(width, width), rows, 0), rows, 1).to(kernel.device))
            if parameter in vector:
                image.add_(_picked(results[1].flatten(), rows, 0).to(image.device))

        self._sweep(self._parameters, [TangentKernel(), _Tangents(vector)] if vector else [TangentKernel()], add)

    def _add_bucket(self, kernel: Tensor, image: Tensor, vector: Vector, bucket: list[Tensor]) -> None:
        """Rows of different ranks must meet, so the ranks exchange these parameters' columns of J."""
        found: dict[Tensor, Tensor] = {}

        def keep(parameter: Tensor, rows: Tensor, results: list[Tensor]) -> None:
            found[parameter] = _picked(results[0].flatten(0, 1), rows, 0).reshape(len(rows), parameter.numel())

        self._sweep(bucket, [Jacobian()], keep)
        for parameter in bucket:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            own = found.pop(parameter) if parameter in found else parameter.new_zeros(len(kernel), parameter.numel())
            own = own.to(dtype)
            if parameter in vector:
                image.add_((own.conj() @ vector[parameter].flatten().to(dtype)).real.to(image.device))
            for columns in spans(parameter.numel(), _BUCKET // self.count):
                kernel.add_((own[:, columns] @ self.joined(own[:, columns]).mH).real.to(kernel.device))

    def _buckets(self) -> Iterator[list[Tensor]]:
        bucket: list[Tensor] = []
        size = 0
        for parameter in self._parameters:
            if bucket and (size + parameter.numel()) * self.count > _BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.numel()
        yield bucket

    def _sweep(self, parameters: Sequence[Tensor], extensions: list[Extension], take: "_Taker") -> None:
        """Hand each parameter's results to `take`. The graph stays."""
        outputs = [output for output in self._outputs if output.requires_grad and output.numel()]
        if not outputs:
            return
        loss = reduce(torch.add, (F.mse_loss(output, output.detach(), reduction="sum") for output in outputs))

        def ask(run: Run) -> Reader:
            run.keep_graph()
            rows = _places(run, self._outputs)
            self._require_samples(rows)
            readers, found = [extension._request(run) for extension in extensions], run.parameters
            held = run.need(OneHotColumns(), _Held, run.objective.predictions_per_sample)

            def read(index: int) -> None:
                take(found[index], rows, [reader(index) for reader in readers])
                if (each := held(index)).forms:
                    self._held[found[index]] = each, rows

            return read

        compute(loss, None, parameters, ask, cheaper="fewer outputs")

    def _require_samples(self, rows: Tensor) -> None:
        """An entry of no sample has no row in the results, which is right only if it is a constant."""
        if not (lost := rows < 0).any():
            return
        weights = lost * torch.arange(1, len(rows) + 1, device=rows.device).sqrt()  # So that none cancel.
        with torch.enable_grad():
            probe = (torch.cat([output.flatten() for output in self._outputs]) * weights).sum()
        gradients = torch.autograd.grad(probe, self._parameters, retain_graph=True, materialize_grads=True)
        if any(gradient.to_dense().any() for gradient in gradients):
            raise UnsupportedError(
                "Some entries of `outputs` depend on parameters but on no sample, as a weight penalty does. "
                "Leave them out, and give the optimizer a weight_decay."
            )


_Taker = Callable[[Tensor, Tensor, list[Tensor]], None]  # Takes a parameter, `_places` and the results.


class _Held(Reduction):
    """Keeps a parameter's part of the Jacobian in the form in which it comes: for a layer, inputs and cotangents."""

    is_linear = True

    def __init__(self, accumulator: Accumulator, columns: int) -> None:
        super().__init__(accumulator)
        self.forms: list[tuple[Form, int]] = []
        self._columns = columns

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        self.forms.append((form.settled(), place.offset))
        return True

    def result(self) -> "_Held":
        return self

    def weighted_total(self, weights: Tensor, places: Tensor) -> Tensor:
        """Return the sum of the rows at these places, each times its weight."""
        total = self.zeros(*self.shape)
        table = total.real.new_zeros(self.n * self._columns + 1)  # The last takes those of no sample.
        table[places.to(table.device)] = weights.to(table)
        table = table[:-1].view(self.n, self._columns).T
        for form, offset in self.forms:
            total += _weighted_total(form, table[offset : offset + form.columns]).reshape(self.shape)
        return total.to(self.parameter.dtype)


def _weighted_total(form: Form, weights: Tensor) -> Tensor:
    """For weights `[V, N]`."""
    if isinstance(form, Outer):
        form = form.widened()
        return form.like((form.outputs * weights[:, :, None, None]).sum(0, keepdim=True), form.inputs).total()
    if form.columns == 1 and (total := form.total(weights[0])) is not None:
        return total
    blocks = form.blocks(Scratch())
    return reduce(torch.add, (torch.tensordot(weights[v, n].to(block), block, 2) for v, n, block in blocks))


class _Tangents(Extension):
    """`[N, V]`: each row of the Jacobian times a vector."""

    savefield, source, per_sample, degree, is_linear = "_tangents", "jacobian", True, 1, True

    def __init__(self, vector: Vector) -> None:
        self._vector = vector

    def reduce(self, block: Block) -> Tensor:
        rows = block.values.reshape(*block.values.shape[:2], block.parameter.numel())
        return (rows.conj() @ self._part(block.parameter, rows).flatten()).real.T

    def reduce_outers(self, outers: Outers) -> Tensor | None:
        if outers.parameter.is_complex():
            return None
        matrix = self._part(outers.parameter, outers.inputs).reshape(len(outers.parameter), -1)
        moved = outers.inputs @ (matrix if outers.inputs_first else matrix.T)
        return (outers.cotangents * moved).sum((2, 3)).T

    def reduce_lookups(self, outers: Outers) -> Tensor:
        table = self._part(outers.parameter, outers.cotangents).reshape(len(outers.parameter), -1)
        return (outers.cotangents.conj() * table[outers.inputs]).real.sum((2, 3)).T

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], 1)

    def _part(self, parameter: Tensor, like: Tensor) -> Tensor:
        return (self._vector[parameter] if parameter in self._vector else torch.zeros_like(parameter)).to(like)

    @property
    def _needs_common_samples(self) -> bool:
        return False


def _places(run: Run, outputs: Sequence[Tensor]) -> Tensor:
    """Return n·V + v for each entry of the outputs that is prediction v of sample n, and -1 for the others."""
    device = outputs[0].device
    layouts = {run.graph[edge.op].node: run.plan.layout.owners.get(edge) for edge in run.plan.cut.predictions}
    parts = []
    for output in outputs:
        layout = layouts.get(output.grad_fn)
        ids = torch.tensor(-1, device=device) if layout is None else layout.tensor(device)
        parts.append(ids.expand(output.shape).flatten())
    owners = torch.cat(parts)
    ordered, order = owners.sort(stable=True)
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=device) - torch.searchsorted(ordered, ordered)
    return torch.where(owners < 0, -1, owners * run.objective.predictions_per_sample + places)


def _picked(result: Tensor, rows: Tensor, axis: int) -> Tensor:
    """Select along an axis, where -1 selects zeros."""
    rows = rows.to(result.device)
    return result.index_select(axis, rows.clamp(min=0)).mul_((rows >= 0).view(-1, *[1] * (result.ndim - axis - 1)))
