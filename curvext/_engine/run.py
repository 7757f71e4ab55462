"""One backward pass under `extract`: requests, then curvature sweeps, then autograd's own pass.

Whatever can be refused is refused before autograd's pass, which is the first thing to change a parameter.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from curvext._engine.collector import Collector
from curvext._engine.gradient_pass import BackwardCall, GradientPass
from curvext._engine.objective import Objective
from curvext._engine.plan import Plan
from curvext._engine.publisher import Publisher, Reader
from curvext._engine.results import SAVEFIELDS, remove_results
from curvext._engine.sources import Gradient, Source
from curvext._errors import SlowPathWarning, UnsupportedError, warn
from curvext._forms.base import Form
from curvext._forms.factors import Factors, SharedMoments
from curvext._forms.tally import Place, Reduction, Tally
from curvext._graph.sweep import sweep
from curvext._memory import Scratch, available_bytes

_ALWAYS_FITS = 2**28  # Bytes of results for which the system is not asked.


class Extension:
    """A quantity that `extract` computes. `savefield` names the attribute that it leaves on each parameter."""

    savefield: ClassVar[str]
    _cheaper = "smaller batches"  # What to advise when the result does not fit.

    def __init_subclass__(cls) -> None:
        SAVEFIELDS.update([cls.savefield] if hasattr(cls, "savefield") else [])

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"

    def _request(self, run: "Run") -> Reader:
        """Tell the run what is needed, and return how to read a parameter's result, given its index."""
        raise NotImplementedError


class Run:
    def __init__(self, plan: Plan, call: BackwardCall, hook: Callable[[nn.Module], None] | None) -> None:
        self.plan, self.call, self.hook = plan, call, hook
        self.parameters, self.n = plan.graph.parameters, plan.n
        self.scratch, self.moments = Scratch(), SharedMoments(exposed=hook is not None)
        self.results_are_joint = False  # Whether a parameter's result depends on the other parameters.
        self._tallies: dict[Source, dict[int, Tally]] = {}
        self._slow: dict[int, str] = {}
        self._before_pass: list[Callable[[], None]] = []
        self._capped: set[int] = set()

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.plan, self.call.cotangents)

    def need(self, source: Source, kind: type[Reduction], *options: Any) -> Reader:
        """Ask for a reduction of a source's forms, for every parameter."""
        if source not in self._tallies:
            self._tallies[source] = {
                i: Tally(p, self.n, self.scratch, not self.plan.indirect >> i & 1)
                for i, p in enumerate(self.parameters)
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

    def report_slow(self, reach: int, reason: str) -> None:
        self._slow |= {i: reason for i in range(reach.bit_length()) if reach >> i & 1 and i not in self._slow}

    def execute(self, extensions: Sequence[Extension]) -> Any:
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                readers = {extension.savefield: extension._request(self) for extension in extensions}
                self._require_memory(extensions)
                self._warn()
                for work in self._before_pass:
                    work()
                for source in self._tallies:
                    self._sweep(source)
            for parameter in self.plan.graph.all_parameters:
                remove_results(parameter, readers)
            publisher = Publisher(self.plan.graph, readers, self.hook, self.results_are_joint, self._release)
            returned = GradientPass(self.plan, self.call, self._tallies.get(Gradient()), publisher).execute()
            with torch.set_grad_enabled(self.call.create_graph), torch._C._DisableAutocast():
                publisher.finish()
            self._warn_of_diagonals()
            return returned
        finally:
            vars(self).clear()  # Readers refer back to the run, and a cycle would outlive the graph.

    def _sweep(self, source: Source) -> None:
        tallies = self._tallies[source]
        for number, (columns, place) in enumerate(source.sweeps(self.objective) if source != Gradient() else ()):

            def finish(index: int, form: Form | None, place: Place = place, first: bool = not number) -> None:
                tally = tallies[index]
                if form and first and self.hook and not form.calls_nodes:
                    tally.deferred.append((form, place))  # Large results then exist only until the hook has run.
                elif form:
                    tally.catch_up()
                    tally.add(form, place)

            sweep(self.plan.steps, columns, Collector(self.plan, len(next(iter(columns.values()))), finish).visit)
        if source != Gradient():
            self._supply_inputs(tallies)

    def _supply_inputs(self, tallies: dict[int, Tally]) -> None:
        """Where the loss is flat no column arrives, but a Kronecker factor of the inputs is due all the same."""

        def lacking(index: int) -> list[Reduction]:
            return [r for r in tallies[index].reductions.values() if r.lacks_inputs and not tallies[index].deferred]

        def finish(index: int, form: Form | None) -> None:
            for reduction in lacking(index) if form else ():
                reduction.shortcut(form, Place())  # type: ignore[arg-type]

        if any(lacking(index) for index in tallies if self.plan.used >> index & 1):
            zeros = {edge: edge.zeros(1) for op in self.plan.uses for edge in op.outputs}
            sweep([(op, ()) for op in self.plan.uses], zeros, Collector(self.plan, 1, finish).visit)

    def _release(self, index: int) -> None:
        for tallies in self._tallies.values():
            if any(isinstance(r, Factors) and r.capped for r in tallies.pop(index).reductions.values()):
                self._capped.add(index)

    def _require_memory(self, extensions: Sequence[Extension]) -> None:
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
        graph = self.plan.graph
        for use in self.plan.all_uses() if self._tallies else ():
            if use.rule is None:
                self.report_slow(
                    use.edge.op.reach,
                    f"{use.why_slow} in {graph.locate(use.op)}, so it takes a pass per sample; write it with "
                    "matrix products and broadcasting, or give the layer a rule with register_rule",
                )
        if self._slow:
            reasons = {
                reason: [i for i in sorted(self._slow) if self._slow[i] == reason] for reason in self._slow.values()
            }
            lines = (f"{', '.join(graph.names[i] for i in indices)}: {reason}." for reason, indices in reasons.items())
            warn("These results are exact, but take the slow path.\n" + "\n".join(lines), SlowPathWarning)
        if self.plan.penalized:
            warn(
                "A term of the loss depends on parameters alone, as weight decay does, or was computed under "
                "disable(). It belongs to no sample, so it is in .grad but left out of the other results."
            )

    def _warn_of_diagonals(self) -> None:
        if self._capped:
            names = ", ".join(self.plan.graph.names[i] for i in sorted(self._capped))
            warn(
                f"A Kronecker factor longer than max_dim is kept as its diagonal, for {names}. "
                "Raise max_dim to get the whole matrix."
            )
