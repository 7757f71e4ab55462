"""The base class of all extensions, ours and users' own."""

from functools import partial, reduce
from numbers import Real
from operator import mul
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from curvext._engine.base.arguments import positive_integer
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.ranks import Group
from curvext._engine.base.torch.tensors import tree_leaves, tree_map
from curvext._engine.curvature.objective import require_predictions
from curvext._engine.curvature.sources import GRADIENT, ExactRoot, OneHotColumns, SampledRoot, Source
from curvext._engine.drivers.datasets.merging import Merger, Parameters
from curvext._engine.drivers.datasets.states import States
from curvext._engine.forms.convolution import Convolution
from curvext._engine.forms.kernels.memory import chunk_size
from curvext._engine.forms.reductions.custom import Block, Custom, Outers, called, joined
from curvext._engine.run.quantity import Quantity, Reader
from curvext._engine.run.results import SAVEFIELDS
from curvext._engine.run.run import Run

if TYPE_CHECKING:
    from curvext.checks._reference import Reference

Comparison = tuple[Tensor, Tensor] | None  # A part of a result and its reference. An approximation has none.
SourceName = Literal["gradient", "exact_root", "sampled_root", "jacobian"]


class Extension(Quantity):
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

    source: SourceName = "gradient"
    per_sample = False
    degree: float | None = None
    is_linear = False
    _takes_half = False  # Whether `reduce_outers` takes factors in half precision.
    _unmergeable = ""  # Why its batches cannot be merged, if so.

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

    def merge(self, first: Any, second: Any) -> Any:
        """Return the state of two blocks together. By default their sum."""
        return tree_map(lambda a, b: a + b, first, second)

    def finish(self, state: Any) -> Any:
        """Return the result, from the state of all blocks. By default the state itself."""
        return state

    # Our own extensions override what follows, where they have a quicker or a stabler way.

    def _request(self, run: Run) -> Reader:
        read = self._states(run, 1.0)
        return lambda index: called(self, "finish", run.state.name_of(index), read(index))

    def _states(self, run: Run, factor: float) -> Reader:
        if self.per_sample or self.source in ("gradient", "jacobian"):
            run.plan.require_common_samples(type(self).__name__)
        factor = factor if self._degree_of_values else 1.0  # A sample whose label is ignored has a Jacobian too.
        return run.need(self._source(run) if factor else GRADIENT, Custom, self, factor)

    def _source(self, run: Run) -> Source:
        if self.source != "gradient":
            require_predictions(run.graph, run.plan.cut, bends=self.source != "jacobian")
        return self._columns_from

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
    def _merges_ranks(self) -> bool:  # type: ignore[override]
        return type(self).reduce is not Extension.reduce and not self.per_sample

    @property
    def _is_first_order(self) -> bool:
        """Whether its reference needs no second derivative of the model."""
        return self.source in ("gradient", "jacobian")

    def _reduce_convolution(self, form: Convolution, parameter: Tensor, name: str) -> Any:
        if type(self).reduce_outers is Extension.reduce_outers or not form.is_plain:
            return None
        states = []
        for _, part in form.as_outers(
            4 * chunk_size(form.device) // (form.positions * form.size // form.shape[0] or 1)
        ):
            part = part if self._takes_half else part.widened()
            outers = Outers(part.outputs, part.inputs, False, parameter, name)
            if (state := called(self, "reduce_outers", name, outers)) is None:
                return None
            states.append(state)
        return joined(states) if self.per_sample else reduce(self.merge, states)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        """Return what merges the results of several batches, for `accumulate`."""
        if self._unmergeable:
            raise UnsupportedError(f"{type(self).__name__} cannot be accumulated over batches: {self._unmergeable}.")
        return States(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        """Return what `verify` compares for one parameter."""
        if type(self).reduce is Extension.reduce:
            return None
        values, name = reference.values(self._columns_from)[index], reference.names[index]

        def state_of(values: Tensor) -> Any:
            return called(self, "reduce", name, Block(values, reference.parameters[index], name))

        # A small model comes in one block, which would not show a wrong `merge` or `degree`.
        rows = [
            reduce(partial(called, self, "merge", name), map(state_of, part.chunk(2))) for part in values.chunk(2, 1)
        ]
        states = [joined(rows) if self.per_sample else reduce(partial(called, self, "merge", name), rows)]
        if self.degree is not None:
            states.append(tree_map(partial(mul, 0.5**self.degree), state_of(2 * values)))
        found = [result, *(called(self, "finish", name, state) for state in states)]
        expected = [called(self, "finish", name, state_of(values))] * len(found)
        return _flattened(found), _flattened(expected)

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
        if type(self).reduce is Extension.reduce and type(self)._request is Extension._request:
            raise TypeError(
                f"{label} has no reduce method. Write reduce(self, block), which turns block.values into a state."
            )
        SAVEFIELDS.add(savefield)


def _flattened(results: list) -> Tensor:
    return torch.cat([torch.as_tensor(part).cpu().double().flatten() for part in tree_leaves(results)])
