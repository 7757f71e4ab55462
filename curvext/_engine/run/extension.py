"""The base class of all extensions, ours and users' own."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from numbers import Real
from operator import itemgetter, mul
from typing import Any, Literal, get_args

from torch import Tensor

from curvext._engine.base.arguments import chosen_samples, positive_integer
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.ranks import Group
from curvext._engine.base.torch.tensors import tree_map
from curvext._engine.curvature.objective import require_predictions
from curvext._engine.curvature.sources import GRADIENT, ExactRoot, OneHotColumns, SampledRoot, Source
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.kernels.memory import chunk_size
from curvext._engine.forms.reductions.custom import Block, Custom, Outers, called, joined
from curvext._engine.forms.reductions.kernel import Pairs
from curvext._engine.run.merging import Merger, Parameters, over_ranks
from curvext._engine.run.results import SAVEFIELDS
from curvext._engine.run.run import Job, Reader, Run
from curvext._engine.run.states import States

SourceName = Literal["gradient", "exact_root", "sampled_root", "jacobian"]


class Extension:
    """A quantity that `extract` computes. To define your own, name a `savefield` and write `reduce`.

    For each parameter, the source gives V values for each of N samples, a tensor `[V, N, *p]` that is never built
    whole. `reduce` turns a block of it into a *state*: a tensor, or a tuple of tensors and numbers. States are merged
    over blocks, batches and ranks, and `finish` makes the result of the last one.

    Attributes:
        savefield: The name of the attribute that the result is stored under.
        source: `"gradient"` gives gₙ, with V = 1. `"exact_root"` gives Jₙᵀs for columns s with Σ ssᵀ = H, and
            `"sampled_root"` for `mc_samples` random ones (1 unless you set that attribute). `"jacobian"` gives the
            rows of Jₙ.
        per_sample: Whether states are `[n, ...]`. They are then joined along the samples, and merged over columns only.
        degree: If values times c give a state times cᵏ, this k. It spares `accumulate` a second pass for a mean.
        is_linear: Whether the state of a sum of values is the sum of their states. The uses of a tied weight can
            then stay in factored form.
    """

    savefield: str
    source: SourceName = "gradient"
    per_sample = False
    degree: float | None = None
    is_linear = False
    _cheaper = "smaller batches"  # What to advise when the result does not fit.
    _takes_half = False  # Whether `reduce_outers` takes factors in half precision.
    _unmergeable = ""  # Why its batches cannot be merged, if so.

    def __init_subclass__(cls) -> None:
        SAVEFIELDS.update([cls.savefield] if hasattr(cls, "savefield") else [])

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"

    def reduce(self, block: Block) -> Any:
        """Return the state of a block: `block.values`, `[V, n, *p]`, beside `block.parameter` and `block.name`."""
        raise NotImplementedError

    def reduce_outers(self, outers: Outers) -> Any:
        """Return the same state from a layer's factors, or None to be given blocks. Write it for speed alone.

        Column v of sample n is Σₜ s aᵀ, with s from `outers.cotangents`, `[V, n, T, out]`, and a from
        `outers.inputs`, `[n, T, in]`. If `outers.inputs_first`, the weight is stored as the transpose of that.
        """
        return None

    def reduce_lookups(self, outers: Outers) -> Any:
        """As `reduce_outers`, for an embedding: `outers.inputs`, `[n, T]`, has the row that each cotangent adds to."""
        return None

    def reduce_pair(self, first: Block, second: Block) -> Tensor:
        """In place of `reduce`, for a quantity on pairs of samples: return `[n, m, ...]`, from blocks of n and m.

        Each block has all columns. The state is `[N, N, ...]`.
        """
        raise NotImplementedError

    def merge(self, first: Any, second: Any) -> Any:
        """Return the state of two blocks together. By default their sum."""
        return tree_map(lambda a, b: a + b, first, second)

    def finish(self, state: Any) -> Any:
        """Return the result, from the state of all blocks. By default the state itself."""
        return state

    # Our own extensions override some of what follows.

    def _quick_states(self, run: Run, factor: float) -> Reader | None:
        """Return the reader of what `reduce` and `merge` would give, if the engine has a quicker way."""
        return None

    def _plain(self, state: Any) -> Any:
        """Return what `finish` gets."""
        return state

    def _scaled(self, state: Any, factor: float) -> Any:
        """Return the state of values that are larger by a factor."""
        return tree_map(partial(mul, factor ** (self.degree or 0)), state)

    def _joined(self, states: list) -> Any:
        return joined(states)

    def _job(self) -> Job:
        return Job(type(self).__name__, self.savefield, self._request, self._cheaper)

    def _request(self, run: Run) -> Reader:
        if run.graph.placement.is_sharded and self._merges_ranks:
            return over_ranks(self._merger(dict(zip(run.graph.names, run.parameters)), run.graph.placement.group), run)
        read = self._states(run, 1.0)
        if not self._overrides("finish") and not self._overrides("_plain"):
            return read
        return lambda index: self._finished(read(index), partial(run.state.name_of, index))

    def _finished(self, state: Any, name: Callable[[], str]) -> Any:
        state = state if self._is_redefined else self._plain(state)
        return called(self, "finish", name(), state) if self._overrides("finish") else state

    def _states(self, run: Run, factor: float, is_merged: bool = False) -> Reader:
        """Values are multiplied by `factor`, and 0 stands for zeros. With `is_merged`, other batches follow."""
        if self._needs_common_samples:
            run.plan.require_common_samples(type(self).__name__)
        factor = factor if self._degree_of_values else 1.0  # A sample whose label is ignored has a Jacobian too.
        if factor and not self._is_redefined and (quick := self._quick_states(run, factor)):
            return quick
        if self._is_on_pairs:
            return run.need(self._source(run), Pairs, self._columns(run), self)
        read = run.need(self._source(run) if factor else GRADIENT, Custom, self, factor, is_merged)
        if self._subsampling is None:
            return read
        chosen = list(chosen_samples(self._subsampling, run.n) or ())
        return lambda index: tree_map(itemgetter(chosen), read(index))

    def _source(self, run: Run) -> Source:
        if self.source != "gradient":
            require_predictions(run.graph, run.plan.cut, bends=self.source != "jacobian")
        return self._columns_from

    def _columns(self, run: Run) -> int:
        """Return V, for a result that holds each column."""
        if self.source in ("gradient", "jacobian"):
            return 1 if self.source == "gradient" else run.objective.predictions_per_sample
        widths = run.objective.widths(exactly=self.source == "exact_root")
        if any(width for (_, sign), width in widths.items() if sign < 0):
            raise UnsupportedError(
                "The Hessian of the loss is indefinite at these predictions, so the Gauss-Newton matrix has no real "
                "square root. Use a convex loss, or DiagGGNExact or KFLR, which allow negative curvature."
            )
        if isinstance(source := self._columns_from, SampledRoot):
            return source.count
        return max(run.objective.predictions_per_sample, sum(widths.values()))

    @property
    def _columns_from(self) -> Source:
        if self.source == "sampled_root":
            return SampledRoot(positive_integer(f"{type(self).__name__}.mc_samples", getattr(self, "mc_samples", 1)))
        return {"gradient": GRADIENT, "exact_root": ExactRoot(), "jacobian": OneHotColumns()}[self.source]

    @property
    def _degree_of_values(self) -> float:
        """In a factor on the loss."""
        return {"gradient": 1, "jacobian": 0}.get(self.source, 0.5)

    @property
    def _can_be_scaled(self) -> bool:
        return self.degree is not None

    @property
    def _subsampling(self) -> list[int] | None:
        return None

    @property
    def _needs_common_samples(self) -> bool:
        """Calls of unequal size may hold some of the same samples, which only a sum over columns does not mind."""
        return self.per_sample or self.source in ("gradient", "jacobian")

    @property
    def _is_on_pairs(self) -> bool:
        return self._overrides("reduce_pair")

    @property
    def _is_redefined(self) -> bool:
        """Whether a subclass has changed what the quick way stands for."""
        for base in type(self).__mro__:
            if "_quick_states" in vars(base):
                return False
            if not vars(base).keys().isdisjoint(("reduce", "reduce_pair", "merge")):
                return self._overrides("_quick_states")
        return False

    @property
    def _merges_ranks(self) -> bool:
        """Whether, for a sharded model, its merger makes one result of those of all ranks."""
        is_quick = type(self)._quick_states is not Extension._quick_states and not self._is_redefined
        return self._overrides("reduce") and not self.per_sample and not is_quick

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Extension, method)

    def _reduce_convolution(self, form: Convolution, parameter: Tensor, name: str) -> Any:
        if not self._overrides("reduce_outers") or not form.is_plain:
            return None
        states = []
        for _, part in form.as_outers(4 * chunk_size(form.device) // max(form.positions * prod(form.kernel[1:]), 1)):
            part = part if self._takes_half else part.widened()
            outers = Outers(part.outputs, part.inputs, False, parameter, name)
            if (state := called(self, "reduce_outers", name, outers)) is None:
                return None
            states.append(state)
        return joined(states) if self.per_sample else reduce(self.merge, states)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        """Return what merges the results of several batches, for `accumulate`."""
        pairs = (
            "it pairs samples of different batches. Accumulate BatchGrad, Jacobian or SqrtGGNExact, and multiply those"
        )
        if cause := pairs if self._is_on_pairs else self._unmergeable:
            raise UnsupportedError(f"{type(self).__name__} cannot be accumulated over batches: {cause}.")
        return States(self, parameters, group)

    def _check(self) -> None:
        label, savefield = type(self).__name__, getattr(self, "savefield", None)
        if not isinstance(savefield, str) or not savefield.isidentifier() or hasattr(Tensor, savefield):
            raise TypeError(f"{label}.savefield must name an attribute that tensors do not have, but is {savefield!r}.")
        if self.source not in get_args(SourceName):
            raise ValueError(
                f"{label}.source must be one of {', '.join(map(repr, get_args(SourceName)))}, not {self.source!r}."
            )
        if not isinstance(self.degree, Real | None):
            raise TypeError(f"{label}.degree must be a number or None, not {self.degree!r}.")
        if not any(map(self._overrides, ("reduce", "reduce_pair", "_quick_states"))):
            raise TypeError(
                f"{label} has no reduce method. Write reduce(self, block), which turns block.values into a state."
            )
        SAVEFIELDS.add(savefield)
