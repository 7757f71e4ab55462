"""`linear_cross_entropy`: a linear layer and its loss, with logits that take no memory.

The graph has a node for each, so the logits are predictions like any others. Their value is a view of zeros, and their
cotangent is a recipe that is followed for a few rows at a time. Code that knows nothing of this gets it in full.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.torch.modes import unintercepted
from curvext._engine.base.torch.nodes import will_run
from curvext._engine.base.torch.state import (
    has_dual_tensors,
    is_recording,
    is_tracing,
    is_transforming,
    without_autocast,
)
from curvext._engine.base.torch.tensors import Deferred, at_least_float32, wide
from curvext._engine.forms.head import HeadForm, Residuals, probabilities, rows_at_once
from curvext._engine.forms.kernels.matmul import matmul, product
from curvext._engine.forms.kernels.memory import spans

aten = torch.ops.aten


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return `cross_entropy(linear(input, linear_weight, linear_bias).float(), target)`, without holding the logits.

    Every extension gives what it gives with the logits. It may stand inside or outside the extended model.

    Args:
        input: `[rows, features]`.
        linear_weight: `[classes, features]`. It may be trainable, and tied.
        target: The class of each row, `[rows]`.
        linear_bias: `[classes]`.
        reduction: As for `cross_entropy`, like the last two.
        ignore_index: The target of rows that do not count.
        label_smoothing: The share of each label that is spread over all classes.
    """
    _check(input, linear_weight, target, reduction, label_smoothing)
    operands = [input, linear_weight] + ([] if linear_bias is None else [linear_bias])
    if torch.compiler.is_compiling() or is_tracing() or is_transforming() or has_dual_tensors():
        options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        return F.cross_entropy(at_least_float32(F.linear(*operands)), target, reduction=reduction, **options)
    if torch.is_autocast_enabled(kind := input.device.type) and input.dtype != torch.float64:
        operands = [operand.to(torch.get_autocast_dtype(kind)) for operand in operands]
    counts = target != ignore_index
    needs_slopes = torch.is_grad_enabled() and input.requires_grad
    call = _HeadCall(target.long().where(counts, 0), counts, float(label_smoothing), needs_slopes)
    losses = HeadLoss.apply(call, Head.apply(call, *operands))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def _check(input: Tensor, weight: Tensor, target: Tensor, reduction: str, smoothing: float) -> None:
    if input.ndim != 2 or weight.shape[1:] != input.shape[1:] or target.shape != input.shape[:1]:
        raise ValueError(
            "linear_cross_entropy takes input [rows, features], linear_weight [classes, features] and target [rows], "
            f"not {list(input.shape)}, {list(weight.shape)} and {list(target.shape)}. Flatten the leading axes."
        )
    if target.is_floating_point():
        raise TypeError(f"target must hold the number of each row's class, not {target.dtype}.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {smoothing!r}.")


class HeadTensors(NamedTuple):
    """What both nodes keep. With p the softmax and e the target's unit vector, `slopes` is (p − e)·W."""

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    counts: Tensor
    misses: Tensor
    slopes: Tensor

    def columns(self, scales: Tensor, labels: Tensor | None = None, smoothing: float = 0) -> "LogitColumns":
        """Return scale · (p − q) for scales `[V, rows]`. By default the labels are the targets."""
        labels = self.targets.expand(scales.shape) if labels is None else labels
        rows = self.inputs.detach(), self.targets, self.misses, scales.where(self.counts, 0), labels
        bias = None if self.bias is None else self.bias.detach()
        return LogitColumns.of(Residuals(self.weight.detach(), bias, smoothing, *rows))


def saved_by(op: Any) -> HeadTensors:
    """For a live operation of either kind."""
    op.gather()
    return HeadTensors(*op.node.saved_tensors[:7])


class LogitColumns(Deferred):
    """Cotangents of the logits, `[V, rows, classes]`, or `[rows, classes]` for the one that autograd carries."""

    residuals: Residuals

    @classmethod
    def of(cls, residuals: Residuals, has_columns: bool = True) -> "LogitColumns":
        columns = cls.of_shape((*residuals.scales.shape[not has_columns :], len(residuals.weight)), residuals.scales)
        columns.residuals = residuals
        return columns

    def evaluate(self) -> Tensor:
        return self.residuals.dense().to(self.dtype).view(self.shape)

    def without_values(self, operator: Any, *others: Any) -> Tensor | None:
        residuals = self.residuals
        if operator is aten.unsqueeze.default and (self.ndim, *others) == (2, 0):
            return self.of(residuals)
        if operator is aten.select.int and (self.ndim, *others) == (3, 0, 0):
            return self.of(residuals.at(slice(1)), has_columns=False)
        if operator is aten.mul.Tensor and not getattr(others[0], "ndim", 0):
            return self.of(residuals._replace(scales=residuals.scales * others[0]), self.ndim == 3)
        return None


