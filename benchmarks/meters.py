"""Peak memory and time of a step, on the CPU (Linux with glibc) or on a CUDA device."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.isolation import cap_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MADV_POPULATE_READ = 22


class Meter:
    """Times steps on one device. A subclass weighs them."""

    def __init__(self, device: str):
        self.device = device
        load_torch_lazy_parts(device)

    def seconds(self, step: Callable[[], Any]) -> float:
        self.wait()
        start = time.perf_counter()
        step()
        self.wait()
        return time.perf_counter() - start

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    def peak_bytes(self, step: Callable[[], Any]) -> tuple[int, Any]:
        """The rise of the memory in use over one step, and what the step returned."""
        raise NotImplementedError

    def settle(self) -> None:
        """Undo what weighing needs, before steps are timed."""


class HostMeter(Meter):
    """Reads the resident set."""

    def __init__(self, device: str):
        cap_memory()
        _set_mmap_threshold(2**16)  # Freed tensors go back at once, so that the resident set shows what is alive.
        super().__init__(device)

    def peak_bytes(self, step: Callable[[], Any]) -> tuple[int, Any]:
        _load_libraries()
        ctypes.CDLL(None).malloc_trim(0)
        return peak_bytes(step)

    def settle(self) -> None:
        _set_mmap_threshold(2**25)  # What glibc grows towards in a long training run.


class CudaMeter(Meter):
    """Reads the counters of torch's allocator."""

    def __init__(self, device: str):
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.backends.cudnn.allow_tf32 = False  # The reference is in full float32.
        super().__init__(device)

    def peak_bytes(self, step: Callable[[], Any]) -> tuple[int, Any]:
        self.wait()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = step()
        self.wait()
        return torch.cuda.max_memory_allocated() - before, results


METERS = {"cpu": HostMeter, "cuda": CudaMeter}


def load_torch_lazy_parts(device: str = "cpu") -> None:
    """Start threads and libraries, and trigger autograd's late imports, which belong to no step."""
    x = torch.ones(256, 256, device=device, requires_grad=True)
    images = F.conv2d((x @ x).view(1, 4, 128, 128), x[:4, :4, None, None])
    torch.autograd.grad(images, x, torch.ones_like(images))
    torch.func.grad(torch.sum)(x)


def peak_bytes(step: Callable[[], Any]) -> tuple[int, Any]:
    """The rise of the resident set over one step, and what the step returned."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    results = step()
    return _status_bytes("VmHWM") - before, results


def _load_libraries() -> None:
    """Make all shared libraries resident, or the code that a step runs would count as its memory."""
    for start, end in re.findall(r"^(\w+)-(\w+) r.*\.so", Path("/proc/self/maps").read_text(), re.MULTILINE):
        address, size = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16))
        ctypes.CDLL(None).madvise(address, size, _MADV_POPULATE_READ)


def _set_mmap_threshold(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, size)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])
