"""The diagonal curvature that elementwise activations add to the Hessian, and ways to make it positive."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from curvext._engine import Edge, NonlinearOps, Objective, Op, UnsupportedError, require_twice_differentiable

MODIFICATIONS: dict[str, Callable[[Tensor], Tensor]] = {"clip": torch.relu, "abs": torch.abs}


def activation_curvatures(objective: Objective, asker: str, remedy: str) -> Iterator[tuple[Edge, Tensor]]:
    """Yield each activation's input, with its second derivative times its cotangent, `[1, *shape]`."""

    def refusal(op: Op) -> UnsupportedError:
        return UnsupportedError(
            f"{asker} takes the curvature of elementwise activations, but {op} in {objective.graph.locate(op)} adds "
            f"curvature of another kind. {remedy}"
        )

    require_twice_differentiable(objective.graph, (op for op in objective.cut.model if op.reach))
    bends = NonlinearOps(objective.plan)
    if bends.general:
        raise refusal(next(iter(bends.general)))
    for op, root in bends.roots(objective):
        if root.members is not None:
            raise refusal(op)
        yield from root.split(root.weights[None]).items()
