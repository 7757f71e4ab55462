"""Padding masks that modules are told, by the names that transformers and torch give them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curvext._engine.base.torch.nodes import sequence_number
from curvext._engine.samples.tape import Trace

# For each mask: the arguments whose positions it describes, and whether the first argument is, failing those.
_DESCRIBES = {
    "attention_mask": (("input_ids", "inputs_embeds", "input_values", "input_features"), True),
    "decoder_attention_mask": (("decoder_input_ids", "decoder_inputs_embeds", "labels"), False),
    "key_padding_mask": (("key",), True),
    "src_key_padding_mask": (("src",), True),
    "tgt_key_padding_mask": (("tgt",), False),
    "memory_key_padding_mask": (("memory", "src"), False),
}
_BLOCKING = -1000  # Added to a score, less than this leaves a key out.


class Mask(NamedTuple):
    """A mask `[N, T]`, and where the tensor that it describes comes from: a trace, or the number of a node."""

    values: Tensor
    marks_padding: bool  # Else it marks what is kept.
    trace: Trace | None
    node: int | None

    @property
    def kept(self) -> Tensor:
        values = self.values
        if self.marks_padding:
            return values > _BLOCKING if values.is_floating_point() else values == 0
        return torch.where((values > 0).any(), values > 0, values.float() > _BLOCKING)  # Flags, or else addends.


@cache
def parameter_names(forward: Callable) -> tuple[str, ...]:
    """Return the names of the arguments that a class's `forward` takes by position."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def masks_among(
    module: nn.Module, args: tuple, kwargs: dict, trace_of: Callable[[Tensor], Trace | None], known: Sequence[Mask]
) -> Iterator[Mask]:
    given = dict(zip(parameter_names(type(module).forward), args)) | kwargs if len(args) > 1 or kwargs else {}
    if len(args) == 1 and isinstance(args[0], Mapping):
        given |= args[0]
    for name in filter(given.__contains__, _DESCRIBES):
        mask, (names, may_be_first) = given[name], _DESCRIBES[name]
        # Inside a model, cross-attention gets the encoder's mask as `attention_mask` too.
        if not isinstance(mask, Tensor) or (name == "attention_mask" and any(mask is each.values for each in known)):
            continue
        if mask.ndim != 2 or mask.requires_grad:
            continue
        candidates = [*map(given.get, names), *([*args[:1], *given.values()] if may_be_first else ())]
        described = next((each for each in candidates if isinstance(each, Tensor) and each is not mask), None)
        if described is not None:
            node = None if described.grad_fn is None else sequence_number(described.grad_fn)
            yield Mask(mask, name.endswith("padding_mask"), trace_of(described), node)
