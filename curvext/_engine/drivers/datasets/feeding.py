"""How backward passes feed mergers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.drivers.datasets.batch import scratch_buffers
from curvext._engine.drivers.datasets.passes import Data
from curvext._engine.hooks import extended
from curvext._engine.run.context import compute, extract
from curvext._engine.run.extension import Extension
from curvext._engine.run.merging import Merger
from curvext._engine.run.results import remove_results
from curvext._engine.run.run import Reader, Run

_REPLACED = (
    "The forward pass did not use the parameters that the model had before it. Take off any wrapper that replaces them."
)


def _ask_for(mergers: Sequence[Merger], weight: float, run: Run) -> Reader:
    """Hand each result to its merger as soon as it is final."""
    adders = [add for merger in mergers if (add := merger.request(run, weight))]
    names, parameters = {id(parameter): name for name, parameter in mergers[0].parameters.items()}, run.parameters

    def read(index: int) -> None:
        if (name := names.get(id(parameters[index]))) is not None:
            for add in adders:
                add(name, index)

    return read


def _cheaper(mergers: Sequence[Merger]) -> str:
    return "; ".join((merger.extension or Extension)._cheaper for merger in mergers)


class _Feeding(Extension):
    """Lets `extract` feed mergers."""

    savefield = "_merged"
    parameters: Sequence[Tensor] = ()

    def __init__(self, mergers: Sequence[Merger], weight: float) -> None:
        self._ask, self._cheaper = partial(_ask_for, mergers, weight), _cheaper(mergers)

    def _quick_states(self, run: Run, factor: float) -> Reader:
        self.parameters = run.parameters
        return self._ask(run)

    @property
    def _needs_common_samples(self) -> bool:
        return False


@contextmanager
def feeding(
    mergers: Sequence[Merger], weight: float, allow_coupling: bool = False, scaler: torch.amp.GradScaler | None = None
) -> Iterator[None]:
    """A context in which a backward pass feeds the mergers, which are all for the same parameters."""
    accumulation = _Feeding(mergers, weight)
    try:
        with extract(accumulation, allow_coupling=allow_coupling, scaler=scaler):
            yield
    finally:
        for parameter in accumulation.parameters:
            remove_results(parameter, [accumulation.savefield])
    if not accumulation.parameters:
        raise UnsupportedError(_REPLACED)


def feed_data(data: Data, mergers: Sequence[Merger], description: str, allow_coupling: bool = False) -> float:
    """Make one pass that leaves `.grad` alone, and return the divisor."""

    def feed(loss: Tensor, weight: float = 0.0) -> None:
        if not loss.requires_grad:
            raise UnsupportedError(
                "On one batch the loss depends on no trainable parameter. Check that nothing detaches it, and that "
                "each batch reaches a layer that is not frozen."
            )
        # Checkpointed layers run again in the backward pass.
        with scratch_buffers(data.model):
            parameters = list(mergers[0].parameters.values())
            if not compute(
                loss, None, parameters, partial(_ask_for, mergers, weight), allow_coupling, _cheaper(mergers)
            ):
                raise UnsupportedError(_REPLACED)

    for place, merger in enumerate(mergers):
        merger.placement, merger.key = data.placement, (description, place)
    with torch.enable_grad(), extended(data.model):
        return data.run(lambda forward: forward(), feed, description, uncounted=feed).divisor
