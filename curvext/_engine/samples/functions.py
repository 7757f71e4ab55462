"""The layout of a torch function's result, from those of its arguments. What no table knows goes by experiment."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvext._engine.samples import rearranging
from curvext._engine.samples.disturb import by_experiment
from curvext._engine.samples.owners import NOBODY, Owners, broadcast, leading, moved, reshaped
from curvext._engine.samples.tape import Input, InputLayout, Operand, Result, Trace

Rule = Callable[[Result], InputLayout | None]
_Candidate = tuple[Operand, Owners | None]


def _best(candidates: Iterable[_Candidate]) -> InputLayout | None:
    found = [(operand.layout.confidence, owners) for operand, owners in candidates if owners and operand.layout]
    confidence = min((confidence for confidence, _ in found), default=None)
    return (
        None
        if confidence is None
        else InputLayout(leading([owners for own, owners in found if own == confidence]), confidence)
    )


def _through(operand: Operand, sources: Iterable[int | None]) -> _Candidate:
    return operand, operand.layout and moved(operand.layout.owners, tuple(sources))  # type: ignore[return-value]


def pointwise(result: Result) -> InputLayout | None:
    return _best((o, broadcast(o.layout.owners, len(result.shape))) for o in result.operands if o.layout)


def in_place(result: Result) -> InputLayout | None:
    """The first operand's samples stay where they are. If they also meet, that counts as data."""
    first = result.operands[0]
    return first.layout if first.layout and first.shape == result.shape else by_experiment(result)


def reshape(result: Result) -> InputLayout | None:
    first = result.operands[0]
    if np.prod(first.shape) != np.prod(result.shape):  # A view as another type.
        return by_experiment(result)
    return _best([(first, first.layout and reshaped(first.layout.owners, first.shape, result.shape))])  # type: ignore[list-item]


def copied(result: Result) -> InputLayout | None:
    return _best((o, broadcast(o.layout.owners, len(result.shape))) for o in result.operands[1:] if o.layout)


def _reduction(position: int, result: Result) -> InputLayout | None:
    """`position` is that of the argument that names the axes."""
    first, dims = result.operands[0], result.argument(position, "dim", "axis", "other")
    if isinstance(dims, Operand):  # As in `torch.max(a, b)`.
        return pointwise(result)
    ndim = len(first.shape)
    dims = [dims] if type(dims) is int else dims if isinstance(dims, list | tuple) and dims else range(ndim)
    kept = [axis for axis in range(ndim) if axis not in dims and axis - ndim not in dims]
    sources = [axis if axis in kept else None for axis in range(ndim)] if len(result.shape) == ndim else kept
    return _best([_through(first, sources)]) if len(sources) == len(result.shape) else by_experiment(result)


def _sorted(position: int, result: Result) -> InputLayout | None:
    """Along a sample axis, values decide whose entry comes where. `position` is that of the axis."""
    first = result.operands[0]
    if not first.layout or not first.shape:
        return None
    axis = result.argument(position, "dim", "axis", default=-1) % len(first.shape)
    return None if axis in first.layout.owners.axes else first.layout


def _unique(result: Result) -> InputLayout | None:
    """The distinct values are nobody's. The way back to them is laid out like the input."""
    first, is_inverse = result.operands[0], result.position == 1 and result.kwargs.get("return_inverse")
    return first.layout if is_inverse and first.shape == result.shape else None


def _leading_axes(passing: Callable[[Result], int], result: Result) -> InputLayout | None:
    """`passing` tells how many of the first operand's axes pass through untouched."""
    first, count = result.operands[0], passing(result)
    sources = (axis if axis < count else None for axis in range(len(result.shape)))
    fits = first.shape[:count] == result.shape[:count]
    return (_best([_through(first, sources)]) if fits else None) or by_experiment(result)


