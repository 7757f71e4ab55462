"""Seeing whether the code after the model lets a sample reach another through detached values or a derivative by hand.

The tape is run on made-up outputs. What some samples' losses read is changed, and the gradient of the others must stay.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from curvext._engine import (
    LiveOp,
    ModelGraph,
    UnsupportedError,
    call_node,
    noise,
    sequence_number,
    substituted,
    tensors_in,
)
from curvext.privacy._loss_tape import Given, Made, Provenance, history
from curvext.privacy._randomness import drawing_from, generator_states
from curvext.privacy._readings import SuspectHistory

Outputs = dict[Given, Tensor]
_RANGES = (0.02, 0.98), (-8.0, 8.0)  # Probabilities, and logits.


class LossExperiments:
    """Makes one for each form of code that puts a detached value back into the graph, or makes a derivative."""

    def __init__(self) -> None:
        self.tried: set[tuple] = set()
        self._suspects = SuspectHistory()

    def require_apart(self, losses: Provenance, graph: ModelGraph) -> None:
        for origins, axis in _stages(losses):
            self._suspects.require_harmless([(o.func, o.suspects) for o in origins if type(o) is Made and o.suspects])
            functions = _users_functions(origins, graph)
            by_hand = {(getattr(hook, "__code__", type(hook)),) for origin in origins for hook in origin.active_hooks}
            by_hand |= {(type(op.node),) for op in functions.values()}
            form = {tuple(getattr(each, "func", None) for each in (o, *o.parents)) for o in origins} | by_hand
            if (origins[-1].has_left or by_hand) and not form <= self.tried:
                shared = {sequence_number(graph.nodes[op.number]) for op in graph.ops if not op.has_data}
                # A hook or a function may not take made-up values, and that must not hide the other code.
                ways = (None, functions) if by_hand or any(type(o) is Given and o.parents for o in origins) else (None,)
                if any(_LossExperiment(origins[-1], way, axis, shared).mixes() for way in ways):
                    raise UnsupportedError(
                        "After the model, a sample's gradient depends on detached values of other samples, so one "
                        "sample could move the sum by more than max_norm. Weights such as softmax(losses.detach()) do "
                        "that, and so do picking the hardest samples and statistics of the batch, also in a hook or an "
                        "autograd function. Compute each loss from its own sample alone."
                    )
                self.tried |= form


def _users_functions(origins: list[Provenance], graph: ModelGraph) -> dict[Provenance, LiveOp]:
    """Return the operation behind each result of an autograd function that is neither ours nor a wrapper's."""
    by_number = {sequence_number(graph.nodes[op.number]): op for op in graph.description.foreign if op.in_python}
    return {o: graph[by_number[o.node]] for o in origins if type(o) is Given and o.parents and o.node in by_number}


def _stages(losses: Provenance) -> Iterator[tuple[list[Provenance], int]]:
    """Yield the code that ends in the losses, and the code between parts of the model that were called in turn."""
    ends, seen = [(losses, 0)], {losses}
    while ends:
        last, axis = ends.pop()
        yield (origins := history(last)), axis
        for fed in (origin.fed for origin in origins if isinstance(origin, Given)):
            if fed and fed[0] not in seen:
                seen.add(fed[0])
                ends.append(fed)


