"""Sums over the samples of a sharded model, which go to their ranks as soon as a layer has made them."""

from curvext._engine.forms.reductions.clipping import WeightedTotal
from curvext._engine.forms.reductions.statistics import Squares, Total
from curvext._engine.forms.reductions.variance import Powers
from curvext._engine.run.stages import Finished, SourcePass, Stages

SUMS = Total, Squares, WeightedTotal, Powers  # In the parameter's shape.


def scatter_sums(stages: Stages, this: SourcePass) -> Stages:
    if not (sums := [total for total in this.scattered if total.source == this.source]):
        return stages

    def deliver(finished: Finished) -> None:
        stages.deliver(finished)
        if finished.form is not None:
            accumulator = this.accumulators[finished.indices[0]]
            terms = {request: accumulator.reductions[request].taken() for request in {each.request for each in sums}}
            for total in sums:
                total.placement.add(total.key, accumulator.parameter, terms[total.request] * total.factor)

    return stages._replace(deliver=deliver)