def _before_features(result: Result) -> int:
    """For a layer: the number of axes before those that its weight reads."""
    ndim, name = len(result.operands[0].shape), name_of(result.func)
    if name.startswith("conv"):
        return ndim - len(result.operands[1].shape) + 1
    return ndim - (1 if name == "linear" else np.size(result.argument(1, "normalized_shape")))


def takes_samples_for_features(result: Result) -> bool:
    """Tell whether a layer reads the samples as its features, as it does when the input has no batch axis."""
    first = result.operands[0]
    if name_of(result.func) not in _LAYERS + ["layer_norm", "rms_norm"] or not first.layout or first.layout.confidence:
        return False
    features = _before_features(result)
    others = tuple(axis for axis in range(len(first.shape)) if axis != features)
    return moved(first.layout.owners, others) is None or (
        isinstance(first.trace, Input) and first.trace.axis == features
    )


def _matmul(result: Result) -> InputLayout | None:
    left, right = result.operands[:2]
    ndim, (a, b) = len(result.shape), (len(left.shape), len(right.shape))
    batch = ndim - (a > 1) - (b > 1)

    def batch_axes(own: int) -> list[int | None]:
        return [axis if axis >= 0 else None for axis in range(max(own - 2, 0) - batch, max(own - 2, 0))]

    rows = _through(left, batch_axes(a) + [a - 2] * (a > 1) + [None] * (b > 1))
    columns = _through(right, batch_axes(b) + [None] * (a > 1) + [b - 1] * (b > 1))
    # Samples along the inner axis may be permuted or pooled by the other operand's values.
    contracted = [operand.layout.confidence for operand, owners in (rows, columns) if operand.layout and not owners]
    best = _best([rows, columns])
    return (
        best
        if best and all(best.confidence <= confidence for confidence in contracted)
        else by_experiment(result) or best
    )


def _recurrent(result: Result) -> InputLayout | None:
    first = result.operands[0]
    if result.position == 0:
        return _best([_through(first, [*range(len(first.shape) - 1), None])])
    if not first.layout or len(first.shape) == 3:
        return _best([_through(first, (None, 0 if result.argument(8, "batch_first") else 1, None))])
    # A packed batch begins with one row of each sequence.
    rows = np.broadcast_to(first.layout.owners.ids.max(1), first.shape[:1])[: result.shape[1]]
    return InputLayout(Owners(rows[None, :, None]), first.layout.confidence)


def _bags(result: Result) -> InputLayout | None:
    ids, offsets = result.operands[0], result.argument(2, "offsets")
    if offsets is None or not ids.layout:
        return _best([_through(ids, (0, None))]) if len(ids.shape) == 2 else None
    starts = offsets.value.cpu().numpy()
    bag = np.searchsorted(starts, np.arange(ids.shape[0]), side="right") - 1
    owners = np.full(len(starts), NOBODY)
    owners[bag] = members = np.broadcast_to(ids.layout.owners.ids, ids.shape)
    return (
        InputLayout(Owners(owners[: result.shape[0], None]), ids.layout.confidence)
        if (owners[bag] == members).all()
        else None
    )


def _names(text: str) -> list[str]:
    return text.split()


