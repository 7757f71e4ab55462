"""Functions that multiply by a parameter's block of a curvature matrix. They keep the graph."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from curvext._engine import (
    Collector,
    Edge,
    ExactRoot,
    Extension,
    Form,
    LocalHessian,
    ModelGraph,
    NoSecondDerivative,
    Objective,
    Product,
    Reader,
    Run,
    Scratch,
    UnsupportedError,
    add_into,
    batched,
    ggn_product,
    hessian_product,
    outside_inference,
    require_predictions,
    require_second_derivatives,
    require_twice_differentiable,
    sweep,
    version_of,
)
from curvext.extensions._activations import MODIFICATIONS, activation_curvatures

BlockProduct = Callable[[int, Tensor], Tensor]  # From a parameter's index and `[V, *p]` to `[V, *p]`.


class _BlockProducts(Extension):
    """A function for each parameter."""

    source = "exact_root"
    _unmergeable = "it would keep the graph of every batch. Use curvext.operators"

    def _multiplier(self, objective: Objective) -> BlockProduct:
        raise NotImplementedError

    def _quick_states(self, run: Run, factor: float) -> Reader:
        run.require_real(type(self).__name__)
        run.keep_graph()
        multiply, parameters = _guarded(self._multiplier(run.objective), run.graph, self.savefield), run.parameters
        reached = set(run.plan.leaves.values()) if run.n and run.plan.cut.predictions else set()
        return lambda index: partial(_checked, multiply if index in reached else None, index, parameters[index].shape)


@outside_inference()
@torch.no_grad()
def _checked(multiply: BlockProduct | None, index: int, shape: torch.Size, vectors: Tensor) -> Tensor:
    if vectors.shape == shape:
        return _checked(multiply, index, shape, vectors[None])[0]
    if vectors.ndim != len(shape) + 1 or vectors.shape[1:] != shape:
        raise ValueError(f"Expected shape {list(shape)} or {['V', *shape]}, not {list(vectors.shape)}.")
    return multiply(index, vectors) if multiply and len(vectors) else torch.zeros_like(vectors)


def _guarded(multiply: BlockProduct, graph: ModelGraph, savefield: str) -> BlockProduct:
    """Return a product that names the parameter, if it fails because one was changed in place."""
    versions = [version_of(parameter) for parameter in graph.parameters]
    # Autograd refuses a saved tensor that has changed, but a checkpoint would recompute from the new values.
    recomputes = any(graph[op].checkpointed for op in graph.ops)

    def require_unchanged() -> None:
        for name, parameter, version in zip(graph.names, graph.parameters, versions):
            if version_of(parameter) != version:
                raise UnsupportedError(
                    f"{name} was changed in place after the backward pass, and {savefield} needs its old value. "
                    "Take all products before the optimizer's step, or run the forward and backward pass again."
                )

    def guarded(index: int, vectors: Tensor) -> Tensor:
        if recomputes:
            require_unchanged()
        try:
            return multiply(index, vectors)
        except RuntimeError:
            require_unchanged()
            raise

    return guarded


def _by_block(graph: ModelGraph, make_product: Callable[[], Product], name: str) -> BlockProduct:
    """The product is made when it is first used."""
    product = cache(lambda: batched(graph, make_product(), name))
    return lambda index, vectors: product()([vectors], slice(index, index + 1))[0]


def _sandwich(objective: Objective, diagonals: dict[Edge, Tensor]) -> BlockProduct:
    """Return the product with JᵀHJ, plus JₖᵀDₖJₖ for diagonals Dₖ at other tensors of the graph."""
    graph, cut = objective.graph, objective.cut
    require_predictions(graph, cut)
    hessian = LocalHessian(graph, cut.steps, objective.seeds, cut.predictions)
    return _by_block(graph, partial(ggn_product, graph, hessian, graph.parameters, diagonals), "GGNMP")


def _by_exact_root(objective: Objective, index: int, vectors: Tensor) -> Tensor:
    """Multiply by Σ ±ggᵀ over the columns of the exact root, which takes first derivatives only."""
    flat = vectors.reshape(len(vectors), -1)
    product = torch.zeros_like(flat)

    def add(sign: int, finished: int, form: Form | None) -> None:
        if not form or finished != index:
            return
        for *_, block in form.blocks(Scratch()):
            rows = block.reshape(-1, flat.shape[1]).to(flat)
            product.addmm_(flat @ rows.T, rows, alpha=sign)

    for columns, place in ExactRoot().sweeps(objective):
        collector = Collector(
            objective.graph, objective.plan, len(next(iter(columns.values()))), partial(add, place.sign)
        )
        sweep(objective.graph, objective.plan.steps, columns, collector.visit)
    return product.view_as(vectors)


class GGNMP(_BlockProducts):
    """`ggnmp`: a function from `[V, *p]` to `[V, *p]` that multiplies by the parameter's block of JᵀHJ.

    It also takes a single vector `p`. It keeps the graph, and with it the parameters, until it is overwritten,
    deleted or removed by `unextend`. Once a parameter that it needs has changed, it raises `UnsupportedError`.

    Args:
        savefield: The attribute to store it under.
    """

    savefield = "ggnmp"

    def __init__(self, savefield: str = "ggnmp") -> None:
        self.savefield = savefield

    def _multiplier(self, objective: Objective) -> BlockProduct:
        by_jacobian = _sandwich(objective, {})
        try:
            require_twice_differentiable(objective.graph, (op for op in objective.cut.model if op.reach))
        except NoSecondDerivative:
            return partial(_by_exact_root, objective)

        def multiply(index: int, vectors: Tensor) -> Tensor:
            try:
                return by_jacobian(index, vectors)
            except NoSecondDerivative:  # Some operations admit it only when they are run.
                return _by_exact_root(objective, index, vectors)

        return multiply


class HMP(_BlockProducts):
    """`hmp`: a function from `[V, *p]` to `[V, *p]` that multiplies by the parameter's block of d²L/dθ².

    It also takes a single vector `p`. It keeps the graph, and with it the parameters, until it is overwritten,
    deleted or removed by `unextend`. Once a parameter that it needs has changed, it raises `UnsupportedError`.

    Args:
        savefield: The attribute to store it under.
    """

    savefield = "hmp"

    def __init__(self, savefield: str = "hmp") -> None:
        self.savefield = savefield

    def _multiplier(self, objective: Objective) -> BlockProduct:
        graph = objective.graph
        require_second_derivatives(graph, graph.parameters)

        def make_product() -> Product:
            with torch.enable_grad():
                gradient = {graph.for_autograd(edge): column[0] for edge, column in objective.gradient().items()}
            return hessian_product(graph, list(gradient), list(gradient.values()), graph.parameters)

        return _by_block(graph, make_product, "HMP")


class PCHMP(_BlockProducts):
    """`pchmp`: as `HMP`, for the positive-curvature Hessian JᵀHJ + Σₖ Jₖᵀ m(Rₖ) Jₖ.

    Rₖ is the diagonal curvature that activation k adds, its second derivative times its cotangent, and Jₖ is the
    Jacobian of its input. Models with curvature of any other kind are refused.

    Args:
        modify: The function m. `"clip"` sets negative curvature to zero, and `"abs"` flips it.
        savefield: The attribute to store it under, so that one pass can give both.
    """

    savefield = "pchmp"

    def __init__(self, modify: Literal["clip", "abs"] = "clip", *, savefield: str = "pchmp") -> None:
        if modify not in ("clip", "abs"):
            raise ValueError(f"modify must be 'clip' or 'abs', not {modify!r}.")
        self.modify, self.savefield = modify, savefield

    def _multiplier(self, objective: Objective) -> BlockProduct:
        diagonals: dict[Edge, Tensor] = {}
        for edge, diagonal in activation_curvatures(
            objective, "PCHMP", "Use GGNMP, which is never negative for a convex loss, or HMP."
        ):
            add_into(diagonals, edge, MODIFICATIONS[self.modify](diagonal))
        return _sandwich(objective, diagonals)
