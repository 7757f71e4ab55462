"""Writing down the operators of a step that really runs.

Python's branches are not written down. So each value that Python reads from a tensor becomes a *guard*: the graph
computes it again, and its results count only if it is the same.
"""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from curvext._engine.base.torch import operators
from curvext._engine.base.torch.modes import TracingMode
from curvext._engine.base.torch.state import Untraceable, untraced
from curvext._engine.base.torch.tensors import tree_leaves, tree_map_only
from curvext._engine.samples.functions import name_of

_LONGEST_GUARD = 16  # Numbers. More than that are data, which no later step would repeat.
_READ_THEIR_TENSORS = {"tolist", "numpy", "array", "dlpack"}
_READ_THEIR_INTEGERS = {"pack_padded_sequence", "pad_packed_sequence", "ctc_loss", "tensor_split", "lstm", "gru"}
_READ_THEIR_INTEGERS |= {"rnn_tanh", "rnn_relu"}


class _Origin(IntEnum):
    """What the values in some memory depend on."""

    CONSTANT = 0
    GIVEN = 1
    RANDOM = 2


class _Memory:
    """One storage. `views` finds the node of a tensor that torch has copied without an operator."""

    def __init__(self, origin: _Origin, is_foreign: bool = False) -> None:
        self.origin, self.is_foreign = origin, is_foreign
        self.views: dict[tuple, fx.Node] = {}


