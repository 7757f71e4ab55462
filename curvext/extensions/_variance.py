"""The variance of the per-sample gradients."""

from functools import partial

from torch import Tensor

from curvext._engine import (
    GRADIENT,
    Block,
    Extension,
    Group,
    Merger,
    Parameters,
    Powers,
    Reader,
    Run,
    Scattered,
    ShardedPlacement,
    States,
    Total,
    VarianceReduction,
    gather,
    is_distributed,
    squares,
    wide,
)

State = tuple[int, Tensor, Tensor]  # A number of samples, with the sum and the variance of their gradients.


class Variance(Extension):
    """`variance`, `p`: Σₙ |gₙ − ḡ|² / N, elementwise, with ḡ the mean of the gₙ. It is never negative."""

    savefield = "variance"
    _can_be_scaled = _merges_ranks = True

    def reduce(self, block: Block) -> State:
        gradients, count = block.values[0], max(block.values.shape[1], 1)
        total = gradients.sum(0)
        return len(gradients), total, squares(gradients - total / count).sum(0) / count

    def merge(self, first: State, second: State) -> State:
        """By Chan, Golub and LeVeque, so that nothing cancels."""
        (a, total, variance), (b, other_total, other_variance) = first, second
        if not a or not b:
            return first if a else second
        between = squares(other_total / b - total / a)
        return (
            a + b,
            total + other_total,
            variance.lerp(other_variance, b / (a + b)).add_(between, alpha=a * b / (a + b) ** 2),
        )

    def _quick_states(self, run: Run, factor: float) -> Reader:
        variance, total, count = run.need(GRADIENT, VarianceReduction), run.need(GRADIENT, Total), run.n
        return lambda index: (count, total(index), variance(index))

    def _plain(self, state: State) -> Tensor:
        return state[2]

    def _scaled(self, state: State, factor: float) -> State:
        return state[0], state[1] * factor, state[2] * factor**2

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        is_sharded = any(map(is_distributed, parameters.values())) and not self._is_redefined
        return (_Moments if is_sharded else States)(self, parameters, group)


class _Moments(Merger):
    """The variance for a sharded model. No rank has the mean, so it comes from two sums in float64."""

    extension: Variance
    _samples = 0

    def request(self, run: Run, weight: float) -> None:
        run.plan.require_common_samples(type(self.extension).__name__)
        self._samples += run.n
        for exponent in (1, 2):
            if weight and isinstance(total := run.need(GRADIENT, Powers, exponent), Scattered):
                total.key, total.factor = (self.key, exponent), weight**exponent

    def finish(self, divisor: float) -> dict[str, Tensor]:
        assert isinstance(self.placement, ShardedPlacement)
        samples, results = max(sum(gather(self._samples, self.group)), 1), {}
        for name, parameter in self.parameters.items():
            mean, mean_square = (self.placement.take((self.key, k), parameter) / samples for k in (1, 2))
            variance = (mean_square.real - squares(mean)).clamp(min=0) / divisor**2
            state = samples, mean * samples, variance.to(wide(parameter.dtype).to_real())
            results[name] = self.extension._finished(state, partial(str, name))
        return results
