"""One backward pass under `extract`: requests, then curvature sweeps, then autograd's own pass.

Whatever can be refused is refused before autograd's pass, which is the first thing to change a parameter.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from curvext._curvature.objective import Objective
from curvext._curvature.sources import Gradient, Source
from curvext._engine.gradient_pass import BackwardCall, GradientPass
from curvext._engine.publisher import Publisher
from curvext._engine.quantity import Quantity, Reader
from curvext._engine.results import remove_results
from curvext._errors import SlowPathWarning, UnsupportedError, warn
from curvext._forms.base import Form
from curvext._kernels.memory import Scratch, available_bytes
from curvext._plan.collector import Collector
from curvext._plan.model_graph import ModelGraph
from curvext._plan.plan import Plan
from curvext._reductions.tally import Place, Reduction, Tally
from curvext._sweep.parameter_set import ParameterSet
from curvext._sweep.sweep import sweep
from curvext._torch.state import without_autocast

T = TypeVar("T")
_ALWAYS_FITS = 2**28  # Bytes of results for which the system is not asked.


class Run:
    """Extensions ask it for what they need. Equal requests are served once."""

    def __init__(
        self, graph: ModelGraph, plan: Plan, call: BackwardCall, hook: Callable[[nn.Module], None] | None
    ) -> None:
        self.graph, self.plan, self.call, self.hook = graph, plan, call, hook
        self.parameters, self.n, self.scratch = graph.parameters, plan.n, Scratch()
        self._shared: dict[Callable, Any] = {}
        self.results_are_joint = False  # Whether a parameter's result depends on the other parameters.
        self._tallies: dict[Source, dict[int, Tally]] = {}
        self._slow: dict[int, str] = {}
        self._before_pass: list[Callable[[], None]] = []
        self._remarks: dict[int, str] = {}

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.graph, self.plan, self.call.cotangents)

    def need(self, source: Source, kind: type[Reduction], *options: Any) -> Reader:
        """Ask for a reduction of a source's forms, for every parameter."""
        if kind.takes_one_column and not source.has_one_column:
            raise TypeError(f"{kind.__name__} is defined for one column, but {source} may send several.")
        if source not in self._tallies:
            self._tallies[source] = {
                i: Tally(p, self.n, self.scratch, i not in self.plan.indirect) for i, p in enumerate(self.parameters)
            }
        tallies, differentiable = self._tallies[source], self.call.create_graph and source == Gradient()
        for tally in tallies.values():
            tally.need(kind, *options)

        def read(index: int) -> Any:
            with torch.set_grad_enabled(differentiable):
                tallies[index].catch_up()
                return tallies[index].need(kind, *options).result()

        return read

    def before_pass(self, work: Callable[[], None]) -> None:
        """Schedule work that needs the graph, for when the warnings are out and the results are known to fit."""
        self._before_pass.append(work)

    def shared(self, make: Callable[["Run"], T]) -> T:
        """Return `make(run)`, the same for all who ask."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def report_slow(self, parameters: ParameterSet, reason: str) -> None:
        self._slow = dict.fromkeys(parameters, reason) | self._slow

    def execute(self, extensions: Sequence[Quantity]) -> Any:
        try:
            with torch.no_grad(), without_autocast():
                readers = {extension.savefield: extension._request(self) for extension in extensions}
                self._require_memory(extensions)
                self._warn()
                for work in self._before_pass:
                    work()
                for source in [source for source in self._tallies if source != Gradient()]:
                    self._sweep(source)
            for parameter in self.graph.all_parameters:
                remove_results(parameter, readers)
            publisher = Publisher(self.graph, readers, self.hook, self.results_are_joint, self._release)
            returned = GradientPass(
                self.graph, self.plan, self.call, self._tallies.get(Gradient()), publisher
            ).execute()
            with torch.set_grad_enabled(self.call.create_graph), without_autocast():
                publisher.finish()
            for remark, names in self._named_by_text(self._remarks).items():
                warn(remark.format(names))
            return returned
        finally:
            vars(self).clear()  # Readers refer back to the run, and a cycle would outlive the graph.

    def _sweep(self, source: Source) -> None:
        tallies = self._tallies[source]
        for number, (columns, place) in enumerate(source.sweeps(self.objective)):

            def finish(index: int, form: Form | None, place: Place = place, first: bool = not number) -> None:
                tally = tallies[index]
                if form and first and self.hook and not form.calls_nodes:
                    tally.deferred.append((form, place))  # Large results then exist only until the hook has run.
                elif form:
                    tally.catch_up()
                    tally.add(form, place)

            sweep(
                self.graph,
                self.plan.steps,
                columns,
                Collector(self.graph, self.plan, len(next(iter(columns.values()))), finish).visit,
            )
        self._supply_inputs(tallies)

    def _supply_inputs(self, tallies: dict[int, Tally]) -> None:
        """Where the loss is flat no column arrives, but a statistic of the inputs is due all the same."""

        def lacking(index: int) -> list[Reduction]:
            return [r for r in tallies[index].reductions.values() if r.lacks_inputs and not tallies[index].deferred]

        def finish(index: int, form: Form | None) -> None:
            if form:
                for reduction in lacking(index):
                    reduction.shortcut(form, Place())

        if any(lacking(index) for index in tallies if index in self.plan.used):
            zeros = {edge: edge.zeros(1) for op in self.plan.uses for edge in op.outputs}
            sweep(
                self.graph,
                [(op, ()) for op in self.plan.uses],
                zeros,
                Collector(self.graph, self.plan, 1, finish).visit,
            )

    def _release(self, index: int) -> None:
        for tallies in self._tallies.values():
            for reduction in tallies.pop(index).reductions.values():
                if reduction.remark:
                    self._remarks[index] = reduction.remark

    def _require_memory(self, extensions: Sequence[Quantity]) -> None:
        sizes: Counter[int] = Counter()
        for tallies in self._tallies.values():
            sizes.update({i: sum(r.bytes for r in tally.reductions.values()) for i, tally in tallies.items()})
        needed: Counter[torch.device] = Counter()
        for i, size in sizes.most_common(1 if self.hook else None):  # A hook may delete each result in turn.
            parameter = self.parameters[i]
            old = (vars(parameter).get(extension.savefield) for extension in extensions)
            needed[parameter.device] += size - sum(value.nbytes for value in old if isinstance(value, Tensor))
        for device, size in needed.items():
            if size > _ALWAYS_FITS and size > (free := available_bytes(device)):
                advice = "; ".join(f"for {type(extension).__name__}, {extension._cheaper}" for extension in extensions)
                raise UnsupportedError(
                    f"The results would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free on {device}. "
                    f"Use instead: {advice}."
                )

    def _warn(self) -> None:
        graph = self.graph
        for use in self.plan.all_uses():
            if use.rule is None and self._tallies:
                self.report_slow(
                    use.edge.op.reach,
                    f"{use.why_slow} in {graph.locate(use.op)}, so it takes a pass per sample; write it with "
                    "matrix products and broadcasting, or give the layer a rule with register_rule",
                )
        if self._slow:
            lines = (f"{names}: {reason}." for reason, names in self._named_by_text(self._slow).items())
            warn("These results are exact, but take the slow path.\n" + "\n".join(lines), SlowPathWarning)
        if self.plan.penalized:
            warn(
                "A term of the loss depends on parameters alone, as weight decay does, or was computed under "
                "disable(). It belongs to no sample, so it is in .grad but left out of the other results."
            )

    def _named_by_text(self, texts: dict[int, str]) -> dict[str, str]:
        names = self.graph.names if texts else []
        return {text: ", ".join(names[i] for i in sorted(texts) if texts[i] == text) for text in texts.values()}
