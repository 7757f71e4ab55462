"""Kronecker factors from a curvature matrix that is averaged over the samples at each layer."""

from functools import partial

from curvext._engine import Descent, Extension, Reader, Run, find_chain
from curvext.extensions._kronecker import shared_moments


class KFRA(Extension):
    """`kfra`: Kronecker factors, laid out as those of `KFLR` with `approx="expand"`, for a chain of layers.

    One matrix G, first Σₙ Hₙ, goes down the chain as G ← Σₙ JₙᵀGJₙ / N, with Jₙ the Jacobian of each
    operation. At a layer, B sums G's diagonal blocks over the positions. G is dense, so one sample may have at
    most 16,384 activations in a layer. Branches that hold layers, and weights that are used twice, are refused.
    """

    savefield, source = "kfra", "exact_root"
    _unmergeable = "it averages over the whole batch at each layer, before the next. Use KFLR or KFAC"

    def _quick_states(self, run: Run, factor: float) -> Reader:
        source = self._source(run)
        descent = Descent(run.objective, find_chain(run.graph, run.plan), run.shared(shared_moments), run.state)
        run.before_pass(partial(descent.descend, source, {}))
        return descent.result
