"""Where parameters are, and keeping the ranks of a sharded model in step.

Ranks differ in their batches, so in their sweeps, and one may fail. So none starts a collective by itself. It says
what it needs in a round in which all ranks speak, and all then do what any has asked for. A rank that has nothing
left to do keeps answering until the others are done.
"""

import pickle
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.ranks import gather, sum_like
from curvext._engine.base.torch.checkpoints import is_recomputing
from curvext._engine.base.torch.modes import unintercepted
from curvext._engine.base.torch.modules import modules_of
from curvext._engine.base.torch.sharding import Unit, group_of, is_distributed, units_of
from curvext._engine.base.torch.tensors import at_least_float32

_MOST_UNSENT = 2**24  # Bytes of unsharded sums that wait for the next round.
_open: dict[nn.Module, "ShardedPlacement"] = {}  # By root.


class _Progress(IntEnum):
    """How far a rank is."""

    WORKING = 0
    WAITING = 1
    DONE = 2


class _Message(NamedTuple):
    """What a rank says in a round: the units that it lacks, and the sums that it has terms for, with their types."""

    progress: _Progress
    units: list[int]
    sums: dict[tuple[Hashable, int], torch.dtype]
    error: Exception | None


class Placement:
    """Where a model's parameters are. This one is for a model that each process holds whole, so it does nothing.

    Attributes:
        device: Where the work is done, if the parameters may be kept elsewhere.
        group: The ranks that share the parameters.
    """

    is_sharded = False
    device: torch.device | None = None
    group: Any = None

    @property
    def sharded(self) -> dict[int, Tensor]:
        """The parameter that the user holds, by the `id` of the gathered one."""
        return {}

    def together(self, backward_follows: bool = False) -> AbstractContextManager:
        return nullcontext()

    def sweeping(self, backward_follows: bool) -> AbstractContextManager:
        return nullcontext()


LOCAL = Placement()


def placement_of(models: Sequence[nn.Module], modules: Sequence[nn.Module] = ()) -> Placement:
    """For sharded models, return the context that is open, or else a new one. `modules` saves a walk through them."""
    if not (units := units_of(modules or modules_of(models))):
        return LOCAL
    return _open.get(units[0].modules[0]) or ShardedPlacement(models, units)


