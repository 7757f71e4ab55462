"""`compile_step`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine.base.torch.state import Untraceable
from curvext._engine.base.torch.tensors import tree_flatten, tree_map_only, tree_unflatten
from curvext._engine.drivers.compile.variants import Calls, Compiled, Outcome
from curvext._engine.drivers.datasets.batch import Batch
from curvext._engine.hooks import extended
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.run.call import BackwardCall
from curvext._engine.run.context import execute, extract, require_extensions
from curvext._engine.run.extension import Extension
from curvext._engine.run.results import remove_results
from curvext._engine.run.run import Job, Reader, Run


def compile_step(
    model: nn.Module, loss_fn: Callable[[Any, Any], Tensor], *extensions: Extension, **options: Any
) -> Callable[[Any, Any], Tensor]:
    """Return `step(inputs, targets)`: a forward pass and `backward()` under `extract`, as one compiled graph.

    The step adds to `.grad`, sets the extensions' attributes and returns the detached loss. The first batch of each
    shape and mode is run eagerly and then compiled. What cannot be traced stays eager, with one warning that says why.

    Args:
        model: Extended or not. A dict reaches it as `**inputs`, a tuple or list as `*inputs`.
        loss_fn: `loss_fn(output, targets)` is the scalar loss.
        *extensions: As for `extract`.
        **options: For `torch.compile`.
    """
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise TypeError(f"compile_step takes an nn.Module with parameters first, not {type(model).__name__}.")
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the output and the targets, not {loss_fn!r}.")
    require_extensions(extensions)
    return _Step(model, loss_fn, extensions, options)


class _Destinations(NamedTuple):
    """Where a step's tensors go, after the loss: first to `.grad`, then to attributes.

    Attributes:
        results: Each parameter and attribute, with the number of tensors and how they nest, if there are several.
        frozen: The parameters whose stale attributes are removed.
    """

    leaves: list[Tensor]
    results: list[tuple[Tensor, str, int, Any]]
    frozen: list[Tensor]


class _Step(Compiled[_Destinations]):
    """What `compile_step` returns."""

    def __init__(self, model: nn.Module, loss_fn: Callable, extensions: Sequence[Extension], options: dict) -> None:
        super().__init__(model, loss_fn, options)
        self._extensions = extensions
        public = [(each, name) for each in extensions for name in dir(each) if not name.startswith("_")]
        self._options_of_extensions = [(each, name) for each, name in public if not callable(getattr(each, name))]
        self._overrides = [(each, name) for each, name in public if _is_overridden(each, name)]

    def _settings(self) -> list:
        return [getattr(extension, name) for extension, name in self._options_of_extensions]

    def _eagerly(self, batch: Batch, calls: Calls) -> Tensor:
        with extended(self._model):
            loss = batch.loss(self._model, self._loss_fn)
            with _noting(self._overrides, calls), extract(*self._extensions):
                loss.backward()
        return loss.detach()

    @torch.enable_grad()
    def _purely(self, batch: Batch, end_of_forward: Callable[[], None]) -> Outcome[_Destinations]:
        with extended(self._model):
            loss = batch.loss(self._model, self._loss_fn)
            end_of_forward()
            graph, collection = ModelGraph([loss]), _Collection(self._extensions)
            call = BackwardCall([loss], [torch.ones_like(loss)], graph.variables, options={"allow_unused": True})
            gradients = execute(
                graph, call, [Job("a compiled step", "", collection.ask, Extension._cheaper)], stores=False
            )
        pairs = [(leaf, gradient) for leaf, gradient in zip(graph.variables, gradients) if gradient is not None]
        tensors = [g if g.stride() == leaf.stride() else torch.empty_like(leaf).copy_(g) for leaf, g in pairs]
        frozen = [parameter for parameter in graph.all_parameters if not parameter.requires_grad]
        destinations = _Destinations([leaf for leaf, _ in pairs], collection.results, frozen)
        return [loss, *tensors, *collection.tensors], destinations

    def _apply(self, tensors: Sequence[Tensor], meaning: _Destinations) -> Tensor:
        place = 1 + len(meaning.leaves)
        for leaf, gradient in zip(meaning.leaves, tensors[1:place]):
            if leaf.grad is None:
                leaf.grad = gradient
            else:
                leaf.grad.detach().add_(gradient)
        for parameter, savefield, count, structure in meaning.results:
            if structure is None or structure is list:
                value = tensors[place] if structure is None else list(tensors[place : place + count])
            else:
                value = tree_unflatten(tensors[place : place + count], structure)
            parameter.__dict__[savefield], place = value, place + count
        for parameter in meaning.frozen:
            if parameter.__dict__:
                remove_results(parameter, [extension.savefield for extension in self._extensions])
        return tensors[0]


def _is_overridden(extension: Extension, name: str) -> bool:
    """Tell whether the user has written this method of the protocol."""
    are_ours = [kind.__module__.startswith("curvext.") for kind in type(extension).__mro__ if name in vars(kind)]
    return callable(getattr(extension, name)) and any(are_ours) and not are_ours[0]


@contextmanager
def _noting(methods: list[tuple[Extension, str]], calls: Calls) -> Iterator[None]:
    def note(method: Callable, *arguments: Any) -> Any:
        calls.append((method, tuple(map(_without_values, arguments))))
        return method(*arguments)

    with ExitStack() as stack:
        for extension, name in methods:
            setattr(extension, name, partial(note, getattr(extension, name)))
            stack.callback(delattr, extension, name)
        yield


def _without_values(value: Any) -> Any:
    """Return a like block or state that takes no memory."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**_without_values(vars(value)))
    return tree_map_only(Tensor, lambda t: t if isinstance(t, nn.Parameter) else t.new_zeros(()).expand_as(t), value)


class _Collection:
    """Lists the tensors of some extensions' results."""

    def __init__(self, extensions: Sequence[Extension]) -> None:
        self._extensions = extensions
        self.tensors: list[Tensor] = []
        self.results: list[tuple[Tensor, str, int, Any]] = []

    def ask(self, run: Run) -> Reader:
        parameters, readers = run.parameters, {each.savefield: each._request(run) for each in self._extensions}

        def read(index: int) -> None:
            for savefield, reader in readers.items():
                value = reader(index)
                is_list = isinstance(value, list) and all(isinstance(item, Tensor) for item in value)
                tensors, structure = (list(value), list) if is_list else tree_flatten(value)
                if not all(isinstance(tensor, Tensor) for tensor in tensors):
                    raise Untraceable(f"{savefield} is not made of tensors")
                self.tensors += tensors
                self.results.append(
                    (parameters[index], savefield, len(tensors), None if isinstance(value, Tensor) else structure)
                )

        return read