class _LossExperiment:
    """The last origin has the samples along `axis`. The `shared` nodes made outputs that belong to no sample.

    Hooks and autograd functions run only if `functions` is given. Else values are made up for their outputs too.
    """

    def __init__(
        self, last: Provenance, functions: Mapping[Provenance, LiveOp] | None, axis: int, shared: Collection[int]
    ) -> None:
        self._origins, self._axis, self._shared = history(last, functions is not None), axis, shared
        self._functions = functions
        self._given = [o for o in self._origins if isinstance(o, Given) and (functions is None or not o.parents)]

    def mixes(self) -> bool:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            return any(self._mixes_within(low, high) for low, high in _RANGES)

    def _mixes_within(self, low: float, high: float) -> bool:
        """Change every second sample, once so that its loss rises and once so that it falls."""
        outputs = {given: _made_up(given, seed, low, high) for seed, given in enumerate(self._given)}
        halves = [(half, *self._gradients(outputs, half)) for half in (slice(0, None, 2), slice(1, None, 2))]
        if not all(gradients for _, gradients, _ in halves):
            return False
        of_all, all_draws = self._gradients(outputs, slice(None))
        for (_, of_changed, _), (others, of_others, draws) in permutations(halves):
            # A derivative that is made by hand may scale by a statistic of the gradients themselves.
            together = {given: of_others[given].where(_is_read(of_changed[given]), of_all[given]) for given in of_all}
            if all_draws == draws and _any_differs(of_others, together):
                return True
            for sign in 1, -1:
                changed = dict(outputs)
                for given in (given for given in self._given if given.node not in self._shared):
                    extremes = torch.where(sign * of_changed[given] > 0, high, low)
                    is_theirs = _is_read(of_changed[given]) & ~_is_read(of_others[given])
                    changed[given] = extremes.where(is_theirs, outputs[given])
                gradients, new_draws = self._gradients(changed, others)
                # Sampling by rejection shifts the later draws, which are secret.
                if new_draws == draws and _any_differs(of_others, gradients):
                    return True
        return False

    def _gradients(self, outputs: Outputs, samples: slice) -> tuple[Outputs, bytes]:
        """Return those of some samples, or none if the code does not take such outputs, and the random state."""
        leaves = [output.detach().contiguous().requires_grad_() for output in outputs.values()]
        devices = {leaf.device for leaf in leaves}
        try:
            with drawing_from(np.random.default_rng(0), devices):
                rows = self._replay(dict(zip(outputs, leaves))).movedim(self._axis, 0)
                weights = noise(rows.shape, rows.dtype, rows.device)
                found = torch.autograd.grad(rows[samples], leaves, weights[samples], materialize_grads=True)
                return dict(zip(outputs, found)), generator_states(devices)
        except Exception:
            return {}, b""

    def _replay(self, outputs: Outputs) -> Tensor:
        values: dict[Provenance, Tensor] = {}

        def value_of(item: Provenance | Tensor | torch.Generator) -> Tensor | None:
            if isinstance(item, torch.Generator):  # The user's must not advance.
                return None
            return values[item] if isinstance(item, Provenance) else item.to(_at_least_single(item.dtype))

        def with_values(arguments: tuple) -> tuple:
            return substituted(arguments, value_of, (Provenance, Tensor, torch.Generator))

        for origin in self._origins:
            if isinstance(origin, Made):
                value = _made_again(origin, *with_values(origin.arguments))
            elif origin in outputs:
                value = outputs[origin].clone()  # type: ignore[index]
            elif isinstance(origin, Given) and origin.applied:
                value = _applied_again(origin.applied[0], with_values(origin.applied[1]), origin.shape)
            else:
                value = _passed_on(values[origin.parents[0]], (self._functions or {}).get(origin))
            for hook in () if self._functions is None else origin.active_hooks:
                value.register_hook(hook)
            values[origin] = value
        return values[self._origins[-1]]


def _made_again(made: Made, args: tuple, kwargs: dict) -> Tensor:
    with torch.set_grad_enabled(made.has_graph):
        args = (args[0].clone(), *args[1:]) if made.is_written else args
        returned = made.func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    returned = args[0] if made.is_written else returned
    return returned if isinstance(returned, Tensor) else returned[made.position]


def _applied_again(apply: Callable, args: tuple, shape: torch.Size) -> Tensor:
    """It gets copies, since a function may write over its arguments."""
    returned = tensors_in(apply(*substituted(args, torch.clone, Tensor)))
    return next(each for each in returned if each.shape == shape and each.is_floating_point())


def _passed_on(value: Tensor, function: LiveOp | None) -> Tensor:
    """A function that returns its input calls nothing that would show its arguments, so its own node serves."""
    value = value.clone()
    if function is not None:
        value.register_hook(lambda gradient: tensors_in(call_node(function, [gradient]))[0].to(gradient))
    return value


def _at_least_single(dtype: torch.dtype) -> torch.dtype:
    """Autocast is not taped, and its types would not go together without it."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def _made_up(given: Given, seed: int, low: float, high: float) -> Tensor:
    return (noise(given.shape, _at_least_single(given.dtype), given.device, seed % 8) - 1) * (high - low) + low


def _is_read(gradient: Tensor) -> Tensor:
    """A hook that normalizes each sample's gradient makes NaNs of the zeros."""
    return gradient.nan_to_num(0) != 0


def _any_differs(old: Outputs, new: Outputs) -> bool:
    return any(_differs(old[given], gradient) for given, gradient in new.items())


def _differs(old: Tensor, new: Tensor) -> bool:
    change = (new - old).abs().nan_to_num(0, 0)
    return bool(change.numel() and change.max() > 1e-4 * old.abs().nan_to_num(0, 0).max())