def _geometry(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj()


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Tracer(TracingMode):
    """Builds a graph whose arguments are the inputs, and then every other tensor that was there before.

    Attributes:
        arguments: Those tensors.
        failure: Why the graph cannot stand for the step. It is noted too, since code may catch the error.
        allows_chance: Whether guards may depend on random numbers. A step that misses is run again, which would
            change how often a model takes a random branch.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._graph, self._nodes = fx.Graph(), WeakIdKeyDictionary()
        self._memories: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self._guards: dict[bool, list[fx.Node]] = {True: [], False: []}  # By whether they are of flags.
        self._placeholders: list[fx.Node] = []
        self.arguments: list[Tensor] = []
        self.failure, self.allows_chance = "", False
        for tensor in inputs:
            self._take(tensor)

    def fail(self, cause: str) -> Untraceable:
        self.failure = self.failure or cause
        return Untraceable(cause)

    def _placeholder(self, tensor: Tensor) -> fx.Node:
        last = self._placeholders[-1] if self._placeholders else None
        with self._graph.inserting_after(last) if last else self._graph.inserting_before():
            self._placeholders.append(self._graph.placeholder(f"argument_{len(self.arguments)}"))
        self.arguments.append(tensor)
        return self._placeholders[-1]

    def _take(self, tensor: Tensor) -> fx.Node:
        if tensor.grad_fn is not None:
            raise self.fail("it reads a tensor with a graph from before the step")
        self._bind(tensor, node := self._placeholder(tensor), _Memory(_Origin.GIVEN, is_foreign=True))
        return node

    def _memory(self, tensor: Tensor) -> _Memory | None:
        if tensor.layout != torch.strided or tensor.is_nested or type(tensor) not in (Tensor, nn.Parameter):
            raise self.fail("it uses a sparse, nested or otherwise special tensor")
        return self._memories.get(tensor.untyped_storage())

    def _bind(self, tensor: Tensor, node: fx.Node, new: _Memory) -> None:
        memory = self._memory(tensor) or self._memories.setdefault(tensor.untyped_storage(), new)
        self._nodes[tensor] = memory.views[_geometry(tensor)] = node

    def _node(self, tensor: Tensor) -> fx.Node:
        if (node := self._nodes.get(tensor)) is not None:
            return node
        memory = self._memory(tensor)
        if memory and _geometry(tensor) in memory.views and not isinstance(tensor, nn.Parameter):
            return memory.views[_geometry(tensor)]
        if memory and not memory.is_foreign:
            raise self.fail("it views a tensor's memory without torch's operators")
        return self._take(tensor)

    def _origin(self, tensors: Sequence[Tensor]) -> _Origin:
        return max(
            (memory.origin if (memory := self._memory(t)) else _Origin.GIVEN for t in tensors), default=_Origin.CONSTANT
        )

    def guard(self, tensor: Tensor) -> None:
        """Note that Python has read a tensor's values."""
        if (origin := self._origin([tensor])) == _Origin.CONSTANT:
            return
        if origin == _Origin.RANDOM and not self.allows_chance:
            raise self.fail("the forward pass branches on a random number")
        if tensor.is_floating_point() or tensor.is_complex() or tensor.numel() > _LONGEST_GUARD:
            raise self.fail("Python reads the values of a tensor, as with item(), tolist() or numpy()")
        equal = self._graph.call_function(torch.eq, (self._node(tensor), self._placeholder(tensor.clone())))
        self._guards[tensor.dtype == torch.bool].append(self._graph.call_function(torch.all, (equal,)))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, call = kwargs or {}, self._graph.call_function
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:  # As from `torch.tensor`.
            self._bind(args[0], call(torch.clone, (self._placeholder(args[0].clone()),)), _Memory(_Origin.CONSTANT))
            return args[0]
        if func is torch.ops.aten.equal.default and args[0].shape == args[1].shape:
            with self:
                return bool((args[0] == args[1]).all())
        tensors = _tensors_in((args, kwargs))
        if torch.Tag.data_dependent_output in func.tags:
            for tensor in tensors:
                self.guard(tensor)
            return func(*args, **kwargs)
        arguments = tree_map_only(Tensor, self._node, (args, kwargs))
        origin = _Origin.RANDOM if operators.is_random(func, args, kwargs) else self._origin(tensors)
        target = self._traced_as(func, args, kwargs, origin)
        result = func(*args, **kwargs)
        if result is None or _tensors_in(result):
            node = arguments[0][0] if func in operators.KEEP_THE_TENSOR else call(target, *arguments)
            self._bind_all(result, node, origin)
        return result

    def _traced_as(self, func: Any, args: tuple, kwargs: dict, origin: _Origin) -> Callable:
        """Return the operator to write down, and note what it writes to."""
        if "c10d" in func.namespace:
            raise self.fail("it communicates with other ranks")
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            raise self.fail("it draws from a generator of its own")
        indices = _tensors_in(args[1] if func is torch.ops.aten.index.Tensor else args)
        if operators.has_shape_by_values(func, args) and self._origin(indices):
            raise self.fail(f"the shape that {func} gives depends on values")
        for memory in map(self._memory, operators.written_by(func, args, kwargs)):
            if memory is None or memory.is_foreign:
                raise self.fail("it changes a buffer, a parameter or an input in place")
            memory.origin = max(memory.origin, origin)
        if torch.Tag.inplace_view in func.tags and not (func := operators.out_of_place(func)):
            raise self.fail("it resizes a tensor in place")
        return torch.reshape if func in operators.VIEWS else func  # The compiler may choose other strides.

    def _bind_all(self, result: Any, node: fx.Node, origin: _Origin) -> None:
        if isinstance(result, Tensor):
            self._bind(result, node, _Memory(origin))
        elif isinstance(result, tuple | list):
            for place, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._bind_all(item, self._graph.call_function(operator.getitem, (node, place)), origin)

    def module(self, outputs: Sequence[Tensor]) -> fx.GraphModule:
        """The graph's last output tells whether the guards on flags hold, and whether those on numbers do."""
        graph, nodes, device = self._graph, list(map(self._node, outputs)), outputs[0].device

        def all_of(guards: list[fx.Node]) -> fx.Node:
            flags = [graph.call_method("to", (guard, device)) for guard in guards]
            flags.append(graph.call_function(torch.ones, ((),), {"dtype": torch.bool, "device": device}))
            return graph.call_function(torch.all, (graph.call_function(torch.stack, (flags,)),))

        has_guards = any(self._guards.values())
        verdict = graph.call_function(torch.stack, (list(map(all_of, self._guards.values())),)) if has_guards else None
        graph.output((*nodes, verdict))
        return fx.GraphModule(nn.Module(), graph)


class Reads(TorchFunctionMode):
    """Tells the tracer of the reads that pass no operator."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, read = name_of(func), []
        if name in _READ_THEIR_TENSORS:
            read = [args[0]]
        elif name in _READ_THEIR_INTEGERS:
            given = args[2:] if name == "ctc_loss" else args[1:]
            read = [tensor for tensor in _tensors_in((given, kwargs)) if not tensor.is_floating_point()]
        elif name in ("tensor", "as_tensor", "new_tensor"):
            read = _tensors_in([value for value in args if isinstance(value, list | tuple)])
        for tensor in read:
            with untraced():
                self._tracer.guard(tensor)
        return func(*args, **(kwargs or {}))
