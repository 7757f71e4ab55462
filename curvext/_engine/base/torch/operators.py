"""What ATen's operators tell of themselves."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import tree_leaves

aten = torch.ops.aten
KEEP_THE_TENSOR = aten.detach.default, aten.alias.default, aten.detach_.default
VIEWS = aten.view.default, aten._unsafe_view.default


def written_by(operator: Any, args: tuple, kwargs: dict) -> Iterator[Tensor]:
    """Yield the arguments whose values a call changes."""
    if torch.Tag.inplace_view in operator.tags:
        return
    for place, argument in enumerate(operator._schema.arguments):
        is_statistic = operator is aten.native_batch_norm.default and argument.name.startswith("running") and args[5]
        if is_statistic or (argument.alias_info and argument.alias_info.is_write):
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def out_of_place(operator: Any) -> Any:
    """For an operator such as `unsqueeze_`, return `unsqueeze`, if there is one."""
    name, overload = operator.__name__.split(".")
    return None if name in ("resize_", "set_") else getattr(getattr(aten, name[:-1], None), overload, None)


def has_shape_by_values(operator: Any, args: tuple) -> bool:
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags


def is_random(operator: Any, args: tuple, kwargs: dict) -> bool:
    """Attention is tagged as random even without dropout."""
    names = [argument.name for argument in operator._schema.arguments]
    has_dropout = "dropout_p" not in names or (dict(zip(names, args)) | kwargs).get("dropout_p")
    return torch.Tag.nondeterministic_seeded in operator.tags and bool(has_dropout)
