"""Compiled graphs of one function of a batch: one for each shape and each state of Python that it reads."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from curvext._engine.base.errors import warn
from curvext._engine.base.torch.modes import unintercepted
from curvext._engine.base.torch.modules import has_gradient_hooks
from curvext._engine.base.torch.sharding import is_sharded
from curvext._engine.base.torch.state import Untraceable, without_autocast
from curvext._engine.base.torch.tensors import tree_flatten, tree_unflatten
from curvext._engine.drivers.compile.tracer import Reads, Tracer
from curvext._engine.drivers.datasets.batch import Batch
from curvext._engine.samples.record.marks import MARK

if TYPE_CHECKING:
    from curvext._engine.base.torch.dynamo import Guards

T = TypeVar("T")
Outcome = tuple[Sequence[Tensor], T]  # Tensors, and what they are for. The latter is the same in each call.
Calls = list[tuple[Callable, tuple]]
_MOST_VARIANTS = 8
_PLAIN = Number | str | None


class _Variant(Generic[T]):
    """One graph, with all that it takes for granted."""

    def __init__(self, key: tuple, guards: "Guards", run: Callable, held: list[Tensor], meaning: T) -> None:
        self._key, self._guards, self.meaning = key, guards, meaning
        self._run, self._held = run, held
        self._trainable = [tensor for tensor in held if tensor.requires_grad]
        self._aliased: list[int] | None = None

    def fits(self, key: tuple, batch: Batch) -> bool:
        return key == self._key and self._guards.hold(batch) and not any(map(has_gradient_hooks, self._trainable))

    def __call__(self, inputs: list[Tensor]) -> tuple[list[Tensor], list[bool]]:
        """Return the outputs, and whether the guards on flags and those on numbers hold."""
        with torch.no_grad(), without_autocast():
            *outputs, verdict = self._run(*inputs, *self._held)
            if self._aliased is None:
                first = {tensor.untyped_storage(): place for place, tensor in reversed(list(enumerate(outputs)))}
                first |= dict.fromkeys((tensor.untyped_storage() for tensor in (*inputs, *self._held)), -1)
                self._aliased = [
                    place for place, tensor in enumerate(outputs) if first[tensor.untyped_storage()] != place
                ]
            for place in self._aliased:
                outputs[place] = outputs[place].clone()
        return outputs, [True, True] if verdict is None else verdict.tolist()


class Compiled(Generic[T]):
    """Runs a step as compiled code where it can. A batch that no graph fits is run eagerly, and then traced.

    So every refusal and warning is that of the eager step.
    """

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Tensor], options: Mapping[str, Any]) -> None:
        self._model, self._loss_fn, self._options = model, loss_fn, {"dynamic": False, **options}
        torch.compile(_unchanged, **self._options)  # A mistake in the options is an error, here.
        self._variants: list[_Variant[T]] = []
        self._traces = 0
        self._has_warned = False

    def _is_worth_compiling(self, samples: int) -> bool:
        return samples > 0

    def _settings(self) -> list:
        """Return the options that the backward pass reads. Each set of them gets a graph."""
        return []

    def _eagerly(self, batch: Batch, calls: Calls) -> Tensor:
        """Take the step, and list the calls of the user's code that the backward pass makes."""
        raise NotImplementedError

    def _purely(self, batch: Batch, end_of_forward: Callable[[], None]) -> Outcome[T]:
        """Do the step's work, and change nothing."""
        raise NotImplementedError

    def _apply(self, tensors: Sequence[Tensor], meaning: T) -> Tensor:
        """Make the step's changes."""
        raise NotImplementedError

    def __call__(self, inputs: Any, targets: Any = None) -> Tensor:
        device = next(self._model.parameters()).device
        are_plain = type(inputs) is type(targets) is Tensor and inputs.device == targets.device == device
        batch = Batch(inputs, targets) if are_plain else Batch.load((inputs, targets), device)
        leaves, structure = ([inputs, targets], None) if are_plain else tree_flatten((batch.inputs, batch.targets))
        distinct = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        tensors, places = [t if t.is_contiguous() else t.clone() for t in distinct.values()], list(distinct)
        key = (
            structure,
            [(Tensor, places.index(id(leaf))) if id(leaf) in distinct else _comparable(leaf) for leaf in leaves],
            [(t.shape, t.dtype, t.stride(), t.requires_grad) for t in tensors],
            _comparable(self._settings()),
            getattr(vars(self._model).get(MARK), "batch_dim", 0),
        )
        for variant in self._variants:
            if variant.fits(key, batch):
                outputs, (flags_hold, numbers_hold) = variant(tensors)
                if flags_hold and numbers_hold:
                    return self._apply(outputs, variant.meaning)
                if flags_hold:
                    self._variants.remove(variant)
                    self._give_up("Python reads integers from a tensor, and they change from step to step")
                    break
        calls: Calls = []
        loss = self._eagerly(batch, calls)
        if self._is_worth_compiling(1 if batch.samples is None else batch.samples):
            self._add_variant(key, batch, calls, tensors, places)
        return loss

    def _give_up(self, cause: str) -> None:
        self._traces = _MOST_VARIANTS
        if not self._has_warned:
            self._has_warned = True
            warn(f"The step runs eagerly, with the same results, since {cause}.")

    def _add_variant(self, key: tuple, batch: Batch, calls: Calls, tensors: list[Tensor], places: list[int]) -> None:
        if self._traces >= _MOST_VARIANTS:
            self._give_up(
                f"it has been compiled {_MOST_VARIANTS} times, for other shapes, modes, attributes or branches. Pad "
                "batches to a few sizes, and keep numbers that change in tensors"
            )
            return
        self._traces += 1
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        try:
            with torch.random.fork_rng(devices, device_type=next((d.type for d in devices), "cpu")):
                variant = self._trace(key, batch, calls, [tensor.clone() for tensor in tensors], places)
                variant(tensors)
        except Untraceable as cause:
            self._give_up(str(cause))
        except Exception as error:  # The eager step has worked.
            self._give_up(f"compiling it failed with {type(error).__name__}: {str(error).strip()[:300]}")
        else:
            self._variants.insert(0, variant)

    def _trace(self, key: tuple, batch: Batch, calls: Calls, inputs: list[Tensor], places: list[int]) -> _Variant[T]:
        from curvext._engine.base.torch.dynamo import Guards  # Slow to import.

        leaves, structure = tree_flatten((batch.inputs, batch.targets))
        self._require_traceable(leaves)
        with warnings.catch_warnings(action="ignore"):
            guards = Guards(_users_code, batch, (self._model, self._loss_fn, calls))
        own = dict(zip(places, inputs))
        batch = Batch(*tree_unflatten([own.get(id(leaf), leaf) for leaf in leaves], structure))
        tracer = Tracer(inputs)
        torch.clear_autocast_cache()
        try:
            with warnings.catch_warnings(action="ignore"), tracer, Reads(tracer):
                outputs, meaning = self._purely(batch, lambda: setattr(tracer, "allows_chance", True))
        finally:
            torch.clear_autocast_cache()
        if tracer.failure:
            raise Untraceable(tracer.failure)
        run = torch.compile(tracer.module(outputs).forward, **self._options)
        return _Variant(key, guards, run, tracer.arguments[len(inputs) :], meaning)

    def _require_traceable(self, leaves: list) -> None:
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            raise Untraceable("an input requires a gradient")
        if odd := [leaf for leaf in leaves if not isinstance(leaf, Tensor | _PLAIN)]:
            raise Untraceable(f"the batch holds a {type(odd[0]).__name__}. Pass tensors, or containers of them")
        if is_sharded(self._model) or any(
            isinstance(m, nn.parallel.DistributedDataParallel) for m in self._model.modules()
        ):
            raise Untraceable("the model's wrapper communicates with other ranks")
        if any(map(has_gradient_hooks, self._model.parameters())):
            raise Untraceable("a parameter has a hook on its gradient")
        with unintercepted() as contexts:
            if contexts:
                raise Untraceable("it is called inside `extract` or `samples`")


def _users_code(batch: Batch, state: tuple[nn.Module, Callable, Calls]) -> list:
    """All that a step runs of the user's code, for Dynamo to read."""
    model, loss_fn, calls = state
    with torch.enable_grad():
        loss = loss_fn(batch.output(model), batch.targets)
    with torch.no_grad():
        results = [method(*arguments) for method, arguments in calls]
    return [loss, *results, *(parameter.detach() for parameter in model.parameters())]  # Unused ones get results too.


def _comparable(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return type(value), value
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else (id(value), value)


def _unchanged() -> None:
    pass
