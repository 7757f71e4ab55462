"""What the engine needs to know of an extension."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from curvext._engine.run.results import SAVEFIELDS

if TYPE_CHECKING:
    from curvext._engine.run.run import Run

Reader = Callable[[int], Any]  # From the index of a parameter to its result.


class Quantity:
    """Something that a pass computes for each parameter, and stores under `savefield`."""

    savefield: str
    _cheaper = "smaller batches"  # What to advise when the result does not fit.
    _merges_ranks = False  # Whether, for a sharded model, its merger makes one result of those of all ranks.

    def __init_subclass__(cls) -> None:
        SAVEFIELDS.update([cls.savefield] if hasattr(cls, "savefield") else [])

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"

    def _check(self) -> None:
        """Raise an error if it is not properly defined."""

    def _request(self, run: "Run") -> Reader:
        """Tell the run what is needed, and return how to read the results."""
        raise NotImplementedError

    def _merger(self, parameters: Any, group: Any) -> Any:
        """Return what merges the results of several batches or ranks."""
        raise NotImplementedError
