"""Calls that move elements. Their layouts are exact: what was done to the tensor is done to its owners."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import get_or_compute
from curvext._engine.graph.ops import Shape
from curvext._engine.samples.disturb import by_experiment
from curvext._engine.samples.owners import NOBODY, Owners, broadcast, is_in_order, tidy
from curvext._engine.samples.tape import InputLayout, Operand, Result

Strides = tuple[Shape, Shape, int]  # Size, stride and offset of a tensor in its memory.


def _ids(operand: Operand, shape: Shape | None = None) -> Tensor:
    ids = operand.layout.owners.ids if operand.layout else NOBODY
    return torch.tensor(ids, dtype=torch.int32, device="cpu").expand(operand.shape if shape is None else shape)


def _on_host(operands: Sequence[Operand]) -> dict[Operand, Tensor]:
    """Return the values that were kept. The indices of one call come in one transfer."""
    values = {operand: operand.value for operand in operands if operand.value is not None}
    far = {operand: value for operand, value in values.items() if operand.is_exact and not value.is_cpu}
    if len(far) > 1:
        parts = torch.cat([value.flatten() for value in far.values()]).cpu().split([v.numel() for v in far.values()])
        values |= {operand: part.to(operand.dtype).view(operand.shape) for operand, part in zip(far, parts)}
    return {operand: value.cpu() for operand, value in values.items()}


def _replayed(result: Result, data: Sequence[Operand], touched: Collection[int] | None = None) -> InputLayout | None:
    """Replay on the owners of `data`. An axis that is not `touched`, and along which none differ, shrinks to one."""
    layouts = [operand.layout for operand in data if operand.layout]
    if not layouts:
        return None
    needed = None if touched is None else {*touched, *(axis for each in layouts for axis in each.owners.axes)}
    values = _on_host([operand for operand in result.operands if operand not in data])

    def stand_in(operand: Operand) -> Tensor:
        if operand not in data:
            return values[operand] if operand in values else torch.empty(operand.shape, device="meta")
        shape = tuple(size if needed is None or axis in needed else 1 for axis, size in enumerate(operand.shape))
        ids = _ids(operand, shape)
        return ids.clone() if result.func is Tensor.__setitem__ and operand is data[0] else ids

    def replay() -> Owners:
        with torch.device("cpu"):
            owners = Owners(result.replay(stand_in).numpy())
        return tidy(owners, len(frozenset().union(*(each.owners.present for each in layouts))))

    owners = get_or_compute(result.key(), replay) if len(data) == len(result.operands) else replay()
    return InputLayout(owners, min(each.confidence for each in layouts))


def _moved(result: Result) -> InputLayout | None:
    return _replayed(result, result.operands[:1])


def _joined(result: Result) -> InputLayout | None:
    return _replayed(result, result.operands)


def _with_hosts(found: InputLayout | None, hosts: Sequence[Operand]) -> InputLayout | None:
    """Where rows of other samples are put into a batch that is in order, as in CutMix, they count as its data."""
    layouts = [operand.layout for operand in hosts if operand.layout]
    if not found or len(found.owners.axes) < 2 or any(len(each.owners.axes) != 1 for each in layouts):
        return found
    whole = (each for each in layouts if each.owners.present >= found.owners.present and is_in_order(each.owners))
    return next(whole, found)


def _concatenated(result: Result) -> InputLayout | None:
    axis, ndim = result.argument(1, "dim", "axis", default=0), len(result.shape)
    alike = all(len(operand.shape) == ndim for operand in result.operands)
    found = _replayed(result, result.operands, [axis % ndim] if alike else None)
    return _with_hosts(found, result.operands) if alike else found


def _stacked(result: Result) -> InputLayout | None:
    return _replayed(result, result.operands, ())


def _packed(result: Result) -> InputLayout | None:
    return None if result.position else _replayed(result, result.operands[:1], (0, 1))


def _items(result: Result) -> tuple:
    items = result.args[1] if isinstance(result.args[1], tuple) else (result.args[1],)
    return tuple(list(item) if isinstance(item, range | tuple) else item for item in items)


def _span(item: object) -> int:
    """Return the number of axes that an item of an index reads."""
    if isinstance(item, Operand) and item.dtype in (torch.bool, torch.uint8):
        return len(item.shape)
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _indexed(result: Result) -> InputLayout | None:
    source, items = result.operands[0], _items(result)
    if not source.layout:
        return _looked_up(result, items)
    by_leading_axes = all(item is not ... and not isinstance(item, list) for item in items)
    return _replayed(result, [source], range(sum(map(_span, items))) if by_leading_axes else None)


def _looked_up(result: Result, items: tuple) -> InputLayout | None:
    """A table's rows belong to whoever asked for them."""
    index = min((o for o in result.operands[1:] if o.layout), key=lambda o: o.layout.confidence)  # type: ignore[union-attr]
    if index.layout is None or not any(item is index for item in items):
        return None
    ids = _ids(index) if index.dtype != torch.bool else _ids(index)[index.value.cpu()]  # type: ignore[union-attr]
    # The same lookup in a table that has one row for each entry of this index, and one entry along every other axis.
    lookup: list = []
    for item in items:
        if isinstance(item, Operand | list):
            lookup.append(torch.arange(ids.numel(), device="cpu").view(ids.shape) if item is index else [0])
        else:
            lookup.append(0 if type(item) is int else slice(None) if isinstance(item, slice) else item)
    ndim = len(result.operands[0].shape) - sum(_span(item) - 1 for item in items if isinstance(item, Operand))
    place = next(i for i, item in enumerate(items) if item is index)
    before, after = (sum(item is not None for item in part) for part in (lookup[:place], lookup[place + 1 :]))
    axis = ndim - 1 - after if any(item is ... for item in lookup[:place]) else before
    with torch.device("cpu"):
        found = ids.reshape([-1 if i == axis else 1 for i in range(ndim)])[tuple(lookup)]
    return InputLayout(Owners(found.numpy()), index.layout.confidence) if found.ndim == len(result.shape) else None


