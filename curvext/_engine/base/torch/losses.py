"""The nodes that end a loss: torch's loss kernels, and the linear steps after them."""

from math import prod

from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.nodes import Node, saved

MEANS = frozenset({"MeanBackward0", "MeanBackward1"})
SUMS = frozenset({"SumBackward0", "SumBackward1"})
ADDITIONS = frozenset({kinds.ADD, kinds.SUB, "AddBackward1", "SubBackward1"})
NEGATIONS = frozenset({"NegBackward0", "RsubBackward0", "RsubBackward1"})
PRODUCTS = frozenset({kinds.MUL, "MulBackward1"})
QUOTIENTS = frozenset({kinds.DIV, "DivBackward1"})
KERNELS = kinds.NEGATIVE_LOG_LIKELIHOOD | kinds.LOSSES_BY_ELEMENT | kinds.LOSSES_BY_ROW

_MEAN = 1  # at::Reduction::Mean, between None and Sum.


def kind_of(node: Node) -> str:
    return type(node).__name__


def reduces(node: Node) -> bool:
    """Tell whether the node is a loss kernel that adds up or averages its terms."""
    return bool(saved(node, "reduction", None))


def mean_count(node: Node) -> float | None:
    """Return what a loss kernel divides by, if it takes a mean."""
    if saved(node, "reduction", None) != _MEAN:
        return None
    if (total_weight := saved(node, "total_weight", None)) is not None:
        return float(total_weight)
    shape = saved(node, "self").shape
    return float(prod(shape[:-1] if kind_of(node) in kinds.LOSSES_BY_ROW else shape))


def targets_and_weights(node: Node) -> list[Tensor]:
    found = (saved(node, name, None) for name in ("target", "weight", "pos_weight"))
    return [tensor for tensor in found if tensor is not None]