@dataclass
class _HeadCall:
    """The options, and what the first node hands to the second."""

    targets: Tensor
    counts: Tensor
    smoothing: float
    needs_slopes: bool
    losses: Tensor = field(init=False)
    saved: HeadTensors = field(init=False)

    @unintercepted()
    def run(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.losses, misses = inputs.new_empty(2, len(inputs), dtype=wide(inputs.dtype)).unbind()
        slopes = misses.new_empty(inputs.shape if self.needs_slopes else 0)
        for rows in spans(len(inputs), rows_at_once(len(inputs), weight)):
            logits, targets = F.linear(inputs[rows], weight, bias), self.targets[rows, None]
            log_p = logits.log_softmax(1, misses.dtype)
            own = log_p.gather(1, targets)[:, 0]
            self.losses[rows] = -(own.lerp(log_p.mean(1), self.smoothing) if self.smoothing else own)
            misses[rows] = own.expm1()
            del log_p
            if self.needs_slopes:
                others = matmul(probabilities(logits).scatter_(1, targets, 0), weight)
                slopes[rows] = others.addcmul_(misses[rows, None], weight[targets[:, 0]])
        self.losses = self.losses.where(self.counts, 0)
        self.saved = HeadTensors(inputs, weight, bias, self.targets, self.counts, misses, slopes)


class Head(torch.autograd.Function):
    """The linear layer. Its slots are the input, the weight and the bias."""

    @staticmethod
    def forward(ctx: Any, call: _HeadCall, inputs: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        with without_autocast():
            call.run(inputs, weight, *bias)
        ctx.save_for_backward(*call.saved)
        # From the input, so that its samples are followed to the logits.
        return (inputs[:, :1] * 0).to(call.losses.dtype).expand(-1, len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved, nodes = HeadTensors(*ctx.saved_tensors), [node for node, _ in ctx.next_functions]
        gradients: list[Tensor | None] = [None] * len(nodes)
        for slot, (node, operand) in enumerate(zip(nodes, saved)):
            if node is not None and operand is not None and will_run(node):
                with without_autocast():
                    gradients[slot] = _through_head(saved, slot, cotangent[None])[0].to(operand.dtype)
        return None, *gradients


class HeadLoss(torch.autograd.Function):
    """The cross-entropy of each row of the logits."""

    @staticmethod
    def forward(ctx: Any, call: _HeadCall, logits: Tensor) -> Tensor:
        with unintercepted():
            ctx.save_for_backward(*(None if each is None else each.detach() for each in call.saved), logits)
        ctx.smoothing = call.smoothing
        logits.detach()  # Lets the recorder see that the logits have got their node.
        return call.losses.detach()  # Lets a private engine see that this node gives them.

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, _through_loss(ctx, cotangent[None])[0]


def _through_loss(node: Any, cotangent: Tensor) -> Tensor:
    *tensors, logits = node.saved_tensors
    saved = HeadTensors(*tensors)
    if not is_recording():
        return saved.columns(cotangent, smoothing=node.smoothing)
    # A second derivative needs the logits in full, as a function of their stand-in.
    with without_autocast():
        p = (logits + F.linear(*saved[:3])).softmax(1)
    labels = F.one_hot(saved.targets, p.shape[1]).to(p.dtype) * (1 - node.smoothing) + node.smoothing / p.shape[1]
    return cotangent.where(saved.counts, 0)[..., None] * (p - labels)


def _through_head(saved: HeadTensors, slot: int, columns: Tensor) -> Tensor:
    if not isinstance(columns, LogitColumns):
        if slot == 2:
            return columns.sum(1)
        return product(columns.mT, saved.inputs) if slot else product(columns, saved.weight)
    residuals, weight = columns.residuals, saved.weight
    if slot:
        form = HeadForm(
            residuals.changed(lambda rows: rows[None], lambda rows: rows[:, None]), np.array([len(saved.inputs)])
        )
        return form.dense()[:, 0] if slot == 1 else form.sides()[0].sums()[:, 0, 0]
    at_labels = at_least_float32(weight[residuals.labels])
    slopes = saved.slopes + (weight[saved.targets] - at_labels)
    if residuals.smoothing:
        slopes = slopes.add_(at_labels - weight.mean(0, dtype=slopes.dtype), alpha=residuals.smoothing)
    return slopes.mul_(residuals.scales[..., None])


def through_head(op: Any, slot: int, cotangent: Tensor) -> Tensor:
    return _through_head(saved_by(op), slot, cotangent).to(op.input(slot).dtype)


def through_loss(op: Any, slot: int, cotangent: Tensor) -> Tensor:
    op.gather()
    return _through_loss(op.node, cotangent)
