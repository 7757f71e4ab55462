"""Run a user's function on copies of all that it touches, and in float64 if asked.

Converting the arguments would not do: a function such as `lambda x: loss_fn(model(x), y)` reaches float32
weights, targets and running statistics that no argument shows.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from curvext._engine import buffer_table, parameter_table, tree_map

_NARROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_NARROWING_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_SET_REQUIRES_GRAD = inspect.getattr_static(Tensor, "requires_grad").__set__


class Sandbox(TorchFunctionMode):
    """Swaps each tensor from outside for a stand-in, when a torch operation or a module first uses it.

    Args:
        stand_ins: The tensors to use in place of given ones. Any other gets a copy.
        widen: Whether copies, casts and new tensors are float64 in place of a narrower type.
    """

    def __init__(self, stand_ins: dict[Tensor, Tensor], widen: bool) -> None:
        super().__init__()
        self._given = set(stand_ins)
        self._stand_ins = stand_ins | {tensor: tensor for tensor in stand_ins.values()}
        self._widen = widen
        self._modules: set[nn.Module] = set()
        self._undo = ExitStack()

    @contextmanager
    def call(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Iterator[Any]:
        """Yield `fn(*args)`. Modules keep their stand-ins until the exit, for a backward pass that recomputes."""
        thread = threading.get_ident()

        def adopt_in_this_thread(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self._adopt(module)

        with self._undo, _rewound_generators(self._stand_ins):
            if isinstance(fn, nn.Module):
                self._adopt(fn)
            args = map_leaves(Tensor, self._stand_in, args)
            with register_module_forward_pre_hook(adopt_in_this_thread), self:
                result = fn(*args)
            yield map_leaves(Tensor, self._stand_in, result)

    def epsilon(self) -> float:
        """The machine epsilon of the narrowest type through which a gradient flowed."""
        computed = (t for t in self._stand_ins if t.grad_fn is not None and t not in self._given)
        return max(torch.finfo(dtype).eps for dtype in {torch.float64, *(tensor.dtype for tensor in computed)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(object, self._argument, (args, kwargs or {}))
        if self._widen and func in _NARROWING_CASTS:
            func = Tensor.double
        elif func == _SET_REQUIRES_GRAD:  # A stand-in is no leaf, and only the method accepts that.
            func = Tensor.requires_grad_
        return map_leaves(Tensor, self._own, func(*args, **kwargs))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._dtype(value)
        return self._stand_in(value) if isinstance(value, Tensor) else value

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if self._widen and dtype in _NARROW_DTYPES else dtype

    def _own(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._dtype(tensor.dtype))
        self._stand_ins[tensor] = tensor
        return tensor

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stand_ins:
            with torch.enable_grad():  # The first use may be under no_grad, and a later one not.
                self._stand_ins[tensor] = self._own(tensor.to(self._dtype(tensor.dtype), copy=True))
        return self._stand_ins[tensor]

    def _adopt(self, root: nn.Module) -> None:
        """Put stand-ins into the modules, since a custom autograd function takes its arguments unseen."""
        if root in self._modules:
            return
        for module in root.modules():
            self._modules.add(module)
            self._undo.callback(_restore, vars(module), dict(vars(module)))
            tables: list[dict[str, Any]] = [parameter_table(module), buffer_table(module)]
            for table in tables:
                self._undo.callback(_restore, table, dict(table.items()))
                for name, tensor in list(table.items()):
                    if tensor is not None:
                        table[name] = self._stand_in(tensor)


def map_leaves(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    """Change the leaves of one type in nested containers."""
    return tree_map(
        lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, torch.Size),  # It would come back as a plain tuple.
    )


def _restore(table: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in set(table.keys()) - set(saved):
        del table[name]
    for name, value in saved.items():
        table[name] = value


@contextmanager
def _rewound_generators(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put torch's generators back at the exit, so that each run draws the same numbers and the caller loses none."""
    devices = list({tensor.device for tensor in tensors if tensor.device.type != "cpu"})
    with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"):
        yield
