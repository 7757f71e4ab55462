"""How much to work on at once, where to put it, and whether it fits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf, prod
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from curvext._engine.base.torch.state import is_recording, is_tracing

# Elements of one chunk of work. A CPU wants them in its cache; an accelerator wants few, large launches.
_CHUNK = {"cpu": 2**21}
_ACCELERATOR_CHUNK = 2**27
_WORTH_A_BUFFER = 2**15  # Elements. The allocator reuses smaller blocks by itself.
_HUGE_PAGE = 2**21  # Bytes. NumPy asks for huge pages for arrays of twice this size, which saves most page faults.
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_GROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def chunk_size(device: torch.device) -> int:
    size = _CHUNK.get(device.type, _ACCELERATOR_CHUNK)
    return 4 * size if device.type == "cpu" and is_tracing() else size  # Each chunk lengthens the graph.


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


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised memory, like `torch.empty` but quicker to touch for the first time."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or is_tracing():
        return torch.empty(shape, dtype=dtype, device=device)
    raw = np.empty(size + _HUGE_PAGE, np.uint8)
    start = -raw.ctypes.data % _HUGE_PAGE
    return torch.from_numpy(raw[start : start + size]).view(dtype).view(shape).detach()


def clone(tensor: Tensor) -> Tensor:
    """Return a contiguous copy."""
    return allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def output(shape: Sequence[int], like: Tensor) -> Tensor | None:
    """Return a value for `out=`: none if torch's own allocation is as good, or while autograd records."""
    if prod(shape) * like.itemsize < _HUGE_PAGE or not like.is_cpu or is_recording() or is_tracing():
        return None
    return allocate(shape, like.dtype, like.device)


def available_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, _left_in_container(), _left_of_address_space())
    try:
        cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + cached
    except RuntimeError:  # Not every back end tells.
        return inf


def _left_in_container() -> float:
    """Return what Linux's control groups, in either version, leave to this process. Idle file pages count as free."""
    left = inf
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _GROUP_FILES:
                folder, limit, usage, idle = _GROUP_FILES[controllers]
                own = Path(path.lstrip("/"))
                for group in (_GROUPS / folder / each for each in (own, *own.parents)):
                    with suppress(OSError, ValueError):  # A group that is hidden, or has no limit.
                        statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                        used = int((group / usage).read_text()) - int(statistics.get(idle, 0))
                        left = min(left, int((group / limit).read_text()) - used)
    return left


def _left_of_address_space() -> float:
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1
    return inf if limit < 0 else limit - process.memory_info().vms


class Scratch:
    """Named buffers that successive chunks write over, so that their pages stay mapped and cached."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def take(self, name: str, shape: Sequence[int], like: Tensor) -> Tensor | None:
        """Return a value for `out=`: none while autograd records, since it may keep the tensor."""
        if (size := prod(shape)) < _WORTH_A_BUFFER or torch.is_grad_enabled() or is_tracing():
            return None
        key = name, like.dtype, like.device
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = allocate([size], like.dtype, like.device)
        return self._buffers[key][:size].view(shape)

    def holds(self, tensor: Tensor) -> bool:
        """Tell whether a tensor may be written over."""
        return any(tensor.untyped_storage() is buffer.untyped_storage() for buffer in self._buffers.values())

    def copy(self, name: str, tensor: Tensor) -> Tensor:
        """Return the tensor, contiguous."""
        buffer = None if tensor.is_contiguous() else self.take(name, tensor.shape, tensor)
        return tensor.contiguous() if buffer is None else buffer.copy_(tensor)
