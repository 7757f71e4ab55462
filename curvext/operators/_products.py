"""Products of one batch's curvature matrices with vectors. Each graph is built once and used for every product."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from curvext._engine.curvature.hessian import Curvature
from curvext._engine.curvature.jacobian import Jacobian, pull_back
from curvext._engine.curvature.objective import Objective, require_predictions, seed_columns
from curvext._engine.graph.second_order import (
    differentiable_gradients,
    require_twice_differentiable,
)
from curvext._engine.hooks import extended
from curvext._engine.plan.audit import audit
from curvext._engine.plan.cut import Cut
from curvext._engine.plan.explanation import warn_of_assumptions
from curvext._engine.plan.model_graph import ModelGraph
from curvext._engine.plan.plan import make_plan

Product = Callable[[Sequence[Tensor]], list[Tensor]]


def _zero(vectors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(vector) for vector in vectors]


def _evaluate(forward: Callable[[], Tensor], model: nn.Module) -> Tensor:
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), extended(model):
        return forward()


def _graph_of(loss: Tensor, params: Sequence[Tensor]) -> ModelGraph:
    graph = ModelGraph([loss], params)
    audit(graph)
    with graph.locating():
        require_twice_differentiable(graph, (op for op in graph.ops if op.reach))
    return graph


def hessian_product(forward: Callable[[], Tensor], model: nn.Module, params: Sequence[Tensor]) -> Product:
    """Return v ↦ Hv for the Hessian of the loss that `forward` computes, penalties included."""
    if not (loss := _evaluate(forward, model)).requires_grad:
        return _zero
    graph = _graph_of(loss, params)
    Cut(graph)  # It refuses a loss that broadcasts predictions against targets.
    slopes = differentiable_gradients(graph, [loss], params, [torch.ones_like(loss)])
    return partial(pull_back, graph, slopes, params)


def ggn_product(forward: Callable[[], Tensor], model: nn.Module, params: Sequence[Tensor]) -> Product:
    """Return v ↦ JᵀHJv. Samples may mix, in the model and in the loss."""
    if not (loss := _evaluate(forward, model)).requires_grad:
        return _zero
    graph = _graph_of(loss, params)
    cut = Cut(graph)
    require_predictions(graph, cut)
    jacobian = Jacobian(graph, cut.predictions, params)
    hessian = Curvature(graph, cut.steps, seed_columns(graph.roots, [torch.ones_like(loss)]), cut.predictions)
    return lambda vectors: jacobian.transposed_times(hessian @ jacobian.times(vectors))


def fisher_product(forward: Callable[[], Tensor], model: nn.Module, params: Sequence[Tensor]) -> Product:
    """Return v ↦ Σₙ gₙ (gₙ·v)."""
    if not (loss := _evaluate(forward, model)).requires_grad:
        return _zero
    plan = make_plan(graph := _graph_of(loss, params))
    plan.require_common_samples("EmpiricalFisher")
    warn_of_assumptions(graph, plan)
    with torch.no_grad():
        gradient = Objective(graph, plan, [torch.ones_like(loss)]).gradient() if plan.n else {}
    jacobian = Jacobian(graph, list(gradient), params)
    ids = {edge: plan.layout.owners[edge].tensor(g.device) + 1 for edge, g in gradient.items()}  # Nobody is 0.

    def multiply(vectors: Sequence[Tensor]) -> list[Tensor]:
        tangents, dots = jacobian.times(vectors), loss.new_zeros(plan.n + 1, dtype=params[0].dtype)
        for edge, tangent in tangents.items():
            products = (gradient[edge] * tangent)[0].to(dots).sum_to_size(ids[edge].shape)
            dots.index_add_(0, ids[edge].flatten(), products.flatten())
        return jacobian.transposed_times({edge: gradient[edge] * dots[ids[edge]] for edge in tangents})

    return multiply
