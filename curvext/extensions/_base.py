"""What every extension says of itself, beside what it needs from a pass."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from curvext._curvature.objective import require_predictions
from curvext._curvature.sources import ExactRoot, SampledRoot, Source
from curvext._datasets.merging import Merger, Parameters
from curvext._engine.quantity import Quantity
from curvext._engine.run import Run
from curvext._errors import UnsupportedError
from curvext._ranks import Group

if TYPE_CHECKING:
    from curvext._verify.reference import Reference

Comparison = tuple[Tensor, Tensor] | None  # A part of a result and its reference. An approximation has none.


class Extension(Quantity):
    """A quantity that `extract` computes. `savefield` names the attribute that it leaves on each parameter."""

    _unmergeable = "it is not known how its batches combine. Use extract"
    _is_first_order = False  # Whether its reference needs no second derivative.

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        """Return what merges the results of several batches, for `accumulate`."""
        raise UnsupportedError(f"{type(self).__name__} cannot be accumulated over batches: {self._unmergeable}.")

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        """Return what `verify` compares for one parameter."""
        return None


class GaussNewton(Extension):
    """An extension of the Gauss-Newton matrix, from the exact root of H unless it has `mc_samples`."""

    def _root(self, run: Run) -> Source:
        require_predictions(run.graph, run.plan.cut)
        return ExactRoot() if self._draws is None else SampledRoot(self._draws)

    @property
    def _draws(self) -> int | None:
        return getattr(self, "mc_samples", None)
