"""The record of the steps taken, and what Google's `dp-accounting` makes of it."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

ACCOUNTANTS = ("rdp", "pld")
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
    return tuple(Phase(**phase) for phase in state["history"])


def epsilon_spent(history: History, delta: float, accountant: str) -> float:
    if not history:
        return 0.0
    if not all(phase.noise_multiplier for phase in history):
        return math.inf
    with _library() as library:
        return float(_fresh(library, accountant).compose(_event(library, history)).get_epsilon(delta))


@lru_cache  # A search takes seconds, and a sweep over other settings repeats it.
def noise_for(epsilon: float, delta: float, sample_rate: float, steps: int, accountant: str, before: History) -> float:
    """Return the least noise multiplier, within 0.001, at which `steps` more steps keep the whole within budget."""
    with _library() as library:
        try:
            return library.calibrate_dp_mechanism(
                lambda: _fresh(library, accountant),
                lambda noise: _event(library, [*before, Phase(sample_rate, noise, steps)]),
                epsilon,
                delta,
                tol=1e-3,
            )
        except library.mechanism_calibration.NoBracketIntervalFoundError:
            raise ValueError(f"No noise reaches epsilon={epsilon} at delta={delta}. Allow a larger budget.") from None


def _fresh(library: ModuleType, accountant: str) -> Any:
    return library.pld.PLDAccountant() if accountant == "pld" else library.rdp.RdpAccountant()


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
        raise ModuleNotFoundError("Privacy accounting needs dp-accounting: pip install 'curvext[privacy]'.") from error

    def matters(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in str(record.msg)  # Any of the other Rényi orders gives a valid bound.

    logger = logging.getLogger("absl")
    logger.addFilter(matters)
    try:
        yield dp_accounting
    finally:
        logger.removeFilter(matters)
