"""BackPACK's Hessian backpropagation: KFAC, KFLR and KFRA as choices of strategy, and their relatives."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from typing import TypeVar

from torch import Tensor

from curvext._engine import (
    Descent,
    Edge,
    Factored,
    FactorOptions,
    Factors,
    FactorSetting,
    Group,
    InputFactor,
    Link,
    Merger,
    Moment,
    Parameters,
    Reader,
    Run,
    Scratch,
    SharedMoments,
    UnsupportedError,
    add_into,
    add_sums,
    at_least_float32,
    find_chain,
    position_sums,
)
from curvext.extensions._activations import MODIFICATIONS, activation_curvatures
from curvext.extensions._kronecker import KroneckerFactors, shared_moments

Choice = TypeVar("Choice", bound=StrEnum)


class Curvature(StrEnum):
    """What becomes of the curvature that each activation adds: it is kept, dropped, flipped or clipped at zero."""

    HESSIAN = "hessian"
    GGN = "ggn"
    PCH_ABS = "pch-abs"
    PCH_CLIP = "pch-clip"


class LossHessianStrategy(StrEnum):
    """Whether the loss's Hessian is sampled. `EXACT` and `SUM` are the same matrix."""

    EXACT = "exact"
    SAMPLING = "sampling"
    SUM = "sum"


class BackpropStrategy(StrEnum):
    """What goes down the graph: each sample's root, as in `KFLR`, or one averaged matrix, as in `KFRA`."""

    SQRT = "sqrt"
    BATCH_AVERAGE = "average"


class ExpectationApproximation(StrEnum):
    """The input factor: the mean of aaᵀ, or the outer product of the mean of a."""

    BOTEV_MARTENS = "E[J^T E(H) J]"
    CHEN = "E(J^T) E(H) E(J)"


class HBP(KroneckerFactors):
    """`hbp`: Kronecker factors, laid out as those of `KFLR`, by BackPACK's three strategies.

    `Curvature` is in `curvext.extensions.curvature`, and the strategies are in
    `curvext.extensions.secondorder.hbp.hbp_options`. Their values, as strings, do as well.

    Args:
        curv_type: A `Curvature`. Any but `GGN` needs `BATCH_AVERAGE`. It adds m(Σₙ Rₙ) to `KFRA`'s matrix at each
            elementwise activation, with Rₙ the second derivative times the cotangent, and m the modification.
        loss_hessian_strategy: A `LossHessianStrategy`. `SAMPLING` draws one column, as `KFAC()` does.
        backprop_strategy: A `BackpropStrategy`. `BATCH_AVERAGE` needs a chain of layers.
        ea_strategy: An `ExpectationApproximation`.
        savefield: The attribute to store the factors under.
    """

    savefield = "hbp"

    def __init__(
        self,
        curv_type: str,
        loss_hessian_strategy: str,
        backprop_strategy: str,
        ea_strategy: str,
        savefield: str = "hbp",
    ) -> None:
        super().__init__()
        self.curv_type = _chosen("curv_type", curv_type, Curvature)
        self.loss_hessian_strategy = _chosen("loss_hessian_strategy", loss_hessian_strategy, LossHessianStrategy)
        self.backprop_strategy = _chosen("backprop_strategy", backprop_strategy, BackpropStrategy)
        self.ea_strategy = _chosen("ea_strategy", ea_strategy, ExpectationApproximation)
        self.savefield = savefield
        self.source = "sampled_root" if loss_hessian_strategy == LossHessianStrategy.SAMPLING else "exact_root"
        self._averages = backprop_strategy == BackpropStrategy.BATCH_AVERAGE
        self._squares_mean = ea_strategy == ExpectationApproximation.CHEN
        if curv_type != Curvature.GGN and not self._averages:
            raise ValueError(
                f"A root of the loss's Hessian gives the GGN alone, not '{curv_type}'. Use BATCH_AVERAGE for it."
            )

    def _quick_states(self, run: Run, factor: float) -> Reader:
        source = self._source(run)
        moments = _SquaredMeans(exposed=False) if self._squares_mean else run.shared(shared_moments)
        if not self._averages:
            return run.need(source, Factors, FactorSetting(FactorOptions(), moments, run.plan.indirect))
        links = find_chain(run.graph, run.plan)
        descent = Descent(run.objective, links, moments, run.state)
        run.before_pass(partial(descent.descend, source, self._residuals(run, links)))
        return descent.result

    def _residuals(self, run: Run, links: Sequence[Link]) -> dict[Edge, Tensor]:
        residuals: dict[Edge, Tensor] = {}
        if self.curv_type == Curvature.GGN or not run.n:
            return residuals
        remedy, inputs = "Use Curvature.GGN, or HMP.", {link.input for link in links}
        modify = MODIFICATIONS.get(self.curv_type.removeprefix("pch-"), Tensor.detach)
        for edge, diagonal in activation_curvatures(run.objective, "HBP", remedy):
            if edge not in inputs:
                raise UnsupportedError(
                    f"HBP adds the curvature of activations along the chain, but the one after {edge.op} in "
                    f"{run.graph.locate(edge.op)} lies on a branch. {remedy}"
                )
            add_into(residuals, edge, modify(at_least_float32(diagonal).reshape(run.n, -1).sum(0)))
        return residuals

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        if self._averages or self._squares_mean:
            raise UnsupportedError(
                "HBP cannot be accumulated over batches with BATCH_AVERAGE or CHEN: they average over the whole batch "
                "before they multiply. Use KFLR or KFAC."
            )
        return super()._merger(parameters, group)


class _SquaredMeans(SharedMoments):
    """Gives āāᵀ for A, with ā the mean input over samples and positions."""

    def factor(
        self, index: int, parts: Sequence[Factored], recipe: FactorOptions, scratch: Scratch, with_bias: bool = False
    ) -> InputFactor:
        sides, count = [part.sides()[1] for part in parts], max(sum(int(part.counts.sum()) for part in parts), 1)
        moment = Moment(sides[0].width, sides[0].always_diagonal or sides[0].width > recipe.max_dim)
        add_sums(moment, at_least_float32(position_sums(sides)).flatten(0, -3).sum(0) / count, 1.0)
        return InputFactor(moment.result(), float(count))


def _chosen(name: str, value: str, choices: type[Choice]) -> Choice:
    if value not in list(choices):
        raise ValueError(
            f"{name} must be one of {', '.join(f'{choices.__name__}.{c.name}' for c in choices)}, not {value!r}."
        )
    return choices(value)
