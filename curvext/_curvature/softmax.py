"""Cross-entropy in any form: a loss that is linear in log p, with p a softmax.

Class weights, smoothing, soft labels and reductions only change the coefficients of log p. If those
sum to −w in a row, that row's Hessian is w (diag p − ppᵀ).
"""

import numpy as np
import torch
from torch import Tensor

from curvext._curvature.root import Columns, Root
from curvext._kernels.memory import at_least_float32, chunk_size, spans
from curvext._samples.owners import Owners
from curvext._sweep.ops import LiveOp
from curvext._torch.checkpoints import Reading


class SoftmaxRoot(Root):
    """Each term is a row of the softmax."""

    def __init__(self, op: LiveOp, cotangent: Tensor, row_owners: Owners) -> None:
        self.edge, (self.axis,) = op.input(0), op.axes("dim", len(op.shape))
        with Reading():
            self.log_p = op.saved("result").detach().movedim(self.axis, -1)
        weights = -at_least_float32(cotangent).sum(self.axis)
        super().__init__(weights.flatten(), np.broadcast_to(row_owners.ids, weights.shape).ravel())
        self.classes = self.log_p.shape[-1]

    def _rows(self) -> Tensor:
        return at_least_float32(self.log_p).reshape(-1, self.classes)

    def _shaped(self, columns: Tensor) -> Columns:
        return {self.edge: columns.view(-1, *self.log_p.shape).movedim(-1, 1 + self.axis)}

    def width(self, sign: int) -> int:
        return super().width(sign) * (self.classes - 1)

    def exact(self, sign: int, columns: slice) -> Columns:
        # With q = √p the Hessian is diag(q) (I − qqᵀ) diag(q). The reflection that maps q to the last axis
        # has a basis of the rest as its other C − 1 columns: e_c − (q + e_last) q_c / (1 + q_last).
        q = self._rows().mul(0.5).exp_()
        numbers = torch.arange(columns.start, columns.stop, device=q.device)
        place, chosen = numbers // (self.classes - 1), numbers % (self.classes - 1)
        lengths = q.T[chosen] * self.scales(sign) * (self.places(sign)[0] == place[:, None])
        mirrored = q.square()
        mirrored[:, -1] += q[:, -1]
        root = mirrored * (-lengths / (1 + q[:, -1]))[..., None]
        return self._shaped(root.scatter_add_(2, chosen.view(-1, 1, 1).expand(-1, len(q), 1), lengths[..., None]))

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        # The gradient at a label drawn from the model: p − e_y.
        p, scales = self._rows().exp(), (scale * self.scales(sign))[:, None]
        draws = torch.rand(len(p), count, dtype=p.dtype, device=p.device)
        labels = torch.cat([_invert(p[i], draws[i]) for i in spans(len(p), chunk_size(p.device) // self.classes)])
        root = p.mul_(scales)[None] if count == 1 else p.mul_(scales).repeat(count, 1, 1)
        return self._shaped(root.scatter_add_(2, labels.T[..., None], -scales.expand(count, -1, 1)))


def _invert(p: Tensor, uniform: Tensor) -> Tensor:
    """Turn uniform draws into classes. `torch.multinomial` would draw a number for every class."""
    cumulative = p.cumsum(1)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_(max=p.shape[1] - 1)