_LAYERS = _names("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
_POOLS = [
    f"{adaptive}{kind}_pool{axes}d{indices}"
    for adaptive in ("", "adaptive_")
    for kind in ("max", "avg", "lp")
    for axes in (1, 2, 3)
    for indices in ("", "_with_indices")
]
# These need no operand's values.
_BY_SHAPES: dict[str, Any] = {
    name: rule
    for rule, names in {
        pointwise: _names("""
            and or xor invert rsub rdiv truediv floordiv floor_divide mod rmod rpow rtruediv rfloordiv multiply divide
            subtract true_divide pos lshift rshift masked_fill isclose normal
        """),
        in_place: _names("""
            to type type_as float double half bfloat16 long int bool cpu cuda contiguous clone detach data requires_grad
            pin_memory dropout dropout1d dropout2d dropout3d alpha_dropout relu relu6 gelu silu elu selu celu mish
            leaky_relu prelu hardtanh hardswish hardsigmoid softplus log_sigmoid softmax log_softmax cumsum cumprod
            normalize layer_norm rms_norm group_norm instance_norm batch_norm tril triu bernoulli
            multi_head_attention_forward
        """),
        copied: _names("copy new_tensor"),
        reshape: _names("view reshape flatten unflatten squeeze unsqueeze ravel view_as reshape_as"),
        partial(_reduction, 1): _names("""
            sum mean nansum nanmean prod amax amin argmax argmin max min all any var std var_mean std_mean logsumexp
            median count_nonzero
        """),
        partial(_sorted, 1): _names("sort argsort"),
        partial(_sorted, 2): ["topk"],
        _unique: _names("msort unique unique_consecutive"),
        partial(_reduction, 2): _names("norm linalg_norm linalg_vector_norm"),
        partial(_leading_axes, _before_features): _LAYERS,
        partial(_leading_axes, lambda result: len(result.operands[0].shape)): _names("embedding one_hot"),
        partial(_leading_axes, lambda result: len(result.shape) - 1): ["scaled_dot_product_attention"],
        partial(_leading_axes, lambda result: len(result.shape) - len(result.argument(1, "pad")) // 2): ["pad"],
        partial(_leading_axes, lambda result: 1): [*_POOLS, "interpolate"],
        _recurrent: _names("lstm gru rnn_tanh rnn_relu"),
    }.items()
    for name in names
}
_BY_VALUES: dict[str, Rule] = {
    **dict.fromkeys(_names("matmul mm bmm mv"), _matmul),
    "embedding_bag": _bags,
    **rearranging.RULES,
}
_READS_FIRST_ONLY = _names("to type_as view_as reshape_as expand_as")
_OVERWRITES = _names("fill zero normal uniform random exponential")


@cache
def name_of(func: Callable) -> str:
    """Return one name for `add`, `add_`, `__iadd__` and the rest."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # A property, such as `T`.
        return func.__self__.__name__  # type: ignore[attr-defined]
    if name.startswith("__i") and name[3:-2] in _names("add sub mul div truediv floordiv mod pow and or xor"):
        return name[3:-2]
    return name.strip("_")


@cache
def rule_for(func: Callable) -> tuple[Rule | None, bool, bool]:
    """Return the rule, whether it may read values, and whether only the first tensor counts.

    A function without a rule returns something new, or must not be called again.
    """
    name, origin = name_of(func), f"{getattr(func, '__module__', '')} {getattr(func, 'namespace', '')}"
    overwrites = name in _OVERWRITES and func.__name__.endswith("_")
    is_new = overwrites or name.endswith("_like") or name in ("grad", "backward")
    is_new |= name.startswith("new_") and name != "new_tensor"
    if is_new or "distributed" in origin or "c10d" in origin:
        return None, False, False
    if name not in _BY_VALUES and (rule := _BY_SHAPES.get(name) or (pointwise if _is_pointwise(name) else None)):
        return rule, False, name in _READS_FIRST_ONLY
    return _BY_VALUES.get(name, by_experiment), True, name in _READS_FIRST_ONLY


def supplies_rows(trace: Trace) -> bool:
    """Tell whether a call may put data beside what came through the graph, and not just on top of it."""
    if not isinstance(trace, Result) or (trace.rule is not by_experiment and trace.rule not in rearranging.ALL):
        return False
    return any(operand.trace and not operand.is_exact for operand in trace.operands)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def depends_on_values(func: Callable, args: tuple, is_traced: Callable[[Tensor], object]) -> bool:
    """Tell the calls that break their function's rule: `where(mask)`, and a lookup in the samples."""
    name = name_of(func)
    return (name == "where" and len(args) == 1) or (name == "embedding" and bool(is_traced(args[1])))
