"""What a merger is, and how a backward pass feeds it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.placement import ShardedPlacement
from curvext._engine.base.ranks import Group
from curvext._engine.drivers.datasets.batch import scratch_buffers
from curvext._engine.drivers.datasets.passes import Data
from curvext._engine.hooks import extended
from curvext._engine.run.context import compute, extract
from curvext._engine.run.quantity import Quantity, Reader
from curvext._engine.run.results import remove_results
from curvext._engine.run.run import Run

Parameters = Mapping[str, Tensor]
Adder = Callable[[str, int], None]  # Takes in the result of a parameter, given its name and its index in the run.

_REPLACED = (
    "The forward pass did not use the parameters that the model had before it. Take off any wrapper that replaces them."
)


class Merger:
    """One extension's running result, on one rank.

    The whole loss is Σ (weight / divisor) · batch loss, and the divisor is known only at the end.

    Attributes:
        lockstep: That of a sharded model. It keeps the sums in the parameters' shapes, under `key`.
    """

    lockstep: ShardedPlacement | None = None
    key: Hashable = None

    def __init__(self, extension: Quantity, parameters: Parameters, group: Group) -> None:
        self.extension, self.parameters, self.group = extension, parameters, group

    def request(self, run: Run, weight: float) -> Adder | None:
        """Ask a batch's run for what is needed. A batch of weight 0 has samples, but its loss may be NaN."""
        raise NotImplementedError

    def second_try(self, divisor: float) -> "Merger | None":
        """Return a merger for another pass, if this one had to guess at totals and was wrong. All ranks agree."""
        return None

    def finish(self, divisor: float) -> dict:
        """Return each parameter's result over all ranks, which must all call this."""
        raise NotImplementedError

    def zeros(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        parameter = self.parameters[name]
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        device = self.lockstep.device if self.lockstep else parameter.device
        return torch.zeros(parameter.shape if shape is None else tuple(shape), dtype=dtype, device=device)


class Accumulation(Quantity):
    """Hands each result to its merger as soon as it is final, so none is stored on a parameter."""

    savefield = "_merged"

    def __init__(self, mergers: Sequence[Merger], weight: float) -> None:
        self._mergers, self._weight = mergers, weight
        self._cheaper = "; ".join(merger.extension._cheaper for merger in mergers)
        self.parameters: Sequence[Tensor] = ()

    def _request(self, run: Run) -> Reader:
        self.parameters = run.parameters
        adders = [add for merger in self._mergers if (add := merger.request(run, self._weight))]
        names = {id(parameter): name for name, parameter in self._mergers[0].parameters.items()}

        def read(index: int) -> None:
            if (name := names.get(id(self.parameters[index]))) is not None:
                for add in adders:
                    add(name, index)

        return read


@contextmanager
def feeding(
    mergers: Sequence[Merger], weight: float, allow_coupling: bool = False, scaler: torch.amp.GradScaler | None = None
) -> Iterator[None]:
    """A context in which a backward pass feeds the mergers, which are all for the same parameters."""
    accumulation = Accumulation(mergers, weight)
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
            if not compute(loss, None, parameters, lambda _: [Accumulation(mergers, weight)], allow_coupling):
                raise UnsupportedError(_REPLACED)

    for place, merger in enumerate(mergers):
        merger.lockstep, merger.key = data.lockstep, (description, place)
    with torch.enable_grad(), extended(data.model):
        return data.run(lambda forward: forward(), feed, description, uncounted=feed).divisor


def trainable(model: nn.Module, params: Iterable[Tensor] | None = None) -> dict[str, Tensor]:
    """Return the trainable parameters by name: all, or those among `params`."""
    stored = lockstep.sharded if (lockstep := ShardedPlacement.of([model])) else {}
    named: dict[str, Tensor] = {name: stored.get(id(p), p) for name, p in model.named_parameters()}
    if params is not None:
        chosen = {id(stored.get(id(p), p)) for p in ([params] if isinstance(params, Tensor) else params)}
        if not chosen <= set(map(id, named.values())):
            raise ValueError(
                "`params` holds something that is no parameter of the model. Pick from `model.parameters()`."
            )
        named = {name: p for name, p in named.items() if id(p) in chosen}
    if not (parameters := {name: p for name, p in named.items() if p.requires_grad}):
        among = "" if params is None else " among `params`"
        raise ValueError(f"The model has no trainable parameter{among}. Call requires_grad_() on those that you want.")
    return parameters
