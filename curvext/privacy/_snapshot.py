"""What a forward pass can leave behind in a model: parameters, buffers and the modules' other attributes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from curvext._engine import buffer_table, is_persistent, modules_of, parameter_table, part_table, version_of

Table = dict[str, Tensor | None]
_MOST_COPIED = {True: 2**16, False: 2**22}  # Entries of a parameter, and of a buffer. Larger ones are only sampled.


def tables_of(model: nn.Module, with_parameters: bool) -> list[Table]:
    modules = modules_of([model])
    tables = [*map(buffer_table, modules), *map(parameter_table, modules if with_parameters else [])]
    return list(filter(None, tables))  # type: ignore[arg-type]


def stamps(tables: list[Table]) -> list[tuple[int, int]]:
    """Return what changes with a write, unless that goes through `.data`. It is quick enough for every pass."""
    tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
    return [(id(t), version_of(t)) for t in tensors if type(t) is nn.Parameter or not is_lazy(t)]


class Snapshot:
    """A model as it is now. FSDP swaps the parameters of a sharded one in each pass, so those can be left out."""

    def __init__(self, model: nn.Module, with_parameters: bool) -> None:
        self._model, self._with_parameters = model, with_parameters
        self._tables = [(table, dict(table)) for table in tables_of(model, with_parameters)]
        self._attributes = [(vars(module), dict(vars(module))) for module in modules_of([model])]
        held = {id(t): t for _, table in (*self._tables, *self._attributes) for t in table.values() if _is_plain(t)}
        self._tensors = [(t, t.data, t.detach().clone() if _is_small(t) else None) for t in held.values()]

    def restore(self) -> None:
        """It writes through `.data`, since a graph that is still to be used may have saved these tensors."""
        for table, content in (*self._attributes, *self._tables):
            table.clear()
            table.update(content)
        for tensor, data, copy in self._tensors:
            if copy is not None and not _equal(data, copy):
                data.resize_(copy.shape).copy_(copy)
            tensor.data = data

    def undo_writes(self, to_parameters: bool) -> None:
        """Put back the tensors alone. Modes and other attributes may have been set since, and steps been taken."""
        self._attributes = []
        if not to_parameters:
            self._tables = [
                each for each in self._tables if not any(isinstance(t, nn.Parameter) for t in each[1].values())
            ]
            self._tensors = [each for each in self._tensors if not isinstance(each[0], nn.Parameter)]
        self.restore()

    def is_outdated(self) -> bool:
        for table, content in (*self._attributes, *self._tables):
            if len(table) != len(content) or any(table.get(name) is not value for name, value in content.items()):
                return True
        return not all(copy is None or _equal(tensor.data, copy) for tensor, _, copy in self._tensors)

    def saved(self) -> dict[str, Tensor]:
        """Return the present values of what a `state_dict` holds."""
        found = {}
        for prefix, module in self._model.named_modules():
            buffers = {name: value for name, value in buffer_table(module).items() if is_persistent(module, name)}
            for name, tensor in (buffers | parameter_table(module) if self._with_parameters else buffers).items():
                if tensor is not None and _is_plain(tensor):
                    step = 1 if _is_small(tensor) else tensor.numel() // 2**14 | 1
                    found[f"{prefix}.{name}".lstrip(".")] = tensor.detach().flatten()[::step].clone()
        return found


def first_difference(one: dict[str, Tensor], other: dict[str, Tensor]) -> str | None:
    return next((name for name in one | other if not _equal(one.get(name), other.get(name))), None)


def _equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or is_lazy(value):
        return False
    return type(value.data) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= _MOST_COPIED[isinstance(tensor, nn.Parameter)]


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Put back the attributes, parts and unsaved buffers that a pass replaces, so that it cannot change the next.

    A dynamic rotary embedding keeps the frequencies of the longest text, and BigBird drops its sparse attention for
    good after a short one.
    """
    modules = modules_of([model])
    caching = [m for m in modules if not all(is_persistent(m, name) for name in buffer_table(m))]
    tables: list[dict] = [*map(vars, modules), *filter(None, map(part_table, modules)), *map(buffer_table, caching)]
    contents = list(map(dict, tables))
    try:
        yield
    finally:
        for table, content in zip(tables, contents):
            table.update(content)