class ShardedPlacement(Placement):
    """A context that all ranks of a sharded model enter. Inside it they may do different things."""

    is_sharded = True

    def __init__(self, models: Sequence[nn.Module], units: list[Unit]) -> None:
        self._units, self.device = units, units[0].device
        self.unit_of = {module: number for number, unit in enumerate(units) for module in unit.modules}
        if units[0].modules[0] not in models:
            raise UnsupportedError("FSDP needs a root. Call fully_shard on the whole model too, after its layers.")
        for unit in units:
            unit.start()
        sharded = self.sharded
        found = (sharded.get(id(parameter), parameter) for model in models for parameter in model.parameters())
        self._parameters = list({id(parameter): parameter for parameter in found}.values())
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        self.group = group_of(next(filter(is_distributed, self._parameters)).device_mesh)  # type: ignore[attr-defined]
        self._unsent: dict[tuple[Hashable, int], Tensor] = {}
        self._totals: dict[tuple[Hashable, int], Tensor] = {}
        self._running: list[int] = []
        self._has_failed = False

    @property
    def sharded(self) -> dict[int, Tensor]:
        return {id(whole): own for unit in self._units for own, whole in unit.parameters() if whole is not None}

    @property
    def is_open(self) -> bool:
        return _open.get(self._units[0].modules[0]) is self

    @contextmanager
    def together(self, backward_follows: bool = False) -> Iterator[None]:
        """An error inside is raised on all ranks."""
        if self.is_open:
            yield
            return
        root, gathered = self._units[0].modules[0], [unit for unit in self._units if unit.is_gathered]
        with ExitStack() as stack:
            _open[root], self._has_failed = self, False
            stack.callback(_open.pop, root)
            stack.callback(self._leave, gathered if backward_follows else None)
            for unit in self._units:
                stack.enter_context(unit.without_prefetching())
            for module in self.unit_of:
                stack.enter_context(module.register_forward_pre_hook(self._before_forward, prepend=True))
                stack.enter_context(module.register_forward_hook(self._after_forward, always_call=True))
            try:
                yield
            except Exception as error:
                if not self._has_failed:
                    self._round(_Progress.DONE, error=error)
                raise
            while self._round(_Progress.DONE) < _Progress.DONE:
                pass

    def _leave(self, kept: Collection[Unit] | None) -> None:
        self._unsent.clear()
        for unit in self._units:
            if kept is None:
                unit.forget_forward()
            elif unit not in kept:
                unit.free()

    @contextmanager
    def sweeping(self, backward_follows: bool) -> Iterator[None]:
        """Like `together`, for the work on a graph. FSDP's own hooks do nothing meanwhile."""
        with self.together(backward_follows), ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(unit.in_backward())
            yield

    def meet(self) -> None:
        """Wait for the others, so that what follows is gathered once for all."""
        while self._round(_Progress.WAITING) < _Progress.WAITING:
            pass

    def _before_forward(self, module: nn.Module, args: tuple) -> None:
        self._running.append(self.unit_of[module])
        self.hold(self._running, frees_others=not is_recomputing())

    def _after_forward(self, module: nn.Module, args: tuple, output: Any) -> None:
        self._running.pop()

    def hold(self, numbers: Collection[int], frees_others: bool = True) -> None:
        """Have these units gathered."""
        if not (lacking := [number for number in numbers if not self._units[number].is_gathered]):
            return
        if not self.is_open:
            raise UnsupportedError(
                "This needs all parameters at once, but under FSDP no rank holds them. Use an unsharded copy of the "
                "model, or DistributedDataParallel."
            )
        for number, unit in enumerate(self._units):
            if frees_others and number not in numbers and not unit.stays_gathered:
                unit.free()
        self._round(_Progress.WORKING, lacking)

    def add(self, key: Hashable, parameter: Tensor, term: Tensor) -> None:
        """Add a tensor that nobody else holds to a sum over all ranks. `key` names the sum on each of them."""
        place = key, self._numbers[id(parameter)]
        self._unsent[place] = self._unsent[place].add_(term) if place in self._unsent else term
        if sum(term.nbytes for term in self._unsent.values()) > _MOST_UNSENT:
            self._round(_Progress.WORKING)

    def take(self, key: Hashable, parameter: Tensor) -> Tensor:
        """Give up a sum, placed like the parameter, once the context has ended."""
        found = self._totals.pop((key, self._numbers[id(parameter)]), None)
        return at_least_float32(torch.zeros_like(parameter)) if found is None else found

    def _round(self, progress: _Progress, lacking: Sequence[int] = (), error: Exception | None = None) -> _Progress:
        """Return the progress of the slowest rank."""
        sums = {place: term.dtype for place, term in self._unsent.items()}
        with unintercepted(), torch.no_grad():
            messages = gather(_Message(progress, list(lacking), sums, error and _portable(error)), self.group)
            for rank, message in enumerate(messages):
                if message.error is not None:
                    self._has_failed = True
                    message.error.add_note(f"Raised on rank {rank}.")
                    raise error or message.error
            for place, dtype in {place: dtype for each in messages for place, dtype in each.sums.items()}.items():
                self._reduce(place, dtype)
            for number in sorted({number for message in messages for number in message.units}):
                unit = self._units[number]
                is_wanted = unit.is_gathered or number in lacking
                unit.gather()
                if not is_wanted:
                    unit.free()
        return min(message.progress for message in messages)

    def _reduce(self, place: tuple[Hashable, int], dtype: torch.dtype) -> None:
        parameter, term = self._parameters[place[1]], self._unsent.pop(place, None)
        term = torch.zeros(parameter.shape, dtype=dtype, device=self.device) if term is None else term
        summed = sum_like(parameter, term, self.group)
        self._totals[place] = self._totals[place].add_(summed) if place in self._totals else summed


@dataclass
class Scattered:
    """The reader of a sum over all ranks, to which this run adds its terms, times `factor`.

    A merger sets `key` and `factor` to collect several batches, and reads the sum from the placement in the end.
    """

    placement: ShardedPlacement
    parameters: list[Tensor]
    source: Any
    request: Any
    key: Hashable
    factor: float = 1

    def __call__(self, index: int) -> Tensor:
        return self.placement.take(self.key, self.parameters[index])


def _portable(error: Exception) -> Exception:
    """Return an error that another process can rebuild."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
