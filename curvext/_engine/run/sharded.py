"""A run on a model that `fully_shard` has sharded.

All results come from sweeps, the gradient's too, so that every refusal and error reaches all ranks before autograd's
pass starts, which is then FSDP's alone. Each layer's sums are scattered over the ranks as soon as they are made.
"""

from typing import Any

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.placement import Scattered, ShardedPlacement
from curvext._engine.curvature.sources import GRADIENT, Source
from curvext._engine.forms.reductions.accumulator import Reduction
from curvext._engine.run.plugins.scattering import SUMS
from curvext._engine.run.run import Job, Reader, Run


class ShardedRun(Run):
    """Per-sample results are this rank's. All others are over all ranks."""

    is_checkpointed = False  # No form is held, with or without.
    _sweeps_gradient = True

    @property
    def placement(self) -> ShardedPlacement:
        assert isinstance(self.graph.placement, ShardedPlacement)
        return self.graph.placement

    def need(self, source: Source, kind: type[Reduction], *options: Any) -> Reader:
        read = super().need(source, kind, *options)
        if not issubclass(kind, SUMS):
            return read
        self._scattered.append(
            Scattered(self.placement, self.parameters, source, (kind, options), len(self._scattered))
        )
        return self._scattered[-1]

    def _ask(self, job: Job) -> Reader:
        if self.call.create_graph:
            raise UnsupportedError("FSDP frees the parameters that a second derivative needs. Leave out create_graph.")
        self._label = job.label
        return job.ask(self)

    def before_pass(self, work: object) -> None:
        self.keep_graph()

    def keep_graph(self) -> None:
        raise UnsupportedError(
            f"{self._label} goes through the whole model at once, but under FSDP no rank holds its "
            "parameters. Use DiagGGNMC or KFAC, or DistributedDataParallel."
        )

    def _sweep_all(self) -> None:
        for source in sorted(self._accumulators, key=lambda source: source == GRADIENT):
            self.placement.meet()
            self._sweep(source)

    def _sizes(self) -> dict[int, int]:
        sizes, ranks = super()._sizes(), self.placement.group.size()
        for source, request in {(total.source, total.request) for total in self._scattered}:
            for index, accumulator in self._accumulators[source].items():
                sizes[index] -= accumulator.reductions[request].bytes * (ranks - 1) // ranks
        return sizes
