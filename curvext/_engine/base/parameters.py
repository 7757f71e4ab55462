"""Choosing among a model's parameters."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from curvext._engine.base.placement import placement_of
from curvext._engine.base.torch.modules import parameter_table


def trainable(model: nn.Module, params: Iterable[Tensor] | None = None) -> dict[str, Tensor]:
    """Return the trainable parameters by name: all, or those among `params`."""
    stored = placement_of([model]).sharded
    named: dict[str, Tensor] = {name: stored.get(id(p), p) for name, p in model.named_parameters()}
    if params is not None:
        chosen = {id(stored.get(id(p), p)) for p in ([params] if isinstance(params, Tensor) else params)}
        if not chosen <= set(map(id, named.values())):
            raise ValueError(
                "`params` holds something that is no parameter of the model. Pick from `model.parameters()`."
            )
        named = {name: p for name, p in named.items() if id(p) in chosen}
    if not (parameters := {name: p for name, p in named.items() if p.requires_grad}):
        among = "" if params is None else " among `params`"
        raise ValueError(f"The model has no trainable parameter{among}. Call requires_grad_() on those that you want.")
    return parameters


def biases_of(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each trainable weight that has a trainable bias beside it, named like itself, with that bias."""
    for table in map(parameter_table, model.modules()):
        for name, weight in table.items():
            bias = table.get(name.replace("weight", "bias"))
            if weight is not None and bias is not None and weight.ndim > bias.ndim == 1 and bias.requires_grad:
                yield weight, bias
