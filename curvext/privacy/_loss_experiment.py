"""Seeing whether the code after the model lets a sample reach another through detached values.

The tape is run on made-up outputs. What some samples' losses read is changed, and the gradient of the others must stay.
"""

import warnings
from collections.abc import Collection, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from curvext._engine import ModelGraph, UnsupportedError, noise, sequence_number, substituted
from curvext.privacy._loss_tape import Given, Made, Provenance, history
from curvext.privacy._randomness import drawing_from, generator_states

Outputs = dict[Given, Tensor]
_RANGES = (0.02, 0.98), (-8.0, 8.0)  # Probabilities, and logits.


class LossExperiments:
    """Makes one for each form of code that puts a detached value back into the graph."""

    def __init__(self) -> None:
        self.tried: set[tuple] = set()

    def require_apart(self, losses: Provenance, graph: ModelGraph) -> None:
        for origins, axis in _stages(losses):
            form = {(o.func, *(getattr(p, "func", None) for p in o.parents)) for o in origins if isinstance(o, Made)}
            if origins[-1].has_left and not form <= self.tried:
                shared = {sequence_number(graph.nodes[op.number]) for op in graph.ops if not op.has_data}
                if _LossExperiment(origins, axis, shared).mixes():
                    raise UnsupportedError(
                        "After the model, a sample's gradient depends on detached values of other samples, so one "
                        "sample could move the sum by more than max_norm. Weights such as softmax(losses.detach()) do "
                        "that, and so do picking the hardest samples and statistics of the batch. Compute each loss "
                        "from its own sample alone."
                    )
                self.tried |= form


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
    """The last origin has the samples along `axis`. The `shared` nodes made outputs that belong to no sample."""

    def __init__(self, origins: list[Provenance], axis: int, shared: Collection[int]) -> None:
        self._origins, self._axis, self._shared = origins, axis, shared
        self._given = [origin for origin in origins if isinstance(origin, Given)]

    def mixes(self) -> bool:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            return any(self._moves(low, high, parity) for (low, high), parity in product(_RANGES, (0, 1)))

    def _moves(self, low: float, high: float, parity: int) -> bool:
        """Change every second sample, once so that its loss rises and once so that it falls."""
        outputs = {given: _made_up(given, seed, low, high) for seed, given in enumerate(self._given)}
        (of_changed, _), (of_others, draws) = self._gradients(outputs, parity), self._gradients(outputs, 1 - parity)
        for sign in (1, -1) if of_changed and of_others else ():
            changed = dict(outputs)
            for given in (given for given in self._given if given.node not in self._shared):
                extremes = torch.where(sign * of_changed[given] > 0, high, low)
                changed[given] = extremes.where((of_changed[given] != 0) & (of_others[given] == 0), outputs[given])
            gradients, new_draws = self._gradients(changed, 1 - parity)
            # Sampling by rejection shifts the later draws, which are secret.
            if new_draws == draws and any(_differs(of_others[given], new) for given, new in gradients.items()):
                return True
        return False

    def _gradients(self, outputs: Outputs, parity: int) -> tuple[Outputs, bytes]:
        """Return those of every second sample, or none if the code does not take such outputs, and the random state."""
        leaves = [output.detach().contiguous().requires_grad_() for output in outputs.values()]
        devices = {leaf.device for leaf in leaves}
        try:
            with drawing_from(np.random.default_rng(0), devices):
                rows = self._replay(dict(zip(outputs, leaves))).movedim(self._axis, 0)[parity::2]
                draws = generator_states(devices)
            weights = noise(rows.shape, rows.dtype, rows.device)
            return dict(zip(outputs, torch.autograd.grad(rows, leaves, weights, materialize_grads=True))), draws
        except Exception:
            return {}, b""

    def _replay(self, outputs: Outputs) -> Tensor:
        values: dict[Provenance, Tensor] = {given: output.clone() for given, output in outputs.items()}

        def value_of(item: Provenance | Tensor | torch.Generator) -> Tensor | None:
            if isinstance(item, torch.Generator):  # The user's must not advance.
                return None
            return values[item] if isinstance(item, Provenance) else item.to(_at_least_single(item.dtype))

        for made in (origin for origin in self._origins if isinstance(origin, Made)):
            args, kwargs = substituted(made.arguments, value_of, (Provenance, Tensor, torch.Generator))
            with torch.set_grad_enabled(made.has_graph):
                args = (args[0].clone(), *args[1:]) if made.is_written else args
                returned = made.func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
            returned = args[0] if made.is_written else returned
            values[made] = returned if isinstance(returned, Tensor) else returned[made.position]
        return values[self._origins[-1]]


def _at_least_single(dtype: torch.dtype) -> torch.dtype:
    """Autocast is not taped, and its types would not go together without it."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def _made_up(given: Given, seed: int, low: float, high: float) -> Tensor:
    return (noise(given.shape, _at_least_single(given.dtype), given.device, seed % 8) - 1) * (high - low) + low


def _differs(old: Tensor, new: Tensor) -> bool:
    change = (new - old).abs().nan_to_num(0, 0)
    return bool(change.numel() and change.max() > 1e-4 * old.abs().nan_to_num(0, 0).max())
