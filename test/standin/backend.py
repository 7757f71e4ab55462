"""Building and registering the device, and the switches that it has."""

import ctypes
import hashlib
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

COMPILER = os.environ.get("CXX", "c++")
SOURCE = Path(__file__).with_name("device.cpp")
COMPOSITES = {
    "aten::copy_",
    "aten::convolution",
    "aten::convolution_backward",
}  # They have no kernel for the CPU alone.
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_bool, ctypes.c_int64)


def compiled():
    """Return the library's path. It is built once for each source and each build of torch."""
    digest = hashlib.sha1(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library, root = SOURCE.parent / "__pycache__" / f"device-{digest}.so", Path(torch.__file__).parent
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # Another process may be building it too.
        linking = [f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(
            [COMPILER, "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", SOURCE, "-o", unfinished, *linking],
            check=True,
        )
        unfinished.replace(library)
    return library


def device_module(generator):
    """Return what becomes `torch.sim`."""
    module = ModuleType("sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: nullcontext(),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module


def dropout(x, p, train):
    """The CPU's kernel takes no generator, and would draw from the CPU's."""
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@cache
def install():
    """Add the device to torch, for the rest of the process, and return its library. Do so before any backward pass."""
    library, generator = ctypes.CDLL(str(compiled())), torch.Generator()
    library.use_generator(ctypes.c_void_p(generator._cdata))
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", device_module(generator))
    in_python = {
        "aten::_efficientzerotensor": lambda size, **options: torch.zeros(size, **options),
        "aten::native_dropout": dropout,
        "aten::histc": lambda x, *options: x.cpu().double().histc(*options).to(x),  # CUDA's takes integers.
    }
    library.kernels = torch.library.Library("aten", "IMPL")  # They last as long as this object.
    # Otherwise `Module.to` would make new parameters, and untie tied ones.
    library.kernels.impl("_has_compatible_shallow_copy_type", lambda x, y: x.layout == y.layout, "PrivateUse1")
    for name in torch._C._dispatch_get_all_op_names():
        has_cpu_kernel = name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if name in in_python:
            library.kernels.impl(name, in_python[name], "PrivateUse1")
        elif has_cpu_kernel or name in COMPOSITES:
            library.run_on_host(name.encode())
    return library


@contextmanager
def _variable(kind, name, value):
    variable = kind.in_dll(install(), name)
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


class Transfers:
    """The number and the bytes of transfers, by direction and by the innermost line of curvext, if any."""

    def __init__(self):
        self.calls, self.bytes = Counter(), Counter()

    def __repr__(self):
        return f"Transfers({dict(self.calls)})"

    def add(self, to_host, size):
        frame = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith("curvext"):
            frame = frame.f_back
        key = "to host" if to_host else "to device", frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}"
        self.calls[key] += 1
        self.bytes[key] += size


@contextmanager
def transfers():
    """Count the copies and reads that would stall a GPU, in all threads."""
    counted = Transfers()
    callback = _Callback(counted.add)
    with _variable(ctypes.c_void_p, "on_transfer", ctypes.cast(callback, ctypes.c_void_p).value):
        yield counted


def without_float64():
    """Raise a TypeError for any float64 tensor on the device, as MPS does."""
    return _variable(ctypes.c_bool, "lacks_float64", True)