def _selected(result: Result) -> InputLayout | None:
    source, index, ndim = result.operands[0], result.operands[1], len(result.shape)
    axis = result.argument(1, "dim") % max(ndim, 1)
    if source.layout:
        return source.layout if axis not in source.layout.owners.axes else _replayed(result, [source], [axis])
    shape = [-1 if i == axis else 1 for i in range(ndim)]
    return index.layout and InputLayout(Owners(index.layout.owners.ids.reshape(shape)), index.layout.confidence)  # type: ignore[return-value]


def _gathered(result: Result) -> InputLayout | None:
    source, index = result.operands[:2]
    if not source.layout:
        return index.layout
    axes, axis = source.layout.owners.axes, result.argument(1, "dim") % max(len(result.shape), 1)
    stays = axis not in axes and all(source.shape[i] == result.shape[i] for i in axes)
    return source.layout if stays else _moved(result)


def _assigned(result: Result) -> InputLayout | None:
    target, value = result.args[0], result.args[2]
    if not isinstance(value, Operand) or not (value.layout or value.in_graph):
        return target.layout or (by_experiment(result) if not isinstance(value, Operand) else None)
    return _with_hosts(_replayed(result, [target, value]), [target])


def _expanded(result: Result) -> InputLayout | None:
    layout = result.operands[0].layout
    return layout and InputLayout(broadcast(layout.owners, len(result.shape)), layout.confidence)  # type: ignore[return-value]


def overwritten(result: Result) -> InputLayout | None:
    """The layout of a tensor after a write to another view of its memory. The arguments are both, and their strides."""
    viewer, written, places = result.args

    def replay() -> Owners:
        start = min(offset for *_, offset in places)
        end = max(offset + int(np.dot(np.subtract(size, 1), stride)) for size, stride, offset in places)
        memory = torch.full((end + 1 - start,), NOBODY, dtype=torch.int32, device="cpu")
        views = [memory.as_strided(size, stride, offset - start) for size, stride, offset in places]
        for view, operand in zip(views, (viewer, written)):
            view.numpy()[...] = _ids(operand).numpy()  # Torch refuses to write where elements overlap.
        return tidy(Owners(views[0].numpy()), len(viewer.layout.owners.present) if viewer.layout else 2**31)

    confidences = (operand.layout.confidence for operand in result.operands if operand.layout)
    return InputLayout(get_or_compute(result.key(), replay), min(confidences))


RULES: dict[str, Callable[[Result], InputLayout | None]] = {
    **dict.fromkeys(
        """T mT H mH t transpose permute movedim moveaxis swapaxes swapdims flip flipud roll rot90 repeat tile take
        repeat_interleave take_along_dim narrow select chunk split split_with_sizes tensor_split unbind masked_select
        diagonal""".split(),  # noqa: SIM905
        _moved,
    ),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenated),
    **dict.fromkeys(("hstack", "vstack", "column_stack", "dstack"), _joined),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expanded),
    "stack": _stacked,
    "pack_padded_sequence": _packed,
    "getitem": _indexed,
    "setitem": _assigned,
    "index_select": _selected,
    "gather": _gathered,
}
ALL = {*RULES.values(), overwritten}
