"""Exact diagonals of the Hessian."""

from torch import Tensor

from curvext._engine import (
    ExactRoot,
    Extension,
    NonlinearOps,
    Reader,
    ResidualRoots,
    Run,
    SampleSquares,
    Squares,
    clone,
    require_twice_differentiable,
    residual_diagonal,
)
from curvext.extensions._ggn import SampleDiagonals


class _HessianDiagonal(Extension):
    """The Gauss-Newton diagonal, plus what the model's own operations add."""

    source, degree = "exact_root", 2

    def _quick_states(self, run: Run, factor: float) -> Reader:
        run.require_real("Hessian diagonal")
        require_twice_differentiable(run.graph, (op for op in run.plan.cut.model if op.reach))
        reduction, bends = SampleSquares if self.per_sample else Squares, NonlinearOps(run.plan)
        gauss_newton = run.need(ExactRoot(), reduction)
        swept = run.need(ResidualRoots(), reduction) if bends.steps else None
        slow: dict[int, Tensor] = {}

        def take_slow_path() -> None:
            for index in bends.general_reach:
                slow[index] = residual_diagonal(run.objective, run.parameters[index], self.per_sample)

        run.before_pass(take_slow_path)
        for op, reach in bends.general.items():
            run.report_slow(
                reach,
                f"the curvature of {op} in {run.graph.locate(op)} cannot be sent through sweeps, so the "
                "Hessian's diagonal takes a pass per entry; DiagGGNExact needs none",
            )

        def read(index: int) -> Tensor:
            if index in slow:
                return gauss_newton(index) + slow.pop(index)
            # A copy, since a Gauss-Newton extension in the same context holds the same tensor.
            return swept(index).add_(gauss_newton(index)) if swept else clone(gauss_newton(index))

        return read


class DiagHessian(_HessianDiagonal):
    """`diag_h`, `p`: the exact diagonal of d²L/dθ².

    On a piecewise-linear network it equals `DiagGGNExact` and costs the same. Each curved operation adds a
    sweep per element that one sample has in it.
    """

    savefield, per_sample = "diag_h", False


class BatchDiagHessian(_HessianDiagonal, SampleDiagonals):
    """`diag_h_batch`, `[N, *p]`: the exact diagonal of each sample's Hessian, Gₙ + gₙᵀ d²fₙ/dθ²."""

    savefield, per_sample = "diag_h_batch", True
    _cheaper = "DiagHessian"
