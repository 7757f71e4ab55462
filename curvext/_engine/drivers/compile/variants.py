"""Compiled graphs of one function of a batch: one for each shape, mode and outcome of its branches."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from curvext._engine.base.errors import warn
from curvext._engine.base.torch.modules import has_gradient_hooks
from curvext._engine.base.torch.sharding import is_sharded
from curvext._engine.base.torch.state import Untraceable, without_autocast
from curvext._engine.base.torch.tensors import tree_flatten, tree_unflatten
from curvext._engine.drivers.compile.snapshot import Snapshot, python_generators
from curvext._engine.drivers.compile.tracer import Reads, Tracer
from curvext._engine.drivers.datasets.batch import Batch

T = TypeVar("T")
Outcome = tuple[Sequence[Tensor], T]  # Tensors, and what they are for. The latter is the same in each call.
_MOST_VARIANTS = 8


class _Variant(Generic[T]):
    """One graph, with all that it takes for granted."""

    def __init__(self, key: tuple, snapshot: Snapshot, run: Callable, held: list[Tensor], meaning: T) -> None:
        self.key, self.snapshot, self.meaning = key, snapshot, meaning
        self._run, self._held = run, held
        self._aliased: list[int] | None = None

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

    def __init__(self, model: nn.Module, holders: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._model, self._holders, self._options = model, [model, *holders], {"dynamic": False, **options}
        torch.compile(_unchanged, **self._options)  # A mistake in the options is an error, here.
        self._variants: list[_Variant[T]] = []
        self._traces = 0
        self._has_warned = False

    def _is_worth_compiling(self, samples: int) -> bool:
        return samples > 0

    def _eagerly(self, batch: Batch) -> Tensor:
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
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        )
        for variant in self._variants:
            if variant.key == key and variant.snapshot.holds():
                outputs, (flags_hold, numbers_hold) = variant(tensors)
                if flags_hold and numbers_hold:
                    return self._apply(outputs, variant.meaning)
                if flags_hold:
                    self._variants.remove(variant)
                    self._give_up("Python reads integers from a tensor, and they change from step to step")
                    break
        loss = self._eagerly(batch)
        if self._is_worth_compiling(1 if batch.samples is None else batch.samples):
            self._add_variant(key, batch, tensors, places)
        return loss

    def _give_up(self, cause: str) -> None:
        self._traces = _MOST_VARIANTS
        if not self._has_warned:
            self._has_warned = True
            warn(f"The step runs eagerly, with the same results, since {cause}.")

    def _add_variant(self, key: tuple, batch: Batch, tensors: list[Tensor], places: list[int]) -> None:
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
                variant = self._trace(key, batch, [tensor.clone() for tensor in tensors], places)
                variant(tensors)
        except Untraceable as cause:
            self._give_up(str(cause))
        except Exception as error:  # The eager step has worked.
            self._give_up(f"compiling it failed with {type(error).__name__}: {str(error).strip()[:300]}")
        else:
            self._variants.insert(0, variant)

    def _trace(self, key: tuple, batch: Batch, inputs: list[Tensor], places: list[int]) -> _Variant[T]:
        leaves, structure = tree_flatten((batch.inputs, batch.targets))
        self._require_traceable(leaves)
        own = dict(zip(places, inputs))
        batch = Batch(*tree_unflatten([own.get(id(leaf), leaf) for leaf in leaves], structure))
        snapshot, generators, tracer = Snapshot(self._holders), python_generators(), Tracer(inputs)
        torch.clear_autocast_cache()
        try:
            with warnings.catch_warnings(action="ignore"), tracer, Reads(tracer):
                outputs, meaning = self._purely(batch, lambda: setattr(tracer, "allows_chance", True))
        finally:
            torch.clear_autocast_cache()
            if not snapshot.holds():
                snapshot.restore()
                tracer.fail("the forward pass changes an attribute, a list or a variable")
        if python_generators() != generators:
            tracer.fail("it draws random numbers from Python or NumPy")
        if tracer.failure:
            raise Untraceable(tracer.failure)
        run = torch.compile(tracer.module(outputs).forward, **self._options)
        return _Variant(key, snapshot, run, tracer.arguments[len(inputs) :], meaning)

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


_PLAIN = bool | int | float | str | None


def _comparable(leaf: Any) -> Any:
    return (type(leaf), leaf) if isinstance(leaf, _PLAIN) else type(leaf)


def _unchanged() -> None:
    pass
