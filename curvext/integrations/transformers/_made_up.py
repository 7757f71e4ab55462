"""Items that have the form of the data, and none of its values. Experiments on them tell nothing of anybody."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine import Dropout, evaluation_mode
from curvext.integrations.transformers._rows import IGNORED, ItemRows, is_label


class Column(NamedTuple):
    """One input of some items. Axis 1 of `shape` is their greatest length, and `varies` tells whether they differ."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    varies: bool


Outline = tuple[Column, ...]


def outline_of(items: Sequence[ItemRows]) -> Outline | None:
    """Return None if the items differ in more than their lengths."""
    if any(item.keys() != items[0].keys() for item in items):
        return None
    columns = []
    for name in items[0]:
        values = [item[name] for item in items]
        if not all(isinstance(value, Tensor) and value.ndim for value in values):
            return None
        shapes = {tuple(value.shape) for value in values}
        if len({value.dtype for value in values}) > 1 or len({(len(s), s[0], s[2:]) for s in shapes}) > 1:
            return None
        columns.append(Column(name, values[0].dtype, max(shapes), len(shapes) > 1))
    return tuple(columns)


def made_up(outline: Outline, length: int | None, seed: int, model: nn.Module, classes: int = 2) -> ItemRows:
    """Return an item in which the inputs that vary have this length, or else their greatest."""
    source = torch.Generator("cpu").manual_seed(seed)
    batch: dict[str, Tensor] = {}
    for name, dtype, shape, varies in outline:
        if varies and length is not None:
            shape = (shape[0], length, *shape[2:])
        if name.endswith("mask"):
            values = torch.ones(shape, device="cpu")
        elif dtype.is_floating_point:
            values = torch.rand(shape, generator=source, device="cpu")
        elif name.endswith("input_ids"):
            values = _tokens(shape, source, model)
        elif name == "position_ids":
            values = torch.arange(shape[-1], device="cpu").expand(shape)
        else:  # An index out of range would stop a device, and a table of token types may have one row.
            top = classes if is_label(name) else 1 if name.endswith("_ids") else 2
            values = (torch.randint(top, shape, generator=source.manual_seed(len(batch)), device="cpu") + seed) % top
            if is_label(name) and len(shape) == 2 and shape[1] > 4:
                values[:, 2] = IGNORED
        batch[name] = values.to(dtype).contiguous()
    return ItemRows(batch, torch.zeros(outline[0].shape[0], dtype=torch.long, device="cpu"))


def _tokens(shape: tuple[int, ...], source: torch.Generator, model: nn.Module) -> Tensor:
    """Special tokens lie at either end of a vocabulary."""
    size = 2
    with suppress(AttributeError, NotImplementedError):
        size = model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
    return torch.randint(size // 4, max(size // 2, 2), shape, generator=source, device="cpu")


@contextmanager
def without_chance(model: nn.Module, stays_training: bool) -> Iterator[None]:
    """Set all rates of dropout to zero. Evaluation mode ends other randomness too, and hides what only training does.

    Layers that checkpoint stay in training mode in any case, since an experiment must fit in memory.
    """
    parts = [part for part in model.modules() if part.training and not vars(part).get("track_running_stats")]
    parts = [part for part in parts if stays_training or vars(part).get("gradient_checkpointing")]
    rates = [(part, name, value) for part in parts for name, value in vars(part).items() if isinstance(value, float)]
    rates = [(part, name, value) for part, name, value in rates if "drop" in name or isinstance(part, Dropout)]
    with evaluation_mode(model):
        try:
            for part in parts:
                part.training = True
            for part, name, _ in rates:
                setattr(part, name, 0.0)
            yield
        finally:
            for part, name, value in rates:
                setattr(part, name, value)
