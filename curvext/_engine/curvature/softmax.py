"""Cross-entropy in any form: a loss whose Hessian in each row of logits is w (diag p − ppᵀ), with p a softmax.

If the loss is linear in log p, then class weights, smoothing, soft labels and reductions only change the
coefficients, which sum to −w.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.cache import cached
from curvext._engine.curvature.sqrt import Columns, HessianSqrt
from curvext._engine.forms.head import rows_at_once
from curvext._engine.forms.kernels.memory import library_chunk_size, output, spans
from curvext._engine.graph.head import HeadTensors
from curvext._engine.graph.ops import Edge, Shape
from curvext._engine.samples.codes import noise
from curvext._engine.samples.owners import Owners


class SoftmaxRoot(HessianSqrt):
    """Each term is a row. `log_p` has the classes last, which are `axis` of the logits."""

    def __init__(self, edge: Edge, axis: int, log_p: Tensor, weights: Tensor, row_owners: Owners) -> None:
        super().__init__(weights.flatten(), _flat(row_owners, tuple(weights.shape)))
        self.edge, self.axis, self.log_p, self.classes = edge, axis, log_p, log_p.shape[-1]

    def log_rows(self) -> Tensor:
        rows = self.log_p.reshape(-1, self.classes)
        return rows if rows.itemsize >= 4 else rows.log_softmax(1, torch.float32)  # Rounded, they do not add up to 1.

    def _shaped(self, columns: Tensor) -> Columns:
        return {self.edge: columns.view(-1, *self.log_p.shape).movedim(-1, 1 + self.axis)}

    def count(self, sign: int, exactly: bool) -> Tensor:
        return super().count(sign, exactly) * (self.classes - 1 if exactly else 1)

    def exact(self, sign: int, columns: slice) -> Columns:
        # With q = √p the Hessian is diag(q) (I − qqᵀ) diag(q). The reflection that maps q to the last axis
        # has a basis of the rest as its other C − 1 columns: e_c − (q + e_last) q_c / (1 + q_last).
        q = self.log_rows().mul(0.5).exp_()
        numbers = torch.arange(columns.start, columns.stop, device=q.device)
        place, chosen = numbers // (self.classes - 1), numbers % (self.classes - 1)
        lengths = q.T[chosen] * self.scales(sign) * (self.places(sign) == place[:, None])
        mirrored = q.square()
        mirrored[:, -1] += q[:, -1]
        root = mirrored * (-lengths / (1 + q[:, -1]))[..., None]
        return self._shaped(root.scatter_add_(2, chosen.view(-1, 1, 1).expand(-1, len(q), 1), lengths[..., None]))

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        # The gradient at a label drawn from the model: p − e_y.
        log_p = self.log_rows()
        p, scales = torch.exp(log_p, out=output(log_p.shape, log_p)), (scale * self.scales(sign))[:, None]
        draws = torch.rand(len(p), count, dtype=p.dtype, device=p.device)
        labels = torch.cat(
            [_invert(p[i], draws[i]) for i in spans(len(p), library_chunk_size(p.device) // self.classes)]
        )
        root = p.mul_(scales)[None] if count == 1 else p.mul_(scales).repeat(count, 1, 1)
        return self._shaped(root.scatter_add_(2, labels.T[..., None], -scales.expand(count, -1, 1)))

    def diagonal(self) -> Tensor:
        """Return w p (1 − p), `[rows, classes]`."""
        log_p = self.log_rows()
        return torch.expm1(log_p).mul_(log_p.exp()).mul_(-self.weights[:, None])

    def summed(self) -> Tensor:
        """Return the sum of all rows' Hessians, `[classes, classes]`."""
        p = self.log_rows().exp()
        total = (p * -self.weights[:, None]).T @ p
        total.diagonal().copy_(self.diagonal().sum(0))
        return total


class HeadRoot(SoftmaxRoot):
    """For `linear_cross_entropy`. Sampled columns need no logits in memory, and exact ones make them."""

    def __init__(self, edge: Edge, saved: HeadTensors, weights: Tensor, row_owners: Owners) -> None:
        stand_in = weights.new_zeros(()).expand(edge.shape)
        super().__init__(edge, 1, stand_in, weights.where(saved.counts, 0), row_owners)
        self._saved = saved

    def log_rows(self, rows: slice = slice(None)) -> Tensor:
        return F.linear(self._saved.inputs[rows], *self._saved[1:3]).log_softmax(1, self.weights.dtype)

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        draws = torch.rand(len(self.weights), count, dtype=self.weights.dtype, device=self.weights.device)
        chunks = spans(len(draws), rows_at_once(len(draws), self._saved.weight))
        labels = torch.cat([_invert(self.log_rows(rows).exp_(), draws[rows]) for rows in chunks])
        return {self.edge: self._saved.columns((scale * self.scales(sign)).expand(count, -1), labels.T)}


@cached
def _flat(owners: Owners, shape: Shape) -> Owners:
    return Owners(np.broadcast_to(owners.ids, shape).ravel())


def _invert(p: Tensor, uniform: Tensor) -> Tensor:
    """Turn uniform draws into classes. `torch.multinomial` would draw a number for every class."""
    cumulative = p.cumsum(1)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=p.shape[1] - 1)


def softmax_in(multiply: Callable[[Tensor], Tensor], shape: Shape, like: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return log p and w if a Hessian is that of cross-entropy, however the loss was written. It takes four products.

    `multiply` works on `shape`, with the classes last. Off the diagonal, column j of a row's Hessian is −w pⱼ p.
    """
    vector = noise(shape, like.dtype, like.device) - 1.5
    product = multiply(vector)

    def column(place: Tensor) -> Tensor:
        return -multiply(torch.zeros_like(vector).scatter_(-1, place, 1)).scatter_(-1, place, 0)

    first = product.abs().argmax(-1, keepdim=True)  # Likely classes, whose columns have the most digits.
    by_first = column(first)
    second = by_first.abs().argmax(-1, keepdim=True)
    by_second = column(second)
    ratio = by_first.scatter(-1, second, 0).sum(-1, True) / by_second.scatter(-1, first, 0).sum(-1, True)
    unscaled = by_first.scatter(-1, first, by_first.gather(-1, second) * ratio)
    p = (unscaled / unscaled.sum(-1, True)).nan_to_num(1 / shape[-1]).clamp(min=0)
    weights = (unscaled.sum(-1, True) / p.gather(-1, first)).nan_to_num(0, 0, 0)
    # Rounding in the product is on the scale of w, even where p is so sure that the Hessian is far smaller.
    tolerance = 64 * torch.finfo(like.dtype).eps * weights.abs().amax()
    expected = weights * p * (vector - (p * vector).sum(-1, True))
    fits = ((expected - product).abs() <= tolerance * (p + 1 / shape[-1])).all()
    return (p.log(), weights[..., 0]) if fits else None
