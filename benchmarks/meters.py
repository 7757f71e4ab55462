"""Peak memory and time of a step. Linux with glibc."""

import ctypes
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release_memory_eagerly() -> None:
    """Return freed tensors to the system at once, so that the resident set shows what is alive."""
    _set_mmap_threshold(2**16)


def reuse_memory() -> None:
    """Go to the thresholds that glibc grows towards in a long training run."""
    _set_mmap_threshold(2**25)


def load_torch_lazy_parts() -> None:
    """Start the thread pool and trigger autograd's late imports, which belong to no step."""
    x = torch.ones(256, 256, requires_grad=True)
    torch.autograd.grad(x @ x, x, torch.ones_like(x))
    torch.func.grad(torch.sum)(x)


def peak_bytes(step: Callable[[], Any]) -> tuple[int, Any]:
    """The rise of the resident set over one step, and what the step returned."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    results = step()
    return _status_bytes("VmHWM") - before, results


def best_seconds(steps: list[Callable[[], Any]], budget: float) -> list[float]:
    """The best time of each step, taken in turns until `budget` seconds are spent.

    There are at least three rounds, unless they would take over three times the budget.
    """
    best, rounds, start = [math.inf] * len(steps), 0, time.perf_counter()
    while True:
        best = [min(so_far, _seconds(step)) for so_far, step in zip(best, steps)]
        rounds, spent = rounds + 1, time.perf_counter() - start
        if (rounds >= 3 and spent > budget) or spent + sum(best) > 3 * budget:
            return best


def _seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _set_mmap_threshold(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, size)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])
