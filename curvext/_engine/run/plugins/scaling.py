"""The factor that a `GradScaler` has put on the loss."""

from curvext._engine.curvature.sources import Sweeps
from curvext._engine.run.stages import Finished, SourcePass, Stages


def unscale(stages: Stages, this: SourcePass) -> Stages:
    """Columns get the factor too, against underflow, and forms lose it."""
    if (scale := this.call.scale) is None:
        return stages
    factor = scale if this.source.has_one_column else scale.sqrt()
    inverse = factor.reciprocal()

    def columns() -> Sweeps:
        for each, place in stages.columns():
            yield {edge: column * factor.to(column.device) for edge, column in each.items()}, place

    def deliver(finished: Finished) -> None:
        stages.deliver(finished._replace(form=finished.form and finished.form.scaled(inverse)))

    return Stages(columns, stages.visits, deliver)
