"""Large results that exist only from just before `extension_hook` runs."""

from curvext._engine.run.stages import Finished, SourcePass, Stages


def defer_for_hook(stages: Stages, this: SourcePass) -> Stages:
    """The first form of each parameter waits until its result is read, or until a second comes."""
    if not this.has_hook or this.source.has_one_column or this.graph.placement.is_sharded:
        return stages
    seen: set[int] = set()

    def deliver(finished: Finished) -> None:
        (index,), form, place = finished
        accumulator = this.accumulators[index]
        if form is not None and index not in seen and not form.calls_nodes:
            accumulator.deferred.append((form, place))
        else:
            accumulator.catch_up()
            stages.deliver(finished)
        seen.add(index)

    return stages._replace(deliver=deliver)
