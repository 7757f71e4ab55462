"""Which arguments hold the samples: by the convention of the first tensor, or as the user states."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from curvext._engine.base.errors import InputError
from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.samples.owners import Owners, along
from curvext._engine.samples.record.tracker import Tracker
from curvext._engine.samples.tape import Confidence, Input

Holder = Tensor | PackedSequence


_HOLDERS, _SEQUENCES, _PLAIN = (Tensor, PackedSequence), (list, tuple), (type(None), int, float, str)


def _holders_in(value: Any, found: list | None = None) -> list[Holder]:
    found = [] if found is None else found
    if isinstance(value, _HOLDERS):
        found.append(value)
        return found
    for item in value if isinstance(value, _SEQUENCES) else _contents(value):
        if type(item) is Tensor:
            found.append(item)
        elif not isinstance(item, _PLAIN):
            _holders_in(item, found)
    return found


def _contents(value: Any) -> Iterable:
    if type(value) is dict or isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, entry.name, None) for entry in dataclasses.fields(value)]
    return vars(value).values() if isinstance(value, Distribution) else ()


def tensors_in(value: Any) -> list[Tensor]:
    return [holder if isinstance(holder, Tensor) else holder.data for holder in _holders_in(value)]


def _data_of(holder: Holder) -> Tensor:
    return holder if isinstance(holder, Tensor) else holder.data


def _length(holder: Holder, batch_dim: int) -> int | None:
    if isinstance(holder, PackedSequence):
        return int(holder.batch_sizes[0])
    return holder.size(batch_dim) if -holder.ndim <= batch_dim < holder.ndim and not holder.is_nested else None


def _packed_layout(sizes: Tensor, order: Tensor | None, ndim: int) -> Owners:
    confidences = np.concatenate([np.arange(size) for size in sizes.tolist()])
    return Owners((confidences if order is None else order.cpu().numpy()[confidences]).reshape(-1, *[1] * (ndim - 1)))


def _input_for(tracker: Tracker, tensor: Tensor) -> Input:
    if not isinstance(trace := tracker.find(tensor), Input):
        trace = tracker[tensor] = Input(tuple(tensor.shape))
        tracker.call.inputs.append(trace)
    return trace


def _seed(tracker: Tracker, holder: Holder, confidence: Confidence, batch_dim: int) -> None:
    tensor, n = _data_of(holder), tracker.call.n
    trace = _input_for(tracker, tensor)
    if not n or not tracker.call.counts_rows or _length(holder, batch_dim) != n:
        return
    if isinstance(holder, PackedSequence):
        trace.holds(confidence, partial(_packed_layout, holder.batch_sizes, holder.sorted_indices, tensor.ndim))
    else:
        trace.holds(confidence, partial(along, tensor.ndim, batch_dim % tensor.ndim, n), batch_dim % tensor.ndim)


def _in_order(module: nn.Module, args: tuple, kwargs: dict, batch_dim: int) -> list[Holder]:
    """Return the tensors among the arguments, first the one that counts the samples. A single number cannot."""
    holders = _holders_in((args, kwargs))
    if len(holders) > 1 and not args and len({_length(holder, batch_dim) for holder in holders}) > 1:
        leading = kwargs.get(next(iter(inspect.signature(module.forward).parameters), None))  # Keys come in any order.
        if isinstance(leading, Tensor) and _length(leading, batch_dim) != 1:
            holders.insert(0, leading)
    return sorted(holders, key=lambda holder: not _data_of(holder).ndim) if len(holders) > 1 else holders


def seed_arguments(tracker: Tracker, module: nn.Module, args: tuple, kwargs: dict, batch_dim: int) -> None:
    """Trace the arguments of a root module. Unless the samples were stated, the first tensor counts them."""
    call, holders = tracker.call, _in_order(module, args, kwargs, batch_dim)
    named = [*enumerate(args), *kwargs.items()]
    named += [item for _, value in named if isinstance(value, Mapping) for item in value.items()]
    call.matrices.append({k: v for k, v in named if isinstance(v, Tensor) and v.ndim == 2 and not v.requires_grad})
    if not call.is_stated and holders:
        first = _data_of(holders[0])
        call.n = _length(holders[0], batch_dim)
        call.source = None if first.grad_fn is None else sequence_number(first.grad_fn)
        call.batch_dim = batch_dim if call.n is None else batch_dim % first.ndim
        call.container = next((type(v).__name__ for _, v in named if _lists_like_tensors(v, first)), "")
    for position, holder in enumerate(holders):
        tensor, defines = _data_of(holder), position == 0 and not call.is_stated
        if tensor.is_nested or id(tensor) in tracker.traced or (isinstance(tensor, nn.Parameter) and not defines):
            continue
        if not call.is_stated or tensor.grad_fn is None:
            _seed(tracker, holder, Confidence.DEFINING if defines else Confidence.SAME_LENGTH, batch_dim)


def _lists_like_tensors(value: Any, first: Tensor) -> bool:
    if type(value) not in (list, tuple) or not value or value[0] is not first:
        return False
    return all(isinstance(item, Tensor) and (item.dtype, item.ndim) == (first.dtype, first.ndim) for item in value)


def stated_layouts(inputs: Any, owners: Any, count: int | None) -> tuple[int, list[tuple[Tensor, Callable]], bool]:
    """Check the arguments of `samples`. Return N, each tensor with its layout, and whether the samples are rows."""
    holders = _holders_in(inputs)
    if not holders or any(_data_of(holder).is_nested for holder in holders):
        raise TypeError(f"samples takes a plain tensor, or a list or mapping of them, not {type(inputs).__name__}.")
    if count is not None and (isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0):
        raise ValueError(f"count is the number of samples, not {count!r}.")
    tensors, first = [_data_of(holder) for holder in holders], holders[0]
    is_list, are_rows = type(inputs) in (list, tuple), False
    if owners is not None:
        ids = _checked_owners(owners, count)
        n = int(ids.max(initial=-1)) + 1
        if is_list and ids.shape == (len(inputs),):
            layouts = [(t, ids[i]) for i, item in enumerate(inputs) for t in tensors_in(item)]
        elif not (layouts := [(t, ids) for t in tensors if t.shape[: ids.ndim] == ids.shape]):
            raise InputError(
                f"owners has shape {list(ids.shape)}, which does not begin the input's {list(tensors[0].shape)}. "
                "Give one owner for each row, or for each entry of the leading axes."
            )
    elif is_list:
        n, layouts = len(inputs), [(t, np.array(i)) for i, item in enumerate(inputs) for t in tensors_in(item)]
    elif (n := _length(first, 0)) is None:  # type: ignore[assignment]
        raise InputError("samples(x) takes the rows of x for the samples, but x is a single number.")
    elif isinstance(first, PackedSequence):
        layouts = [(first.data, _packed_layout(first.batch_sizes, first.sorted_indices, 1).ids)]
    else:
        layouts, are_rows = [(first, np.arange(n))], True
    if len({(id(t), ids.tobytes()) for t, ids in layouts}) > len({id(t) for t, _ in layouts}):
        raise InputError("One tensor stands for two samples, whose uses cannot be told apart. Give one a clone().")
    if count is not None and count < n:
        raise InputError(f"count is {count}, but the input holds {n} samples. Raise it, or leave it out.")
    stated = [(t, partial(Owners, ids.reshape(ids.shape + (1,) * (t.ndim - ids.ndim)))) for t, ids in layouts]
    return n if count is None else int(count), stated, are_rows  # type: ignore[return-value]


def _checked_owners(owners: Any, count: int | None) -> np.ndarray:
    ids = np.array(
        owners.numpy(force=True) if isinstance(owners, Tensor) and owners.dtype != torch.bfloat16 else owners
    )
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"owners must hold integers, the number of each entry's sample, not {ids.dtype}.")
    if ids.size and ids.min() < 0:
        raise InputError(
            f"owners holds {ids.min()}, but samples are numbered from 0. Give padding to the sample that it pads."
        )
    return ids.astype(np.int64)


def state(tracker: Tracker, n: int, layouts: list[tuple[Tensor, Callable]], are_rows: bool) -> None:
    """Let the stated tensors define the samples, in place of the first argument."""
    call = tracker.call
    if call.is_stated and call.n != n:
        raise InputError(f"samples() was told of {call.n} samples and then of {n}, in one forward pass. Pass count=.")
    if not call.is_stated:
        for trace in call.inputs:
            keeps_rows = are_rows and call.n == n and trace.axis == 0
            trace.demote(Confidence.SAME_LENGTH if keeps_rows else Confidence.OTHER)
    call.n, call.batch_dim, call.is_stated, call.counts_rows = n, 0, True, are_rows
    call.source, call.container = None, ""
    for tensor, layout in layouts:
        _input_for(tracker, tensor).holds(Confidence.DEFINING, layout, 0 if are_rows else None)
