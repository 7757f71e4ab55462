"""Having a language model's last layer give each token's loss, so that its logits are never held."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from curvext._engine import linear_cross_entropy, version_of

_works_on_logits: WeakSet[nn.Module] = WeakSet()  # The heads of models that scale, cap or mask what those return.


def losses_from_head(
    model: nn.Module, logits: Callable[[], Tensor], targets: Callable[[Tensor], Tensor], smoothing: float
) -> Tensor | None:
    """Return `[R, T]` cross-entropies, or None unless the model returns a linear layer's output as it is.

    `logits` calls the model, and `targets` gives the classes for a tensor `[R, T, ...]`.
    """
    head: Any = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    if head is None or type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return None
    if head in _works_on_logits:
        return None
    made: list[tuple[Tensor, int]] = []

    def forward(hidden: Tensor) -> Tensor:
        if made:  # The engine repeats the call, to see whether the samples stay apart.
            return hidden
        options: dict[str, Any] = {"linear_bias": head.bias, "reduction": "none", "label_smoothing": smoothing}
        terms = linear_cross_entropy(hidden.flatten(0, 1), head.weight, targets(hidden).flatten(), **options)
        terms = terms.view(*hidden.shape[:2], 1)
        made.append((terms, version_of(terms)))
        return terms

    head.forward = forward
    try:
        returned = logits()
        if made and returned is made[0][0] and version_of(returned) == made[0][1]:
            return returned[..., 0]
    except Exception as error:
        if not made or isinstance(error, torch.OutOfMemoryError):  # Otherwise it has looked for a class in them.
            raise
    finally:
        del head.forward
    _works_on_logits.add(head)
    return None
