"""Whether the results of a pass will fit."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.tensors import holds_memory_alone
from curvext._engine.forms.kernels.memory import available_bytes

ALWAYS_FITS = 2**28  # Bytes of results for which the system is not asked.


def require_memory(
    sizes: Mapping[int, int], parameters: Sequence[Tensor], replaced: Sequence[str], advice: str
) -> None:
    """`sizes` has the bytes for each parameter. The last pass's results under `replaced` are dropped first."""
    needed: Counter[torch.device] = Counter()
    for index, size in sizes.items():
        freed = sum(_freed(vars(parameters[index]), savefield) for savefield in replaced)
        needed[parameters[index].device] += size - freed
    for device, size in needed.items():
        if size > ALWAYS_FITS and size > (free := available_bytes(device)):
            raise UnsupportedError(
                f"The results would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free on {device}. "
                f"Use instead: {advice}."
            )


def _freed(attributes: dict, name: str) -> int:
    """Return the bytes of a result, unless the user holds it too."""
    if type(attributes.get(name)) is not Tensor or sys.getrefcount(attributes[name]) > 2:
        return 0
    return attributes[name].nbytes if holds_memory_alone(attributes[name]) else 0


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Say what state `.grad` is in, if memory runs out in autograd's pass."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        kind = MemoryError if isinstance(error, MemoryError) else type(error)
        raise kind(
            f"{error}\nMemory ran out in the middle of the backward pass, so .grad holds this batch for some "
            "parameters only, and results are missing. Call zero_grad() before you try again with a smaller batch."
        ) from error
