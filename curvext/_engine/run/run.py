"""One backward pass under `extract`: requests, then curvature sweeps, then autograd's own pass.

Whatever can be refused is refused before autograd's pass, which is the first thing to change a parameter.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from curvext._engine.base.errors import SlowPathWarning, UnsupportedError, no_complex, warn
from curvext._engine.base.parameter_set import ParameterSet
from curvext._engine.base.placement import Scattered
from curvext._engine.base.torch.checkpoints import make_rereadable
from curvext._engine.base.torch.state import without_autocast
from curvext._engine.curvature.objective import Objective
from curvext._engine.curvature.sources import GRADIENT, Source
from curvext._engine.forms.base import Form
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, PassState, Reduction
from curvext._engine.graph.sweep import sweep
from curvext._engine.plan.collector import Collector
from curvext._engine.plan.explanation import warn_of_assumptions
from curvext._engine.plan.mixing import Verdict
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import Plan
from curvext._engine.run.budget import ALWAYS_FITS, explain_out_of_memory, require_memory
from curvext._engine.run.call import BackwardCall
from curvext._engine.run.gradient_pass import carry_by_autograd
from curvext._engine.run.plugins import stages_of
from curvext._engine.run.publisher import Hook, Publisher
from curvext._engine.run.results import remove_results
from curvext._engine.run.stages import SourcePass, sweep_through

T = TypeVar("T")
Reader = Callable[[int], Any]  # From the index of a parameter to its result.


class Job(NamedTuple):
    """Something that a pass computes for each parameter.

    Attributes:
        ask: Tells the run what is needed, and returns how to read the results.
        cheaper: What to advise when those do not fit.
    """

    label: str
    savefield: str
    ask: Callable[["Run"], Reader]
    cheaper: str


class Run:
    """Extensions ask it for what they need. Equal requests are served once.

    Attributes:
        results_are_joint: Whether a parameter's result depends on the other parameters.
        may_refuse_late: Whether a refusal may come after autograd's pass. `.grad` is then put back.
    """

    _sweeps_gradient = False

    def __init__(
        self, graph: ModelGraph, plan: Plan, call: BackwardCall, hook: Hook | None = None, allow_coupling: bool = False
    ) -> None:
        self.graph, self.plan, self.call, self.hook, self.allow_coupling = graph, plan, call, hook, allow_coupling
        self.parameters, self.n = graph.parameters, plan.n
        self.state = PassState(self.n, lambda index: graph.names[index], graph.placement.device)
        self.results_are_joint = self.may_refuse_late = False
        self._scattered: list[Scattered] = []
        self._cleanup = ExitStack()
        self._readers: dict[str, Reader] = {}
        self._shared: dict[Callable, Any] = {}
        self._accumulators: dict[Source, dict[int, Accumulator]] = {}
        self._slow: dict[int, str] = {}
        self._remarks: dict[str, list[int]] = {}
        self._before_pass: list[Callable[[], None]] = []

    @cached_property
    def objective(self) -> Objective:
        scale, cotangents = self.call.scale, self.call.cotangents
        return Objective(
            self.graph,
            self.plan,
            cotangents if scale is None else [c / scale.to(c.device) for c in cotangents],
            scale is not None,
        )

    @cached_property
    def is_checkpointed(self) -> bool:
        return any(make_rereadable(self.graph.nodes[op.number]) for op in self.plan.uses if not op.ignores_values)

    def need(self, source: Source, kind: type[Reduction], *options: Any) -> Reader:
        """Ask for a reduction of a source's forms, for every parameter."""
        if kind.takes_one_column and not source.has_one_column:
            raise TypeError(f"{kind.__name__} is defined for one column, but {source} may send several.")
        if (accumulators := self._accumulators.get(source)) is None:
            accumulators = self._accumulators[source] = {
                i: Accumulator(p, self.state, i) for i, p in enumerate(self.parameters)
            }
        key, differentiable = (kind, options), self.call.create_graph and source == GRADIENT
        for accumulator in accumulators.values():
            accumulator.need(key)

        def read(index: int) -> Any:
            if (accumulator := accumulators[index]).deferred or torch.is_grad_enabled() != differentiable:
                with torch.set_grad_enabled(differentiable):
                    accumulator.catch_up()
                    return accumulator.reductions[key].result()
            return accumulator.reductions[key].result()

        return read

    def before_pass(self, work: Callable[[], None]) -> None:
        """Schedule work that needs the graph, for when the warnings are out and the results are known to fit."""
        self._before_pass.append(work)

    def keep_graph(self) -> None:
        """Keep the graph after the pass, for results that go on using it."""
        self.call.retain_graph = True

    def shared(self, make: Callable[["Run"], T]) -> T:
        """Return `make(run)`, the same for all who ask."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def require_real(self, quantity: str) -> None:
        for index, parameter in enumerate(self.parameters):
            if parameter.is_complex():
                raise no_complex(self.graph.names[index], quantity)

    def report_slow(self, parameters: ParameterSet, reason: str) -> None:
        self._slow = dict.fromkeys(parameters, reason) | self._slow

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Do all that comes before autograd's pass."""
        with torch.no_grad(), without_autocast():
            self._readers = {job.savefield: self._ask(job) for job in jobs}
            self._require_memory(jobs)
            self._warn()
            for work in self._before_pass:
                work()
            self._sweep_all()

    def finish(self, stores: bool = True) -> Any:
        """Without `stores`, results are read, which is all that some quantities need, but left on no parameter."""
        if stores:
            kept = set(map(id, self.parameters)) if self.may_refuse_late else ()  # Until new results replace them.
            for parameter in self.graph.all_parameters:
                if parameter.__dict__ and id(parameter) not in kept:
                    remove_results(parameter, self._readers)
        publisher = Publisher(self.graph, self._readers, self.hook, self._waits_for_all, self._release, stores)
        this = self._pass(
            GRADIENT, {} if self._sweeps_gradient else self._accumulators.get(GRADIENT, {}), is_swept=False
        )
        restores = self.may_refuse_late and self.call.wants_gradients
        with explain_out_of_memory(), _restoring(self.graph.variables) if restores else nullcontext():
            returned = carry_by_autograd(stages_of(this), this, publisher, self.is_checkpointed)
            with torch.set_grad_enabled(self.call.create_graph), without_autocast():
                self.state.run_checks()
                publisher.finish()
        for remark, indices in self._remarks.items():
            warn(remark.format(self._listed(indices)))
        return returned

    def close(self) -> None:
        self._cleanup.close()
        vars(self).clear()  # Readers refer back to the run, and a cycle would outlive the graph.

    def _ask(self, job: Job) -> Reader:
        return job.ask(self)

    def _waits_for_all(self) -> bool:
        return self.results_are_joint or self.state.has_open_checks

    def _sweep_all(self) -> None:
        for source in [source for source in self._accumulators if source != GRADIENT]:
            self._sweep(source)
        self.state.may_wait = self._may_hold

    @property
    def _may_hold(self) -> bool:
        return self.hook is None and not self.is_checkpointed and not self.graph.placement.is_sharded

    def _pass(self, source: Source, accumulators: dict[int, Accumulator], is_swept: bool) -> SourcePass:
        options = is_swept, self.hook is not None, self._may_hold, self._scattered, self._cleanup
        return SourcePass(self.graph, self.plan, self.call, source, accumulators, lambda: self.objective, *options)

    def _sweep(self, source: Source) -> None:
        accumulators = self._accumulators[source]
        sweep_through(stages_of(self._pass(source, accumulators, is_swept=True)), self.graph, self.plan)
        self._supply_inputs(accumulators)

    def _supply_inputs(self, accumulators: dict[int, Accumulator]) -> None:
        """Where the loss is flat no column arrives, but a statistic of the inputs is due all the same."""

        def lacking(index: int) -> list[Reduction]:
            return [
                r
                for r in accumulators[index].reductions.values()
                if r.lacks_inputs and not accumulators[index].deferred
            ]

        def finish(index: int, form: Form | None) -> None:
            if form:
                for reduction in lacking(index):
                    reduction.add_form(form, ColumnRange())

        if any(lacking(index) for index in self.plan.used):
            zeros = {edge: edge.zeros(1) for op in self.plan.uses for edge in op.outputs}
            sweep(
                self.graph,
                [(op, ()) for op in self.plan.uses],
                zeros,
                Collector(self.graph, self.plan, 1, finish).visit,
            )

    def _release(self, index: int) -> None:
        for accumulators in self._accumulators.values():
            for reduction in accumulators.pop(index).reductions.values():
                if reduction.remark:
                    self._remarks.setdefault(reduction.remark, []).append(index)

    def _sizes(self) -> dict[int, int]:
        """Return the bytes of each parameter's results."""
        sizes = dict.fromkeys(range(len(self.parameters)), 0)
        for accumulators in self._accumulators.values():
            for index, accumulator in accumulators.items():
                for reduction in accumulator.reductions.values():
                    sizes[index] += reduction.bytes
        return sizes

    def _require_memory(self, jobs: Sequence[Job]) -> None:
        sizes = self._sizes()
        if self.hook:  # It may delete each result in turn.
            sizes = {index: sizes[index] for index in sorted(sizes, key=sizes.__getitem__)[-1:]}
        if sum(sizes.values()) > ALWAYS_FITS:
            replaced = [job.savefield for job in jobs] if set(self._accumulators) == {GRADIENT} else []
            require_memory(
                sizes, self.parameters, replaced, "; ".join(f"for {job.label}, {job.cheaper}" for job in jobs)
            )

    def _warn(self) -> None:
        warn_of_assumptions(self.graph, self.plan)
        for use in self.plan.slow_uses:
            if self._accumulators:
                self.report_slow(
                    use.edge.op.reach,
                    f"{use.why_slow} in {self.graph.locate(use.op)}, so it takes a pass per sample; write it with "
                    "matrix products and broadcasting, or give the layer a rule with register_rule"
                    + ("; for a fused head, use curvext.linear_cross_entropy" if use.op.is_foreign else ""),
                )
        if self._slow:
            reasons = dict.fromkeys(self._slow.values())
            lines = (f"{self._listed([i for i in self._slow if self._slow[i] == r])}: {r}." for r in reasons)
            warn("These results are exact, but take the slow path.\n" + "\n".join(lines), SlowPathWarning)
        if self.plan.penalized:
            warn(
                "A term of the loss depends on parameters alone, as weight decay does, or was computed under "
                "disable(). It belongs to no sample, so it is left out of the results"
                + (", though it is in .grad." if self.call.wants_gradients else ".")
            )
        if GRADIENT in self._accumulators and not self.allow_coupling:
            self._warn_of_mixing(self.plan.mixing)

    def _warn_of_mixing(self, verdict: Verdict) -> None:
        if verdict == Verdict.BALANCES:
            cause = (
                "The loss may mix the samples: it weighs their shares by constants, as a router's balancing loss does "
                "with the load of the whole batch."
            )
        elif verdict == Verdict.MIXES or (verdict == Verdict.SMOOTH and self.objective.loss_mixes()):
            cause = "The loss mixes the samples: the gradient at one sample's predictions depends on the others'."
        else:
            return
        warn(
            f"{cause} Each result is then that sample's share of the gradient, and one sample can move a clipped sum "
            "by more than max_norm. Use a loss with one term per sample, or pass allow_coupling=True if this is meant."
        )

    def _listed(self, indices: Sequence[int]) -> str:
        return ", ".join(self.graph.names[index] for index in sorted(set(indices)))


@contextmanager
def _restoring(variables: Sequence[Tensor]) -> Iterator[None]:
    before = [None if variable.grad is None else variable.grad.clone() for variable in variables]
    try:
        yield
    except UnsupportedError:
        for variable, gradient in zip(variables, before):
            variable.grad = gradient
        raise
