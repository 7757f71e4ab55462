"""How much to work on at once, where to put it, and whether it fits."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import psutil
import torch
from torch import Tensor

from curvext._torch.state import is_recording

# Elements of one chunk of work. A CPU wants them in its cache; an accelerator wants few, large launches.
_CHUNK = {"cpu": 2**21}
_ACCELERATOR_CHUNK = 2**26
_HUGE_PAGE = 2**21  # Bytes. NumPy asks for huge pages for arrays of twice this size, which saves most page faults.


def chunk_size(device: torch.device) -> int:
    return _CHUNK.get(device.type, _ACCELERATOR_CHUNK)


def library_chunk_size(device: torch.device) -> int:
    """Return the chunk for a kernel that allocates temporaries. Large ones would be mapped anew in each call."""
    return chunk_size(device) // (4 if device.type == "cpu" else 1)


def spans(count: int, most: int) -> Iterator[slice]:
    """Cut `range(count)` into the fewest nearly equal slices of at most `most` items (and at least one)."""
    if 0 < count <= most:
        return iter([slice(0, count)])
    pieces = -(-count // max(most, 1))
    return (slice(i * count // pieces, (i + 1) * count // pieces) for i in range(pieces))


def even_spans(count: int, most: int) -> Iterator[slice]:
    """Like `spans`, in powers of two: threads share out a batched product by whole matrices."""
    size = count if count <= most else 1 << (3 * max(most, 1) // 2).bit_length() - 1
    return (slice(start, min(start + size, count)) for start in range(0, count, max(size, 1)))


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised memory, like `torch.empty` but quicker to touch for the first time."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    raw = np.empty(size + _HUGE_PAGE, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape).detach()


def clone(tensor: Tensor) -> Tensor:
    """Return a contiguous copy."""
    return allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def output(shape: Sequence[int], like: Tensor) -> Tensor | None:
    """Return a value for `out=`: none if torch's own allocation is as good, or while autograd records."""
    if prod(shape) * like.itemsize < _HUGE_PAGE or not like.is_cpu or is_recording():
        return None
    return allocate(shape, like.dtype, like.device)


def available_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


class Scratch:
    """Named buffers that successive chunks write over, so that their pages stay mapped and cached."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def take(self, name: str, shape: Sequence[int], like: Tensor) -> Tensor | None:
        """Return a value for `out=`: none while autograd records, since it may keep the tensor."""
        if torch.is_grad_enabled():
            return None
        key, size = (name, like.dtype, like.device), prod(shape)
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = allocate([size], like.dtype, like.device)
        return self._buffers[key][:size].view(shape)

    def copy(self, name: str, tensor: Tensor) -> Tensor:
        """Return the tensor, contiguous."""
        buffer = None if tensor.is_contiguous() else self.take(name, tensor.shape, tensor)
        return tensor.contiguous() if buffer is None else buffer.copy_(tensor)
