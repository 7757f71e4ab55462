"""The record of the steps taken, and what Google's `dp-accounting` makes of it."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial, reduce
from operator import index
from types import ModuleType
from typing import Any, NamedTuple

ACCOUNTANTS = ("pld", "rdp")
_GRID = 1e-4  # The spacing of privacy losses, as in the library. A coarser one only raises epsilon.
_LEAST_NOISE = 0.3  # Below it their distribution takes gigabytes, and epsilon is far beyond any use.
_STATE_VERSION = 1


class Phase(NamedTuple):
    """Consecutive steps with the same settings."""

    sample_rate: float
    noise_multiplier: float
    steps: int


History = tuple[Phase, ...]


def with_step(history: History, sample_rate: float, noise_multiplier: float) -> History:
    if history and history[-1][:2] == (sample_rate, noise_multiplier):
        return (*history[:-1], history[-1]._replace(steps=history[-1].steps + 1))
    return (*history, Phase(sample_rate, noise_multiplier, 1))


def steps_in(history: History) -> int:
    return sum(phase.steps for phase in history)


def to_state(history: History) -> dict[str, Any]:
    return {"version": _STATE_VERSION, "history": [phase._asdict() for phase in history]}


def from_state(state: Mapping[str, Any]) -> History:
    if isinstance(state, Mapping) and state.get("version", _STATE_VERSION) != _STATE_VERSION:
        raise ValueError(
            f"The state has format version {state['version']!r}, and this release reads up to {_STATE_VERSION}. "
            "Upgrade curvext."
        )
    if not isinstance(state, Mapping) or not {"version", "history"} <= state.keys():
        raise ValueError("This is no state of a PrivacyEngine. Pass what its state_dict() returned.")
    try:
        history = tuple(Phase(**phase) for phase in state["history"])
        is_sound = all(0 < q <= 1 and 0 <= noise < math.inf and index(steps) >= 0 for q, noise, steps in history)
    except TypeError:
        is_sound = False
    if not is_sound:
        raise ValueError(
            "The state is damaged, so the privacy spent is unknown: each phase needs a sample_rate in (0, 1], a finite "
            "noise_multiplier and a whole number of steps, none of them negative. Load an undamaged copy."
        )
    return tuple(phase for phase in history if phase.steps)


def is_far_above(count: int, expected: float) -> bool:
    """Tell whether Poisson sampling draws so many less often than once in 10¹² steps, by Chernoff's bound."""
    return count > expected and count * math.log(count / expected) - (count - expected) > math.log(1e12)


def epsilon_spent(history: History, delta: float, accountant: str) -> float:
    if not history:
        return 0.0
    if not all(phase.noise_multiplier for phase in history):
        return math.inf
    with _library() as library:
        if accountant == "pld" and min(phase.noise_multiplier for phase in history) >= _LEAST_NOISE:
            grid = _GRID if len(history) <= 8 else 10 * _GRID  # A schedule has a phase for each step.
            parts = (_distribution(rate, noise, grid).self_compose(steps) for rate, noise, steps in history)
            if math.isfinite(found := reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta(delta)):
                return float(found)
        return float(library.rdp.RdpAccountant().compose(_event(library, history)).get_epsilon(delta))


@lru_cache(8)  # A trainer asks again at each log.
def _distribution(sample_rate: float, noise_multiplier: float, grid: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(noise_multiplier, value_discretization_interval=grid, sampling_prob=sample_rate)


@lru_cache  # A search takes seconds, and a sweep over other settings repeats it.
def noise_for(epsilon: float, delta: float, sample_rate: float, steps: int, accountant: str, before: History) -> float:
    """Return the least noise multiplier, within 0.001, at which `steps` more steps keep the whole within budget."""

    def search(make_accountant: Callable[[], Any]) -> float:
        def event(noise: float) -> Any:
            return _event(library, [*before, Phase(sample_rate, noise, steps)])

        return library.calibrate_dp_mechanism(make_accountant, event, epsilon, delta, tol=1e-3)

    # The variance that such a grid adds is some thousandths of the privacy loss's own.
    multiple = 10 ** math.floor(math.log10(max(1, 0.03 * epsilon / (steps + steps_in(before)) ** 0.5 / _GRID)))
    grid = _GRID * max(multiple, 1 if len(before) < 8 else 10)
    with _library() as library:
        failure = library.mechanism_calibration.NoBracketIntervalFoundError
        if accountant == "pld" and all(phase.noise_multiplier >= _LEAST_NOISE for phase in before):
            with suppress(failure):
                return max(search(partial(library.pld.PLDAccountant, value_discretization_interval=grid)), _LEAST_NOISE)
        try:
            return search(library.rdp.RdpAccountant)
        except failure:
            raise ValueError(f"No noise reaches epsilon={epsilon} at delta={delta}. Allow a larger budget.") from None


def _event(library: ModuleType, phases: Sequence[Phase]) -> Any:
    return library.ComposedDpEvent(
        [
            library.SelfComposedDpEvent(library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise)), steps)
            for rate, noise, steps in phases
        ]
    )


@contextmanager
def _library() -> Iterator[ModuleType]:
    try:
        import dp_accounting
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Accounting needs the extra curvext[privacy]: pip install dp-accounting.") from error

    def matters(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in str(record.msg)  # Any of the other Rényi orders gives a valid bound.

    logger = logging.getLogger("absl")
    logger.addFilter(matters)
    try:
        yield dp_accounting
    finally:
        logger.removeFilter(matters)
